"""A stack of models against the same models trained alone."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from small_experiment import RECIPES, SMALL

from mechlib.groups import Experiment
from mechlib.groups.stack import _losses, fill, train_stack
from mechlib.runs import Store
from mechlib.stacking import Stack
from mechlib.training import Job


def assert_same_weights(first, second):
    """Softmax ignores the keys' bias, so its gradient is rounding error, which Adam blows up."""
    for name in first.keys() - {"blocks.0.attn.k.bias", "blocks.1.attn.k.bias"}:
        torch.testing.assert_close(first[name], second[name], rtol=2e-3, atol=1e-4, msg=name)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.optimizer)
def test_each_member_of_a_stack_follows_its_solo_run(recipe):
    members = [replace(SMALL, recipe=recipe, seed=seed, dropout=0.0, clip=0.5) for seed in (4, 7)]
    for member, stacked in zip(members, train_stack(members, Job()), strict=True):
        solo = member.compute(Job())
        assert stacked.metrics["first_losses"] == pytest.approx(solo.metrics["first_losses"], abs=1e-5)
        torch.testing.assert_close(stacked.arrays, solo.arrays, rtol=0, atol=2e-3)
        assert_same_weights(stacked.weights, solo.weights)


@pytest.fixture
def staggered(monkeypatch):
    """Four members that settle at steps 16, 8, never and 24, so the stack goes from 4 to 3 to 2."""
    members = [replace(SMALL, recipe=RECIPES[1], seed=seed, dropout=0.0, steps=32) for seed in range(4)]
    marks = torch.stack([m.compute(Job(stop_after=1)).arrays["test_loss"][0] for m in members])

    def settled(_, log):
        return log[-1]["step"] == [16, 8, None, 24][(marks - log[0]["test_loss"]).abs().argmin()]

    monkeypatch.setattr(Experiment, "settled", settled)
    return members


def test_members_leave_at_their_own_steps_and_the_rest_train_on(staggered):
    results = train_stack(staggered, Job())
    assert [result.metrics["steps"] for result in results] == [16, 8, 32, 24]
    for member, result in zip(staggered, results, strict=True):
        assert_same_weights(result.weights, member.compute(Job()).weights)


def test_a_stack_that_has_shrunk_resumes_exactly(staggered, tmp_path):
    job = Job(checkpoint=tmp_path / "stack", checkpoint_seconds=0)
    train_stack(staggered, replace(job, stop_after=20))
    for resumed, whole in zip(train_stack(staggered, job), train_stack(staggered, Job()), strict=True):
        torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
        torch.testing.assert_close(resumed.arrays, whole.arrays, rtol=0, atol=0)


def test_one_trace_serves_every_size_of_stack(monkeypatch):
    graphs = []
    backend = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    monkeypatch.setattr(torch, "compile", backend)
    members = [replace(SMALL, seed=seed, dropout=0.0) for seed in range(5)]
    stack = Stack([member.initial_model() for member in members])
    losses = stack.joined(_losses, compiled=True)
    alone = [member.compute(Job(stop_after=1)).metrics["first_losses"][0] for member in members]
    for size in (5, 3, 2):
        stack.keep(range(size))
        batches = torch.stack([member.task().batch(0, 8).columns for member in members[:size]])
        assert losses(batches).tolist() == pytest.approx(alone[:size], abs=1e-5)
    assert len(graphs) == 1


def test_a_member_that_diverges_spoils_no_other(monkeypatch):
    members, initial = [replace(SMALL, seed=seed, dropout=0.0) for seed in range(2)], Experiment.initial_model

    def spoilt(experiment):
        model = initial(experiment)
        model.embed.weight.data *= torch.nan if experiment.seed else 1
        return model

    monkeypatch.setattr(Experiment, "initial_model", spoilt)
    sound, diverged = train_stack(members, Job())
    assert diverged.metrics["diverged"] and not sound.metrics["diverged"]
    assert_same_weights(sound.weights, members[0].compute(Job()).weights)


def test_fill_stacks_only_what_is_missing_and_works_with_dropout(tmp_path):
    store, plan = (
        Store(cache=tmp_path),
        [replace(SMALL, recipe=r, seed=s) for r in RECIPES[:2] for s in range(2)],
    )
    store.get(plan[0])
    fill(store, plan, workers=1)
    assert ["stacked" in run.metrics for run in Store(cache=tmp_path).available(plan)] == [
        False,
        True,
        True,
        True,
    ]
    with pytest.raises(ValueError, match="only in their seeds"):
        train_stack(plan, Job())
