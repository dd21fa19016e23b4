import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from small_experiment import RECIPES, SMALL

from mechlib.configs import key
from mechlib.groups import Experiment, Switch, classify, load_group
from mechlib.groups.census import census_table, collect, crossing, paired_p_value, proportions, shares_table
from mechlib.groups.experiment import DRAWS
from mechlib.locations import bundled
from mechlib.optimizers import Recipe
from mechlib.runs import Store
from mechlib.training import Job


def test_optimizers_are_paired_by_weights_split_and_batches():
    first = {replace(SMALL, recipe=r).compute(Job(stop_after=1)).metrics["first_losses"][0] for r in RECIPES}
    assert len(first) == 1
    assert replace(SMALL, seed=1).compute(Job(stop_after=1)).metrics["first_losses"][0] not in first


@pytest.mark.parametrize("redraw", DRAWS)
def test_a_redraw_changes_one_part_of_the_seed_and_keeps_the_others(redraw):
    def draws(experiment):
        task = experiment.task()
        return experiment.initial_model().embed.weight, task.test.columns, task.shuffle(0)

    same = map(torch.equal, draws(SMALL), draws(replace(SMALL, redraw=redraw)))
    assert list(same) == [draw != redraw for draw in ("weights", "split", "batches")]


def test_redrawn_batches_bring_other_dropout_masks(monkeypatch):
    monkeypatch.setattr("mechlib.groups.task.Task.shuffle", lambda task, _: torch.arange(len(task.train)))

    def first_loss(**changes):
        return replace(SMALL, **changes).compute(Job(stop_after=1)).metrics["first_losses"]

    assert first_loss(redraw="batches") != first_loss()
    assert first_loss(redraw="batches", dropout=0.0) == first_loss(dropout=0.0)


def test_a_misspelt_redraw_is_refused():
    with pytest.raises(ValueError, match="weights, split, batches, not 'weight'"):
        replace(SMALL, redraw="weight")


def test_a_switch_follows_the_first_optimizer_and_then_leaves_it():
    plain, switched = (
        e.compute(Job()).arrays["train_loss"] for e in (SMALL, replace(SMALL, switch=Switch(16, RECIPES[3])))
    )
    assert torch.equal(plain[:3], switched[:3]) and plain[3] != switched[3]


def test_training_stops_only_after_staying_mature():
    def settled(accuracies, **changes):
        log = [{"step": 200 * i, "test_accuracy": accuracy} for i, accuracy in enumerate(accuracies)]
        return replace(SMALL, **{"settle": 400} | changes).settled(log)

    assert settled([0, 1, 1, 1])
    assert not settled([0, 0, 1, 1]) and not settled([0, 1, 1, 0.99, 1])
    assert not settled([0, 1, 1, 1], settle=None)
    assert not settled([0, 1, 1, 1], switch=Switch(400, RECIPES[1]))


def test_a_diverged_run_is_an_immature_row(tmp_path):
    run = Store(cache=tmp_path).get(replace(SMALL, recipe=Recipe("sgd", 1e12, 1.0), every=1))
    table = census_table([run])
    assert run.metrics["diverged"] and table.circuit.tolist() == ["immature"]
    assert shares_table(table).shape == (1, 0)


@pytest.mark.parametrize("name", ["C2", "C7", "Q8"])
def test_tiny_groups_are_measured_without_failing(name):
    experiment = replace(SMALL, group=load_group(name), steps=2)
    assert not classify(experiment.compute(Job()).metrics, experiment.group).mature


def shipped_recipes():
    """One shipped run for each combination of settings."""
    found = {}
    for path in sorted(bundled("data/runs/group").glob("*.json")):
        record = json.loads(path.read_bytes())
        if record["metrics"]["first_losses"] and "stacked" not in record["metrics"]:
            found.setdefault(
                json.dumps(record["config"] | {"seed": 0, "switch": 0}), pytest.param(record, id=path.stem)
            )
    return list(found.values())


@pytest.mark.parametrize("record", shipped_recipes())
def test_shipped_runs_replay_their_first_losses(record, monkeypatch, request):
    config, stored = record["config"], record["metrics"]["first_losses"]
    group = load_group(config["group"]["name"])
    assert group.fingerprint == config["group"]["fingerprint"]
    switch = config["switch"] and Switch(config["switch"]["step"], Recipe(**config["switch"]["recipe"]))
    experiment = Experiment(
        **config | {"group": group, "recipe": Recipe(**config["recipe"]), "switch": switch}
    )
    assert key(experiment) == f"group/{request.node.callspec.id}"
    monkeypatch.setattr("mechlib.groups.experiment.measure_circuit", lambda *_: {})
    assert experiment.compute(Job(stop_after=len(stored))).metrics["first_losses"] == pytest.approx(
        stored, abs=2e-5
    )


def test_crossing_interpolates():
    curve = pd.Series([0.0, 0.2, 0.8, 0.4, 1.0], index=[0, 100, 200, 300, 400])
    assert crossing(curve, 0.5) == pytest.approx(150)
    assert crossing(curve, 0) == 0 and np.isnan(crossing(curve, 2))


def p_value(outcomes):
    seeds, arms = (pd.Series(axis.ravel()) for axis in np.indices(outcomes.shape))
    features = pd.DataFrame({"x": outcomes.ravel()}).dropna().sample(frac=1, random_state=0)
    return paired_p_value(features, seeds[features.index], arms[features.index])


def test_the_permutation_test_matches_scipy_on_complete_seeds():
    outcomes = np.random.default_rng(0).normal(size=(10, 2)) + [0, 0.8]
    exact = stats.permutation_test(outcomes.T, lambda x, y: np.mean(x - y), permutation_type="samples")
    assert p_value(outcomes) == pytest.approx(exact.pvalue, abs=0.015)
    assert p_value(np.vstack([outcomes, [[99, np.nan]]])) == p_value(outcomes)


def test_what_a_seed_decides_is_no_effect_of_the_arm():
    assert p_value(np.repeat(np.arange(10.0)[:, None], 4, axis=1)) == 1


def test_three_of_three_has_the_interval_from_044():
    (row,) = proportions(pd.DataFrame({"arm": ["x"] * 3, "is": ["φ"] * 3})).itertuples()
    assert (row.rate, row.low, row.high) == pytest.approx((1, 0.4385, 1), abs=1e-4)


def test_more_seeds_train_only_the_missing_ones_and_a_failure_is_a_row(tmp_path):
    plan = [replace(SMALL, seed=seed, steps=2) for seed in range(3)]
    collect(Store(cache=tmp_path), plan[:2], workers=1)
    runs = collect(Store(cache=tmp_path), [*plan, replace(SMALL, heads=3)], workers=1)
    assert [run.origin for run in runs] == ["cached", "cached", "computed", "failed"]
    assert len(census_table(runs)) == 4
