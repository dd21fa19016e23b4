"""Run a project notebook from a test: `from notebooks import execute`."""

import json
import tempfile
from pathlib import Path

import nbformat

from mechlib import execution
from mechlib.execution import NotebookFailed
from mechlib.locations import bundled

__all__ = ["NotebookFailed", "execute"]


def execute(stem, out_dir, parameters=None, after=None, folder=None):
    """Execute `notebooks/<stem>.ipynb` under papermill and return its parsed claims file.

    `after` maps a cell tag to the source of a new cell, which runs right after each cell with that tag.
    The executed notebook is `<out_dir>/<stem>.ipynb`. A cell that raises gives `NotebookFailed`.
    """
    notebook, after = execution.read_notebook((folder or bundled("notebooks")) / f"{stem}.ipynb"), after or {}
    if absent := set(after) - {tag for cell in notebook.cells for tag in execution.tags(cell)}:
        raise ValueError(f"no cell of {stem} is tagged {', '.join(sorted(absent))}")
    cells = []
    for cell in notebook.cells:
        cells += [cell, *(nbformat.v4.new_code_cell(after[t]) for t in execution.tags(cell) if t in after)]
    notebook.cells = cells
    with tempfile.TemporaryDirectory() as scratch:
        spliced = Path(scratch) / f"{stem}.ipynb"
        nbformat.write(notebook, spliced)
        execution.execute(spliced, Path(out_dir), parameters or {})
    return json.loads((Path(out_dir) / "claims" / f"{stem}.json").read_bytes())
