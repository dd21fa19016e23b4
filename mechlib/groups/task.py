"""A group's multiplication table as training and test pairs, and running a model on them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechlib.groups.group import Group
from mechlib.groups.model import Elements, multiply, prompts
from mechlib.sites import edited, recorded
from mechlib.training import generator
from mechlib.transformer import Transformer

Activations = Float[Tensor, "pair width"]

CHUNK = 2880  # pairs a forward pass, which bounds its memory


@dataclass(frozen=True)
class Pairs:
    """Operands `a` and `b` of a group of this `order`, and their `product`, as element indices."""

    a: Elements
    b: Elements
    product: Elements
    order: int

    def __len__(self) -> int:
        return len(self.a)

    def __getitem__(self, rows: slice | Tensor) -> "Pairs":
        return Pairs(self.a[rows], self.b[rows], self.product[rows], self.order)

    def __add__(self, other: "Pairs") -> "Pairs":
        a, b, product = (torch.cat([getattr(self, n), getattr(other, n)]) for n in ("a", "b", "product"))
        return Pairs(a, b, product, self.order)

    @property
    def columns(self) -> Int[Tensor, "3 pair"]:
        return torch.stack([self.a, self.b, self.product])

    @property
    def tokens(self) -> Tensor:
        return prompts(self.a, self.b, self.order)


class Task:
    """A random split of all pairs. The seed alone decides it, so runs that share a seed are paired.

    Instruments are fitted on `fit` and scored on `test`. Both are the whole of their side up to order 120;
    beyond it they are random samples of at most 24 pairs an element (or 8,640), so memory stays bounded.
    """

    def __init__(
        self,
        group: Group,
        train_fraction: float,
        seed: int,
        device: str = "cpu",
        batch_seed: int | None = None,
    ) -> None:
        self.group, self.seed, n = group, seed, group.order
        self.batch_seed = seed if batch_seed is None else batch_seed
        self.table = torch.tensor(group.table, device=device)
        cut = round(train_fraction * n * n)
        if not 0 < cut < n * n:
            raise ValueError(
                f"train_fraction {train_fraction} of {n * n} pairs leaves one side of the split empty"
            )
        shuffled = torch.randperm(n * n, generator=generator(seed, "split")).to(device)
        everything = self.pairs(shuffled // n, shuffled % n)
        most = 14_400 if n <= 120 else max(8640, 24 * n)
        self.train, self.fit, self.test = everything[:cut], everything[:cut][:most], everything[cut:][:most]
        self._epoch: tuple[int, Pairs] | None = None

    def pairs(self, a: Elements, b: Elements) -> Pairs:
        return Pairs(a, b, self.table[a, b], self.group.order)

    def place(self, step: int, size: int) -> tuple[int, slice]:
        """A step's epoch, and its part of that epoch's shuffle. Pairs that fill no batch are left out."""
        size = min(size, len(self.train))
        epoch, place = divmod(step, len(self.train) // size)
        return epoch, slice(place * size, (place + 1) * size)

    def shuffle(self, epoch: int) -> Tensor:
        """The order of the training pairs in an epoch."""
        return torch.randperm(len(self.train), generator=generator(self.batch_seed, "epoch", epoch))

    def batch(self, step: int, size: int) -> Pairs:
        """The training pairs of a step."""
        epoch, part = self.place(step, size)
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, self.train[self.shuffle(epoch)]
        return self._epoch[1][part]


PairEdit = Callable[[Activations, slice], Activations]
"""Takes a site's last-position activations for the pairs in a slice, and returns new ones."""


@torch.no_grad()
def observe(
    model: nn.Module,
    pairs: Pairs,
    sites: Iterable[str] = (),
    edits: Mapping[str, PairEdit] | None = None,
    fused: bool = True,
) -> dict[str, Activations]:
    """The last position's activations at `sites`, and its "logits", under `edits`.

    `model` is one of ours, which takes the fast path (`multiply`, with `fused`), or a TransformerLens bridge.
    """
    sites, chunks = list(sites), []
    for start in range(0, len(pairs), CHUNK):
        rows = slice(start, start + CHUNK)
        chunk = pairs[rows]
        changes = {site: partial(_edit_last, edit, rows, len(chunk)) for site, edit in (edits or {}).items()}
        with edited(model, changes), recorded(model, sites, partial(_last, len(chunk))) as seen:
            ours = isinstance(model, Transformer)
            logits = multiply(model, chunk.a, chunk.b, fused) if ours else model(chunk.tokens)[:, -1]  # type: ignore[arg-type]
        chunks.append(seen | {"logits": logits})
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def accuracy(
    model: nn.Module,
    pairs: Pairs,
    edits: Mapping[str, PairEdit] | None = None,
    target: Elements | None = None,
) -> float:
    """How often the answer, under `edits`, is `target` (by default the true product)."""
    return agreement(
        observe(model, pairs, edits=edits)["logits"], pairs.product if target is None else target
    )


def agreement(scores: Float[Tensor, "pair order"], target: Elements) -> float:
    return int((scores.argmax(-1) == target).sum()) / len(target)


def _last(pairs: int, activation: Tensor) -> Activations:
    return activation[-pairs:, -1]


def _edit_last(edit: PairEdit, rows: slice, pairs: int, activation: Tensor) -> Tensor:
    activation = activation.clone()
    activation[-pairs:, -1] = edit(_last(pairs, activation), rows)
    return activation
