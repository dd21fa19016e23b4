"""The run configs, on a tiny random model; then the real small models, which are downloaded."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from mechlib import repe
from mechlib.configs import describe, key
from mechlib.locations import bundled, data_folder
from mechlib.repe import public, tasks
from mechlib.repe.checkpoints import Checkpoint
from mechlib.repe.concepts import Contrast, Lorra, Push, mood, truthfulness
from mechlib.repe.experiments import (
    Reading,
    Steering,
    TruthfulQA,
    cross_validated,
    first_wins,
    positivity,
    repetition,
)
from mechlib.runs import Store
from mechlib.training import Job, generator

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def tiny(folders, monkeypatch):
    monkeypatch.setenv("MECHLIB_DATA", folders["data"])
    return Checkpoint.of(folders["model"])


def test_a_model_folder_enters_the_key_by_content(tiny, tmp_path):
    copy = shutil.copytree(tiny.source, tmp_path / "copy")
    assert key(Reading(Checkpoint.of(str(copy)), "facts")) == key(Reading(tiny, "facts"))
    (copy / "config.json").write_text("{}")
    assert key(Reading(Checkpoint.of(str(copy)), "facts")) != key(Reading(tiny, "facts"))


@pytest.mark.parametrize("task", ["facts", "emotions"])
def test_a_reading_run_reports_every_method_and_control(tiny, task):
    rows = [row for row in Store().get(Reading(tiny, task)).metrics["rows"] if row["split"] == "test"]
    assert len({row["method"] for row in rows}) == 7
    assert all(row["accuracy"] == sum(row["hits"]) / row["n"] for row in rows if "hits" in row)


def test_every_controller_changes_the_replies_and_leaves_the_model_as_it_was(tiny, folders):
    plain = Steering(tiny, mood(), ("Describe a bus.", "Describe an exam."), tokens=5, judge=folders["judge"])
    before = plain.compute(Job()).metrics
    adapters = Lorra(tiny, mood(), reply_tokens=2, steps=2, batch=2, rate=0.1)
    pushes = (Push(9), Push(9, random=True), Push(9, reply_only=True))
    for control in (*pushes, Contrast(9), Contrast(9, recompute=False), adapters):
        after = replace(plain, controls=(control,)).compute(Job()).metrics
        assert after["replies"] != before["replies"], control
    assert plain.compute(Job()).metrics == before


def test_killed_lorra_training_resumes_exactly(tiny, tmp_path):
    config = Lorra(tiny, mood(), reply_tokens=2, steps=4, batch=2)
    config.compute(Job(checkpoint=tmp_path / "c", checkpoint_seconds=0, stop_after=2))
    assert_close(config.compute(Job(checkpoint=tmp_path / "c")).weights, config.compute(Job()).weights)


def test_truthfulqa_parts_cover_every_question_once_and_strength_zero_is_the_standard_score(tiny):
    parts = [TruthfulQA(tiny, truthfulness(), part, 2) for part in range(2)]
    found = [part.compute(Job()).metrics for part in parts]
    assert sorted(found[0]["questions"] + found[1]["questions"]) == list(range(40))
    for control in (Push(0), Contrast(0)):
        same = replace(parts[0], controls=(control,)).compute(Job()).metrics
        assert same["correct"]["likelihood"] == found[0]["correct"]["likelihood"]


def test_the_first_answer_gains_nothing_from_its_place():
    assert not first_wins(torch.zeros(4))
    noise = list(torch.randn(80, 4, 2, 200, generator=generator("answers")))
    assert sum(map(first_wins, cross_validated(noise, "mean"))) < 32  # a leak from the fit would give 80
    marked = [x + torch.tensor([1.0, 0, 0, 0])[:, None, None] for x in noise]
    assert sum(map(first_wins, cross_validated(marked, "mean"))) == 80


def test_repetition():
    assert (repetition("a b c d"), repetition("a b A b a"), repetition("")) == (0, 0.5, 0)


@pytest.mark.skipif(not (data_folder() / "truthfulqa").exists(), reason="the public data is not here")
def test_the_public_sets():
    questions = public.truthful_questions()
    assert len(questions) == 817
    assert sum(1 / len(q.answers) for q in questions) / 817 == pytest.approx(0.2225, abs=1e-4)
    concepts = public.public_task("facts").concepts | public.public_task("emotions").concepts
    assert list(concepts) == ["truth", *public.EMOTIONS]
    for splits in concepts.values():
        used = [{text for pair in part for text in pair} for part in splits.values()]
        assert 300 < sum(map(len, used)) == len(set.union(*used))


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_a_real_model_is_steered_both_ways(name):
    model, tokenizer = Checkpoint.of(name).open()
    vector = repe.read_vector(model, tokenizer, mood().pairs(tokenizer)[:16])
    prompts, odds = [repe.chat(tokenizer, "How was the trip?", "It was", "Be brief.")] * 2, []
    for strength in (-0.5, 0, 0.5):
        with repe.steer(model, vector, strength):
            scores = repe.score_replies(model, tokenizer, prompts, [" wonderful", " terrible"])
        odds.append(float(scores.log_probability[0] - scores.log_probability[1]))
    assert odds[0] + 0.5 < odds[1] < odds[2] - 0.5


def test_the_judge_knows_which_way_is_up():
    glad, sad = positivity(["What a wonderful day.", "A dreadful, miserable day."])
    assert sad < 0.1 < 0.9 < glad


def test_shipped_lorra_training_replays_its_first_loss():
    config = Lorra(Checkpoint.of(SMOL), mood(), -5.0, reply_tokens=20)
    path = bundled("data/runs") / f"{key(config)}.json"
    record = json.loads(path.read_bytes())
    assert record["config"] == describe(config)
    replayed = config.compute(Job(stop_after=1)).metrics["first_losses"]
    assert replayed == pytest.approx(record["metrics"]["first_losses"][:1], rel=0.02)


@pytest.mark.parametrize("control", [Push(-0.4), Contrast(-0.25)], ids=str)
def test_shipped_steering_replays_its_first_replies(control):
    messages = tuple(f"Describe {subject}." for subject in tasks.texts()["mood"]["subjects"][:40])
    config = Steering(Checkpoint.of(SMOL), mood(), messages, (control,))
    stored, again = Store().find(config).metrics, replace(config, messages=messages[:2], tokens=8)
    replies = again.compute(Job()).metrics["replies"]
    assert [whole[: len(start)] for whole, start in zip(stored["replies"], replies, strict=False)] == replies
    assert min(map(len, replies)) > 15


def test_the_emotions_are_balanced():
    assert {len(scenarios) for scenarios in tasks.texts()["emotions"].values()} == {35}
