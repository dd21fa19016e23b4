"""Runs that measure a model on a source's games, so that a report needs neither the wait nor the games."""

from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, ClassVar, Self

import numpy as np
import torch

from mechlib.configs import Result, describe
from mechlib.files import digest, tensor_digest
from mechlib.othello import wthor
from mechlib.othello.boards import (
    BoardProbe,
    Scores,
    always_empty,
    fit_board_probes,
    never_flipped,
    never_flipped_play,
    score_probes,
)
from mechlib.othello.cases import Cases
from mechlib.othello.edits import Edit, edit_errors
from mechlib.othello.games import Basis, random_games
from mechlib.othello.model import illegal_rate
from mechlib.othello.sources import Source
from mechlib.othello.training import Training, trained_model
from mechlib.probes import Probe
from mechlib.runs import Run
from mechlib.training import Job
from mechlib.transformer import Transformer


@dataclass(frozen=True, eq=False)
class Subject:
    """A model to measure. It enters a run's key by its weights, so a retrained one is measured again."""

    name: str
    model: Transformer = field(repr=False)
    fingerprint: str

    @classmethod
    def trained(cls, name: str, run: Run[Training]) -> Self:
        return cls(name, trained_model(run), tensor_digest(run.weights))

    @classmethod
    def untrained(cls, name: str, config: Training) -> Self:
        """Keyed by shape and seed, because machines round their random weights differently."""
        return cls(name, config.untrained(), digest(describe((config.shape, config.seed))))


@dataclass(frozen=True)
class Legality:
    """Illegal top moves on up to `games` test games ("model"), beside `never_flipped_play` ("baseline")."""

    kind: ClassVar[str] = "othello-legality"
    subject: Subject
    source: Source
    games: int = 5000

    def __str__(self) -> str:
        return f"legal moves of the {self.subject.name} model on {self.source}"

    def compute(self, job: Job) -> Result:
        games = self.source.sample("test", self.games)
        model = illegal_rate(self.subject.model.to(job.device), games)
        return Result({"model": model.summary(), "baseline": never_flipped_play(games).summary()})


@dataclass(frozen=True)
class Probing:
    """A probe at each layer, fitted on up to `games` games and scored on a quarter as many.

    Metrics: "validation" has each layer's accuracy, and "layer" is the best by it. "test" has each layer's
    scores; "never flipped" and "always empty" have the baselines' on the same games.
    """

    kind: ClassVar[str] = "othello-probes"
    subject: Subject
    source: Source
    basis: Basis = "mine"
    hidden: int = 0
    games: int = 2000
    steps: int = 1000

    def __str__(self) -> str:
        form = f"{self.hidden}-unit" if self.hidden else "linear"
        return f"{form} probes ({self.basis}) of the {self.subject.name} model on {self.source}"

    def compute(self, job: Job) -> Result:
        model, held = self.subject.model.to(job.device), max(1, self.games // 4)
        fit, test = self.source.sample("fit", self.games), self.source.sample("test", held)
        probes = fit_board_probes(model, fit, self.basis, hidden=self.hidden, steps=self.steps)
        for probe in probes:  # score what is stored
            probe.probe.out.half().float()
            probe.probe.hidden.half().float()
        choosing = score_probes(model, probes, self.source.sample("validation", held))
        validation = [scores.squares.value for scores in choosing]
        metrics = {
            "validation": validation,
            "layer": int(np.argmax(validation)),
            "test": [_summary(scores) for scores in score_probes(model, probes, test)],
            "never flipped": _summary(never_flipped(test)),
            "always empty": _summary(always_empty(test)),
        }
        weights = torch.nn.ModuleList(probe.probe for probe in probes).state_dict()
        halves = {name: w.half() for name, w in weights.items() if name.endswith(("weight", "bias"))}
        return Result(metrics, weights=weights | halves)


def _summary(scores: Scores) -> dict[str, Any]:
    return {name: getattr(scores, name).summary() for name in scores.values()}


def stored_probes(run: Run[Probing]) -> list[BoardProbe]:
    """The probes of a run that was fetched with its weights, on the device of its model.

    They do not keep the games that they were fitted on, which are the source's part "fit".
    """
    if not run.weights:
        raise ValueError(f"the run of {run.config} has no weights: use store.get(config, weights=True)")
    config, model = run.config, run.config.subject.model
    size, shape = config.source.size, model.shape
    probes = [Probe(shape.width, 3, (size**2,), config.hidden) for _ in range(shape.layers)]
    together = torch.nn.ModuleList(probes).requires_grad_(False).to(model.embed.weight.device)
    together.load_state_dict(run.weights)
    return [
        BoardProbe(probe, layer, config.basis, random_games(0, size)) for layer, probe in enumerate(probes)
    ]


@dataclass(frozen=True, eq=False)
class EditSearch:
    """Each of `settings`, an edit with no probes yet, tried on every unbroken run of `probes`.

    Metrics: "errors" has the mean error of each of `edits()`, averaged over the sets of `cases`.
    """

    kind: ClassVar[str] = "othello-edits"
    subject: Subject
    probes: list[BoardProbe]
    settings: list[Edit]
    cases: list[Cases]

    def __str__(self) -> str:
        boards = sum(map(len, self.cases))
        return f"{len(self.edits())} edits of the {self.subject.name} model on {boards:,} boards"

    def edits(self) -> list[Edit]:
        spans = combinations(range(len(self.probes) + 1), 2)
        return [replace(edit, probes=self.probes[slice(*span)]) for span in spans for edit in self.settings]

    def compute(self, job: Job) -> Result:
        model = self.subject.model.to(job.device)
        for probe in self.probes:
            probe.probe.to(job.device)
        errors = [edit_errors(model, cases, self.edits()).mean(1) for cases in self.cases]
        return Result({"errors": np.mean(errors, axis=0).tolist()})


def ranked_edits(run: Run[EditSearch]) -> list[Edit]:
    """A search's edits, from the least error to the most."""
    edits = run.config.edits()
    return [edits[i] for i in np.argsort(run.metrics["errors"], kind="stable")]


@dataclass(frozen=True)
class WthorCount:
    """How many games the WTHOR base holds: legal ("games"), "skipped", and "distinct" up to symmetry."""

    kind: ClassVar[str] = "othello-count"
    base: str = wthor.NAME

    def __str__(self) -> str:
        return f"the count of {self.base}"

    def compute(self, job: Job) -> Result:
        read = wthor.read_wthor()
        return Result(read.inputs | {"distinct": len(read.games.distinct())})
