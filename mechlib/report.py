"""What a notebook leaves behind: its claims, its figures, and the list of runs that it stands on."""

import json
from collections import Counter
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
from IPython.display import HTML, display

from mechlib import parameters
from mechlib.claims import Claims, table_html
from mechlib.files import write_bytes
from mechlib.progress import tell
from mechlib.runs import Store
from mechlib.text import NO_MATHS

SMOKE = "The smoke preset only checks that every cell runs."
LISTED = 300  # runs named on the page; `<out_dir>/runs/` names them all


class Report:
    """Holds the notebook's run `store` and `claims`, and writes under the parameter `out_dir`."""

    def __init__(self, stem: str, p: parameters.Common) -> None:
        self.stem, self.parameters = stem, p
        self.folder = p.out_dir.expanduser().absolute()
        self.folder.mkdir(parents=True, exist_ok=True)  # fail before the training, not after it
        self._path("claims").unlink(missing_ok=True)  # a rerun that fails must not leave older verdicts
        self.store = Store(retrain=p.retrain, device=p.device)
        self.claims = Claims(suspended=SMOKE if p.preset == "smoke" else None)

    def figure(self, name: str, figure: go.Figure) -> None:
        """Show a figure, and keep it as `<out_dir>/figures/<stem>/<name>.json`."""
        write_bytes(self.folder / "figures" / self.stem / f"{name}.json", figure.to_json().encode())
        figure.show()

    def finish(self, inputs: Mapping[str, Any]) -> HTML:
        """Write the claims file and the list of runs used; return the table of verdicts."""
        p, rows = self.parameters, self.claims.rows()
        claims = {
            "preset": p.preset,
            "parameters": parameters.as_json(p),
            "inputs": dict(inputs),
            "claims": rows,
        }
        for part, content in (("runs", self.store.used), ("claims", claims)):
            text = json.dumps(content, indent=1, ensure_ascii=False, default=lambda array: array.tolist())
            write_bytes(self._path(part), text.encode() + b"\n")
        return HTML(table_html(rows) + runs_html(self.store.used))

    def _path(self, part: str) -> Path:
        return self.folder / part / f"{self.stem}.json"


def runs_html(used: Mapping[str, Mapping[str, Any]]) -> str:
    """Which runs a report loaded and which it computed, from a store's `used`."""
    runs = used.values()
    counts = Counter(run["origin"] for run in runs)
    origins = ", ".join(f"{count} {origin}" for origin, count in counts.items()) or "none"
    summary = f"Runs used: {origins}. They took {duration(sum(run['seconds'] for run in runs))} in all."
    items = "".join(f"<li>{escape(run['run'])}: {run['origin']}</li>" for run in list(runs)[:LISTED])
    items += f"<li>and {len(runs) - LISTED:,} more</li>" * (len(runs) > LISTED)
    return f"<details><summary>{summary}</summary><ul>{items}</ul></details>"


def say(text: str) -> None:
    """Show a sentence built from measurements as a paragraph. Whatever it holds stays text."""
    display({"text/html": f'<p class="{NO_MATHS}">{escape(text)}</p>', "text/plain": text}, raw=True)
    tell(text)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
