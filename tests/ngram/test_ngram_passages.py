from dataclasses import replace

import numpy as np
import pytest

from mechlib.ngram.figures import BUCKET_COLOURS, LINE, passage
from mechlib.ngram.memory import Memory
from mechlib.ngram.passages import Passages
from mechlib.ngram.text import tokenize
from mechlib.text import pieces
from mechlib.training import Job


def test_the_passages_are_scored_by_the_model_that_the_experiment_ends_with(small):
    experiment = replace(small, memory=Memory(rows=256))
    found, last = (
        Passages(experiment, rows=96).compute(Job()).arrays,
        experiment.compute(Job()).metrics["log"][-1],
    )
    assert found["validation"].mean() == pytest.approx(last["validation"], abs=1e-5)
    assert found["train"].mean() == pytest.approx(last["probe"], abs=1e-5)  # here the probe is every row


def test_the_pieces_of_any_script_spell_the_text(text):
    tokenizer, words = tokenize(text).tokenizer, "abc 研究 ψ"
    assert "".join(pieces(tokenizer.decode, tokenizer.encode(words).ids)) == words


def test_a_passage_wraps_and_its_tokens_stay_text():
    tokens, counts = ["<b>", " $x$", "\n", "a"] * 10, np.array([-1, 0, 1, 7] * 10)
    by_count, by_loss = passage(tokens, counts, {"here": np.arange(40)}, "").data
    assert by_count.text[:3] == by_loss.text[:3] == ("&lt;b&gt;", "&#36;x&#36;", "↵")
    assert list(by_count.marker.color[1:4]) == [BUCKET_COLOURS[bucket] for bucket in ("0", "1", "6–10")]
    assert list(by_loss.marker.color) == list(range(40))
    assert max(np.add(by_loss.base, by_loss.x)) <= LINE and max(by_loss.y) == 1
