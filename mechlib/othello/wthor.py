"""The WTHOR base of tournament games, which the Fédération Française d'Othello publishes."""

from pathlib import Path

import numpy as np

from mechlib.locations import MissingData, data_folder
from mechlib.othello.games import Games
from mechlib.othello.readers import Collection, read_games, wtb_records

PUBLISHER = "https://www.ffothello.org/wthor/base/"
YEARS = range(1977, 2026)
NAME = f"WTHOR {YEARS[0]}–{YEARS[-1]}"


def _paths() -> list[Path]:
    return [data_folder() / "wthor" / f"WTH_{year}.wtb" for year in YEARS]


def _instructions(url: str) -> str:
    missing = [path for path in _paths() if not path.exists()]
    names = [path.name for path in missing]
    files = f"{names[0]} to {names[-1]}" if len(names) == len(YEARS) else ", ".join(names)
    return f"put {files} from {url} in {missing[0].parent} (wthor, in the folder MECHLIB_DATA)"


def read_wthor() -> Collection:
    """Every year's games, from `wthor` in the folder MECHLIB_DATA. Never downloads."""
    if not all(path.exists() for path in _paths()):
        raise MissingData(
            f"the WTHOR base is missing: call mechlib.othello.wthor.download(), or {_instructions(PUBLISHER)}"
        )
    years = [read_games(path) for path in _paths()]
    games = Games(np.concatenate([year.games.moves for year in years]), 8, NAME)
    return Collection(games, tuple(skipped for year in years for skipped in year.skipped))


def download(url: str = PUBLISHER) -> Path:
    """Fetch the years that are missing (10 MB in all), and return their folder.

    Recent years still grow, so no hash is pinned; a file is kept only if it is a whole WTHOR file.
    """
    import pooch

    def fetch(address: str, partial: str, owner: pooch.Pooch) -> None:
        pooch.HTTPDownloader(timeout=20)(address, partial, owner)
        wtb_records(Path(partial).read_bytes(), address)

    folder = _paths()[0].parent
    base = pooch.Pooch(folder, f"{url.rstrip('/')}/", registry={path.name: None for path in _paths()})
    for path in _paths():
        try:
            base.fetch(path.name, downloader=fetch)
        except (OSError, ValueError) as error:
            raise MissingData(f"could not download {path.name} ({error}); {_instructions(url)}") from error
    return folder
