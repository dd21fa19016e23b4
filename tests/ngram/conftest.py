import random

import pytest

from mechlib.ngram.corpus import from_documents
from mechlib.ngram.experiment import Experiment
from mechlib.ngram.text import Text


@pytest.fixture(scope="session")
def documents():
    """Forty documents of made-up words, drawn independently, the common ones far more often."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 6))) for _ in range(300)]
    weights = [1 / rank for rank in range(1, 301)]
    return [" ".join(rng.choices(words, weights, k=200)) + "." for _ in range(40)]


@pytest.fixture(scope="session")
def text(documents):
    return Text(
        from_documents("made-up", documents), 300, 16, train_rows=96, validation_rows=24, test_rows=24
    )


@pytest.fixture(scope="session")
def small(text):
    """Two epochs of twelve steps."""
    return Experiment(text, layers=2, width=16, batch=8, epochs=2, rate=0.01)
