"""The studies by name, and where their notebooks are."""

from pathlib import Path

from mechlib.locations import bundled
from mechlib.text import suggest

STUDIES = {
    "s5": "01_s5_circuits",
    "othello": "02_othello_world_model",
    "ngram": "03_ngram_gap",
    "repe": "04_representation_engineering",
}


def notebooks(names: list[str]) -> dict[str, Path]:
    """The notebooks of the studies `names`, by name. No names means every study that has one."""
    paths = {name: bundled("notebooks") / f"{stem}.ipynb" for name, stem in STUDIES.items()}
    present = {name: path for name, path in paths.items() if path.exists()}
    if not (names or present):
        raise FileNotFoundError(f"there are no notebooks in {bundled('notebooks')}")
    names = [name.lower() for name in names]
    for name in names:
        if name not in STUDIES:
            raise ValueError(f"unknown study {name!r}.{suggest(name, STUDIES)} Known: {', '.join(STUDIES)}")
        if name not in present:
            raise FileNotFoundError(
                f"the study {name} has no notebook in this version ({paths[name].name} is missing). "
                f"Available: {', '.join(present) or 'none'}"
            )
    return {name: present[name] for name in names or present}
