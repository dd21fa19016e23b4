"""What counting says about a text, before any model is trained on it."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar

import numpy as np
import torch
from jaxtyping import Float, Int

from mechlib.configs import Result
from mechlib.ngram.corpus import PASSAGE, SIDES, cut
from mechlib.ngram.counts import BUCKETS, Counts, Keys, bucket_of, context_keys
from mechlib.ngram.kneser_ney import KneserNey, Losses
from mechlib.ngram.text import Text, encode, tokenize
from mechlib.training import Job

GROUPINGS = ("bigram", "trigram", "continuation")
"""Buckets go by the training count of the last two tokens, of the last three, or of those and the target."""

OVERLAP = 16  # tokens in a row that count as copied text

Buckets = Int[np.ndarray, "row pos grouping"]


class Counted:
    """A text's rows, the exact counts of one training epoch, and each prediction's buckets."""

    def __init__(self, text: Text) -> None:
        self.vocab, self.rows = text.vocab, tokenize(text).rows
        self.contexts = {order: Counts.of(self.rows["train"][:, :-1], order, text.vocab) for order in (2, 3)}
        self.continuations = Counts.of(self.rows["train"], 4, text.vocab)
        self.buckets: dict[str, Buckets] = {
            side: bucket_of(self.counts(side)).astype(np.int8) for side in SIDES
        }

    def counts(self, side: str) -> Int[np.ndarray, "row pos grouping"]:
        rows = self.rows[side]
        contexts = [self.contexts[n][context_keys(rows[:, :-1], n, self.vocab)] for n in (2, 3)]
        return np.stack([*contexts, self.continuations[context_keys(rows, 4, self.vocab)[:, 1:]]], -1)

    @cached_property
    def kneser_ney(self) -> dict[str, Losses]:
        model = KneserNey(self.rows["train"], self.vocab)
        return {side: model.losses(self.rows[side]) for side in SIDES[1:]}


counted = lru_cache(maxsize=2)(Counted)


def tally(buckets: Buckets, values: np.ndarray) -> Float[np.ndarray, "2 grouping bucket"]:
    """The number of predictions in each bucket, and the sum of their `values`."""
    cells = (buckets + len(BUCKETS) * np.arange(len(GROUPINGS))).ravel()
    size, weights = len(GROUPINGS) * len(BUCKETS), np.repeat(values.ravel(), len(GROUPINGS))
    totals = np.bincount(cells, minlength=size), np.bincount(cells, weights, size)
    return np.reshape(totals, (2, len(GROUPINGS), len(BUCKETS)))


def copied_share(train: Keys, other: Keys) -> float:
    """The share of `other`'s stretches of `OVERLAP` tokens that also occur in `train`."""
    mixer = np.random.RandomState(0).randint(2**62, size=min(OVERLAP, train.shape[1]), dtype=np.int64)
    windows = (np.lib.stride_tricks.sliding_window_view(rows, len(mixer), axis=1) for rows in (other, train))
    wanted, known = (np.sort(np.einsum("rpw,w->rp", stretch, mixer), axis=None) for stretch in windows)
    return float((known.take(np.searchsorted(known, wanted), mode="clip") == wanted).mean())


@dataclass(frozen=True)
class Census:
    """The ledger of a text's contexts, and Kneser–Ney's losses. For each trigram bucket of the training side:

    "r" is the mean count, and "missing_mass" the share of predictions whose target follows its context
    only that once, which is Good and Turing's estimate of how often the context will go on in a new way.
    """

    kind: ClassVar[str] = "ngram"
    text: Text

    def __str__(self) -> str:
        return f"counts of {self.text.corpus.name}"

    def compute(self, job: Job) -> Result:
        data, tokenized = counted(self.text), tokenize(self.text)
        documents, counts = self.text.corpus.documents(), data.counts("train")
        passages = [passage for document in documents for passage in cut(document, PASSAGE)]
        metrics = {
            "documents": len(documents),
            "tokens": sum(map(len, encode(tokenized.tokenizer, passages))),
            "documents_sampled": {side: len(set(tokenized.documents[side])) for side in SIDES},
            "ledger": {name: data.contexts[n].ledger() for name, n in (("bigram", 2), ("trigram", 3))},
            "kneser_ney": {side: float(losses.mean()) for side, losses in data.kneser_ney.items()},
            "copied": {side: copied_share(data.rows["train"], data.rows[side]) for side in SIDES[1:]},
        }
        arrays = {"test_documents": tokenized.documents["test"]}
        for name, values in (("r", counts[..., 1]), ("missing_mass", counts[..., 2] == 1)):
            tokens, total = tally(data.buckets["train"], values)[:, GROUPINGS.index("trigram")]
            arrays[name] = total / np.where(tokens, tokens, np.nan)
        return Result(metrics, {name: torch.tensor(array) for name, array in arrays.items()})
