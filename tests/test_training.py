import signal
import subprocess
import sys

import pytest
import torch
from checkout import ROOT
from tiny import Copying, get_and_die, start

from mechlib.configs import key
from mechlib.runs import Store
from mechlib.training import Job, derive_seed, seeded, train, warm_up


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "adam", "sgd"])
def test_a_killed_run_resumes_to_the_same_weights(tmp_path, optimizer):
    config, store = Copying(optimizer), Store(cache=tmp_path)
    for step in (3, 7):  # a step with a measurement, and one without
        process = start(get_and_die, store, config, step)
        process.join()
        assert process.exitcode == -signal.SIGKILL
    resumed, unbroken = store.get(config, weights=True), config.compute(Job())
    assert resumed.metrics["trained"] == list(range(7, 12)) and not any(tmp_path.rglob("*.checkpoint.*"))
    torch.testing.assert_close(resumed.weights, dict(unbroken.weights), rtol=0, atol=0)
    assert all(resumed.metrics[name] == unbroken.metrics[name] for name in ("losses", "log"))


def test_a_damaged_checkpoint_is_named_and_training_starts_again(tmp_path, capsys):
    config = Copying("adamw")
    path = tmp_path / f"{key(config)}.checkpoint.safetensors"
    expected = config.compute(Job(checkpoint=path)).metrics["losses"]
    path.write_bytes(path.read_bytes()[:-100])
    run = Store(cache=tmp_path).get(config)
    assert run.metrics["trained"][0] == 0 and run.metrics["losses"] == expected
    assert f"{path} is damaged" in capsys.readouterr().err


def test_stopping_early_replays_the_first_losses():
    first = Copying("muon").compute(Job()).metrics["first_losses"]
    assert Copying("muon").compute(Job(stop_after=len(first))).metrics["losses"] == first


def descend(rate=0.25, schedule=lambda step: 1.0, stack=1, **options):
    """Gradient descent on w² from w = 1, where each step multiplies w by 1 - 2 × rate."""
    model = torch.nn.ParameterDict({"w": torch.ones(stack)})
    optimizers = [(torch.optim.SGD(model.parameters(), lr=rate), schedule)]
    options = {"steps": 5, "measure": lambda _: {"w": model["w"][0].item(), "mode": model.training}} | options
    return model, train(
        model, optimizers, lambda _: model["w"].square().squeeze(), seed=0, job=Job(), **options
    )


def test_the_loop_is_gradient_descent_measured_on_time():
    model, history = descend(every=2)
    assert history.losses == [0.25**step for step in range(5)] and not model.training
    assert history.log == [{"step": step, "w": 0.5**step, "mode": False} for step in (0, 2, 4, 5)]
    assert descend(stack=2)[1].losses[1] == [0.25, 0.25]


def test_a_schedule_scales_the_base_rate_and_rests_at_zero():
    schedule = warm_up(2, start=1, end=4)
    assert [schedule(step) for step in range(5)] == [0, 0.5, 1, 1, 0]
    assert descend(schedule=schedule)[0]["w"].item() == 0.75 * 0.5 * 0.5


def test_done_and_divergence_end_a_run():
    _, history = descend(every=1, done=lambda history: history.log[-1]["w"] < 0.3)
    assert len(history.losses) == 2 and not history.diverged
    model, history = descend(rate=1e10, steps=50)
    assert history.diverged and len(history.losses) == 2 and model["w"].isfinite()


def test_training_neither_reads_nor_moves_the_callers_generator():
    losses = []
    for seed in (1, 2):
        with seeded(seed):
            before = torch.get_rng_state()
            losses.append(Copying("sgd").compute(Job(stop_after=2)).metrics["losses"])
            assert torch.equal(torch.get_rng_state(), before)
    assert losses[0] == losses[1]
    assert len({derive_seed(*parts) for parts in [(1, 23), (12, 3), (123,), ("123",)]}) == 4


BARE = """
import importlib, sys, tempfile
from pathlib import Path

sys.modules.update(dict.fromkeys(["transformer_lens", "plotly", "papermill", "pydantic"]))  # as if absent
from tiny import Copying
from mechlib import probes, sites, stats
from mechlib.runs import Store
from mechlib.sweeps import sweep

for name in sys.argv[1:]:
    importlib.import_module(name)
with tempfile.TemporaryDirectory() as cache:
    print(sweep(Store(cache=Path(cache)), [Copying("muon")])[0].origin)
"""


def test_training_and_every_studys_runs_need_no_notebook_library():
    defining = [path for path in ROOT.glob("mechlib/*/*.py") if "def compute(" in path.read_text("utf-8")]
    modules = [f"mechlib.{path.parent.name}.{path.stem}" for path in defining]
    command = [sys.executable, "-c", BARE, *modules]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.stdout == "computed\n", done.stderr
