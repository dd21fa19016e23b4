"""The training loop: schedules, measurements, divergence, and checkpoints that resume exactly."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mechlib.files import Damaged, notify, read_tensors, write_tensors
from mechlib.progress import progress

Schedule = Callable[[int], float]
"""The factor on an optimizer's learning rate at each step. At 0 the optimizer rests."""

FIRST_LOSSES = 5


@dataclass(frozen=True)
class Job:
    """Where and how a run executes: everything about it that is not the experiment."""

    device: str = "cpu"
    checkpoint: Path | None = None
    checkpoint_seconds: float = 60.0
    label: str | None = None  # the progress bar's; None shows no bar
    stop_after: int | None = None  # train only this many steps, to replay the start of a stored run


@dataclass
class History:
    """Each step's loss before its update, and the rows that `measure` returned, each with its "step"."""

    losses: list[Any] = field(default_factory=list)
    log: list[dict[str, Any]] = field(default_factory=list)
    diverged: bool = False
    seconds: float = 0.0

    def summary(self) -> dict[str, Any]:
        """What every trained run puts in its metrics."""
        return {
            "steps": len(self.losses),
            "diverged": self.diverged,
            "first_losses": self.losses[:FIRST_LOSSES],
            "training_seconds": self.seconds,
        }


def derive_seed(*parts: object) -> int:
    """A seed for one purpose, independent of the seeds for every other: `derive_seed(seed, "split")`."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def generator(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*parts))


@contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Seed torch's CPU generator inside the block (to initialise a model), and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*parts))
        yield


def warm_up(steps: int, start: int = 0, end: float = math.inf) -> Schedule:
    """Rise linearly to 1 over `steps` steps from `start`; 0 before `start` and from `end` on."""
    return lambda step: min(1.0, (step - start + 1) / max(steps, 1)) if start <= step < end else 0.0


def train(
    model: nn.Module,
    optimizers: Sequence[tuple[Optimizer, Schedule]],
    loss_at: Callable[[int], Tensor],
    *,
    steps: int,
    seed: int,
    job: Job,
    clip: Callable[[], object] | None = None,
    measure: Callable[[int], dict[str, Any]] | None = None,
    every: int | Callable[[int], bool] = 100,
    done: Callable[[History], bool] | None = None,
) -> History:
    """Train `model`, and leave it in evaluation mode.

    `loss_at(step)` returns that step's loss. It must depend only on the step, the model's state dict and
    torch's generators, which are seeded anew at each step: then a killed run resumes exactly. A vector of
    losses stands for a stack of independent models. `clip` runs between the backward pass and the update.

    `measure(step)` runs without gradients, in evaluation mode, after `step` updates: at the start, at the
    end, and at each multiple of `every` (or where `every(step)` holds). It returns JSON values. `done`
    is asked after each measurement. A loss that is not finite ends the run as diverged, before its update.
    """
    rates = [[group["lr"] for group in optimizer.param_groups] for optimizer, _ in optimizers]
    state = _State(model, [optimizer for optimizer, _ in optimizers])
    history = state.resume(job.checkpoint)
    steps = min(steps, job.stop_after or steps)
    due = every if callable(every) else lambda step: step % every == 0
    first, saved = len(history.losses), time.monotonic()
    started = saved - history.seconds
    on_gpu = torch.device(job.device).type != "cpu"
    reseed = torch.manual_seed if on_gpu else torch.default_generator.manual_seed
    with seeded(seed), progress(job.label, total=steps, initial=first) as bar:
        for step in range(first, steps + 1):
            if job.checkpoint and time.monotonic() - saved >= job.checkpoint_seconds:
                state.save(job.checkpoint, history)
                saved = time.monotonic()
            if measure and (step in (0, steps) or due(step)):
                model.eval()
                with torch.no_grad():
                    history.log.append({"step": step} | measure(step))
                if done and done(history):
                    break
            if step == steps:
                break
            if step == first or not model.training:
                model.train()
            reseed(derive_seed(seed, "step", step))
            loss = loss_at(step)
            if not loss.isfinite().any():
                history.diverged = True
                break
            loss.sum().backward()
            loss = loss.detach()  # its graph remembers the weights' shapes, which `done` may change
            if clip:
                clip()
            for (optimizer, schedule), base in zip(optimizers, rates, strict=True):
                if factor := schedule(step):
                    for group, rate in zip(optimizer.param_groups, base, strict=True):
                        group["lr"] = rate * factor
                    optimizer.step()
            for optimizer, _ in optimizers:
                optimizer.zero_grad()
            history.losses.append(loss.tolist())
            history.seconds = time.monotonic() - started
            bar.update()
    model.eval()
    return history


@dataclass
class _State:
    """A checkpoint: the model's state dict, the optimizers' state (tensors only) and the history."""

    model: nn.Module
    optimizers: list[Optimizer]

    def save(self, path: Path, history: History) -> None:
        tensors = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for i, optimizer in enumerate(self.optimizers):
            for j, slots in optimizer.state_dict()["state"].items():
                tensors |= {f"{i}/{j}/{slot}": value for slot, value in slots.items()}
        tensors["history"] = torch.frombuffer(
            bytearray(json.dumps(vars(history)), "ascii"), dtype=torch.uint8
        )
        write_tensors(path, tensors)

    def resume(self, path: Path | None) -> History:
        if path is None or not path.exists():
            return History()
        try:
            tensors = read_tensors(path)
        except Damaged as error:
            notify(f"{error}; training from the start.")
            return History()
        history = History(**json.loads(tensors.pop("history").numpy().tobytes()))
        parts: dict[str, dict[str, Tensor]] = {}
        for name, value in tensors.items():
            owner, rest = name.split("/", 1)
            parts.setdefault(owner, {})[rest] = value
        self.model.load_state_dict(parts["model"])
        for i, optimizer in enumerate(self.optimizers):
            slots: dict[int, dict[str, Tensor]] = {}
            for name, value in parts.get(str(i), {}).items():
                j, slot = name.split("/")
                slots.setdefault(int(j), {})[slot] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})
        return history
