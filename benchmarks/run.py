#!/usr/bin/env python3
"""Run the benchmarks, each in a process of its own. See harness.py for how to add one."""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness import REGISTERED

HERE = Path(__file__).resolve().parent
STUDIES = sorted({path.stem for path in HERE.glob("*.py")} - {"run", "harness"})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", metavar="ID", help=f"a benchmark, or a study: {', '.join(STUDIES)}")
    parser.add_argument("--json", action="store_true", help="print only [{id, ours, peer, ratio}]")
    parser.add_argument("--list", action="store_true", help="print the ids and run nothing")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return answer(arguments.child)
    try:
        everything = [study for study in STUDIES if not (arguments.json and study == "scaling")]  # no peers
        ids = select(arguments.ids or everything, budgets=not arguments.json)
    except (ValueError, ChildProcessError) as error:
        parser.error(str(error))
    if arguments.list:
        print("\n".join(ids))
        return 0
    rows = []
    if not arguments.json:
        print(line("id", "ours", "peer", "result", "target", ""), flush=True)
    for id in ids:
        try:
            rows.append(ask(id))
        except ChildProcessError as error:
            print(error, file=sys.stderr)
            continue
        if not arguments.json:
            print(line(*cells(rows[-1])), flush=True)
    if arguments.json:
        print(json.dumps([{name: row[name] for name in ("id", "ours", "peer", "ratio")} for row in rows]))
    return int(len(rows) < len(ids))


def select(names: list[str], budgets: bool) -> list[str]:
    """The ids that `names` stand for. Only the studies that are named get imported."""
    listed: dict[str, dict[str, bool]] = {}
    ids = []
    for name in names:
        study = name.split("-")[0]
        if study not in STUDIES:
            raise ValueError(f"unknown benchmark {name!r}; ids start with one of: {', '.join(STUDIES)}")
        if study not in listed:
            listed[study] = ask(f"{study}-*")
        if name == study:
            ids += [id for id, has_peer in listed[study].items() if has_peer or budgets]
        elif name in listed[study]:
            ids.append(name)
        else:
            raise ValueError(f"unknown benchmark {name!r}; {study} has: {', '.join(listed[study])}")
    return list(dict.fromkeys(ids))


def ask(name: str) -> Any:
    """From a new process: a study's benchmarks ("s5-*"), or one benchmark's result."""
    environment = os.environ | {"MECHLIB_PROGRESS": "0"}
    child = subprocess.run(
        [sys.executable, __file__, "--child", name], stdout=subprocess.PIPE, env=environment
    )
    if child.returncode:
        raise ChildProcessError(f"{name} failed (exit status {child.returncode})")
    return json.loads(child.stdout)


def answer(name: str) -> int:
    with os.fdopen(os.dup(1), "w") as reply:
        os.dup2(2, 1)  # whatever a benchmark, a peer or pip prints goes to stderr
        importlib.import_module(name.split("-")[0])
        has_peer = {id: entry.target is not None for id, entry in REGISTERED.items()}
        json.dump(has_peer if name.endswith("-*") else measure(name), reply)
    return 0


def measure(id: str) -> dict[str, Any]:
    entry = REGISTERED[id]
    if missing := [peer for peer in entry.peers if not installed(peer)]:
        # The peers' pins conflict with ours, so they come without their dependencies.
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", *missing], check=True)
        importlib.invalidate_caches()
    ours, peer = entry.measure() if entry.target else (entry.measure(), None)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    row = {"id": id, "ours": ours, "peer": peer, "ratio": peer and peer / ours, "peak": peak / 1e9}
    return row | {"target": entry.target, "seconds": entry.seconds, "gigabytes": entry.gigabytes}


def installed(peer: str) -> bool:
    from packaging.requirements import Requirement

    requirement = Requirement(peer)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(requirement.name) in requirement.specifier
    return False


def cells(row: dict[str, Any]) -> tuple[str, ...]:
    if row["target"]:
        peer, result, target = f"{row['peer']:.4g} s", f"{row['ratio']:.2f}×", f"≥ {row['target']:.3g}×"
        met = row["ratio"] >= row["target"]
    else:
        limits = [(row["ours"], row["seconds"], "s"), (row["peak"], row["gigabytes"], "GB")]
        peer, result = "", f"{row['peak']:.2f} GB"
        target = "≤ " + ", ".join(f"{limit:g} {unit}" for _, limit, unit in limits if limit)
        met = all(value <= limit for value, limit, _ in limits if limit)
    return row["id"], f"{row['ours']:.4g} s", peer, result, target, "met" if met else "MISSED"


def line(*texts: str) -> str:
    return "{:<22}{:>13}{:>13}{:>11}{:>15}  {}".format(*texts).rstrip()


if __name__ == "__main__":
    sys.exit(main())
