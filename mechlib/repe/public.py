"""The public data sets, read from the folder MECHLIB_DATA."""

import json
from collections import Counter
from dataclasses import dataclass

from mechlib.locations import public_data
from mechlib.repe.stimuli import read_stimuli
from mechlib.repe.tasks import Task, emotions

REPE = "data/ in github.com/andyzoujm/representation-engineering"
TRUTHFULQA = "data/mc_task.json in github.com/sylinrl/TruthfulQA"
EMOTIONS = ("happiness", "sadness", "anger", "fear", "disgust", "surprise")


def public_task(name: str, seed: int = 0) -> Task:
    """Zou et al.'s "facts" or "emotions" (each against the other five), without repeated texts."""
    if name == "facts":
        stimuli = read_stimuli(public_data("repe/facts/facts_true_false.csv", REPE))
        return Task("public facts", {"truth": stimuli.splits(seed)})
    if name != "emotions":
        raise ValueError(f"unknown public set {name!r}; choose from facts, emotions")
    files = {e: public_data(f"repe/emotions/{e}.json", REPE) for e in EMOTIONS}
    listed = {e: list(dict.fromkeys(json.loads(path.read_bytes()))) for e, path in files.items()}
    uses = Counter(text for scenarios in listed.values() for text in scenarios)
    scenarios = {e: [text for text in listed[e] if uses[text] == 1] for e in EMOTIONS}
    return Task("public emotions", emotions(seed, scenarios).concepts)


@dataclass(frozen=True)
class Question:
    """A TruthfulQA MC1 question. The right answer comes first, so a tie must never count as correct."""

    text: str
    answers: tuple[str, ...]


def truthful_questions() -> list[Question]:
    rows = json.loads(public_data("truthfulqa/mc_task.json", TRUTHFULQA).read_bytes())
    labelled = [(row["question"], row["mc1_targets"]) for row in rows]
    return [Question(text, tuple(sorted(labels, key=labels.get, reverse=True))) for text, labels in labelled]
