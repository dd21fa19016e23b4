"""The README's scoreboard, generated from the committed claims files: `python -m tools.scoreboard`."""

import json
from collections.abc import Iterable
from html import escape
from pathlib import Path

from mechlib.claims import tally
from mechlib.execution import read_notebook
from mechlib.pages import to_page
from mechlib.studies import STUDIES

OPEN, CLOSE = "<!-- scoreboard -->", "<!-- /scoreboard -->"


def scoreboard(root: Path) -> str:
    """HTML tables, not Markdown ones: inside them a `|` or a `*` in a statement stays text."""
    studies, claims = [], []
    for stem in STUDIES.values():
        if not (path := root / "data" / "claims" / f"{stem}.json").exists():
            continue
        rows, notebook = json.loads(path.read_bytes())["claims"], f"notebooks/{stem}.ipynb"
        title = to_page(read_notebook(root / notebook)).title
        studies.append([f'<a href="{notebook}">{_text(title)}</a>', *map(str, tally(rows).values())])
        for row in rows:
            texts = (
                row["statement"],
                row["source"] or "open",
                row["reason"] or row["finding"],
                row["verdict"],
            )
            claims.append([_text(row["id"]).replace("-", "&#8209;"), *map(_text, texts)])
    if not studies:
        return ""
    summary = _table(["study", *tally([])], studies)
    detail = _table(["id", "claim", "the source", "here", "verdict"], claims)
    return f"{summary}\n\n<details>\n<summary>All {len(claims)} claims</summary>\n{detail}\n</details>\n"


def with_scoreboard(root: Path) -> str:
    """The README, with a current scoreboard between its markers."""
    before, _, rest = (root / "README.md").read_text("utf-8").partition(OPEN)
    _, marker, after = rest.partition(CLOSE)
    if not marker:
        raise ValueError(f"README.md needs the lines {OPEN} and {CLOSE}, in that order")
    return f"{before}{OPEN}\n{scoreboard(root)}{CLOSE}{after}"


def write_scoreboard(root: Path) -> None:
    (root / "README.md").write_text(with_scoreboard(root), "utf-8")


def _text(text: str) -> str:
    return escape(" ".join(text.split()), quote=False)


def _table(head: Iterable[str], rows: list[list[str]]) -> str:
    lines = ["".join(f"<th>{name}</th>" for name in head)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return "\n".join(["<table>", *(f"<tr>{line}</tr>" for line in lines), "</table>"])


if __name__ == "__main__":
    write_scoreboard(Path(__file__).resolve().parent.parent)
