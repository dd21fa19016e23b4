"""Make an executed notebook fit to commit, and refuse one that is not."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from mechlib.execution import tags
from mechlib.locations import bundled, cache_folder
from mechlib.pages import WIDGET

NOTEBOOK_LIMIT = 2_000_000
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "pygments_lexer": "ipython3"},
}


def outputs(notebook: NotebookNode) -> Iterator[NotebookNode]:
    return (output for cell in notebook.cells for output in cell.get("outputs", []))


def strip(notebook: NotebookNode) -> NotebookNode:
    """Without papermill's traces, widgets, and whatever else differs between two runs with equal results."""
    notebook.metadata = nbformat.from_dict(METADATA)
    notebook.cells = [cell for cell in notebook.cells if "injected-parameters" not in tags(cell)]
    for cell in notebook.cells:
        cell.metadata = nbformat.from_dict({"tags": tags(cell)} if tags(cell) else {})
    for count, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), start=1):
        cell.execution_count = count
        cell.outputs = [output for output in cell.outputs if WIDGET not in output.get("data", {})]
        for index, output in enumerate(cell.outputs):
            if "execution_count" in output:
                output.execution_count = count
            if "text/html" in (data := output.get("data", {})):
                data["text/html"] = re.sub(
                    r"\bT_[0-9a-f]{5}", f"T_{count}x{index}", data["text/html"]
                )  # pandas's
                data["text/plain"] = re.sub(r" at 0x[0-9a-f]+", "", data.get("text/plain", ""))
    return notebook


def check_notebook(name: str, notebook: NotebookNode) -> None:
    for output in outputs(notebook):
        if output.get("name") == "stderr":
            raise ValueError(f"{name} wrote to stderr: {' '.join(output.text.split())[:300]}")
    check_paths(name, notebook)
    if (size := len(nbformat.writes(notebook).encode())) > NOTEBOOK_LIMIT:
        sizes = {cell.get("execution_count"): len(json.dumps(cell, indent=1)) for cell in notebook.cells}
        largest = sorted(sizes, key=lambda count: -sizes[count])[:3]
        raise ValueError(
            f"{name} is {size / 1e6:.2f} MB, over the limit of {NOTEBOOK_LIMIT / 1e6:g} MB. Largest cells: "
            + ", ".join(f"[{count}] {sizes[count] // 1000} kB" for count in largest)
        )


def check_paths(name: str, content: Any) -> None:
    """Refuse a JSON value that names a folder of this machine."""
    folders = [bundled(""), cache_folder(), Path.home(), sys.prefix, tempfile.gettempdir(), "/home", "/Users"]
    folders += filter(None, [os.environ.get("MECHLIB_DATA")])
    # What may come before a path excludes a URL's host, and the middle of base64.
    start = r"(?:(?<![\w+/.~])|(?<=\\n))"
    pattern = rf"""{start}(?:{"|".join(re.escape(str(folder)) for folder in folders)})(?![\w+])[^\s"\\<]*"""
    if found := re.search(pattern, json.dumps(content, ensure_ascii=False)):
        raise ValueError(f"{name} holds a path of this machine: {found[0][:200]}")
