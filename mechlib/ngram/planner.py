"""Which of a report's runs to train now, and which only to read if they are stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mechlib.ngram.experiment import Experiment
from mechlib.report import duration
from mechlib.runs import Run, Store
from mechlib.sweeps import sweep

CORE_FLOPS = 35e9  # a second, as one laptop core sustains over a whole run


def core_seconds(e: Experiment) -> float:
    """Roughly how long one CPU core needs for `e`."""
    weights = e.width * (e.text.vocab + e.layers * (12 * e.width + 2 * e.text.context))
    return 6 * weights * e.steps * e.batch * e.text.context / CORE_FLOPS


@dataclass
class Planner:
    """Trains the `core` arms, or all if `full`. Under the store's `retrain` it also redoes what is stored."""

    store: Store
    seeds: Sequence[int]
    full: bool
    announce: Callable[[str], object]
    workers: int | None = None
    asked: set[Experiment] = field(default_factory=set)
    found: set[Experiment] = field(default_factory=set)
    lost: dict[Experiment, str] = field(default_factory=dict)  # runs that failed or diverged, and why

    def runs(
        self, arms: Mapping[str, Experiment], core: bool = False, seeds: int | None = None
    ) -> dict[str, list[Run[Experiment]]]:
        """Each arm's finished runs, over the first `seeds` seeds (by default all). An arm may have none."""
        plan = {name: [replace(arm, seed=seed) for seed in self.seeds[:seeds]] for name, arm in arms.items()}
        configs = list(dict.fromkeys(config for arm in plan.values() for config in arm))
        runs = {run.config: run for run in self.store.available(configs)}
        wanted = configs if core or self.full else list(runs)
        if todo := self.store.missing(wanted):
            for config in todo:
                config.check_fits(self.store.device)
            cost = duration(sum(map(core_seconds, todo)))
            count = f"{len(todo)} run" + "s" * (len(todo) > 1)
            self.announce(f"Training {count} ({', '.join(arms)}): about {cost} on one CPU core.")
            runs |= {run.config: run for run in sweep(self.store, todo, workers=self.workers)}
        for config, run in runs.items():
            if run.origin == "failed" or run.metrics["diverged"]:
                self.lost[config] = run.about.get("error", "it diverged")
        self.asked.update(configs)
        self.found.update(runs.keys() - self.lost.keys())
        for name, arm in plan.items():
            if core and not self.found.intersection(arm):
                raise ValueError(f"no run of the arm {name!r} finished. {arm[0]}: {self.lost[arm[0]]}")
        return {name: [runs[config] for config in arm if config in self.found] for name, arm in plan.items()}

    def lacking(self, arms: Mapping[str, Sequence[Run[Experiment]]], seeds: int | None = None) -> str | None:
        """Why `arms` cannot carry a verdict yet, or None."""
        needed = len(self.seeds[:seeds])
        short = [f"{name} ({len(runs)} of {needed})" for name, runs in arms.items() if len(runs) < needed]
        if not short:
            return "A verdict needs three seeds or more." if seeds is None and needed < 3 else None
        if len(short) > 4:
            short[3:] = [f"{len(short) - 3} more arms are short"]
        remedy = "The others failed or diverged." if self.full else "Set full to compute the others."
        return f"Runs so far: {'; '.join(short)}. {remedy}"

    def summary(self) -> str:
        absent = self.asked - self.found - self.lost.keys()
        sentences = [
            f"This report stands on {len(self.found)} training runs, which one CPU core rebuilds in about "
            f"{duration(sum(map(core_seconds, self.found)))} if it has nothing else to do. (The list "
            "under the table gives wall time, on a machine that may have been busy.)"
        ]
        if absent:
            cost = duration(sum(map(core_seconds, absent)))
            sentences.append(f"Its plan holds {len(absent)} more, which full computes in about {cost}.")
        return " ".join(sentences + [f"Left out: {config} ({why})." for config, why in self.lost.items()])
