"""Trainable tables of vectors, looked up by the last two or three tokens."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from mechlib.ngram.counts import NONE, Counts, Keys, Tokens, context_keys

Site = Literal["input", "v", "y"]
Remedy = Literal["none", "zero", "restart", "rescale", "crossfit", "rolling"]

FOLDS = 4


@dataclass(frozen=True)
class Memory:
    """The tables, where they enter the model, and how they are trained.

    A table has two halves, each of `rows` hashed rows; with `rows=None`, each training context has a row of
    its own. A context seen fewer than `min_count` times in training has none. The tables' `rate` follows the
    backbone's schedule, unless it is `steady`.

    Every `period` epochs, the remedy "zero" clears the tables, "restart" clears RMSProp's state too, and
    "rescale" shrinks them to the RMS that they had the first time. The other two keep a set of tables for
    each quarter of the epoch, which only that quarter writes. Under "crossfit" a quarter reads the sum of the
    other three; under "rolling" it clears its own as it begins, and reads the sum of all four.
    """

    site: Site = "input"
    orders: tuple[int, ...] = (2, 3)
    rows: int | None = 2**16
    start: Literal["uniform", "zero"] = "uniform"
    min_count: int = 0
    rate: float = 0.03
    beta2: float = 0.999
    steady: bool = False
    remedy: Remedy = "none"
    period: float = 1.0

    def __post_init__(self) -> None:
        choices = {"site": get_args(Site), "start": ("uniform", "zero"), "remedy": get_args(Remedy)}
        for name, known in (choices | {"orders": ((2,), (3,), (2, 3))}).items():
            if getattr(self, name) not in known:
                raise ValueError(f"{name} must be one of {known}, not {getattr(self, name)!r}")
        if (self.rows is not None and self.rows < 1) or self.rate <= 0 or self.period <= 0:
            raise ValueError(
                f"rows ({self.rows}), rate ({self.rate}) and period ({self.period}) must be positive"
            )
        if not 0 <= self.beta2 < 1:
            raise ValueError(f"beta2 ({self.beta2}) must be at least 0 and below 1")

    @property
    def folds(self) -> int:
        return FOLDS if self.remedy in ("crossfit", "rolling") else 1

    def places(self, layers: int) -> list[tuple[int, int]]:
        """Each table's (order, layer). Of 8 layers, bigrams enter at 1, 3, 5, 7; trigrams at 1, 5, 7."""
        odd = [0] if self.site == "input" or layers == 1 else list(range(1, layers, 2))
        return [(n, layer) for n in self.orders for layer in odd if n == 2 or layer in (odd[0], *odd[-2:])]

    def __str__(self) -> str:
        words = [
            f"{self.site} tables",
            "exact" if self.rows is None else f"{self.rows:,} rows",
            "" if len(self.orders) == 2 else f"{self.orders[0]}-grams only",
            "from zero" * (self.start == "zero"),
            f"r ≥ {self.min_count}" * (self.min_count > 0),
            f"{'steady ' * self.steady}table rate {self.rate:g}",
            self.remedy * (self.remedy != "none") + f" every {self.period:g} epochs" * (self.period != 1),
        ]
        return ", ".join(filter(None, words))


def hashed(keys: Keys, salt: int, rows: int) -> Keys:
    """SplitMix64's finaliser, modulo `rows`. Different salts give independent hashes."""
    x = keys.astype(np.uint64) + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return ((x ^ (x >> 31)) % np.uint64(rows)).astype(np.int64)


class Tables(nn.Module):
    """Every half of every table in one matrix. Its row 0 stays zero, and serves contexts without a row.

    `contexts` holds the training counts of each order, which exact tables and `min_count` need.
    """

    first_rms: Tensor

    def __init__(
        self, memory: Memory, layers: int, width: int, vocab: int, contexts: dict[int, Counts]
    ) -> None:
        super().__init__()
        self.memory, self.vocab, self.contexts, self.places = memory, vocab, contexts, memory.places(layers)
        self.sizes = [memory.rows or len(contexts[order].keys) for order, _ in self.places]
        self.fold_size = 2 * sum(self.sizes)
        self.sparse = True  # False gives the dense gradient that an ordinary optimizer needs
        self.weight = nn.Parameter(torch.zeros(1 + memory.folds * self.fold_size, width // 2))
        self.register_buffer("first_rms", torch.zeros(()))
        if memory.start == "uniform":
            nn.init.uniform_(self.weight[1:], -((3 / width) ** 0.5), (3 / width) ** 0.5)

    def addresses(self, tokens: Tokens) -> Int[Tensor, "batch pos table 2"]:
        """The rows that each position reads. They depend on that position's token and the two before."""
        halves, offset = [], 1
        for (order, layer), size in zip(self.places, self.sizes, strict=True):
            keys = context_keys(tokens, order, self.vocab)
            present = keys != NONE
            if self.memory.min_count:
                present &= self.contexts[order][keys] >= self.memory.min_count
            if self.memory.rows is None:
                rows = [self.contexts[order].find(keys)] * 2
            else:
                rows = [hashed(keys, 8 * layer + 2 * order + half, size) for half in (0, 1)]
            for row in rows:
                halves.append(np.where(present & (row >= 0), offset + row, 0))
                offset += size
        return torch.from_numpy(np.stack(halves, -1)).unflatten(-1, (-1, 2))

    def forward(
        self, addresses: Int[Tensor, "batch pos table 2"], fold: int | None = None
    ) -> Float[Tensor, "batch pos table width"]:
        """The vectors at `addresses`. A training batch names its `fold`, whose tables get the gradient."""
        if self.memory.folds == 1:
            return self._read(addresses)
        parts = [self._read(addresses + (addresses > 0) * k * self.fold_size) for k in range(FOLDS)]
        total, crossfit = torch.stack(parts).detach().sum(0), self.memory.remedy == "crossfit"
        if fold is None:
            return total * (1 - crossfit / FOLDS)  # as large as the three sets that training reads
        own = parts[fold]
        return total - crossfit * own.detach() + (own - own.detach())

    def _read(self, addresses: Tensor) -> Tensor:
        return F.embedding(addresses, self.weight, padding_idx=0, sparse=self.sparse).flatten(-2)

    def rms(self) -> Tensor:
        return self.weight.detach()[1:].norm(dim=1).square().mean().div(self.weight.shape[1]).sqrt()

    @torch.no_grad()
    def clear(self, fold: int = 0) -> None:
        self.weight[1 + fold * self.fold_size : 1 + (fold + 1) * self.fold_size] = 0

    @torch.no_grad()
    def rescale(self) -> None:
        """Return to the RMS of the first call."""
        rms = self.rms()
        if self.first_rms:
            self.weight.mul_(self.first_rms / rms)
        else:
            self.first_rms.copy_(rms)
