import json
import shutil
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import Copying, Square, computed, get_and_report, start, wait_until

from mechlib import files
from mechlib.configs import Result, added, describe, key
from mechlib.files import read_record, read_tensors, write_record, write_tensors
from mechlib.locations import MissingData, public_data
from mechlib.runs import Store

FORMAT_1 = Path(__file__).parent / "fixtures" / "format1"


@pytest.fixture
def store(tmp_path):
    return lambda **options: Store(cache=tmp_path / "cache", shipped=tmp_path / "shipped", **options)


def test_a_run_is_computed_once_and_shipped_runs_come_first(tmp_path, store):
    config = Square(3, str(tmp_path / "log"))
    runs = [store().get(config), store().get(config)]
    shutil.copytree(tmp_path / "cache", tmp_path / "shipped")
    runs.append(store(device="cuda").get(config))  # the device is no part of the key
    assert [run.origin for run in runs] == ["computed", "cached", "shipped"]
    assert all(run.metrics == {"y": 9} and run.arrays["range"].tolist() == [0, 1, 2, 3] for run in runs)
    assert len(computed(tmp_path / "log")) == 1
    assert runs[2].about["versions"]["torch"].startswith(torch.__version__.split("+")[0])


def test_weights_are_stored_only_once_asked_for(tmp_path, store):
    first = store()
    assert not first.get(Square(3)).weights and not any(tmp_path.rglob("*.weights.*"))
    assert first.missing([Square(3)], weights=True) == [Square(3)] and first.missing([Square(3)]) == []
    assert first.get(Square(3), weights=True).weights["w"].tolist() == [1.5] * 3
    first.get(Square(3))
    assert [(run["origin"], run["weights"]) for run in first.used.values()] == [("computed", True)]
    store(retrain=True).get(Square(3))
    assert store().find(Square(3), weights=True)


def test_retrain_computes_once_a_store_and_never_writes_the_shipped_runs(tmp_path, store):
    config = Square(3, str(tmp_path / "log"))
    Store(cache=tmp_path / "shipped").get(config)
    before = {path: path.read_bytes() for path in (tmp_path / "shipped").rglob("*.*")}
    fresh = store(retrain=True)
    assert [run.origin for run in fresh.available([config, Square(4)])] == ["shipped"]
    assert [fresh.get(config).origin, fresh.get(config).origin] == ["computed", "cached"]
    assert len(computed(tmp_path / "log")) == 2
    assert before == {path: path.read_bytes() for path in (tmp_path / "shipped").rglob("*.*")}


@dataclass(frozen=True)
class FromPublicData:
    kind: ClassVar[str] = "public"

    def compute(self, job):
        return Result({"text": public_data("set.txt", "its publisher").read_text()})


def test_without_the_data_retrain_keeps_the_stored_run_and_says_so(tmp_path, store, monkeypatch, capsys):
    monkeypatch.setenv("MECHLIB_DATA", str(tmp_path))
    with pytest.raises(MissingData, match="set.txt is not in .* its publisher"):
        store().get(FromPublicData())
    (tmp_path / "set.txt").write_text("abc")
    Store(cache=tmp_path / "shipped").get(FromPublicData())
    (tmp_path / "set.txt").unlink()
    run = store(retrain=True).get(FromPublicData())
    assert (run.origin, run.metrics) == ("shipped", {"text": "abc"})
    assert "keeping the stored run" in capsys.readouterr().err


def test_two_processes_on_one_cache_compute_once(tmp_path, store):
    config = Square(3, str(tmp_path / "log"), gate=str(tmp_path / "gate"))
    processes = [start(get_and_report, store(), config, tmp_path / "asked") for _ in range(2)]
    wait_until(lambda: len(computed(tmp_path / "asked")) == 2 and computed(tmp_path / "log"))
    processes[0].join(0.3)  # time for the second to start computing too, if nothing held it back
    (tmp_path / "gate").touch()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0] and len(computed(tmp_path / "log")) == 1


DAMAGE = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[:-9],
    "one value changed": lambda content: (
        content.replace(b'"y":9', b'"y":8') if b'"y":9' in content else content[:-1] + b"\x01"
    ),
    "other JSON": lambda content: b"[1, 2]",
    "not text": lambda content: b"\xff\x00" * 40,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["json", "arrays.safetensors", "weights.safetensors"])
def test_a_damaged_file_is_named_once_and_recomputed(tmp_path, store, capsys, suffix, damage):
    store().get(Square(3), weights=True)
    path = tmp_path / "cache" / f"{key(Square(3))}.{suffix}"
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    run = store().get(Square(3), weights=True)
    assert (run.origin, run.metrics, run.weights["w"].tolist()) == ("computed", {"y": 9}, [1.5] * 3)
    assert capsys.readouterr().err.count(f"{path} is damaged") == 1
    assert store().get(Square(3), weights=True).origin == "cached"


