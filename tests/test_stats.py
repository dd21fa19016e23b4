import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mechlib.stats import mean_interval, wilson


@given(st.integers(1, 10**6), st.floats(0, 1))
def test_wilsons_ends_are_where_the_score_test_just_rejects(n, share):
    k = round(share * n, 1)
    low, high = wilson(k, n)
    assert 0 <= low <= k / n <= high <= 1 and low < high
    for end in (low, high):
        assert abs(k / n - end) == pytest.approx(
            1.959964 * math.sqrt(end * (1 - end) / n), rel=1e-5, abs=1e-12
        )


def test_wilson_takes_the_counts_that_torch_gives_and_an_empty_sample():
    assert wilson(torch.tensor(3), torch.tensor(10)) == wilson(np.float32(3), np.int64(10)) == wilson(3, 10)
    assert wilson(0, 0) == (0, 1)


def test_the_t_interval_matches_the_table_and_covers_95_percent():
    assert mean_interval([1, 2, 3]) == pytest.approx(2 + np.array([-1, 1]) * 4.3027 / math.sqrt(3), abs=1e-4)
    intervals = map(mean_interval, np.random.default_rng(0).normal(size=(1000, 3)))
    assert np.mean([low < 0 < high for low, high in intervals]) == pytest.approx(0.95, abs=0.02)
    assert np.isnan(mean_interval([1])).all() and mean_interval([2, 2]) == (2, 2)
