"""Tiny runs and tiny notebooks, for the tests of the shared modules and the commands."""

import multiprocessing
import os
import signal
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import torch

from mechlib.configs import Result
from mechlib.optimizers import Recipe
from mechlib.training import seeded, train, warm_up
from mechlib.transformer import Shape, Transformer

SHAPE = Shape(vocab=7, classes=7, context=6, layers=2, width=8, heads=2, mlp_width=16)


@dataclass(frozen=True)
class Square:
    """Squares `x`. Each computation adds a line to the file `log`; `gate` holds it until that file exists."""

    kind: ClassVar[str] = "square"
    x: int
    log: str | None = None
    gate: str | None = None

    def __str__(self):
        return f"square of {self.x}"

    def compute(self, job):
        if self.log:
            with Path(self.log).open("a") as log:
                log.write(f"{self.x} {os.getpid()}\n")
        if self.gate:
            wait_until(Path(self.gate).exists)
        if self.x < 0:
            raise ArithmeticError("no negatives")
        return Result(
            {"y": self.x**2}, {"range": torch.arange(self.x + 1)}, {"w": torch.full((3,), self.x / 2)}
        )


@dataclass(frozen=True)
class Fatal(Square):
    """Kills its process the first `deaths` times that it is computed."""

    deaths: int = 0

    def compute(self, job):
        result = super().compute(job)
        if [x for x, _ in computed(Path(self.log))].count(self.x) <= self.deaths:
            os.kill(os.getpid(), signal.SIGKILL)
        return result


@dataclass(frozen=True)
class Copying:
    """Trains a Transformer with dropout to copy random tokens, and saves a checkpoint at every step."""

    kind: ClassVar[str] = "copying"
    die_at: ClassVar[int | None] = None
    optimizer: str
    rate: float = 0.01

    def compute(self, job):
        with seeded(0):
            model = Transformer(SHAPE, dropout=0.2)
        trained = []

        def loss_at(step):
            if step == self.die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            trained.append(step)
            tokens = torch.randint(7, (8, 6))
            return torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

        optimizers = Recipe(self.optimizer, self.rate, decay=0.1).build(dict(model.named_parameters()))
        history = train(
            model,
            [(optimizer, warm_up(8)) for optimizer in optimizers],
            loss_at,
            steps=12,
            seed=0,
            job=replace(job, checkpoint_seconds=0),
            measure=lambda _: {"norm": model.unembed.weight.norm().item()},
            every=3,
        )
        metrics = history.summary() | {"losses": history.losses, "log": history.log, "trained": trained}
        return Result(metrics, weights=model.state_dict())


def get_and_die(store, config, step):
    Copying.die_at = step
    store.get(config)


def get_and_report(store, config, log):
    """Adds a line to `log` on starting, and ends with status 0 only if the run is right."""
    with log.open("a") as file:
        file.write(f"0 {os.getpid()}\n")
    assert store.get(config).metrics == {"y": config.x**2}


def dask_worker(scheduler, cache):
    import asyncio

    from distributed import Worker

    async def serve():
        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        async with Worker(scheduler, nthreads=1, local_directory=str(cache), **loopback) as worker:
            await worker.finished()

    os.environ["MECHLIB_CACHE"] = str(cache)
    asyncio.run(serve())


def start(target, *arguments):
    """A real process, forked from one that has imported torch already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mechlib.runs", "torch._dynamo"])
    process = context.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def computed(log):
    """The (x, process id) of every computation that `log` has seen."""
    return [tuple(map(int, line.split())) for line in log.read_text().splitlines()] if log.exists() else []


def wait_until(condition):
    """The limit only keeps a broken test from hanging."""
    for _ in range(9000):
        if condition():
            return
        time.sleep(0.02)
    raise TimeoutError(condition)
