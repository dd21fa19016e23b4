"""One model trained on one group: the run that the study and its census are made of."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from mechlib.configs import Result, added
from mechlib.groups.circuits import MATURE, formation_point, measure_circuit
from mechlib.groups.group import Group
from mechlib.groups.model import group_shape, multiply
from mechlib.groups.task import Task
from mechlib.optimizers import Recipe
from mechlib.training import History, Job, Schedule, derive_seed, seeded, train, warm_up
from mechlib.transformer import Shape, Transformer

Draw = Literal["weights", "split", "batches"]
DRAWS: tuple[Draw, ...] = get_args(Draw)


@dataclass(frozen=True)
class Switch:
    """From `step` on, train with `recipe`, from fresh optimizer state and with a new warm-up."""

    step: int
    recipe: Recipe


@dataclass(frozen=True)
class Experiment:
    """Train a two-layer Transformer to multiply in `group`, and measure its circuit.

    `seed` decides the initial weights, the split, the batches and the dropout masks, whatever the recipe.
    `redraw` draws one of those afresh and keeps the others; the masks go with the "batches".
    The model is measured `every` so many steps. Training ends after `steps` steps or, unless `settle` is
    None, once test accuracy has stayed mature for `settle` steps.
    """

    kind: ClassVar[str] = "group"

    group: Group
    recipe: Recipe
    seed: int = 0
    train_fraction: float = 0.4
    batch: int = 512
    dropout: float = 0.1
    embed_std: float = 1.0
    width: int = 128
    heads: int = 4
    clip: float = 1.0
    warm_up: int = 50
    steps: int = 15_000
    settle: int | None = 600
    every: int = 200
    switch: Switch | None = None
    redraw: Draw | None = added(None)

    def __post_init__(self) -> None:
        if self.redraw not in (None, *DRAWS):
            raise ValueError(f"redraw must be one of {', '.join(DRAWS)}, not {self.redraw!r}")

    def __str__(self) -> str:
        parts = [
            self.group.name,
            f"{self.recipe.optimizer} (rate {self.recipe.rate:g}, decay {self.recipe.decay:g})",
        ]
        if self.switch:
            parts.append(f"then {self.switch.recipe.optimizer} from step {self.switch.step}")
        parts.append(f"embeddings {self.embed_std:g}, dropout {self.dropout:g}, seed {self.seed}")
        return ", ".join(parts) + (f", {self.redraw} redrawn" if self.redraw else "")

    @property
    def shape(self) -> Shape:
        return group_shape(self.group.order, width=self.width, heads=self.heads)

    def seed_of(self, draw: Draw) -> int:
        return derive_seed(self.seed, "redrawn") if draw == self.redraw else self.seed

    def task(self, device: str = "cpu") -> Task:
        return Task(self.group, self.train_fraction, self.seed_of("split"), device, self.seed_of("batches"))

    def initial_model(self) -> Transformer:
        with seeded(self.seed_of("weights"), "weights"):
            return Transformer(self.shape, self.dropout, self.embed_std)

    def step_seconds(self) -> float:
        """A rough time for one step on one laptop core, from its arithmetic at 55 GFLOP/s."""
        order, batch = self.group.order, min(self.batch, self.train_fraction * self.group.order**2)
        products = self.width**2 * (28 * order + 32 * batch) + self.width * order * batch
        orthogonalising = 100 * self.width**3 * (self.recipe.optimizer == "muon")
        return 0.004 + 6 * (products + orthogonalising) / 55e9

    def optimizers(
        self, weights: Mapping[str, Tensor], stack_axes: int = 0
    ) -> list[tuple[Optimizer, Schedule]]:
        phases = [(self.recipe, warm_up(self.warm_up, end=self.switch.step if self.switch else math.inf))]
        if self.switch:
            phases.append((self.switch.recipe, warm_up(self.warm_up, start=self.switch.step)))
        return [
            (optimizer, rate) for recipe, rate in phases for optimizer in recipe.build(weights, stack_axes)
        ]

    def settled(self, log: Sequence[Mapping[str, Any]]) -> bool:
        if self.settle is None or (self.switch and log[-1]["step"] < self.switch.step + self.settle):
            return False
        return all(
            row["test_accuracy"] >= MATURE for row in log if row["step"] >= log[-1]["step"] - self.settle
        )

    def compute(self, job: Job) -> Result:
        task, model = self.task(job.device), self.initial_model().to(job.device)
        weights = dict(model.named_parameters())

        def loss_at(step: int) -> Tensor:
            pairs = task.batch(step, self.batch)
            return F.cross_entropy(multiply(model, pairs.a, pairs.b), pairs.product)

        def measure(_step: int) -> dict[str, Any]:
            return {
                name: x.tolist()
                for name, x in formation_point(model, task.fit, task.test, self.group).items()
            }

        history = train(
            model,
            self.optimizers(weights),
            loss_at,
            steps=self.steps,
            seed=self.seed_of("batches"),
            job=job,
            clip=partial(torch.nn.utils.clip_grad_norm_, list(weights.values()), self.clip, foreach=True),
            measure=measure,
            every=self.every,
            done=lambda history: self.settled(history.log),
        )
        return self.result(model.state_dict(), history, job.device)

    def result(self, weights: Mapping[str, Tensor], history: History, device: str = "cpu") -> Result:
        """The finished run. Its circuit is measured on the float16 weights, which are what is stored.

        The arrays are the formation curve: "step", and each entry of `formation_point` along the steps.
        """
        half = {name: weight.detach().half() for name, weight in weights.items()}
        metrics = history.summary()
        metrics["diverged"] |= not all(weight.isfinite().all() for weight in half.values())
        metrics["mature_step"] = next(
            (row["step"] for row in history.log if row["test_accuracy"] >= MATURE), None
        )
        if not metrics["diverged"]:
            metrics |= measure_circuit(
                Transformer.from_weights(self.shape, half).to(device), self.task(device)
            )
        curve = {name: torch.tensor([row[name] for row in history.log]) for name in history.log[0]}
        return Result(metrics, curve | {name: curve[name].half() for name in ("shares", "readout")}, half)
