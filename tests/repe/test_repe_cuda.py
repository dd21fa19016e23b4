"""A GPU against the CPU, on a tiny random model."""

import pytest
import torch

from mechlib import repe
from mechlib.repe.checkpoints import Checkpoint
from mechlib.repe.concepts import Contrast, Lorra, Push, mood
from mechlib.repe.experiments import Reading, Steering
from mechlib.training import Job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_vector_is_the_cpus(model, tokenizer, pairs, vector):
    there = repe.read_vector(model.cuda(), tokenizer, pairs, layers=[1, 2])
    assert torch.cosine_similarity(there.directions.cpu(), vector.directions).min() > 0.999


def test_readings_are_the_cpus(folders, monkeypatch):
    monkeypatch.setenv("MECHLIB_DATA", folders["data"])
    reading = Reading(Checkpoint.of(folders["model"]), "facts")
    here, there = (
        [row["accuracy"] for row in reading.compute(Job(d)).metrics["rows"]] for d in ("cpu", "cuda")
    )
    assert sum(a == b for a, b in zip(here, there, strict=True)) > 0.9 * len(here)


@pytest.mark.parametrize("control", ["push", "contrast", "lorra"])
def test_steered_replies_are_the_cpus(folders, control):
    tiny = Checkpoint.of(folders["model"])
    adapters = Lorra(tiny, mood(), reply_tokens=2, steps=2, batch=2, rate=0.1)
    controls = ({"push": Push(9), "contrast": Contrast(9), "lorra": adapters}[control],)
    run = Steering(tiny, mood(), ("Describe a bus.", "Describe an exam."), controls, 0, 5, folders["judge"])
    assert run.compute(Job("cuda")).metrics["replies"] == run.compute(Job()).metrics["replies"]
