"""Interpolated modified Kneser–Ney (Chen and Goodman, 1998): what counting alone can do."""

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize_scalar

from mechlib.ngram.counts import Counts, Keys, Tokens, ngram_keys

Losses = Float[np.ndarray, "row pos"]


class KneserNey:
    """Predicts each token from up to `order` − 1 tokens before it in its row."""

    def __init__(self, rows: Tokens, vocab: int, order: int = 4) -> None:
        self.vocab, self.order = vocab, order
        raw = {n: Counts.of(rows, n, vocab) for n in range(2, order + 1)}
        self.raw = {n: _Level(counts, vocab) for n, counts in raw.items()}
        self.continued = {  # an n-gram counts once for each distinct token that precedes it
            n - 1: _Level(Counts(*np.unique(counts.keys % vocab ** (n - 1), return_counts=True)), vocab)
            for n, counts in raw.items()
        }

    def losses(self, rows: Tokens) -> Losses:
        """The loss in nats on each token of `rows` but the first."""
        chances = np.empty(rows.shape)
        lower = self.continued[1].chance(ngram_keys(rows, 1, self.vocab), np.array(1 / self.vocab))
        for n in range(2, self.order + 1):
            keys, lower = ngram_keys(rows, n, self.vocab), lower[:, 1:]
            chances[:, n - 1 :] = self.raw[n].chance(keys, lower)  # stands where no longer context does
            if n < self.order:
                lower = self.continued[n].chance(keys, lower)
        return -np.log(chances[:, 1:])


class _Level:
    """One order's discounted counts, and the share of each context's mass that goes to the order below."""

    def __init__(self, grams: Counts, vocab: int) -> None:
        self.vocab = vocab
        taken = discounts(grams.counts)[grams.counts.clip(max=3)]
        contexts, owner = np.unique(grams.keys // vocab, return_inverse=True)
        totals = np.bincount(owner, grams.counts)
        self.grams, self.contexts = grams, Counts(contexts, totals)
        self.kept = np.append((grams.counts - taken) / totals[owner], 0)  # the last entry serves the unseen
        self.passed = np.append(np.bincount(owner, taken) / totals, 1)

    def chance(self, keys: Keys, lower: np.ndarray) -> np.ndarray:
        return self.kept[self.grams.find(keys)] + self.passed[self.contexts.find(keys // self.vocab)] * lower


def discounts(counts: Keys) -> Float[np.ndarray, "4"]:
    """What is taken from a count of 0, 1, 2, and 3 or more. The bounds bind only on a tiny corpus."""
    n = np.bincount(counts.clip(max=5), minlength=6).clip(min=1)
    k = np.arange(1, 4)
    return np.append(0, (k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k]).clip(0.05, k))


def mixed(first: Losses, second: Losses, weight: float) -> Losses:
    """The losses of a mixture of two models' predictions, with `weight` on the second."""
    return -np.logaddexp(np.log1p(-weight) - first, np.log(weight) - second)


def best_weight(first: Losses, second: Losses) -> float:
    return float(minimize_scalar(lambda w: mixed(first, second, w).mean(), bounds=(1e-6, 1 - 1e-6)).x)
