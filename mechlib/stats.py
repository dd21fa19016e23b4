"""Intervals for the reports' numbers."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


def wilson(successes: float, n: int) -> tuple[float, float]:
    """The 95% Wilson interval of a proportion; all of [0, 1] for an empty sample."""
    if not n:
        return 0.0, 1.0
    low, high = stats.binomtest(round(float(successes)), int(n)).proportion_ci(method="wilson")
    return float(low), float(high)


def mean_interval(values: ArrayLike) -> tuple[float, float]:
    """The 95% t interval of the mean of independent values; NaN for a single one."""
    sample = np.asarray(values, dtype=float)
    if sample.size < 2:
        return np.nan, np.nan
    half = stats.t.ppf(0.975, sample.size - 1) * stats.sem(sample)
    return float(sample.mean() - half), float(sample.mean() + half)
