"""Gather many runs into tables, and compare their arms."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from typing import Any

import joblib
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import permutation_test

from mechlib.groups.circuits import FORMATION_SITES, Circuit, classify, voters
from mechlib.groups.codes import code_sectors
from mechlib.groups.experiment import Experiment
from mechlib.groups.mechanisms import EARLY_TESTS, MLP_TESTS
from mechlib.groups.stack import fill
from mechlib.groups.task import Task
from mechlib.runs import Run, Store
from mechlib.stats import wilson
from mechlib.sweeps import sweep
from mechlib.transformer import Transformer

TYPES = {"seed": int, "mature": bool, "mature_step": float, "test_accuracy": float, "purity": float}


def collect(
    store: Store, plan: Sequence[Experiment], workers: int | None = None, scheduler: str | None = None
) -> list[Run[Experiment]]:
    """The runs of `plan`. Missing ones are trained seed by seed, so that a killed sweep leaves balanced arms.

    A GPU trains them stacked. Their weights are cached too, except from a cluster, which sends back only the
    measurements.
    """
    missing = sorted(store.missing(plan), key=lambda experiment: experiment.seed)
    if store.device != "cpu" and not scheduler:
        fill(store, missing, weights=True, workers=workers)
    runs = dict(
        zip(
            missing,
            sweep(store, missing, store.device == "cpu" and not scheduler, workers, scheduler),
            strict=True,
        )
    )
    return [runs.get(experiment) or store.get(experiment) for experiment in plan]


def cost(plan: Sequence[Experiment], workers: int | None = None) -> float:
    """Roughly the seconds that `plan` takes on this CPU if no run stops early."""
    seconds = [experiment.steps * experiment.step_seconds() + 5 for experiment in plan]
    return max(*seconds, sum(seconds) / (workers or joblib.cpu_count(only_physical_cores=True)))


def census_table(runs: Iterable[Run[Experiment]]) -> pd.DataFrame:
    """One row a run, the immature, diverged and failed ones included.

    "circuit" is its name, the next columns are the fields of `Circuit`, and "run" holds the run.
    """
    rows = []
    for run in runs:
        circuit, metrics = classify(run.metrics, run.config.group), run.metrics
        row = run.config.recipe.optimizer, run.config.seed, circuit.mature, metrics.get("mature_step")
        rows.append([*row, metrics.get("test_accuracy"), str(circuit), *astuple(circuit), run])
    columns = ["optimizer", "seed", "mature", "mature_step", "test_accuracy", "circuit"]
    return pd.DataFrame(rows, columns=[*columns, *(f.name for f in fields(Circuit)), "run"]).astype(TYPES)


def shares_table(models: pd.DataFrame) -> pd.DataFrame:
    """For each row of a `census_table`, each sector's share of the code where the product forms."""
    places = zip(models.run, models.place, strict=True)
    shares: list[dict[str, float]] = [
        run.metrics["sites"][place]["shares"] if "sites" in run.metrics else {} for run, place in places
    ]
    return pd.DataFrame(shares, index=models.index, dtype=float)


def mechanism_table(models: pd.DataFrame) -> pd.DataFrame:
    """For each row of a `census_table`: forcing a product at layer 1's attention and MLP, and the stored
    tests of `mechanisms`. Those that do not apply to a model, or that its run lacks, are NaN.
    """
    rows = [
        {f"force {site}": run.metrics["sites"][site]["force"] for site in ("attention 1", "MLP 1 output")}
        | run.metrics.get("mechanism", {})
        for run in models.run
    ]
    columns = ["force attention 1", "force MLP 1 output", *MLP_TESTS, *EARLY_TESTS]
    return pd.DataFrame(rows, models.index, columns, dtype=float)


def site_table(run: Run[Experiment]) -> pd.DataFrame:
    """`measure_circuit`'s numbers by site, with a column for each sector's share."""
    sites = run.metrics["sites"]
    flat = {
        site: {k: v for k, v in row.items() if k != "shares"} | row["shares"] for site, row in sites.items()
    }
    return pd.DataFrame.from_dict(flat, orient="index")


@dataclass(frozen=True)
class Example:
    """A run with its model opened, ready for the instruments."""

    run: Run[Experiment]
    model: Transformer
    task: Task
    circuit: Circuit
    sites: pd.DataFrame

    @classmethod
    def open(cls, store: Store, experiment: Experiment) -> "Example":
        """If its weights are not stored, this retrains the model; on another machine it may end otherwise."""
        run = store.get(experiment, weights=True)
        model = Transformer.from_weights(experiment.shape, run.weights).to(store.device)
        circuit = classify(run.metrics, experiment.group)
        return cls(run, model, experiment.task(store.device), circuit, site_table(run))

    @property
    def shares(self) -> dict[str, float]:
        """Of the product code where it forms."""
        return self.run.metrics["sites"][self.circuit.place]["shares"]

    def summary(self) -> dict[str, Any]:
        config, scores = (
            self.run.config,
            {"purity": self.circuit.purity, "test accuracy": self.run.metrics["test_accuracy"]},
        )
        settings = {"embeddings": config.embed_std, "dropout": config.dropout, "seed": config.seed}
        settings |= {"mature at": self.run.metrics["mature_step"], "steps": self.run.metrics["steps"]}
        return (
            {"circuit": str(self.circuit), "optimizer": config.recipe.optimizer}
            | settings
            | {name: round(score, 3) for name, score in scores.items()}
        )


