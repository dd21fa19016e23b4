import base64
import json
import struct
from dataclasses import replace

import nbformat
import pytest
import torch
from checkout import ROOT, S5, Checkout, notebook, study
from nbformat.v4 import new_code_cell, new_output
from tiny import Square

from mechlib.configs import key
from mechlib.files import Damaged, write_tensors
from mechlib.locations import cache_folder
from mechlib.pages import PLOTLY
from mechlib.runs import Store
from tools import shipping, tidy
from tools.browser import chromium
from tools.scoreboard import with_scoreboard
from tools.shipping import ship_checkpoints, ship_runs


@pytest.mark.skipif(not chromium(), reason="needs Chromium")
def test_publishing_writes_what_is_committed_and_changes_nothing_the_second_time(tmp_path):
    checkout = Checkout(tmp_path, {S5: study()})
    done = checkout.python("-m", "tools.publish")
    assert done.returncode == 0, done.stderr
    files = checkout.files()
    text = files[f"notebooks/{S5}.ipynb"].decode()
    published = nbformat.reads(text, 4)
    nbformat.validate(published)
    assert [cell.source for cell in published.cells] == [cell.source for cell in study().cells]
    assert [cell.metadata for cell in published.cells] == [cell.metadata for cell in study().cells]
    assert "papermill" not in text and "jupyter.widget" not in text
    shown = json.dumps(list(tidy.outputs(published)))
    assert "1 shipped" in shown and "will train" not in shown
    (figure,) = [output.data for output in tidy.outputs(published) if PLOTLY in output.data]
    picture = files[f"figures/{S5}/range.png"]
    assert base64.b64decode(figure["image/png"]) == picture and struct.unpack(">II", picture[16:24]) == (
        900,
        420,
    )
    assert json.loads(files[f"data/claims/{S5}.json"])["claims"][0]["value"] == 9
    readme = files["README.md"].decode()
    assert readme.startswith("above\n") and readme.endswith("below\n")
    assert "Squares</a></td><td>1</td><td>0</td>" in readme and "&lt;img" in readme and "<img" not in readme

    for path in (checkout.root / "data" / "runs").rglob("*.*"):
        path.unlink()
    done = checkout.python("-m", "tools.publish", "s5")  # now from the cache, which takes one execution
    assert done.stderr.count("## Measure") == 1 and checkout.files() == files

    claims = checkout.root / "data" / "claims" / f"{S5}.json"
    claims.write_text(claims.read_text().replace("reproduced", "differs"))
    assert with_scoreboard(checkout.root) != readme


def test_the_readme_agrees_with_the_committed_claims():
    assert (ROOT / "README.md").read_text("utf-8") == with_scoreboard(ROOT), "run python -m tools.scoreboard"


def test_what_is_committed_is_within_its_limits():
    assert sum(path.stat().st_size for path in ROOT.glob("data/**/*.*")) <= shipping.DATA_LIMIT
    for path in ROOT.glob("notebooks/*.ipynb"):
        assert path.stat().st_size <= tidy.NOTEBOOK_LIMIT, path.name


def printing(text, stream="stdout"):
    return notebook(
        new_code_cell("", execution_count=1, outputs=[new_output("stream", name=stream, text=text)])
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: printing("UserWarning: x", "stderr"), "wrote to stderr: UserWarning"),
        (lambda: printing(f"read {ROOT}/x.csv"), "path of this machine"),
        (lambda: printing(f"read\n{cache_folder()}"), "path of this machine"),
        (lambda: printing("x" * 2_000_000), r"over the limit of 2 MB. Largest cells: \[1\]"),
    ],
)
def test_an_unfit_notebook_is_refused(content, message):
    tidy.check_notebook("fit", printing("example.org/home/x, ~/.cache/mechlib, and base64: Ab+/tmp/9"))
    with pytest.raises(ValueError, match=message):
        tidy.check_notebook("unfit", content())


@pytest.fixture
def ship(tmp_path):
    def ship(stem, plain=(), with_weights=()):
        store = Store(cache=tmp_path / "cache", shipped=tmp_path / "data" / "runs")
        for xs, weights in ((with_weights, True), (plain, False)):
            for x in xs:
                store.get(Square(x), weights)
        ship_runs(tmp_path / "data", store.cache, stem, store.used)

    return ship


