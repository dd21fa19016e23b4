"""A GPU against the CPU."""

from dataclasses import replace

import pytest
import torch
from small_experiment import RECIPES

from mechlib.groups import Experiment, load_group
from mechlib.groups.stack import train_stack
from mechlib.training import Job
from mechlib.transformer import Dropout

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SHORT = Experiment(load_group("S5"), RECIPES[0], dropout=0.0, steps=60, every=20)


def assert_follows(result, solo):
    assert result.metrics["first_losses"] == pytest.approx(solo.metrics["first_losses"], abs=1e-3)
    for name, tolerance in {"train_loss": 2e-3, "test_loss": 2e-3, "shares": 5e-3, "readout": 5e-3}.items():
        torch.testing.assert_close(result.arrays[name], solo.arrays[name], rtol=0, atol=tolerance)
    assert solo.arrays["train_loss"][0] - solo.arrays["train_loss"][-1] > 0.05


def test_a_solo_run_follows_the_cpu():
    assert_follows(SHORT.compute(Job("cuda")), SHORT.compute(Job()))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.optimizer)
def test_the_last_member_of_a_compiled_stack_follows_the_cpu(recipe):
    members = [replace(SHORT, recipe=recipe, seed=seed) for seed in range(3)]
    assert_follows(train_stack(members, Job("cuda"))[-1], members[-1].compute(Job()))


def test_dropout_keeps_its_share_and_the_mean():
    kept = Dropout(0.1)(torch.ones(10**6, device="cuda"))
    assert [kept.bool().float().mean().item(), kept.mean().item()] == pytest.approx([0.9, 1], abs=2e-3)
