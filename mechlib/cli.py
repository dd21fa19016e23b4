"""The `mechlib` command. Nothing heavy is imported until there is work to do."""

import argparse
import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from mechlib.claims import tally
from mechlib.studies import STUDIES, notebooks
from mechlib.text import suggest

EXAMPLES = """examples:
  mechlib run                                every report, from the shipped runs
  mechlib run s5 -p group A5 --out a5        one study, on another input
  mechlib run -p preset smoke                a quick check that every cell runs
"""


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mechlib",
        usage="mechlib run [STUDY ...] [-p NAME VALUE]... [--out DIR]",
        description="Execute the studies' notebooks, and write them as a site that opens from disk.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=["run"], metavar="run", help=argparse.SUPPRESS)
    parser.add_argument(
        "studies", nargs="*", default=[], metavar="STUDY", help=f"{', '.join(STUDIES)} (default: all)"
    )
    parser.add_argument(
        "-p",
        dest="parameters",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter, in each chosen study that has it",
    )
    parser.add_argument(
        "--out", type=Path, default="results", metavar="DIR", help="where to write (default: results)"
    )
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = parser().parse_intermixed_args(argv)
    parameters = {name: _typed(text) for name, text in arguments.parameters}
    try:
        failures = run(arguments.studies, parameters, arguments.out.expanduser())
    except (ValueError, OSError) as error:
        failures = [str(error)]
    except KeyboardInterrupt:
        print("\nmechlib: interrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        return 130
    for failure in failures:
        print(f"mechlib: {failure}", file=sys.stderr)
    return int(bool(failures))


def run(studies: list[str], parameters: dict[str, Any], out: Path) -> list[str]:
    """Execute the studies and write the site. Returns a line for each study that failed."""
    chosen = notebooks(studies)
    from mechlib.execution import NotebookFailed, execute, parameter_names
    from mechlib.site import write_site

    accepted = {study: parameter_names(notebook) for study, notebook in chosen.items()}
    _check_names(parameters, accepted)
    environment = {"MECHLIB_PROGRESS": "0" if os.environ.get("MECHLIB_PROGRESS") == "0" else "terminal"}
    failures = []
    for study, notebook in chosen.items():
        print(f"# {study}: {notebook.name}", file=sys.stderr, flush=True)
        own = {name: value for name, value in parameters.items() if name in accepted[study]}
        started = time.monotonic()
        try:
            execute(notebook, out, own, environment, echo=True)
        except NotebookFailed as error:
            print(f"Stopped. The notebook so far is {out / notebook.name}", file=sys.stderr)
            failures.append(f"{study} failed: {error}")
            if str(error).startswith("ParameterError"):
                break
        else:
            claims = json.loads((out / "claims" / f"{notebook.stem}.json").read_bytes())["claims"]
            counts = ", ".join(f"{count} {verdict}" for verdict, count in tally(claims).items() if count)
            print(f"{study}: {counts} ({time.monotonic() - started:.0f} s)", flush=True)
    print(f"Open {write_site(out)}", flush=True)
    return failures


def _check_names(parameters: dict[str, Any], accepted: dict[str, list[str]]) -> None:
    known = dict.fromkeys(name for names in accepted.values() for name in names if name != "out_dir")
    for name in parameters:
        if name == "out_dir":
            raise ValueError("set out_dir with --out")
        if name not in known:
            raise ValueError(
                f"unknown parameter {name!r} for {', '.join(accepted)}.{suggest(name, known)} "
                f"Known: {', '.join(known)}"
            )


def _typed(text: str) -> Any:
    """The value that papermill's own `-p` would pass."""
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return {"True": True, "False": False, "None": None}.get(text, text)
