"""The S5 study's trainer against TransformerLens, and its classifier."""

import copy
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from harness import benchmark, budget, side_by_side, timed
from torch.nn import functional as F

from mechlib.groups import Experiment, classify, load_group, measure_circuit, multiply
from mechlib.groups.stack import fill
from mechlib.lens import to_lens
from mechlib.optimizers import Recipe
from mechlib.runs import Store
from mechlib.training import Job

ADAMW = Recipe("adamw", 1e-3, 1.0)


def training_step(batch, rounds, calls):
    """One thread, the same weights, pairs, clipping and fused AdamW on both sides, and no dropout."""
    torch.set_num_threads(1)
    experiment = Experiment(load_group("S5"), ADAMW, dropout=0.0)
    model, pairs = experiment.initial_model(), experiment.task().batch(0, batch)
    bridge, tokens = to_lens(copy.deepcopy(model)).train(), pairs.tokens
    sides = {model: lambda: multiply(model, pairs.a, pairs.b), bridge: lambda: bridge(tokens)[:, -1]}
    torch.testing.assert_close(sides[model](), sides[bridge](), rtol=0, atol=1e-4)

    def stepper(module, logits):
        weights = dict(module.named_parameters())
        (optimizer,) = ADAMW.build(weights)

        def step():
            F.cross_entropy(logits(), pairs.product).backward()
            torch.nn.utils.clip_grad_norm_(weights.values(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()

        return step

    return side_by_side(*(stepper(*side) for side in sides.items()), rounds=rounds, calls=calls)


@benchmark("s5-step", target=3)
def step():
    return training_step(512, rounds=7, calls=8)


@benchmark("s5-full-batch", target=5)
def full_batch():
    return training_step(5760, rounds=5, calls=2)


def classifying(name):
    experiment = Experiment(load_group(name), ADAMW)
    model, task = experiment.initial_model().eval(), experiment.task()
    return timed(lambda: classify(measure_circuit(model, task), experiment.group))


@budget("s5-classify", seconds=5, gigabytes=2)
def classify_s5():
    return classifying("S5")


@budget("s5-classify-s6", gigabytes=4)
def classify_s6():
    return classifying("S6")


if torch.cuda.is_available():

    @benchmark("s5-stacked", target=50)
    def stacked():
        """Seconds a finished AdamW model: a stack of 256, its compilation included, and one trained alone.

        The one alone takes the stack's mean number of steps.
        """
        plan = [Experiment(load_group("S5"), ADAMW, seed) for seed in range(256)]
        with tempfile.TemporaryDirectory() as folder:
            store = Store(device="cuda", cache=Path(folder), shipped=Path(folder))
            ours = timed(lambda: fill(store, plan, weights=True)) / len(plan)
            steps = statistics.mean(run.metrics["steps"] for run in store.available(plan))
        plan[0].compute(Job("cuda", stop_after=10))
        alone = replace(plan[0], steps=round(steps), settle=None)
        return ours, timed(lambda: alone.compute(Job("cuda")))
