"""From a corpus to rows of tokens: a tokenizer trained on the training side, and a sample of each side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate

import numpy as np
from jaxtyping import Int
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from mechlib.ngram.corpus import SIDES, Corpus, split

Rows = Int[np.ndarray, "row token"]

BREAK = 0  # the token between two passages
MIN_VOCAB, MAX_VOCAB = 257, 2**15  # the bytes and the break; four tokens must fit in one 64-bit key
TOKENIZER_CHARACTERS = 1000  # of training text for each entry of the vocabulary
SPREAD = 3  # rows are drawn from this many times the text that they need, so that they span more documents


@dataclass(frozen=True)
class Text:
    """The data of an experiment. A row holds `context` + 1 tokens, and so `context` predictions."""

    corpus: Corpus
    vocab: int = 1024
    context: int = 64
    train_rows: int = 4800
    validation_rows: int = 192
    test_rows: int = 512

    def __post_init__(self) -> None:
        if not MIN_VOCAB <= self.vocab <= MAX_VOCAB:
            raise ValueError(f"vocab ({self.vocab:,}) must be between {MIN_VOCAB} and {MAX_VOCAB:,}")
        if self.context < 4:
            raise ValueError(f"context ({self.context}) must be at least 4")
        if min(self.wanted.values()) < 1:
            raise ValueError(f"each side needs at least one row, not {self.wanted}")

    @property
    def wanted(self) -> dict[str, int]:
        return dict(zip(SIDES, (self.train_rows, self.validation_rows, self.test_rows), strict=True))


class TooSmall(ValueError):
    """A corpus that cannot fill a `Text`. `rows` is what each side can give."""

    def __init__(self, text: Text, rows: dict[str, int]) -> None:
        self.rows, size = rows, text.context + 1
        short = "; ".join(
            f"its {side} side gives {rows[side]:,} rows of {size} tokens ({rows[side] * size:,} tokens), "
            f"and the run needs {wanted:,} ({wanted * size:,})"
            for side, wanted in text.wanted.items()
            if rows[side] < wanted
        )
        super().__init__(
            f"{text.corpus.name} is too small: {short}. "
            "Add text, or lower epoch_steps, batch, context or test_rows."
        )


@dataclass(frozen=True, eq=False)
class Tokenized:
    """Each side's rows, and the number of the document in which each row starts."""

    tokenizer: Tokenizer
    rows: dict[str, Rows]
    documents: dict[str, Int[np.ndarray, " row"]]


@lru_cache(maxsize=2)
def tokenize(text: Text) -> Tokenized:
    """The rows of `text`, or `TooSmall`. They depend on nothing else: every arm and seed gets the same."""
    sides = split(text.corpus.documents())
    tokenizer = train_tokenizer([passage for _, passage in sides["train"]], text.vocab)
    rows, documents, size = {}, {}, text.context + 1
    for side, wanted in text.wanted.items():
        pieces, owners, tokens = [np.zeros(0, np.int32)], [0], 0
        for (number, _), ids in zip(sides[side], encode(tokenizer, [p for _, p in sides[side]]), strict=True):
            pieces.append(np.array([*ids, BREAK], np.int32))
            owners.append(number)
            if (tokens := tokens + len(ids) + 1) >= SPREAD * wanted * size:
                break
        chosen = np.random.RandomState(0).permutation(tokens // size)[:wanted]
        rows[side] = np.concatenate(pieces)[: tokens - tokens % size].reshape(-1, size)[chosen]
        ends = np.cumsum([len(piece) for piece in pieces])
        documents[side] = np.array(owners)[np.searchsorted(ends, chosen * size, side="right")]
    if any(len(rows[side]) < wanted for side, wanted in text.wanted.items()):
        raise TooSmall(text, {side: len(rows[side]) for side in SIDES})
    return Tokenized(tokenizer, rows, documents)


def shrunk_to_fit(text: Text, multiple: int) -> Text:
    """`text` with no more rows than its corpus has; the training rows stay a multiple of `multiple`."""
    try:
        tokenize(text)
    except TooSmall as error:
        train, validation, test = error.rows.values()
        if train < multiple or not validation or not test:
            raise
        return replace(text, train_rows=train - train % multiple, validation_rows=validation, test_rows=test)
    return text


def train_tokenizer(passages: Sequence[str], vocab: int) -> Tokenizer:
    """A byte-level BPE, which can spell any script, from the first of `passages`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab,
        special_tokens=["<|break|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    starts = accumulate(map(len, passages), initial=0)
    sample = (text for text, at in zip(passages, starts, strict=False) if at < TOKENIZER_CHARACTERS * vocab)
    tokenizer.train_from_iterator(sample, trainer)
    tokenizer.encode_special_tokens = True  # a corpus that spells the break's name holds text, not a break
    return tokenizer


def encode(tokenizer: Tokenizer, passages: Sequence[str]) -> Iterator[list[int]]:
    for start in range(0, len(passages), 64):
        yield from (piece.ids for piece in tokenizer.encode_batch_fast(passages[start : start + 64]))