def shipped(tmp_path):
    """Whether each shipped square has weights, as a reader with an empty cache finds them."""
    store = Store(cache=tmp_path / "empty", shipped=tmp_path / "data" / "runs")
    found = {x: bool(store.find(Square(x), weights=True)) for x in range(6) if store.find(Square(x))}
    assert len(list(store.shipped.rglob("*.*"))) == 2 * len(found) + sum(found.values())
    return found


def test_each_report_ships_and_prunes_only_its_own_runs(tmp_path, ship):
    Store(cache=tmp_path / "cache").get(Square(1), weights=True)
    ship("a", plain=[1], with_weights=[2, 3])
    ship("b", plain=[2], with_weights=[3, 4])
    assert shipped(tmp_path) == {1: False, 2: True, 3: True, 4: True}
    ship("a", plain=[3, 5])
    assert shipped(tmp_path) == {2: False, 3: True, 4: True, 5: False}
    ship("a", plain=[5], with_weights=[5])
    assert shipped(tmp_path) == {2: False, 3: True, 4: True, 5: True}


def test_stacked_runs_ship_in_one_archive_unless_their_weights_do(tmp_path, ship):
    cache, archive = Store(cache=tmp_path / "cache"), tmp_path / "data" / "runs" / "square.tar.xz"
    for x in (1, 2, 3):
        run = cache.get(Square(x), weights=True)
        cache.add(replace(run, metrics=run.metrics | {"stacked": True}))
    ship("a", plain=[1, 2, 4], with_weights=[3])
    assert sorted(path.stem for path in archive.parent.glob("*/*.json")) == sorted(
        key(Square(x)).split("/")[1] for x in (3, 4)
    )
    packed = archive.read_bytes()
    ship("b", plain=[5])
    assert archive.read_bytes() == packed
    ship("a", plain=[2], with_weights=[1])
    reader = Store(cache=tmp_path / "empty", shipped=archive.parent)
    run = reader.find(Square(2))
    assert (run.origin, run.metrics["y"], run.arrays["range"].tolist()) == ("shipped", 4, [0, 1, 2])
    assert reader.has(Square(1), weights=True) and not reader.has(Square(2), weights=True)
    assert not reader.has(Square(3))
    archive.write_bytes(archive.read_bytes()[:-40])
    assert reader.get(Square(2)).origin == "computed"
    archive.write_bytes(packed)
    ship("a", plain=[4])
    assert not archive.exists()


def test_a_refusal_leaves_data_as_it_was(tmp_path, ship, monkeypatch):
    ship("a", plain=[1])
    store = Store(cache=tmp_path / "cache")
    store.note(replace(store.get(Square(2)), origin="cached"))
    (store.cache / f"{key(Square(2))}.arrays.safetensors").write_bytes(b"")
    with pytest.raises(Damaged):
        ship_runs(tmp_path / "data", store.cache, "a", store.used)
    with pytest.raises(ValueError, match="failed: lost"):
        ship_runs(tmp_path / "data", store.cache, "a", {"square/0": {"run": "lost", "origin": "failed"}})
    store = Store(cache=store.cache)
    store.get(Square(2, log=str(tmp_path / "log")))
    with pytest.raises(ValueError, match="holds a path of this machine"):
        ship_runs(tmp_path / "data", store.cache, "a", store.used)
    monkeypatch.setattr(shipping, "DATA_LIMIT", 1000)
    with pytest.raises(ValueError, match="over its limit"):
        ship("a", with_weights=[3, 4, 5])
    assert shipped(tmp_path) == {1: False}


@pytest.mark.parametrize("dropped_by", ["its report", "shipping checkpoints again"])
def test_a_checkpoint_ships_until_its_run_has_ended(tmp_path, ship, dropped_by):
    data, cache, name = tmp_path / "data", tmp_path / "cache", f"{key(Square(1))}.checkpoint.safetensors"
    write_tensors(cache / name, {"w": torch.ones(2)})
    with pytest.raises(ValueError, match=f"In the cache: {key(Square(1))}"):
        ship_checkpoints(data, cache, "cube")
    assert ship_checkpoints(data, cache, "square") == [key(Square(1))]
    ship("a", plain=[2])
    assert (data / "runs" / name).read_bytes() == (cache / name).read_bytes()
    Store(cache=cache).get(Square(1))
    if dropped_by == "its report":
        ship("a", plain=[1])
    else:
        ship_checkpoints(data, cache, "square")
    assert not (data / "runs" / name).exists()