def stacked(models: pd.DataFrame, table: Callable[[Run[Experiment]], pd.DataFrame]) -> pd.DataFrame:
    """`table(run)` for each row of a `census_table`, end to end, with its labels and index ("model")."""
    parts = {model: table(run) for model, run in models.run.items() if run.origin != "failed"}
    rows = pd.concat(parts, names=["model"]).reset_index("model").reset_index(drop=True)
    return rows.join(models[models.columns.difference([*rows, "run"])], on="model")


def accuracy_curves(run: Run[Experiment]) -> pd.DataFrame:
    """Rows of "step", "pairs" (training or test) and "accuracy"."""
    sides = {"test": run.arrays["test_accuracy"].numpy(), "training": run.arrays["train_accuracy"].numpy()}
    return (
        pd.DataFrame(sides, index=_steps(run))
        .reset_index()
        .melt("step", var_name="pairs", value_name="accuracy")
    )


def formation_table(run: Run[Experiment], measure: str, site: str = "final") -> pd.DataFrame:
    """Each sector's "shares" or "readout" at one of `FORMATION_SITES`, by step."""
    values = run.arrays[measure][:, FORMATION_SITES.index(site)].float().numpy()
    return pd.DataFrame(values, index=_steps(run), columns=[s.name for s in code_sectors(run.config.group)])


def readout_curves(run: Run[Experiment]) -> pd.DataFrame:
    """Rows of "step", "sector" and "readout" where the product forms; "test accuracy" is one more sector."""
    curves = formation_table(run, "readout", classify(run.metrics, run.config.group).place)
    curves["test accuracy"] = run.arrays["test_accuracy"].numpy()
    return curves.reset_index().melt("step", var_name="sector", value_name="readout")


def leaders(run: Run[Experiment], fractions: ArrayLike) -> np.ndarray:
    """The leading family at the last measurement before each fraction of the way to maturity.

    Noise favours large irreps, so each sector counts by its excess over the median share a dimension.
    """
    chosen = voters(run.config.group)
    place, ranks = classify(run.metrics, run.config.group).place, np.array([s.rank for s in chosen])
    shares = formation_table(run, "shares", place)[[sector.name for sector in chosen]]
    excess = shares - np.outer((shares / ranks).median(axis=1), ranks)
    steps = np.asarray(fractions) * (run.metrics["mature_step"] or run.metrics["steps"])
    by_family = excess.T.groupby(np.array([sector.family for sector in chosen])).sum()
    return by_family.idxmax().reindex(steps, method="ffill").to_numpy()


def transfer_table(run: Run[Experiment]) -> pd.DataFrame:
    """Each sector's "family", and the affine transfer of the learned code "to" and "from" its ideal code."""
    rows = [(sector.family, *run.metrics["transfer"][sector.name]) for sector in voters(run.config.group)]
    return pd.DataFrame(rows, columns=["family", "to", "from"])


def crossing(curve: pd.Series, level: float) -> float:
    """The step at which `curve` first reaches `level`, interpolated between measurements; NaN if never."""
    (above,) = np.nonzero(curve.to_numpy() >= level)
    if not above.size:
        return np.nan
    around = curve.iloc[max(above[0] - 1, 0) : above[0] + 1]
    return float(np.interp(level, around.to_numpy(), around.index))


def proportions(table: pd.DataFrame) -> pd.DataFrame:
    """Each outcome's (the last column's) "count" of "n" in each arm, its "rate", "low" and "high"."""
    *arms, outcome = table.columns
    counts = table.groupby([*arms, outcome], sort=False).size().unstack(fill_value=0)
    rows = counts.stack().to_frame("count").join(counts.sum(axis=1).rename("n")).reset_index()
    rows[["low", "high"]] = [wilson(count, n) for count, n in zip(rows["count"], rows.n, strict=True)]
    return rows.assign(rate=rows["count"] / rows.n)


def paired_p_value(features: pd.DataFrame, seeds: pd.Series, arms: pd.Series) -> float:
    """A permutation test of "the arm makes no difference to the features", on the seeds that all arms have.

    The statistic is the variance between the arms' means, summed over features. Arms are shuffled within each
    seed, so whatever a seed's initial weights and split decide cannot count as an effect.
    """
    width = arms.nunique()
    complete = seeds.map(seeds.value_counts()) == width
    if width < 2 or complete.sum() < 2 * width or features.empty:
        return 1.0
    table = features[complete].set_index([seeds[complete], arms[complete]]).sort_index()
    values = table.to_numpy(dtype=float)

    def spread(*rows: np.ndarray, axis: int) -> np.ndarray:
        return values[np.stack(rows).astype(int)].mean(-2).var(0).sum(-1)

    rows = np.arange(len(values)).reshape(-1, width).T
    found = permutation_test(
        rows, spread, permutation_type="samples", alternative="greater", batch=500, rng=0
    )
    return float(found.pvalue)


def _steps(run: Run[Experiment]) -> pd.Index:
    return pd.Index(run.arrays["step"].numpy(), name="step")
