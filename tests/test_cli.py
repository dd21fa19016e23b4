import json
import subprocess
import sys
import zipfile

import nbformat
import pytest
from checkout import NGRAM, ROOT, S5, Checkout, notebook, study
from nbformat.v4 import new_code_cell
from notebooks import execute as execute_spliced
from tiny import Square

from mechlib import cli, studies
from mechlib.execution import NotebookFailed, execute
from mechlib.runs import Store


def light(body):
    parameters = new_code_cell('out_dir = "results"\ncorpus = None', metadata={"tags": ["parameters"]})
    return notebook(parameters, body, "print('not reached')")


@pytest.fixture(scope="module")
def two_studies(tmp_path_factory):
    """One study ends and one fails, in the user's folder, where "python3" is another kernel."""
    folder = tmp_path_factory.mktemp("cli")
    checkout = Checkout(folder, {S5: study(), NGRAM: light("raise ValueError(f'cannot read\\n{corpus}')")})
    home = folder / "my folder"
    (kernel := home / "jupyter" / "kernels" / "python3").mkdir(parents=True)
    (kernel / "kernel.json").write_text('{"argv": ["false"], "display_name": "other", "language": "python"}')
    (home / "my table.csv").write_text("a,b")
    before = checkout.files()
    arguments = ["ngram", "-p", "steps", "4.0", "S5", "-p", "table", "my table.csv", "-p", "corpus", "x.txt"]
    environment = {"JUPYTER_PATH": str(home / "jupyter"), "MECHLIB_PROGRESS": "1"}
    done = checkout.python("-m", "mechlib", "run", *arguments, "--out", "out {1}", cwd=home, **environment)
    assert checkout.files() == before
    return done, home / "out {1}"


def test_parameters_reach_the_studies_that_have_them(two_studies):
    done, out = two_studies
    claims = json.loads((out / "claims" / f"{S5}.json").read_text())
    assert claims["inputs"] == {"table": "a,b"}
    assert [(claim["value"], claim["verdict"]) for claim in claims["claims"]] == [(16, "reproduced")]
    assert "s5: 1 reproduced" in done.stdout


def test_a_failure_is_one_line_and_keeps_the_notebook_so_far(two_studies):
    done, out = two_studies
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == "mechlib: ngram failed: ValueError: cannot read x.txt"
    assert "Traceback" not in done.stderr
    cells = [cell for cell in nbformat.read(out / f"{NGRAM}.ipynb", 4).cells if cell.cell_type == "code"]
    assert [[output.output_type for output in cell.outputs] for cell in cells[-2:]] == [["error"], []]
    assert "stopped before its end" in (out / "index.html").read_text()


def test_announcements_and_bars_go_to_the_terminal_in_order(two_studies):
    done, out = two_studies
    places = [done.stderr.index(text) for text in ("## Measure", "This will train one model.", "squaring:")]
    assert places == sorted(places)
    assert "squaring:" not in (out / f"{S5}.ipynb").read_text()


@pytest.fixture
def only_s5(tmp_path, monkeypatch):
    nbformat.write(study(), tmp_path / f"{S5}.ipynb")
    monkeypatch.setattr(studies, "bundled", lambda _: tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-p stpes 3", "unknown parameter 'stpes' for s5. Did you mean 'steps'?"),
        ("-p out_dir x", "set out_dir with --out"),
        ("otello", "unknown study 'otello'. Did you mean 'othello'?"),
        ("s5 othello", "the study othello has no notebook"),
        ("--out .", "would overwrite the notebook"),
        (f"--out {S5}.ipynb", "File exists"),
    ],
)
def test_a_bad_command_is_refused_before_anything_runs(only_s5, capsys, arguments, message):
    assert cli.main(["run", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in only_s5.iterdir()] == [f"{S5}.ipynb"]


@pytest.mark.parametrize("text", ["7", "-1", "1e4", "0.5", "True", "false", "None", "[1,2]", "A5", "007", ""])
def test_values_are_typed_as_papermill_types_them(text):
    from papermill.cli import _resolve_type

    assert repr(cli._typed(text)) == repr(_resolve_type(text))


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "mechlib", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "mechlib run" in done.stdout and "mechlib.cli" in imported
    assert not imported & {"torch", "numpy", "papermill", "plotly", "nbformat", "pydantic"}


def test_a_dead_kernel_is_named_and_leaves_no_older_verdicts(tmp_path):
    nbformat.write(light("import os; os._exit(1)"), tmp_path / "dies.ipynb")
    (stale := tmp_path / "out" / "claims" / "dies.json").parent.mkdir(parents=True)
    stale.write_text("{}")
    with pytest.raises(NotebookFailed, match="the kernel died"):
        execute(tmp_path / "dies.ipynb", tmp_path / "out", {})
    assert (tmp_path / "out" / "dies.ipynb").exists() and not stale.exists()


def test_splicing_needs_the_tag(only_s5):
    with pytest.raises(ValueError, match="is tagged absent"):
        execute_spliced(S5, only_s5 / "out", after={"run": "", "absent": ""}, folder=only_s5)


def test_a_wheel_runs_from_its_shipped_runs_and_writes_nothing_into_itself(tmp_path):
    checkout = Checkout(tmp_path, {S5: study()})
    Store(cache=checkout.root / "data" / "runs").get(Square(3), weights=True)
    assert checkout.python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path).returncode == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"mechlib"}
    checkout.root = tmp_path / "site"
    before = checkout.files()
    done = checkout.python("-m", "mechlib", "run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    used = json.loads((tmp_path / "results" / "runs" / f"{S5}.json").read_text())
    assert [run["origin"] for run in used.values()] == ["shipped"]
    assert (tmp_path / "results" / "index.html").exists() and checkout.files() == before


def test_an_editable_install_copies_no_notebooks(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    with zipfile.ZipFile(
        next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["editable"]))
    ) as wheel:
        (pointer,) = [name for name in wheel.namelist() if ".dist-info/" not in name]
        assert wheel.read(pointer).decode().strip() == str(ROOT)
