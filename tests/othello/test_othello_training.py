import re
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from mechlib.configs import key
from mechlib.locations import MissingData
from mechlib.optimizers import Recipe
from mechlib.othello import training
from mechlib.othello.games import random_games
from mechlib.othello.model import illegal_rate
from mechlib.othello.sources import PARTS, Championship, Given, Synthetic
from mechlib.othello.training import Checks, Training, next_move_loss, trained_model
from mechlib.runs import Store
from mechlib.training import Job

LEGALITY = Checks(times=1, games=10, probe_steps=0)
TINY = Training(Synthetic(6), layers=1, width=16, heads=2, steps=6, batch=8, warmup=2, checks=LEGALITY)


def test_training_lowers_illegal_moves_and_logs_every_measure(tmp_path):
    checks = Checks(times=2, games=20, probe_games=20, probe_steps=10, cases=10)
    config = replace(TINY, width=32, steps=100, recipe=Recipe("muon", 0.02, 0.1), checks=checks)
    run = Store(cache=tmp_path).get(config, weights=True)
    first, _, last = log = run.metrics["log"]
    assert [(row["step"], row["games"]) for row in log] == [(0, 0), (50, 400), (100, 800)]
    assert last["illegal"] < first["illegal"] - 0.2 and last["no_edit_error"] < first["no_edit_error"]
    assert 0.4 < last["probe_squares"][0] < 1 and last["edit_layers"] == [0]
    again = illegal_rate(trained_model(run), config.source.sample("validation", 20))
    assert again.value == pytest.approx(last["illegal"], abs=0.01)
    assert config.compute(Job(stop_after=5)).metrics["first_losses"] == run.metrics["first_losses"]


def test_each_option_changes_the_run_and_measuring_does_not():
    options = [{}, {"dropout": 0.2}, {"warmup": 0}, {"cooldown": 1}, {"short_first": 0.5}, {"clip": 0.01}]
    options += [{"recipe": Recipe(name, 4e-3, decay)} for name in ("muon", "adamw") for decay in (0, 9)]
    options += [{"layers": 2}, {"mlp_ratio": 1}, {"seed": 1}, {"source": Synthetic(6, skewed=True)}]
    options += [{"source": Given(random_games(20, 6), symmetries)} for symmetries in (True, False)]
    configs = [replace(TINY, **option) for option in options]
    losses = [tuple(config.compute(Job()).metrics["losses"]) for config in configs]
    assert len(set(losses)) == len(set(map(key, configs))) == len(options)
    watched = replace(configs[1], checks=Checks(times=3, games=4, probe_games=4, probe_steps=2, cases=2))
    assert tuple(watched.compute(Job()).metrics["losses"]) == losses[1]


def test_a_stopped_run_resumes_to_the_same_weights(tmp_path):
    config = replace(TINY, dropout=0.1, short_first=0.8)
    job = Job(checkpoint=tmp_path / "state", checkpoint_seconds=0)
    config.compute(replace(job, stop_after=3))
    resumed = config.compute(job)
    assert [row["step"] for row in resumed.metrics["log"]] == [6]
    torch.testing.assert_close(resumed.weights, config.compute(Job()).weights, atol=0, rtol=0)


def test_the_schedule_and_short_prefixes():
    config = replace(TINY, steps=100, warmup=10, cooldown=0.2, short_first=0.5, batch=64)
    assert [config.rate_factor(step) for step in (0, 9, 80, 90, 99)] == [0.1, 1, 1, 0.5, 0.05]
    assert [config.games_at(step).lengths.max() for step in (0, 25, 50)] == [8, 20, 32]
    assert [config.batch_size(step) for step in (0, 25, 50)] == [(283, 8), (104, 20), (64, 32)]


def test_padding_is_no_target():
    model, moves = TINY.untrained(), torch.tensor(random_games(4, 6).cut(9).moves).long()
    expected = -model(moves[:, :8]).log_softmax(-1).gather(2, moves[:, 1:9, None]).mean()
    torch.testing.assert_close(next_move_loss(model, moves), expected)


@pytest.mark.parametrize("size", [6, 8])
def test_skewed_games_lack_the_withheld_opening(size):
    source = Synthetic(size, skewed=True)
    seen, withheld = set(source.batch(200, 0).moves[:, 0]), set(source.withheld(50).moves[:, 0])
    assert (len(seen), len(withheld), len(seen | withheld)) == (3, 1, 4)


@pytest.mark.parametrize("source", [Synthetic(), Given(random_games(50)), Given(random_games(50), False)])
def test_held_out_games_are_never_trained_or_fitted_on(source):
    fit, validation, test = (source.sample(part, 40) for part in PARTS)
    trained = replace(TINY, source=source, batch=400).games_at(0)
    assert len(validation.without(trained).without(fit)) == len(validation) > 0
    assert len(test.without(trained).without(fit).without(validation)) == len(test) > 0
    assert len(set(trained.moves[:, 0])) == (4 if getattr(source, "symmetries", True) else 1)
    assert set(test.moves[:, 0]) <= set(trained.moves[:, 0])


def test_three_games_are_enough_to_run():
    config = replace(
        TINY, source=Given(random_games(3, 6).cut(2 + np.arange(3))), checks=Checks(1, 9, 9, 2, 9)
    )
    assert len(config.compute(Job()).metrics["log"]) == 2


def test_games_enter_the_key_by_content_and_wthor_by_name(tmp_path, monkeypatch):
    games = random_games(10)
    same, other = replace(games[::-1], name="moved"), games[1:]
    keys = [key(Training(Given(given))) for given in (games, same, other)]
    assert keys[0] == keys[1] != keys[2]
    monkeypatch.setenv("MECHLIB_DATA", str(tmp_path))
    assert key(Training(Championship())) != key(Training(Championship(symmetries=False)))
    with pytest.raises(MissingData, match="WTH_1977.wtb"):
        Training(Championship()).compute(Job())


def test_memory_does_not_grow_with_the_number_of_games():
    def peak(steps):
        tracemalloc.start()
        replace(TINY, steps=10**9, batch=64).compute(Job(stop_after=steps))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(2)  # whatever is compiled or imported once
    assert peak(100) < peak(10) + 100_000  # 90 more batches of moves alone would be 184 kB


@pytest.mark.parametrize("fast", [False, True])
def test_bfloat16_is_used_only_where_the_hardware_has_it(monkeypatch, fast):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: fast)
    model, seen = TINY.untrained(), []
    model.unembed.register_forward_hook(lambda _module, _inputs, logits: seen.append(logits.dtype))
    assert TINY.loss(model, 0).dtype == torch.float32
    assert seen == [torch.bfloat16 if fast else torch.float32] and not training.fast_bfloat16("mps")


@pytest.mark.parametrize(
    "bad", [{"steps": 1e4}, {"layers": 0}, {"dropout": 1}, {"cooldown": 2}, {"heads": 3}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        replace(TINY, **bad)


def test_the_manuals_example_runs_without_the_notebook_libraries(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "othello.md").read_text(encoding="utf-8")
    script = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    script += (
        "\nimport sys; assert not {'transformer_lens', 'plotly', 'papermill', 'pydantic'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "games.txt, game 3, move 3: a1 is illegal" in done.stdout
