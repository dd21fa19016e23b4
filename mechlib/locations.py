"""Where the notebooks, the shipped runs, the user's cache and the public data sets are."""

import os
from pathlib import Path

from platformdirs import user_cache_path


class MissingData(FileNotFoundError):
    """A public data set is not on this machine."""


def bundled(relative: str) -> Path:
    """The project's "notebooks" or "data/runs": inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return (package if (package / "notebooks").is_dir() else package.parent) / relative


def cache_folder() -> Path:
    return Path(os.environ.get("MECHLIB_CACHE") or user_cache_path("mechlib")).expanduser().absolute()


def data_folder() -> Path:
    """The folder of public data sets, MECHLIB_DATA, whether or not it exists."""
    return Path(os.environ.get("MECHLIB_DATA") or cache_folder() / "data").expanduser()


def public_data(name: str, source: str) -> Path:
    """The file or folder `name` under MECHLIB_DATA; `source` tells the user where to get it."""
    folder = data_folder()
    if not (folder / name).exists():
        raise MissingData(f"{name} is not in {folder} (the folder MECHLIB_DATA); it comes from {source}")
    return folder / name
