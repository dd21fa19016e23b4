"""Small helpers for messages."""

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence that names the closest option, led by a space; empty if none is close."""
    by_lower = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[matches[0]]!r}?" if matches else ""


def printable(text: str) -> str:
    """`text` without the colour codes and control characters that a terminal would act on."""
    return _CONTROL.sub("", text)
