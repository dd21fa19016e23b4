"""The trainer, and each fault that the source's authors met."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mechlib.ngram.census import copied_share, counted
from mechlib.ngram.corpus import from_documents
from mechlib.ngram.experiment import Replay, rise_and_fall
from mechlib.ngram.memory import Memory
from mechlib.training import Job

HASHED = Memory(rows=256)
EXACT = Memory(rows=None, start="zero", steady=True)


def run(experiment, **changes):
    return replace(experiment, **changes).compute(Job())


def column(result, name):
    return [row.get(name) for row in result.metrics["log"]]


def spied(experiment):
    """The rows that the model was given, in training and in each measurement."""
    replay, calls = Replay(experiment), {True: [], False: []}
    loss = replay.model.loss

    def spy(rows, fold=None):
        calls[replay.training].append(rows)
        return loss(rows, fold)

    replay.model.loss = spy
    replay.run(Job())
    return torch.cat(calls[True]).view(experiment.epochs, -1, 17).tolist(), torch.cat(calls[False]).tolist()


def test_evaluation_consumes_no_training_batch(small):
    experiment = replace(small, memory=HASHED, dropout=0.1)
    unmeasured = experiment.compute(Job(stop_after=small.steps))
    assert not unmeasured.metrics["log"]
    assert torch.equal(run(experiment).arrays["losses"], unmeasured.arrays["losses"])


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_holds_each_training_row_once(small, shuffle):
    (first, second), _ = spied(replace(small, shuffle=shuffle))
    assert sorted(first) == sorted(second) == sorted(counted(small.text).rows["train"].tolist())
    assert (first != second) == shuffle


def test_the_validation_window_never_moves(small):
    _, measured = spied(small)
    assert {measured.count(row) for row in counted(small.text).rows["validation"].tolist()} == {9}
    frozen = run(small, rate=0.0)
    assert len(set(column(frozen, "validation"))) == len(set(column(frozen, "probe"))) == 1


def test_training_and_held_out_text_do_not_overlap(text, documents):
    doubled = from_documents("doubled", documents + [f" {d.upper()}" for d in documents] + documents)
    rows = counted(replace(text, corpus=doubled, train_rows=800)).rows
    assert copied_share(rows["train"], rows["validation"]) == copied_share(rows["train"], rows["test"]) == 0


def first_update(experiment):
    replay = Replay(experiment)
    replay.run(Job(stop_after=1))
    return replay.model.tables.weight.abs().max().item()


def test_the_tables_rate_is_their_own(small):
    assert first_update(replace(small, memory=EXACT, rate=1e-5)) == pytest.approx(0.03, rel=1e-4)
    assert first_update(replace(small, memory=replace(EXACT, rate=0.5))) == pytest.approx(0.5, rel=1e-4)
    assert first_update(replace(small, memory=replace(EXACT, steady=False))) == pytest.approx(0.003, rel=1e-4)


def test_beta2_reaches_the_optimizer(small):
    slow, fast = (column(run(small, memory=replace(EXACT, beta2=b)), "table_rms")[-1] for b in (0.999, 0.5))
    assert slow > 1.3 * fast  # a rare row's step is √((1 − β2^t) / (1 − β2)) times the rate


def test_buckets_count_contexts_not_hash_rows(small):
    crowded, exact = (
        run(small, memory=memory).arrays["validation"][-1, 0] for memory in (Memory(rows=2), EXACT)
    )
    assert torch.equal(crowded, exact)
    assert crowded[1, 0] > 0  # novel trigrams stay novel although every hash row is in use


def test_batch_hashes_agree_exactly_when_the_batches_do(small):
    hashes = column(run(small), "batch_hash")
    assert len(set(hashes)) == len(hashes)
    assert column(run(small, memory=HASHED, attention=False), "batch_hash") == hashes
    assert column(run(small, seed=1), "batch_hash")[1] != hashes[1]
    shuffled = column(run(small, shuffle=True), "batch_hash")
    assert [a == b for a, b in zip(hashes, shuffled, strict=True)] == [True] * 5 + [False] * 4


def test_training_loss_is_the_mean_before_each_update(small):
    result = run(small, memory=HASHED)
    assert column(result, "train")[1:] == pytest.approx(result.arrays["losses"].view(8, 3).mean(1).tolist())
    assert [loss is not None for loss in column(result, "test")] == [step in (4, 8) for step in range(9)]
    assert result.arrays["test_rows"].mean().item() == pytest.approx(column(result, "test")[-1])


def test_tables_memorise_on_replay_and_zeroing_stops_it(small):
    def gap(memory):
        last = run(small, memory=memory, epochs=5).metrics["log"][-1]
        return last["validation"] - last["train"]

    assert gap(EXACT) > 1
    assert abs(gap(None)) < 0.4
    assert abs(gap(replace(EXACT, remedy="zero"))) < 0.4


@pytest.mark.parametrize("remedy", ["zero", "restart", "rescale", "rolling"])
def test_remedies_act_at_the_boundary(small, remedy):
    replay = Replay(replace(small, memory=replace(EXACT, remedy=remedy), epochs=3))
    tables, rmsprop = replay.model.tables, replay.optimizers[-1][0]
    replay.run(Job(stop_after=24))
    grown = tables.rms()
    replay.loss_at(23)
    assert tables.rms() == grown
    replay.loss_at(24)
    assert bool(rmsprop.state) == (remedy != "restart")
    if remedy == "rescale":
        assert tables.rms().item() == pytest.approx(tables.first_rms.item())
        assert 0 < tables.first_rms < grown
    elif remedy == "rolling":
        assert tables.weight[1:].view(4, -1).any(1).tolist() == [False, True, True, True]
    else:
        assert tables.rms() == 0 < grown


def test_a_period_of_one_and_a_half_epochs(small):
    rms = column(run(small, memory=replace(EXACT, remedy="zero", period=1.5), epochs=4), "table_rms")
    assert np.flatnonzero(np.diff(rms) < 0).tolist() == [6, 12]


def test_patience_stops_after_the_best_step(small):
    result = run(small, memory=EXACT, epochs=8, patience=2)
    assert result.metrics["steps"] < 8 * 12
    assert np.argmin(column(result, "validation")) == len(result.metrics["log"]) - 3
    assert None not in column(result, "test")[1:]


@pytest.mark.parametrize("remedy", ["rescale", "restart"])
def test_a_killed_run_resumes_exactly(small, remedy, tmp_path):
    experiment = replace(small, memory=replace(EXACT, remedy=remedy), epochs=3)
    replay = Replay(experiment)
    loss_at = replay.loss_at
    replay.loss_at = lambda step: 1 / 0 if step == 17 else loss_at(step)
    with pytest.raises(ZeroDivisionError):
        replay.run(Job(checkpoint=tmp_path / "state", checkpoint_seconds=0))
    resumed, whole = experiment.compute(Job(checkpoint=tmp_path / "state")), run(experiment)
    assert resumed.metrics["log"] == whole.metrics["log"]
    assert all(torch.equal(resumed.arrays[name], array) for name, array in whole.arrays.items())


def test_a_diverged_run_is_a_result(small):
    result = run(small, rate=1e12)
    assert result.metrics["diverged"]
    assert "test_rows" not in result.arrays


def test_tables_too_large_are_refused_with_the_numbers(small):
    with pytest.raises(ValueError, match=r"2,199,023,255,552 table rows .* GB"):
        run(small, memory=Memory(rows=2**40))


def test_the_sources_schedule():
    assert [rise_and_fall(step, 2000) for step in (0, 350, 700, 2000)] == pytest.approx([0.1, 0.55, 1, 0.05])
