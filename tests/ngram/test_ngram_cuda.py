"""A GPU against the CPU."""

from dataclasses import replace

import pytest
import torch

from mechlib.ngram.memory import Memory
from mechlib.training import Job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("memory", [None, Memory(rows=256), Memory(rows=None, start="zero", steady=True)])
def test_a_run_follows_the_cpu(small, memory):
    here, there = (replace(small, memory=memory).compute(Job(device)) for device in ("cpu", "cuda"))
    torch.testing.assert_close(there.arrays["losses"].cpu(), here.arrays["losses"], rtol=0, atol=0.02)
    last, expected = (result.metrics["log"][-1]["validation"] for result in (there, here))
    assert last == pytest.approx(expected, abs=0.02)
