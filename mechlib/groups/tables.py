"""Read a group from a multiplication table as people save it."""

import csv
from pathlib import Path

import numpy as np

from mechlib.groups.group import Group


def read_table(path: str | Path) -> Group:
    """A CSV of 0-based element indices."""
    rows = list(csv.reader(Path(path).read_text(encoding="utf-8-sig").splitlines()))
    return Group(Path(path).stem, tuple(map(str, range(len(rows)))), np.array(rows, dtype=np.int64))
