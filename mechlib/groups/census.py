"""Many runs as tables, and the tests that compare them."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mechlib.groups.circuits import FORMATION_SITES, classify
from mechlib.groups.codes import code_sectors
from mechlib.groups.experiment import Experiment
from mechlib.runs import Run

COLUMNS = [
    "optimizer",
    "seed",
    "mature",
    "mature step",
    "test accuracy",
    "circuit",
    "sector",
    "site",
    "leader",
]


def census_table(runs: Iterable[Run[Experiment]]) -> pd.DataFrame:
    """One row a run, the immature, diverged and failed ones included. The column "run" holds the run."""
    rows = []
    for run in runs:
        config, circuit = run.config, classify(run.metrics, run.config.group)
        row = [config.recipe.optimizer, config.seed, circuit.mature, run.metrics.get("mature_step")]
        row += [run.metrics.get("test_accuracy"), str(circuit), circuit.sector, circuit.site, circuit.leader]
        rows.append([*row, circuit.purity, run])
    types = {"seed": int, "mature": bool, "mature step": float, "test accuracy": float, "purity": float}
    return pd.DataFrame(rows, columns=[*COLUMNS, "purity", "run"]).astype(types)


def shares_table(runs: pd.Series, site: str = "final") -> pd.DataFrame:
    """The product code's share in each sector at `site`, indexed like `runs`. A diverged run has none."""
    shares = [run.metrics["sites"][site]["shares"] if "sites" in run.metrics else {} for run in runs]
    return pd.DataFrame(shares, index=runs.index, dtype=float)


def curve_table(run: Run[Experiment]) -> pd.DataFrame:
    """Accuracy and loss through training, by step."""
    names = ("train_accuracy", "test_accuracy", "train_loss", "test_loss")
    return pd.DataFrame(
        {name.replace("_", " "): run.arrays[name].numpy() for name in names}, index=_steps(run)
    )


def formation_table(run: Run[Experiment], measure: str, site: str = "final") -> pd.DataFrame:
    """Each sector's "shares" or "readout" at one of `FORMATION_SITES`, by step."""
    values = run.arrays[measure][:, FORMATION_SITES.index(site)].float().numpy()
    return pd.DataFrame(values, index=_steps(run), columns=[s.name for s in code_sectors(run.config.group)])


def crossing(curve: pd.Series, level: float) -> float:
    """The step at which `curve` first reaches `level`, interpolated between measurements; NaN if never."""
    (above,) = np.nonzero(curve.to_numpy() >= level)
    if not above.size:
        return np.nan
    around = curve.iloc[max(above[0] - 1, 0) : above[0] + 1]
    return float(np.interp(level, around.to_numpy(), around.index))


def paired_permutation_test(outcomes: ArrayLike, shuffles: int = 9999, seed: int = 0) -> float:
    """The p-value for "the arm makes no difference", from outcomes of shape `[seed, arm, feature]`.

    The statistic is the variance between the arms' means, summed over features. Arms are shuffled within each
    seed, so whatever a seed's initial weights and split decide cannot count as an effect.
    """
    values, rng = np.asarray(outcomes, dtype=float), np.random.default_rng(seed)
    if not np.isfinite(values).all():
        raise ValueError("outcomes must be finite")
    seeds, arms = values.shape[:2]
    rows, order = np.arange(seeds)[:, None], np.tile(np.arange(arms), (seeds, 1))

    def spread(order: np.ndarray) -> float:
        return values[rows, order].mean(0).var(0).sum()

    observed = spread(order) - 1e-12
    return (1 + sum(int(spread(rng.permuted(order, axis=1)) >= observed) for _ in range(shuffles))) / (
        1 + shuffles
    )


def _steps(run: Run[Experiment]) -> pd.Index:
    return pd.Index(run.arrays["step"].numpy(), name="step")
