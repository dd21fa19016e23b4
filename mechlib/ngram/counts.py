"""Exact n-gram counts, and the buckets of context frequency. No n-gram crosses from one row to the next."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Int

Keys = Int[np.ndarray, "..."]
Tokens = Int[np.ndarray, "row token"]

NONE = -1  # the key, and the count, of a position too near the start of its row to have a context
BLOCK = 2**18  # keys looked up at once
EDGES = (0, 1, 2, 3, 4, 5, 6, 11, 21, 51, 101, 201, 501, 1001, 5001)  # each bucket's lowest count
BUCKETS = (
    *"012345",
    "6–10",
    "11–20",
    "21–50",
    "51–100",
    "101–200",
    "201–500",
    "501–1k",
    "1k–5k",
    ">5k",
    "start",
)


def ngram_keys(tokens: Tokens, order: int, vocab: int) -> Keys:
    """Each run of `order` tokens in a row as one number in base `vocab`: [row, token − order + 1]."""
    if order < 1 or vocab**order >= 2**63:
        raise ValueError(f"cannot key n-grams of order {order} over a vocabulary of {vocab:,} in 63 bits")
    if tokens.size and not 0 <= tokens.min() <= tokens.max() < vocab:
        raise ValueError(f"tokens run from {tokens.min()} to {tokens.max()}, outside a vocabulary of {vocab}")
    length = max(tokens.shape[-1] - order + 1, 0)
    keys = tokens[..., :length].astype(np.int64)
    for offset in range(1, order):
        keys *= vocab
        keys += tokens[..., offset : offset + length]
    return keys


def context_keys(tokens: Tokens, order: int, vocab: int) -> Keys:
    """At each position, the key of the `order` tokens that end there, or `NONE`."""
    keys = np.full(tokens.shape, NONE)
    keys[..., order - 1 :] = ngram_keys(tokens, order, vocab)
    return keys


@dataclass(frozen=True, eq=False)
class Counts:
    """Distinct keys in ascending order, and how often each occurs."""

    keys: Keys
    counts: Int[np.ndarray, " key"]

    @classmethod
    def of(cls, tokens: Tokens, order: int, vocab: int) -> Self:
        """Count the n-grams of `tokens`. To count contexts, pass the rows less their last token."""
        keys = ngram_keys(tokens, order, vocab).ravel()
        keys.sort()  # in place: np.unique would hold a second copy
        first = np.ones(len(keys) + 1, bool)
        np.not_equal(keys[1:], keys[:-1], out=first[1:-1])
        starts = np.flatnonzero(first)
        keys = keys[starts[:-1]]
        return cls(keys, np.diff(starts))

    def find(self, keys: Keys) -> Keys:
        """Each key's place in `self.keys`, or −1."""
        if not len(self.keys):
            return np.full(keys.shape, -1)
        flat, found = keys.ravel(), np.empty(keys.size, np.intp)
        for start in range(0, len(flat), BLOCK):
            order = start + np.argsort(flat[start : start + BLOCK])  # ascending searches stay in cache
            wanted = flat[order]
            places = np.searchsorted(self.keys, wanted).clip(max=len(self.keys) - 1)
            found[order] = np.where(self.keys[places] == wanted, places, -1)
        return found.reshape(keys.shape)

    def __getitem__(self, keys: Keys) -> Keys:
        """Each key's count: 0 for one never seen, and `NONE` for `NONE`."""
        places = self.find(keys)
        counts = np.where(places < 0, 0, self.counts[places] if len(self.counts) else 0)
        return np.where(keys == NONE, NONE, counts)

    def ledger(self) -> dict[str, int]:
        """The sizes, and the percentiles of the count over distinct keys."""
        percentiles = np.percentile(self.counts, [50, 90, 99, 100], method="inverted_cdf").tolist()
        sizes = {"distinct": len(self.keys), "instances": int(self.counts.sum())}
        return sizes | dict(zip(("P50", "P90", "P99", "max"), map(int, percentiles), strict=True))


def bucket_of(counts: Keys) -> Keys:
    """Each count's place in `BUCKETS`; `NONE` goes to the last, "start"."""
    return (np.searchsorted(EDGES, counts, side="right") - 1) % len(BUCKETS)
