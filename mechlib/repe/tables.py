"""A report's tables: sets of runs on one model, read from the store or computed with notice."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mechlib.progress import progress
from mechlib.repe.checkpoints import Checkpoint
from mechlib.repe.concepts import Contrast, Lorra
from mechlib.repe.experiments import Steering, TruthfulQA
from mechlib.runs import Store

Plan = Callable[[Checkpoint], Mapping[Hashable, Any]]
"""A table's run configs for a model, by name."""

SECONDS_PER_BILLION = 110  # a typical run, for each 10⁹ parameters, on one CPU core in float32


@dataclass(frozen=True)
class Table:
    """The metrics of a plan's runs on `model`, by name."""

    model: Checkpoint
    metrics: dict[Any, dict[str, Any]]

    def __getitem__(self, name: Hashable) -> dict[str, Any]:
        return self.metrics[name]


@dataclass(frozen=True)
class Tables:
    """Tables for `model` and the rest of its `family`, smallest first. With `full`, none is left missing.

    `announce` is told, before anything is computed, how many runs on which model, and roughly the seconds.
    """

    store: Store
    model: Checkpoint
    family: Sequence[Checkpoint]
    full: bool
    announce: Callable[[int, Checkpoint, float], None]

    def on(self, model: Checkpoint, plan: Plan, compute: bool = False) -> Table | None:
        """The table for `model`, or None if a run is missing and is not to be computed."""
        configs = plan(model)
        if not (compute or self.full or all(map(self.store.has, configs.values()))):
            return None
        if todo := self.store.missing(configs.values()):
            size = model.open(self.store.device)[0].num_parameters() / 1e9
            self.announce(len(todo), model, SECONDS_PER_BILLION * size * sum(map(_effort, todo)))
            with progress(model.name, total=len(todo), unit="run") as bar:
                for config in todo:
                    self.store.get(config, weights=isinstance(config, Lorra))
                    bar.update()
        return Table(model, {name: self.store.get(config).metrics for name, config in configs.items()})

    def each(self, plan: Plan) -> list[Table]:
        """The tables of the family that there are, smallest model first."""
        return [table for model in self.family if (table := self.on(model, plan))]

    def best(self, plan: Plan, compute: bool = False) -> Table | None:
        """The table for `model` if there is one, else for the largest model that has one.

        If none has and `compute` is set, it is computed for `model`.
        """
        found = self.each(plan)
        own = [table for table in found if table.model == self.model]
        return (own or found)[-1] if found else self.on(self.model, plan, compute)


def _effort(config: Any) -> float:
    """A run's cost, in typical runs."""
    if isinstance(config, Lorra):
        return config.steps * (config.reply_tokens + 10) / 130
    contrasted = any(isinstance(control, Contrast) for control in getattr(config, "controls", ()))
    if isinstance(config, TruthfulQA):
        return (35 if contrasted else 15) / config.parts
    if isinstance(config, Steering):
        return len(config.messages) * (config.tokens + 20) / 1600 * (2 if contrasted else 1)
    return 1.0
