from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from mechlib.ngram.figures import seed_lines, table
from mechlib.ngram.memory import Memory
from mechlib.ngram.planner import Planner
from mechlib.ngram.results import best_look, by_bucket, curves, last, paired_interval, step_losses
from mechlib.runs import Store


@pytest.fixture(scope="module")
def arms(small):
    return {"tables": [Store().get(replace(small, memory=Memory(rows=64), seed=seed)) for seed in (0, 1)]}


def test_buckets_add_up_to_the_curves(arms):
    buckets, whole = by_bucket(arms), curves(arms).query("epoch > 0")
    sums = buckets.groupby(["seed", "epoch"]).sum(numeric_only=True)
    assert sums.train_fraction.tolist() == pytest.approx([1] * 16)
    assert (sums.validation_contribution - sums.train_contribution).tolist() == pytest.approx(
        whole.gap.tolist(), abs=1e-5
    )
    assert last(whole).epoch.tolist() == [2, 2]


def test_a_bucket_empty_on_one_side_has_no_gap(arms):
    buckets = by_bucket(arms)
    assert buckets.query("bucket == '0'").validation_loss.notna().all()
    assert buckets.query("bucket == '0'").gap.isna().all()
    assert (buckets.gap.isna() == (buckets.train_tokens * buckets.validation_tokens == 0)).all()


def test_step_losses_keep_their_seed_and_step(arms):
    losses = step_losses(arms).query("seed == 1 and step < 5").loss
    assert losses.tolist() == pytest.approx(arms["tables"][1].metrics["first_losses"])


def test_the_best_step_is_chosen_without_the_test_loss(arms):
    log = [{"validation": 3, "test": 1}, {"validation": 2, "test": 9}, {"validation": 4, "test": 0}]
    assert best_look(replace(arms["tables"][0], metrics={"log": log}))["test"] == 9


def test_the_interval_allows_for_documents_and_for_seeds():
    random, documents = np.random.default_rng(0), np.repeat(np.arange(40), 25)
    by_document = random.normal(size=40)
    low, high = paired_interval(np.tile(by_document[documents], (3, 1)), documents)
    assert high - low == pytest.approx(2 * 1.96 * by_document.std() / 40**0.5, rel=0.1)
    assert paired_interval(np.arange(3.0)[:, None] + 0 * documents, documents) == pytest.approx(
        (-1.484, 3.484), abs=1e-3
    )


def planner(folder, said, full=False, retrain=False):
    return Planner(Store(retrain, cache=folder), range(3), full, said.append, workers=1)


def test_the_planner_trains_only_what_it_should_and_says_so_first(small, tmp_path):
    said, arm = [], {"a": replace(small, epochs=1)}
    plan = planner(tmp_path, said)
    assert plan.runs(arm) == {"a": []}
    assert not said
    plan.runs(arm, core=True, seeds=1)
    assert said[0].startswith("Training 1 run (a): about")
    assert "a (1 of 3). Set full" in plan.lacking(plan.runs(arm))
    assert "2 more" in plan.summary()
    assert [run.origin for run in planner(tmp_path, said, retrain=True).runs(arm)["a"]] == ["computed"]
    plan = planner(tmp_path, said, full=True)
    runs = plan.runs(arm)
    assert [run.origin for run in runs["a"]] == ["cached", "computed", "computed"]
    assert plan.lacking(runs) is None


def test_a_diverged_arm_is_reported(small, tmp_path):
    plan, arm = planner(tmp_path, [], full=True), {"wild": replace(small, rate=1e12)}
    assert "failed or diverged" in plan.lacking(plan.runs(arm, seeds=1))
    assert "it diverged" in plan.summary()
    with pytest.raises(ValueError, match="no run of the arm 'wild' finished"):
        plan.runs(arm, core=True, seeds=1)


def test_a_line_is_the_mean_and_its_bars_span_the_seeds():
    frame = pd.DataFrame({"arm": "a", "epoch": 1, "gap": [1.0, 2, 6]})
    (line,) = seed_lines(frame, "epoch", {"gap": "gap"}, {}, "title").data
    assert (line.y[0], line.error_y.arrayminus[0], line.error_y.array[0]) == (3, 2, 3)


def test_a_corpuss_words_stay_text_in_a_table():
    page = table(pd.DataFrame({"context": ["<script>"], "r": [12345]})).data
    assert "&lt;script&gt;" in page
    assert "12,345" in page
