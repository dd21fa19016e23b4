"""The run that trains a model on move sequences alone, and watches for the board as it trains."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from mechlib.configs import Result
from mechlib.optimizers import Recipe
from mechlib.othello.boards import fit_board_probes, never_flipped, score_probes
from mechlib.othello.cases import random_cases
from mechlib.othello.edits import NO_EDIT, VectorEdit, best_edit, edit_errors, own_errors
from mechlib.othello.engine import board
from mechlib.othello.games import Games
from mechlib.othello.model import illegal_rate, othello_shape
from mechlib.othello.sources import Source, Synthetic
from mechlib.runs import Run
from mechlib.training import Job, Schedule, derive_seed, seeded, train, warm_up
from mechlib.transformer import Shape, Transformer

STRENGTHS = (0.0625, 0.125, 0.25, 0.5, 1.0, 2.0)


def fast_bfloat16(device: str) -> bool:
    """Whether the hardware multiplies in bfloat16; where it is emulated, it is many times slower."""
    kind = torch.device(device).type
    if kind == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return kind == "cpu" and torch.cpu._is_avx512_bf16_supported()


def next_move_loss(model: nn.Module, moves: Tensor) -> Tensor:
    """Cross-entropy on each next move of [game, move] tokens; padding is never a target."""
    logits, targets = model(moves[:, :-1]).float().flatten(0, 1), moves[:, 1:].flatten()
    return F.cross_entropy(logits, targets, ignore_index=0, reduction="sum") / targets.count_nonzero().clamp(
        1
    )


def _at_least(least: int, config: object, *names: str) -> None:
    for name in names:
        if not (isinstance(value := getattr(config, name), int) and value >= least):
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")


@dataclass(frozen=True)
class Checks:
    """What is measured on `games` validation games: at the start, and `times` times up to the end.

    Legality always; mine/yours linear probes unless `probe_steps` is 0; and then, unless `cases` is 0, the
    one-vector edit, whose layers and strength are chosen on one half of the games and scored on the other.
    """

    times: int = 8
    games: int = 400
    probe_games: int = 800
    probe_steps: int = 500
    cases: int = 250

    def __post_init__(self) -> None:
        _at_least(1, self, "times", "games", "probe_games")
        _at_least(0, self, "probe_steps", "cases")

    def measure(self, model: nn.Module, source: Source) -> dict[str, Any]:
        games = source.sample("validation", self.games)
        row: dict[str, Any] = {"illegal": illegal_rate(model, games).value}
        if not self.probe_steps:
            return row
        probes = fit_board_probes(model, source.sample("fit", self.probe_games), steps=self.probe_steps)
        scores = [score.values() for score in score_probes(model, probes, games)]
        row |= {f"probe_{name}": [score[name] for score in scores] for name in scores[0]}
        choosing, scoring = (random_cases(games[half::2], self.cases) for half in (0, 1))
        if not (len(choosing) and len(scoring)):
            return row
        spans = dict.fromkeys(
            (start, stop) for start in range(len(probes)) for stop in (start + 1, len(probes))
        )
        edits = [VectorEdit(probes[slice(*span)], strength) for span in spans for strength in STRENGTHS]
        best = best_edit(model, choosing, edits)
        errors = edit_errors(model, scoring, [best, NO_EDIT]).mean(1).tolist()
        row |= {"edit_error": errors[0], "no_edit_error": errors[1]}
        row["own_error"] = float(own_errors(model, scoring).mean())
        return row | {"edit_layers": best.layers, "edit_strength": best.strength}


@dataclass(frozen=True)
class Training:
    """A model, its games and its recipe.

    The rate rises over `warmup` steps and falls linearly to zero over the last `cooldown` of the run. Over
    the first `short_first` of it, games are cut short, from a quarter of their length up to all of it, and
    more of them make up a batch's tokens. `clip` bounds the gradient's norm (0: no bound).
    """

    kind: ClassVar[str] = "othello"
    source: Source = Synthetic()
    layers: int = 4
    width: int = 128
    heads: int = 4
    mlp_ratio: int = 4
    steps: int = 4000
    batch: int = 64
    recipe: Recipe = Recipe("muon", rate=4e-3, decay=0.1, beta2=0.99)
    dropout: float = 0.0
    warmup: int = 50
    cooldown: float = 0.5
    short_first: float = 0.0
    clip: float = 1.0
    checks: Checks = Checks()
    seed: int = 0

    def __post_init__(self) -> None:
        _at_least(1, self, "layers", "width", "heads", "mlp_ratio", "batch")
        _at_least(0, self, "steps", "warmup")
        for name, most in (("dropout", 0.99), ("cooldown", 1), ("short_first", 1), ("clip", math.inf)):
            if not 0 <= getattr(self, name) <= most:
                raise ValueError(f"{name} must be between 0 and {most}, not {getattr(self, name)!r}")
        _ = self.shape

    def __str__(self) -> str:
        return f"{self.layers} × {self.width} on {self.source}, {self.steps:,} steps, seed {self.seed}"

    @cached_property
    def shape(self) -> Shape:
        return othello_shape(self.source.size, self.layers, self.width, self.heads, self.mlp_ratio)

    def core_seconds(self) -> float:
        """Roughly how long one CPU core needs, in float32."""
        shape = self.shape
        weights = shape.layers * shape.width * (4 * shape.width + 2 * shape.mlp_width + 8 * shape.context)
        return 6 * weights * self.steps * self.batch * shape.context / 48e9

    def untrained(self) -> Transformer:
        """The model as training finds it, in evaluation mode."""
        with seeded(self.seed, "othello model"):
            return Transformer(self.shape, self.dropout).eval()

    def rate_factor(self, step: int) -> float:
        return warm_up(self.warmup)(step) * min(1, (self.steps - step) / max(self.cooldown * self.steps, 1))

    def optimizers(self, model: nn.Module, device: str = "cpu") -> list[tuple[Optimizer, Schedule]]:
        built = self.recipe.build(dict(model.named_parameters()), bfloat16=fast_bfloat16(device))
        return [(optimizer, self.rate_factor) for optimizer in built]

    def batch_size(self, step: int) -> tuple[int, int]:
        """How many games a step takes, and how many moves of each."""
        longest, ramp = board(self.source.size).longest, self.short_first * self.steps
        moves = round(longest * (0.25 + 0.75 * step / ramp)) if step < ramp else longest
        return self.batch * (longest - 1) // (moves - 1), moves

    def games_at(self, step: int) -> Games:
        count, moves = self.batch_size(step)
        return self.source.batch(count, derive_seed(self.seed, "othello games", step)).cut(moves)

    def loss(self, model: nn.Module, step: int, device: str = "cpu") -> Tensor:
        moves = self.games_at(step).moves[:, : self.batch_size(step)[1]]
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=fast_bfloat16(device)):
            return next_move_loss(model, torch.from_numpy(moves).to(device).long())

    def compute(self, job: Job) -> Result:
        """Metrics: "log" has a row for each check, and "baseline" scores the never-flipped guess."""
        model, validation = (
            self.untrained().to(job.device),
            self.source.sample("validation", self.checks.games),
        )
        due = {round(self.steps * i / self.checks.times) for i in range(self.checks.times)}

        def measure(step: int) -> dict[str, Any]:
            row = {"games": sum(self.batch_size(earlier)[0] for earlier in range(step))}
            return row | self.checks.measure(model, self.source)

        history = train(
            model,
            self.optimizers(model, job.device),
            lambda step: self.loss(model, step, job.device),
            steps=self.steps,
            seed=self.seed,
            job=job,
            clip=(lambda: nn.utils.clip_grad_norm_(model.parameters(), self.clip)) if self.clip else None,
            measure=None if job.stop_after else measure,
            every=due.__contains__,
        )
        ends = np.array_split(history.losses, max(1, min(len(history.losses), 200)))
        metrics = history.summary() | {
            "log": history.log,
            "losses": [float(part.mean()) for part in ends if len(part)],
            "baseline": never_flipped(validation).values(),
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "precision": "bfloat16" if fast_bfloat16(job.device) else "float32",
        }
        return Result(metrics, weights={name: value.half() for name, value in model.state_dict().items()})


def trained_model(run: Run[Training]) -> Transformer:
    """The model of a run that was fetched with its weights."""
    if not run.weights:
        raise ValueError(f"the run of {run.config} has no weights: use store.get(config, weights=True)")
    return Transformer.from_weights(run.config.shape, run.weights)
