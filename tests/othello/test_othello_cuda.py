"""A GPU against the CPU."""

import pytest
import torch

from mechlib.optimizers import Recipe
from mechlib.othello.cases import random_cases
from mechlib.othello.edits import GradientEdit, VectorEdit
from mechlib.othello.games import random_games
from mechlib.othello.sources import Synthetic
from mechlib.othello.surveys import EditSearch, Legality, Probing, Subject, stored_probes
from mechlib.othello.training import Checks, Training
from mechlib.runs import Store
from mechlib.training import Job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CHECKS = Checks(times=1, games=50, probe_games=20, probe_steps=10, cases=10)
TINY = Training(
    Synthetic(6),
    layers=2,
    width=32,
    heads=2,
    steps=60,
    batch=8,
    recipe=Recipe("muon", 0.02, 0.1),
    checks=CHECKS,
)


def on_both(config):
    return (config.compute(Job(device)).metrics for device in ("cpu", "cuda"))


def test_training_follows_the_cpu():
    here, there = on_both(TINY)
    assert there["first_losses"] == pytest.approx(here["first_losses"], abs=0.02)
    assert there["log"][-1]["illegal"] == pytest.approx(here["log"][-1]["illegal"], abs=0.08)


def test_legality_probes_and_edits_agree_with_the_cpu(tmp_path):
    subject = Subject.untrained("untrained", TINY)
    here, there = on_both(Legality(subject, TINY.source, 50))
    assert there["model"]["value"] == pytest.approx(here["model"]["value"], abs=0.01)
    probing = Probing(subject, TINY.source, "mine", 0, 40, 30)
    here, there = on_both(probing)
    assert there["validation"] == pytest.approx(here["validation"], abs=0.02)
    probes = stored_probes(Store(cache=tmp_path).get(probing, weights=True))
    cases = [random_cases(random_games(40, 6), 40)]
    here, there = on_both(EditSearch(subject, probes, [VectorEdit(), GradientEdit()], cases))
    assert there["errors"] == pytest.approx(here["errors"], abs=0.2)
