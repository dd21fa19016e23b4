"""Progress bars with the time left, in Jupyter and in a terminal.

MECHLIB_PROGRESS=0 hides them. `mechlib run` sets it to "terminal": a kernel then draws on the terminal that
it was started from, and not in the notebook.
"""

import os
import sys
from typing import Any

from mechlib.text import printable


def progress(label: str | None, total: int, initial: int = 0, unit: str = "step") -> Any:
    """A tqdm bar that clears itself at the end. No label shows none."""
    from tqdm import auto, std

    mode = os.environ.get("MECHLIB_PROGRESS")
    bar: dict[str, Any] = {"total": total, "initial": initial, "unit": unit, "leave": False, "mininterval": 1}
    bar |= {"desc": label and printable(label), "disable": label is None or mode == "0"}
    if mode != "terminal":
        return auto.tqdm(**bar)
    if not os.isatty(2):
        bar["mininterval"] = 30  # a log file keeps every redraw
    return std.tqdm(**bar, file=sys.__stderr__, dynamic_ncols=True)


def tell(text: str) -> None:
    """Under `mechlib run`, repeat on the terminal a sentence that the notebook shows."""
    if os.environ.get("MECHLIB_PROGRESS") == "terminal":
        from tqdm import std

        std.tqdm.write(f"   {printable(text)}", file=sys.__stderr__)
