"""Progress bars with the time left, in Jupyter and in a terminal."""

import os
from typing import Any


def progress(label: str | None, total: int, initial: int = 0, unit: str = "step") -> Any:
    """A tqdm bar that clears itself at the end. No label, or MECHLIB_PROGRESS=0, shows none."""
    from tqdm.auto import tqdm

    hidden = label is None or os.environ.get("MECHLIB_PROGRESS") == "0"
    return tqdm(
        desc=label, total=total, initial=initial, unit=unit, leave=False, disable=hidden, mininterval=1
    )
