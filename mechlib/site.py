"""The static site: a scoreboard, and one page a report. It opens from disk, with no network."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from plotly.offline import get_plotlyjs
from pygments.formatters.html import HtmlFormatter

from mechlib.claims import VERDICT_COLOURS, tally
from mechlib.execution import read_notebook
from mechlib.pages import Page, to_page
from mechlib.studies import STUDIES

TEMPLATES = Path(__file__).with_name("templates")

MEANINGS = {
    "reproduced": "The rule, stated before the measurement, holds here.",
    "differs": "The rule fails here.",
    "new": "An answer to a question that the source left open.",
    "untested": "No verdict; the claim's row says why.",
}


@dataclass(frozen=True)
class Study:
    """`results` is the claims file, or None if the notebook stopped before its end."""

    name: str
    stem: str
    page: Page
    results: dict[str, Any] | None


def write_site(folder: Path) -> Path:
    """Write a page for each executed notebook in `folder`, and the index, whose path is returned."""
    studies = [
        _read(folder, name, stem) for name, stem in STUDIES.items() if (folder / f"{stem}.ipynb").exists()
    ]
    templates = Environment(
        loader=FileSystemLoader(TEMPLATES), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.globals.update(studies=studies, tally=tally, meanings=MEANINGS)
    colours = "".join(
        f".{verdict} {{ --verdict: {colour} }}\n" for verdict, colour in VERDICT_COLOURS.items()
    )
    code = HtmlFormatter(style="friendly", nobackground=True).get_token_style_defs(".highlight")
    files = {
        "assets/plotly.min.js": get_plotlyjs(),
        "assets/site.js": (TEMPLATES / "site.js").read_text("utf-8"),
        "assets/site.css": (TEMPLATES / "site.css").read_text("utf-8") + colours + "\n".join(code),
        "index.html": templates.get_template("index.html").render(current=None),
    }
    for study in studies:
        files[f"{study.stem}.html"] = templates.get_template("report.html").render(current=study)
    (folder / "assets").mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
    return folder / "index.html"


def _read(folder: Path, name: str, stem: str) -> Study:
    page, claims = to_page(read_notebook(folder / f"{stem}.ipynb")), folder / "claims" / f"{stem}.json"
    page.title = page.title or stem
    return Study(name, stem, page, json.loads(claims.read_bytes()) if claims.exists() else None)
