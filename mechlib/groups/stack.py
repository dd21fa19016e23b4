"""Train many seeds of one experiment at once, stacked along a leading axis: the way to fill a GPU."""

import dataclasses
import itertools
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn import functional as F

from mechlib.configs import Result, key
from mechlib.files import digest
from mechlib.groups.circuits import formation_point
from mechlib.groups.experiment import Experiment
from mechlib.groups.model import multiply
from mechlib.runs import Run, Store, about
from mechlib.training import History, Job, train
from mechlib.transformer import Transformer


class _Loss(nn.Module):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.model = model

    def forward(self, a: Tensor, b: Tensor, product: Tensor) -> Tensor:
        return F.cross_entropy(multiply(self.model, a, b, fused=False), product)


class Stack(nn.Module):
    """The weights of many models, and each one's `final` weights from the step at which it `stopped`."""

    stopped: Tensor

    def __init__(self, members: Sequence[Experiment]) -> None:
        super().__init__()
        models = [member.initial_model() for member in members]
        weights, _ = stack_module_state(models)  # type: ignore[arg-type]
        self.names, self.template = list(weights), (_Loss(models[0]),)  # in a tuple, so it is not a submodule
        self.live = nn.ParameterList(weights.values())
        self.final = nn.ParameterList(w.detach().clone() for w in weights.values()).requires_grad_(False)
        self.register_buffer("stopped", torch.full((len(members),), -1))

    def weights(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.live, strict=True))

    def member(self, i: int, final: bool = False) -> dict[str, Tensor]:
        return {name: w[i] for name, w in zip(self.names, self.final if final else self.live, strict=True)}

    def stop(self, i: int, step: int) -> None:
        self.stopped[i] = step
        for live, final in zip(self.live, self.final, strict=True):
            final[i] = live[i]

    def forward(self, *batches: Tensor) -> Tensor:
        """Each member's loss on its own `a`, `b` and `product`."""
        loss, weights = self.template[0].train(), {f"model.{name}": w for name, w in self.weights().items()}
        return vmap(lambda w, *batch: functional_call(loss, w, batch), randomness="different")(
            weights, *batches
        )

    def clip(self, limit: float) -> None:
        """Clip each member's gradient by its own norm."""
        gradients = [weight.grad for weight in self.live]
        norms = torch.stack([g.flatten(1).norm(dim=1) for g in gradients]).norm(dim=0)
        factors = (limit / (norms + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))


def train_stack(members: Sequence[Experiment], job: Job) -> list[Result]:
    """`[member.compute(job) for member in members]`, for experiments that differ only in their seeds.

    Members keep their own weights, split, batches, clipping, optimizer state and stopping step. Only their
    dropout masks are other draws than in a solo run.
    """
    first = members[0]
    if any(_unseeded(member) != _unseeded(first) for member in members):
        raise ValueError("the members of a stack may differ only in their seeds")
    stack, tasks = Stack(members).to(job.device), [member.task(job.device) for member in members]
    scratch = first.initial_model().to(job.device).eval()

    def loss_at(step: int) -> Tensor:
        batches = [task.batch(step, first.batch) for task in tasks]
        return stack(
            *(torch.stack([getattr(pairs, name) for pairs in batches]) for name in ("a", "b", "product"))
        )

    def measure(_step: int) -> dict[str, Any]:
        points = {}
        for i in (stack.stopped < 0).nonzero().flatten().tolist():
            scratch.load_state_dict(stack.member(i))
            points[str(i)] = formation_point(scratch, tasks[i])
        return {"points": points}

    def done(history: History) -> bool:
        for i in map(int, history.log[-1]["points"]):
            log = _log(history, i)
            if first.settled(log) or not math.isfinite(log[-1]["train_loss"]):
                stack.stop(i, log[-1]["step"])
        return bool((stack.stopped >= 0).all())

    history = train(
        stack,
        first.optimizers(stack.weights(), stack_axes=1),
        loss_at,
        steps=first.steps,
        seed=first.seed,
        job=job,
        clip=lambda: stack.clip(first.clip),
        measure=measure,
        every=first.every,
        done=done,
    )
    results = []
    for i, (member, task, stopped) in enumerate(zip(members, tasks, stack.stopped.tolist(), strict=True)):
        steps = history.losses if stopped < 0 else history.losses[:stopped]
        losses = list(itertools.takewhile(math.isfinite, (step[i] for step in steps)))
        diverged = len(losses) < len(steps) or (history.diverged and stopped < 0)
        own = History(losses, _log(history, i), diverged, history.seconds / len(members))
        results.append(member.result(stack.member(i, final=stopped >= 0), task, own))
        results[-1].metrics["stacked"] = True
    return results


def fill(store: Store, experiments: Iterable[Experiment], weights: bool = False, size: int = 256) -> None:
    """Compute the experiments that `store` lacks, in stacks of up to `size`, and add them to it."""
    alike: dict[Experiment, list[Experiment]] = {}
    for experiment in dict.fromkeys(store.missing(experiments, weights)):
        alike.setdefault(_unseeded(experiment), []).append(experiment)
    for members in (same[i : i + size] for same in alike.values() for i in range(0, len(same), size)):
        checkpoint = (
            store.cache / "stack" / f"{digest([key(member) for member in members])}.checkpoint.safetensors"
        )
        started = time.monotonic()
        results = train_stack(members, Job(store.device, checkpoint, label=f"{len(members)} × {members[0]}"))
        details = about(store.device, (time.monotonic() - started) / len(members))
        for member, result in zip(members, results, strict=True):
            run = Run(
                member, "computed", details, result.metrics, result.arrays, result.weights if weights else {}
            )
            store.add(run)
            store.note(run)
        checkpoint.unlink(missing_ok=True)


def _unseeded(experiment: Experiment) -> Experiment:
    return dataclasses.replace(experiment, seed=0)


def _log(history: History, i: int) -> list[dict[str, Any]]:
    return [{"step": row["step"]} | row["points"][str(i)] for row in history.log if str(i) in row["points"]]
