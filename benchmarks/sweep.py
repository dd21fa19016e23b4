"""A sweep on one machine."""

import tempfile
from pathlib import Path

import torch
from harness import benchmark, timed

from mechlib.groups import Experiment, load_group
from mechlib.optimizers import Recipe
from mechlib.runs import Store
from mechlib.sweeps import sweep


@benchmark("sweep", target=1.7)
def two_workers():
    """Two workers against one, each on one thread, with process start-up counted. Runs last 1,000 steps."""
    torch.set_num_threads(1)
    plan = [Experiment(load_group("S5"), Recipe("adamw", 1e-3, 1.0), seed, steps=1000) for seed in range(2)]

    def seconds(workers):
        with tempfile.TemporaryDirectory() as folder:
            store = Store(cache=Path(folder), shipped=Path(folder))
            taken = timed(lambda: sweep(store, plan, workers=workers))
            assert not store.missing(plan)
        return taken

    return seconds(2), seconds(1)
