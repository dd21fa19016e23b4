"""A copy of the source with tiny notebooks in it, so that the commands can be tested as a user types them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

ROOT = Path(__file__).resolve().parent.parent
S5, NGRAM = "01_s5_circuits", "03_ngram_gap"
MARKUP = '<img src="x" onerror="document.title=1"></script><b>bold</b> | $a$'

PARAMETERS = """
preset = default_preset()
seed = 0
device = "cpu"
out_dir = "results"
retrain = False
full = False
steps = None
table = None
"""

CHECK = """
@dataclass(frozen=True)
class Parameters(Common):
    steps: Count
    table: Path | None

p = check(Parameters, globals(), presets={"smoke": {"steps": 1}, "laptop": {"steps": 3}})
report = Report("01_s5_circuits", p)
"""

IMPORTS = """
from dataclasses import dataclass
from pathlib import Path

import plotly.graph_objects as go
from ipywidgets import IntSlider
from tiny import Square

from mechlib import plots
from mechlib.parameters import Common, Count, check, default_preset
from mechlib.progress import progress
from mechlib.report import Report, say
"""

TRAIN = """
if report.store.missing([Square(p.steps)], weights=True):
    say("This will train one model.")
with progress("squaring", total=1):
    run = report.store.get(Square(p.steps), weights=True)
"""


def study():
    """A notebook with every part that a study has."""
    return notebook(
        new_markdown_cell("# Squares\n\nIs $x^2$ positive?"),
        IMPORTS,
        new_code_cell(PARAMETERS.strip(), metadata={"tags": ["parameters"]}),
        CHECK,
        new_markdown_cell("## Measure"),
        f"report.claims.state('S5-1', {MARKUP!r}, 'y > 0', 'yes')",
        new_code_cell(TRAIN.strip(), metadata={"tags": ["run"]}),
        "report.figure('range', go.Figure(go.Bar(y=run.arrays['range'].tolist())))",
        "y = run.metrics['y']\nreport.claims.judge('S5-1', {'y > 0': y > 0}, value=y, finding=f'It is {y}.')",
        "IntSlider()",
        "report.finish({'table': p.table and p.table.read_text()})",
    )


def notebook(*cells):
    cells = [new_code_cell(cell.strip()) if isinstance(cell, str) else cell for cell in cells]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return new_notebook(cells=cells, metadata={"kernelspec": kernel})


class Checkout:
    def __init__(self, folder, notebooks):
        self.root, self.cache = folder / "a checkout", folder / "cache"
        for package in ("mechlib", "tools"):
            shutil.copytree(ROOT / package, self.root / package)
        for name in ("pyproject.toml", "LICENSE", ".gitignore"):
            shutil.copy(ROOT / name, self.root)
        (self.root / "README.md").write_text("above\n<!-- scoreboard -->\n<!-- /scoreboard -->\nbelow\n")
        (self.root / "notebooks").mkdir()
        for stem, content in notebooks.items():
            nbformat.write(content, self.root / "notebooks" / f"{stem}.ipynb")

    def python(self, *arguments, cwd=None, **environment):
        path = os.pathsep.join([str(self.root), str(ROOT / "tests")])
        environment = os.environ | {"PYTHONPATH": path, "MECHLIB_CACHE": str(self.cache)} | environment
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=cwd or self.root, env=environment, capture_output=True, text=True)

    def files(self):
        paths = (path for path in self.root.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path.relative_to(self.root).as_posix(): path.read_bytes() for path in paths}
