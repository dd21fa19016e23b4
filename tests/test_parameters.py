import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import nbformat
import pytest
from checkout import CHECK, S5, Checkout, notebook, study
from hypothesis import given
from hypothesis import strategies as st
from papermill.cli import _resolve_type
from papermill.translators import PythonTranslator

from mechlib.parameters import Common, Count, Fraction, ParameterError, Positive, as_json, check


@dataclass(frozen=True)
class Parameters(Common):
    steps: Count
    rate: Positive
    share: Fraction
    layers: tuple[int, ...]
    optimizers: tuple[Literal["adamw", "muon"], ...]
    group: str
    games: Path | None


DEFAULTS = {
    "preset": "laptop",
    "seed": 0,
    "device": "cpu",
    "out_dir": "results",
    "retrain": False,
    "full": False,
}
DEFAULTS |= {"steps": None, "rate": 0.1, "share": 0.5, "layers": [0], "optimizers": ["adamw"], "group": "S5"}
PRESETS = {"smoke": {"steps": 1}, "laptop": {"steps": 100}, "paper": {"steps": 10_000}}


def typed(**texts):
    """The parameters after `-p NAME TEXT`, through the cell that papermill writes."""
    source = PythonTranslator.codify({name: _resolve_type(text) for name, text in texts.items()})
    namespace = DEFAULTS | {"games": None, "In": ["", source]}
    exec(source, namespace)
    return check(Parameters, namespace, PRESETS)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("steps", "1e4", 10_000),
        ("steps", "None", 100),
        ("rate", "1", 1.0),
        ("retrain", "false", False),
        ("retrain", "true", True),
        ("full", "True", True),
        ("layers", "[1,2]", (1, 2)),
        ("layers", "1, -2", (1, -2)),
        ("layers", "3", (3,)),
        ("layers", "[]", ()),
        ("optimizers", "['muon', \"adamw\"]", ("muon", "adamw")),
        ("group", "SL(2,5)", "SL(2,5)"),
        ("group", "60", "60"),
        ("games", "2024", Path("2024")),
        ("games", "对局, final.pgn", Path("对局, final.pgn")),
    ],
)
def test_values_as_papermill_passes_them(name, text, value):
    found = getattr(typed(**{name: text}), name)
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("stpes", "3", "unknown parameter 'stpes'. Did you mean 'steps'?"),
        ("Seed", "3", "Did you mean 'seed'?"),
        ("preset", "Smok", "Did you mean 'smoke'?"),
        ("optimizers", "[adamw, moun]", "Did you mean 'muon'?"),
        ("steps", "0", "greater than 0"),
        ("steps", "2.5", "fractional part"),
        ("steps", "True", "truth value"),
        ("rate", "nan", "bad value for rate"),
        ("rate", "inf", "bad value for rate"),
        ("share", "40", "less than 1"),
        ("seed", "-1", "bad value for seed"),
        ("retrain", "maybe", "bad value for retrain"),
        ("layers", "[1,x]", "bad value for layers"),
        ("device", "gpu", "bad value for device"),
    ],
)
def test_a_bad_parameter_is_named(name, text, message):
    with pytest.raises(ParameterError) as error:
        typed(**{name: text})
    assert message in str(error.value) and "\n" not in str(error.value)


@given(st.lists(st.integers(-99, 99)))
def test_a_list_survives_being_typed(layers):
    assert typed(layers=str(layers)).layers == tuple(layers)


def test_a_preset_fills_only_what_is_none():
    assert [typed(preset="paper").steps, typed(preset="paper", steps="7").steps] == [10_000, 7]
    recorded = as_json(typed(games="a.pgn"))
    assert (recorded["games"], recorded["layers"]) == ("a.pgn", [0]) and "out_dir" not in recorded


def test_under_plain_papermill_a_misspelt_name_stops_the_run_and_cells_rerun_freely(tmp_path):
    cells = study().cells[1:4]
    rerun = notebook(*cells, "scratch = 1\nsteps = 5", CHECK, "report.finish({})")
    checkout = Checkout(tmp_path, {S5: rerun})
    command = ["-m", "papermill", checkout.root / "notebooks" / f"{S5}.ipynb", "out.ipynb", "-p"]
    failed = checkout.python(*command, "sede", "1", cwd=tmp_path)
    assert failed.returncode and "unknown parameter 'sede'. Did you mean 'seed'?" in failed.stderr
    assert nbformat.read(tmp_path / "out.ipynb", 4).cells[-1].execution_count is None
    assert checkout.python(*command, "seed", "1e2", cwd=tmp_path).returncode == 0
    recorded = json.loads((tmp_path / "results" / "claims" / f"{S5}.json").read_text())["parameters"]
    assert (recorded["seed"], recorded["steps"]) == (100, 5)