@pytest.mark.parametrize("replacement", [None, {"range": torch.arange(2)}])
def test_tensors_that_are_missing_or_another_runs_count_as_damage(tmp_path, store, replacement):
    store().get(Square(3))
    (path := tmp_path / "cache" / f"{key(Square(3))}.arrays.safetensors").unlink()
    if replacement:
        write_tensors(path, replacement)
    assert store().get(Square(3)).origin == "computed"


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("no space")

    write_record(tmp_path / "a.json", {"x": 1})
    monkeypatch.setattr(files.os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        write_record(tmp_path / "a.json", {"x": 2})
    assert [read_record(path)["x"] for path in tmp_path.iterdir()] == [1]


GRID = torch.arange(12.0).view(3, 4)


@pytest.mark.parametrize(
    "tensors",
    [
        {"scalar": torch.tensor(1.5), "flags": GRID > 4, "half": GRID.half(), "brain": GRID.bfloat16()},
        {"transposed": GRID.T, "learnt": GRID.clone().requires_grad_()},
        {"tied": GRID, "twin": GRID, "row": GRID[1]},
        {"one of a column": GRID[:1, 2], "repeated": torch.ones(()).expand(1)},
        {"none": torch.empty(0, 3), "none of a column": GRID[:0, 1]},
    ],
    ids=lambda tensors: next(iter(tensors)),
)
def test_tensors_of_any_layout_come_back_equal(tmp_path, tensors):
    write_tensors(tmp_path / "t", tensors)
    torch.testing.assert_close(read_tensors(tmp_path / "t"), tensors, rtol=0, atol=0)
    assert files.tensor_digest(read_tensors(tmp_path / "t")) == files.tensor_digest(tensors)


@given(st.dictionaries(st.text(), st.one_of(st.none(), st.text(), st.lists(st.floats() | st.integers()))))
def test_metrics_come_back_equal(tmp_path_factory, metrics):
    path = tmp_path_factory.getbasetemp() / "record.json"
    write_record(path, {"metrics": metrics})
    assert json.dumps(read_record(path)["metrics"]) == json.dumps(metrics)


def test_format_1_always_opens(tmp_path):
    """The fixture is never regenerated: it also pins the keys."""
    store = Store(cache=tmp_path, shipped=FORMAT_1)
    run = store.get(Square(3), weights=True)
    assert (run.origin, run.metrics, run.weights["w"].tolist()) == ("shipped", {"y": 9}, [1.5] * 3)
    assert store.get(Copying("adamw")).metrics["trained"] == list(range(7, 12))  # from a shipped checkpoint
    assert Store(True, cache=tmp_path, shipped=FORMAT_1).get(Copying("adamw")).metrics["trained"][0] == 0


def test_a_newer_format_is_refused_and_not_overwritten(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT", files.FORMAT + 1)
        store().get(Square(3))
    with pytest.raises(ValueError, match="from a newer mechlib"):
        store().get(Square(3))


def config(*fields, **values):
    return make_dataclass("Config", [("size", int, 1), *fields], namespace={"kind": "k"}, frozen=True)(
        **values
    )


def test_a_new_option_keeps_old_runs_and_a_changed_default_does_not_serve_them():
    old = key(config())
    assert key(config(("dropout", float, added(0.0)))) == old
    assert key(config(("dropout", float, added(0.0)), dropout=0.1)) != old
    assert key(config(("dropout", float, added(0.0, default=0.1)))) != old
    assert key(config(("dropout", float, added(0.0, default=0.1)), dropout=0)) == old
    assert key(config(("rate", float, 0.1))) != key(config(("rate", float, 0.2)))


@given(st.lists(st.integers(-9, 9) | st.text(max_size=2) | st.none(), min_size=2, max_size=2))
def test_keys_are_equal_just_when_the_values_are(pair):
    a, b = pair
    assert (key(config(size=a)) == key(config(size=b))) == (a == b)
    assert key(config(size=(a, 2.0))) == key(config(size=[a, 2]))


def test_an_input_enters_the_key_by_content_and_a_path_cannot():
    Input = make_dataclass("Input", ["name", "fingerprint"])
    first, renamed, edited = (config(size=Input(*pair)) for pair in ("a1", "b1", "a2"))
    assert key(first) == key(renamed) != key(edited) and describe(renamed)["size"]["name"] == "b"
    with pytest.raises(TypeError, match="a file needs a fingerprint"):
        key(config(size=Path("games.pgn")))
