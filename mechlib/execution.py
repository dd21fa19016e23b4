"""Execute a notebook under papermill, in a kernel of the running interpreter."""

import ast
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
import papermill
from ipykernel.kernelspec import make_ipkernel_cmd
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from mechlib.text import printable

KERNEL_OPTIONS = [
    "--IPKernelApp.capture_fd_output=False",  # leaves the kernel the terminal, for its progress bars
    "--IPKernelApp.ignore_cwd=True",  # a file in the user's folder must not stand in for a library
    "--IPKernelApp.log_level=CRITICAL",  # or Ctrl-C prints the kernel's own traceback
]


class NotebookFailed(RuntimeError):
    """A cell raised, or the kernel died. The message is the cause, in one line."""


def read_notebook(path: Path) -> nbformat.NotebookNode:
    return nbformat.read(path, as_version=4)


def tags(cell: Mapping[str, Any]) -> list[str]:
    return cell["metadata"].get("tags", [])


def parameter_names(notebook: Path) -> list[str]:
    """The names that the notebook's parameters cell assigns."""
    cells = [cell for cell in read_notebook(notebook).cells if "parameters" in tags(cell)]
    nodes = [node for cell in cells for node in ast.walk(ast.parse(cell.source))]
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def execute(
    notebook: Path,
    out_dir: Path,
    parameters: Mapping[str, Any],
    environment: Mapping[str, str] | None = None,
    echo: bool = False,
) -> Path:
    """Execute `notebook` from the current folder, and return the executed copy, which is in `out_dir`.

    The copy is kept after a failure too. `environment` is added to the kernel's. With `echo`, section
    headings and whatever the cells print appear on stderr as they happen.
    """
    executed = out_dir / notebook.name
    if executed.exists() and executed.samefile(notebook):
        raise ValueError(f"writing to {out_dir} would overwrite the notebook itself; choose another folder")
    out_dir.mkdir(parents=True, exist_ok=True)
    (out_dir / "claims" / f"{notebook.stem}.json").unlink(missing_ok=True)
    spec = KernelSpec(
        argv=make_ipkernel_cmd(extra_arguments=KERNEL_OPTIONS),
        language="python",
        env={
            "PLOTLY_RENDERER": "plotly_mimetype",
            "PYTHONWARNINGS": "ignore:resource_tracker",  # joblib's, as it tidies up after the kernel ends
            **(environment or {}),
        },
    )

    class ThisInterpreter(AsyncKernelManager):
        kernel_spec = spec

    terminal = (
        {"stdout_file": _Echo(), "stderr_file": _Echo(), "on_cell_start": _echo_heading} if echo else {}
    )
    try:
        papermill.execute_notebook(
            _literal(notebook),
            _literal(executed),
            {**parameters, "out_dir": str(out_dir)},
            kernel_name="python3",
            language="python",
            kernel_manager_class=ThisInterpreter,
            progress_bar=False,
            request_save_on_cell_execute=True,
            **terminal,
        )
    except papermill.PapermillExecutionError as error:
        raise NotebookFailed(" ".join(printable(f"{error.ename}: {error.evalue}").split())) from error
    except DeadKernelError as error:
        raise NotebookFailed("the kernel died; the usual cause is a lack of memory") from error
    return executed


def _literal(path: Path) -> str:
    """papermill reads a path as a format string, or as a URL if it starts like one."""
    return str(path.absolute()).replace("{", "{{").replace("}", "}}")


class _Echo:
    def write(self, text: str) -> None:
        sys.stderr.write(printable(text))

    def flush(self) -> None:
        sys.stderr.flush()


def _echo_heading(cell: nbformat.NotebookNode, cell_index: int) -> None:
    if cell.cell_type == "markdown" and cell.source.startswith("## "):
        print(cell.source.splitlines()[0], file=sys.stderr, flush=True)
