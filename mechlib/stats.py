"""Intervals for the reports' numbers."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


def wilson(successes: float, n: float) -> tuple[float, float]:
    """The 95% Wilson interval of a proportion; all of [0, 1] for an empty sample.

    The counts need not be whole, as scipy's must: related items count as fewer independent ones.
    """
    if not n:
        return 0.0, 1.0
    share, pull = float(successes) / float(n), float(stats.norm.ppf(0.975)) ** 2 / float(n)
    centre, half = share + pull / 2, (pull * share * (1 - share) + pull**2 / 4) ** 0.5
    low, high = (centre - half) / (1 + pull), (centre + half) / (1 + pull)
    return max(0.0, min(share, low)), min(1.0, max(share, high))  # rounding can put an end on the wrong side


def mean_interval(values: ArrayLike) -> tuple[float, float]:
    """The 95% t interval of the mean of independent values; NaN for a single one."""
    sample = np.asarray(values, dtype=float)
    if sample.size < 2:
        return np.nan, np.nan
    half = stats.t.ppf(0.975, sample.size - 1) * stats.sem(sample)
    return float(sample.mean() - half), float(sample.mean() + half)
