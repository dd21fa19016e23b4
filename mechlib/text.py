"""Small helpers for showing text."""

import difflib
import re
from collections.abc import Callable, Iterable

NO_MATHS = (
    "tex2jax_ignore mathjax_ignore"  # HTML classes: without them Jupyter typesets what is between dollars
)

_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence that names the closest option, led by a space; empty if none is close."""
    by_lower = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[matches[0]]!r}?" if matches else ""


def printable(text: str) -> str:
    """`text` without the colour codes and control characters that a terminal would act on."""
    return _CONTROL.sub("", text)


def pieces(decode: Callable[[list[int]], str], tokens: list[int], first: int = 0) -> list[str]:
    """The text that each token adds, from `first` on. A character of several tokens goes to the last."""

    def decoded(start: int, end: int) -> str:
        return decode(tokens[start:end]).rstrip("\ufffd")

    context = 8  # tokens: enough for any one character, and for the space that a first token would lose
    spans = [(max(0, i - context), i) for i in range(first, len(tokens))]
    return [decoded(start, i + 1)[len(decoded(start, i)) :] for start, i in spans]
