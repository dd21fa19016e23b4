import importlib.util
import json
import shutil
import subprocess
import sys

import pytest
from checkout import ROOT

TOY = """
import os
from harness import benchmark, budget

print("noise at import")

@benchmark("toy-fast", target=3, peers=["pytest>=1"])
def fast():
    os.system("echo noise from a child")
    return 0.5, 2.0

@benchmark("toy-slow", target=3)
def slow():
    return 1.0, 2.0

@budget("toy-budget", seconds=5, gigabytes=0.001)
def budgeted():
    return 1.0
"""


@pytest.fixture
def run(tmp_path):
    for name in ("run.py", "harness.py"):
        shutil.copy(ROOT / "benchmarks" / name, tmp_path)
    (tmp_path / "toy.py").write_text(TOY)
    (tmp_path / "other.py").write_text("raise ImportError('another study was imported')")
    return lambda *ids: subprocess.run(
        [sys.executable, tmp_path / "run.py", *ids], capture_output=True, text=True
    )


def test_json_is_all_that_stdout_holds(run):
    assert json.loads(run("toy", "--json").stdout) == [
        {"id": "toy-fast", "ours": 0.5, "peer": 2.0, "ratio": 4.0},
        {"id": "toy-slow", "ours": 1.0, "peer": 2.0, "ratio": 2.0},
    ]


def test_the_table_says_which_targets_and_budgets_are_missed(run):
    rows = [line.split() for line in run("toy").stdout.splitlines()[1:]]
    assert {row[0]: row[-1] for row in rows} == {
        "toy-fast": "met",
        "toy-slow": "MISSED",
        "toy-budget": "MISSED",
    }


def test_an_unknown_id_and_a_broken_benchmark_fail(run, tmp_path):
    done = run("toy-fsat")
    assert done.returncode and "toy has: toy-fast, toy-slow" in done.stderr
    (tmp_path / "toy.py").write_text(TOY.replace("return 0.5, 2.0", "assert False, 'logits differ'"))
    done = run("toy-fast", "toy-slow", "--json")
    assert done.returncode and "logits differ" in done.stderr
    assert [row["id"] for row in json.loads(done.stdout)] == ["toy-slow"]


def test_sides_take_turns_and_each_gets_its_own_time(monkeypatch):
    spec = importlib.util.spec_from_file_location("harness", ROOT / "benchmarks" / "harness.py")
    spec.loader.exec_module(harness := importlib.util.module_from_spec(spec))
    spent = []
    monkeypatch.setattr(harness.time, "perf_counter", lambda: sum(spent))
    assert harness.side_by_side(lambda: spent.append(1), lambda: spent.append(5), rounds=2, calls=2) == (1, 5)
    assert spent == [1, 5, 1, 1, 5, 5, 5, 5, 1, 1]
