from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mechlib.ngram.census import Census, copied_share, counted, tally
from mechlib.ngram.counts import BLOCK, BUCKETS, NONE, Counts, bucket_of, context_keys, ngram_keys
from mechlib.ngram.kneser_ney import KneserNey, best_weight, mixed
from mechlib.training import Job

token_rows = arrays(np.int32, st.tuples(st.integers(1, 6), st.integers(1, 12)), elements=st.integers(0, 4))


def plain_counts(rows, n):
    return Counter(tuple(row[i : i + n]) for row in rows.tolist() for i in range(len(row) - n + 1))


@given(token_rows, token_rows, st.integers(1, 4))
def test_counts_match_a_counter(train, other, n):
    counts, plain = Counts.of(train, n, 5), plain_counts(train, n)
    assert counts.counts.tolist() == [plain[gram] for gram in sorted(plain)]
    expected = [
        [plain[tuple(row[t - n + 1 : t + 1])] if t >= n - 1 else NONE for t in range(len(row))]
        for row in other.tolist()
    ]
    assert counts[context_keys(other, n, 5)].tolist() == expected


def test_a_look_up_of_several_blocks_keeps_its_order():
    keys = np.random.default_rng(0).integers(50, size=(3, BLOCK - 1))
    counts = Counts(np.arange(0, 50, 2), np.arange(1, 26))
    assert (counts[keys] == np.where(keys % 2, 0, keys // 2 + 1)).all()


def test_no_ngram_crosses_a_row():
    counts = Counts.of(np.array([[1, 2], [3, 4]]), 2, 10)
    assert counts[np.array([12, 23, 34])].tolist() == [1, 0, 1]


def test_the_largest_vocabulary_does_not_overflow():
    top = 2**15 - 1
    assert ngram_keys(np.full((1, 4), top, np.int16), 4, top + 1).item() == 2**60 - 1
    with pytest.raises(ValueError, match="63 bits"):
        ngram_keys(np.zeros((1, 5), int), 5, top + 1)
    with pytest.raises(ValueError, match="outside a vocabulary"):
        ngram_keys(np.array([[1, 7]]), 2, 7)


def test_buckets_are_the_sources():
    cases = {
        0: "0",
        5: "5",
        6: "6–10",
        10: "6–10",
        11: "11–20",
        200: "101–200",
        201: "201–500",
        1000: "501–1k",
    }
    cases |= {5000: "1k–5k", 5001: ">5k", NONE: "start"}
    assert [BUCKETS[i] for i in bucket_of(np.array(list(cases)))] == list(cases.values())


def test_ledger():
    counts = Counts(np.arange(100), np.array([1] * 60 + [4] * 35 + [9] * 4 + [50]))
    assert counts.ledger() == {"distinct": 100, "instances": 286, "P50": 1, "P90": 4, "P99": 9, "max": 50}


def test_each_prediction_is_bucketed_by_the_tokens_before_its_target(text):
    data = counted(text)
    train, rows = data.rows["train"], data.rows["test"].tolist()
    two, three, four = plain_counts(train[:, :-1], 2), plain_counts(train[:, :-1], 3), plain_counts(train, 4)
    expected = [
        [
            [two[tuple(r[t - 2 : t])], three[tuple(r[t - 3 : t])], four[tuple(r[t - 3 : t + 1])]]
            for t in range(3, 17)
        ]
        for r in rows
    ]
    assert data.counts("test")[:, 2:].tolist() == expected


def test_contributions_add_up_to_the_loss(text):
    buckets = counted(text).buckets["test"]
    losses = np.random.default_rng(0).random(buckets.shape[:2])
    tokens, totals = tally(buckets, losses)
    assert (tokens.sum(1) == losses.size).all()
    assert totals.sum(1) == pytest.approx(losses.sum())
    assert totals[1, 0] == pytest.approx(losses[buckets[..., 1] == 0].sum())


def test_census_missing_mass(text, documents):
    census, train = Census(text).compute(Job()), counted(text).rows["train"]
    three, four = plain_counts(train[:, :-1], 3), plain_counts(train, 4)
    twice = [n for gram, n in four.items() if three[gram[:3]] == 2]
    assert census.arrays["missing_mass"][1:3].tolist() == pytest.approx([1, twice.count(1) / sum(twice)])
    assert census.metrics["documents"] == len(documents)


def test_copied_share_finds_a_planted_copy():
    train, other = np.random.default_rng(0).integers(300, size=(2, 10, 40))
    assert copied_share(train, other) == 0
    other[3] = train[7]
    assert copied_share(train, other) == pytest.approx(0.1)


def textbook_chance(train, gram, vocab, top=True):
    """Chen and Goodman's recursion, with dictionaries."""
    if not gram:
        return 1 / vocab
    counts = (
        plain_counts(train, len(gram)) if top else Counter(g[1:] for g in plain_counts(train, len(gram) + 1))
    )
    n = Counter(counts.values())
    y = n[1] / (n[1] + 2 * n[2])
    discount = defaultdict(lambda: 3 - 4 * y * n[4] / n[3], {0: 0, 1: y, 2: 2 - 3 * y * n[3] / n[2]})
    followers = [count for g, count in counts.items() if g[:-1] == gram[:-1]]
    lower = textbook_chance(train, gram[1:], vocab, top=False)
    if not followers:
        return lower
    return (counts[gram] - discount[counts[gram]] + lower * sum(discount[c] for c in followers)) / sum(
        followers
    )


def test_kneser_ney_matches_the_textbook():
    rows = np.random.default_rng(3).zipf(1.4, size=(302, 10)) % 400
    train, test = rows[:300], rows[300:]
    expected = [
        [textbook_chance(train, tuple(row[max(0, t - 3) : t + 1]), 400) for t in range(1, 10)]
        for row in test.tolist()
    ]
    assert np.exp(-KneserNey(train, 400).losses(test)) == pytest.approx(np.array(expected))


@given(
    arrays(np.int32, (6, 8), elements=st.integers(0, 3)), st.lists(st.integers(0, 4), min_size=1, max_size=5)
)
def test_kneser_ney_is_a_distribution(train, context):
    rows = np.array([[*context, token] for token in range(5)])
    assert np.exp(-KneserNey(train, 5).losses(rows)[:, -1]).sum() == pytest.approx(1)


def test_the_mixture_weight_recovers_a_planted_one():
    first, second = np.array([0.8, 0.2]), np.array([0.1, 0.9])
    draws = np.repeat([0, 1], [59, 41])  # 0.7 × first + 0.3 × second
    losses = -np.log(first[draws]), -np.log(second[draws])
    assert best_weight(*losses) == pytest.approx(0.3, abs=1e-3)
    assert np.exp(-mixed(*losses, 0.3))[0] == pytest.approx(0.59)
