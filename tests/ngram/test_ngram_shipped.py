"""A shipped run must not outlive the code that made it."""

import json

import pytest

from mechlib.configs import key
from mechlib.locations import MissingData, bundled
from mechlib.ngram.census import counted
from mechlib.ngram.corpus import load_corpus
from mechlib.ngram.experiment import Experiment
from mechlib.ngram.memory import Memory
from mechlib.ngram.text import Text
from mechlib.training import Job


def rebuilt(config):
    text = Text(**config["text"] | {"corpus": load_corpus(config["text"]["corpus"]["name"])})
    memory = config["memory"] and Memory(**config["memory"] | {"orders": tuple(config["memory"]["orders"])})
    return Experiment(**config | {"text": text, "memory": memory})


def recipes():
    """One shipped run of each arm, those on one corpus together."""
    found = {}
    for path in sorted(bundled("data/runs").glob("ngram/*.json")):
        record = json.loads(path.read_bytes())
        if "seed" in record["config"]:
            name = str(rebuilt(record["config"])).rsplit(",", 1)[0]
            found.setdefault(name, pytest.param(path.stem, record, id=name))
    return [found[name] for name in sorted(found)]


@pytest.mark.parametrize(("stem", "record"), recipes())
def test_a_shipped_runs_first_losses_replay(stem, record):
    experiment, losses = rebuilt(record["config"]), record["metrics"]["first_losses"]
    assert key(experiment) == f"ngram/{stem}"
    try:
        counted(experiment.text)
    except MissingData as error:
        pytest.skip(str(error))
    assert experiment.compute(Job(stop_after=len(losses))).metrics["first_losses"] == pytest.approx(
        losses, abs=1e-4
    )
