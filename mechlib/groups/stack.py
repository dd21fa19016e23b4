"""Train many seeds of one experiment at once: the way to fill a GPU."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import joblib
import torch
from joblib.externals.loky import ProcessPoolExecutor
from torch import Tensor
from torch.nn import functional as F

from mechlib.configs import Result, key
from mechlib.files import digest
from mechlib.groups.circuits import formation_point
from mechlib.groups.experiment import Experiment
from mechlib.groups.group import Group
from mechlib.groups.model import multiply
from mechlib.groups.task import Pairs
from mechlib.runs import Run, Store, about
from mechlib.stacking import Stack
from mechlib.training import History, Job, train
from mechlib.transformer import Transformer

MEASURED_AT_ONCE = 48  # about 0.1 GB a member
CHECKPOINT_SECONDS = 300  # a stack's checkpoint is 6 MB a member


def train_stack(members: Sequence[Experiment], job: Job, pool: Executor | None = None) -> list[Result]:
    """`[member.compute(job) for member in members]`, for experiments that differ only in their seeds.

    Members keep their own weights, split, batches, clipping, optimizer state and stopping step. Only their
    dropout masks are other draws than in a solo run. One that stops leaves the stack, and has its circuit
    measured on the CPU: in `pool`, while the others train on. On a GPU the step is compiled, in TF32.
    """
    first = members[0]
    if any(_unseeded(member) != _unseeded(first) for member in members):
        raise ValueError("the members of a stack may differ only in their seeds")
    stack, tasks = Stack([m.initial_model() for m in members]).to(job.device), [m.task() for m in members]
    optimizers = first.optimizers(stack.weights(), stack_axes=1)
    training, fit, test = (
        torch.stack([getattr(task, side).columns for task in tasks]).to(job.device)
        for side in ("train", "fit", "test")
    )
    losses = stack.joined(_losses, compiled=job.device.startswith("cuda"))
    points = stack.mapped(partial(_point, first.group), MEASURED_AT_ONCE)
    results: dict[int, Callable[[], Result]] = {}

    @lru_cache(maxsize=1)
    def shuffled(epoch: int, _live: int) -> Tensor:
        orders = torch.stack([tasks[i].shuffle(epoch) for i in stack.rows.tolist()]).to(job.device)
        return training[stack.rows].take_along_dim(orders[:, None], dim=2)

    def loss_at(step: int) -> Tensor:
        epoch, part = tasks[0].place(step, first.batch)
        live = losses(shuffled(epoch, len(stack.rows))[..., part].contiguous())
        return live.new_full([len(members)], torch.nan).scatter(0, stack.rows, live)

    def measure(_step: int) -> dict[str, Any]:
        found = {name: x.tolist() for name, x in points(fit[stack.rows], test[stack.rows]).items()}
        rows, stopped = enumerate(stack.rows.tolist()), stack.stopped.tolist()
        return {
            "points": {str(i): {n: x[row] for n, x in found.items()} for row, i in rows if stopped[i] < 0}
        }

    def finish(ended: list[int], history: History) -> None:
        stopped, final = stack.stopped.tolist(), [weight[ended].cpu() for weight in stack.final]
        for row, i in enumerate(ended):
            weights = {name: weight[row].clone() for name, weight in zip(stack.names, final, strict=True)}
            result = partial(members[i].result, weights, _own(history, i, stopped[i], len(members)))
            results[i] = pool.submit(result).result if pool else result

    def done(history: History) -> bool:
        logs = {i: _log(history, i) for i in map(int, history.log[-1]["points"])}
        ended = [
            i for i, log in logs.items() if first.settled(log) or not math.isfinite(log[-1]["train_loss"])
        ]
        if ended:
            stack.stop(ended, len(history.losses))
            finish(ended, history)
            left = (stack.stopped[stack.rows] < 0).nonzero()[:, 0].tolist()
            if len(left) > 1:  # a stack of one would be compiled anew
                stack.keep(left, (optimizer for optimizer, _ in optimizers))
        return len(ended) == len(logs)

    with _tensor_float(job.device):
        history = train(
            stack,
            optimizers,
            loss_at,
            steps=first.steps,
            seed=first.seed_of("batches"),
            job=job,
            clip=lambda: stack.clip(first.clip),
            measure=measure,
            every=first.every,
            done=done,
        )
    stack.stop((stack.stopped < 0).nonzero()[:, 0].tolist(), len(history.losses) + history.diverged)
    finish([i for i in range(len(members)) if i not in results], history)
    ordered = (results[i]() for i in range(len(members)))
    return [dataclasses.replace(result, metrics=result.metrics | {"stacked": True}) for result in ordered]


def fill(
    store: Store,
    experiments: Iterable[Experiment],
    weights: bool = False,
    size: int = 256,
    workers: int | None = None,
) -> None:
    """Compute the experiments that `store` lacks, in stacks of up to `size`, and add them to it.

    `workers` processes measure the finished models; by default one a core.
    """
    alike: dict[Experiment, list[Experiment]] = {}
    for experiment in dict.fromkeys(store.missing(experiments, weights)):
        alike.setdefault(_unseeded(experiment), []).append(experiment)
    with ProcessPoolExecutor(workers or joblib.cpu_count(), env={"OMP_NUM_THREADS": "1"}) as pool:
        for members in (same[i : i + size] for same in alike.values() for i in range(0, len(same), size)):
            checkpoint = store.cache / "stack" / f"{digest(list(map(key, members)))}.checkpoint.safetensors"
            job = Job(store.device, checkpoint, CHECKPOINT_SECONDS, label=f"{len(members)} × {members[0]}")
            started = time.monotonic()
            results = train_stack(members, job, pool)
            details = about(store.device, (time.monotonic() - started) / len(members))
            for member, result in zip(members, results, strict=True):
                kept = result.weights if weights else {}
                store.add(store.note(Run(member, "computed", details, result.metrics, result.arrays, kept)))
            checkpoint.unlink(missing_ok=True)


def _losses(model: Transformer, batches: Tensor) -> Tensor:
    a, b, product = batches.unbind(1)
    losses = F.cross_entropy(multiply(model, a, b, fused=False), product.flatten(), reduction="none")
    return losses.view(product.shape).mean(1)


def _point(group: Group, model: Transformer, *sides: Tensor) -> dict[str, Tensor]:
    fit, test = (Pairs(a, b, product, group.order) for a, b, product in sides)
    return formation_point(model, fit, test, group, fused=False)


@contextmanager
def _tensor_float(device: str) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.startswith("cuda") else before)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _unseeded(experiment: Experiment) -> Experiment:
    return dataclasses.replace(experiment, seed=0)


def _log(history: History, i: int) -> list[dict[str, Any]]:
    return [{"step": row["step"]} | row["points"][str(i)] for row in history.log if str(i) in row["points"]]


def _own(history: History, i: int, stopped: int, members: int) -> History:
    """One member's history. It diverged if it has fewer finite losses than it took steps."""
    losses = list(itertools.takewhile(math.isfinite, (step[i] for step in history.losses[:stopped])))
    return History(losses, _log(history, i), len(losses) < stopped, history.seconds / members)
