"""Change the board in the last position's stream, and see whether the moves follow."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeVar, cast

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from mechlib.othello.boards import BoardProbe
from mechlib.othello.cases import Cases
from mechlib.othello.games import Games
from mechlib.othello.model import layer_count, measuring, site, tokens
from mechlib.sites import edited
from mechlib.training import generator
from mechlib.transformer import Block, Transformer

Last = Float[Tensor, "case width"]
Logits = Float[Tensor, "case token"]

CHUNK = 256  # cases edited at once


@dataclass(frozen=True)
class Edit:
    """Acts after each block that one of `probes` reads. With no probes, it is no edit."""

    probes: Sequence[BoardProbe] = ()

    def __post_init__(self) -> None:
        if len(set(self.layers)) < len(self.layers):
            raise ValueError(f"an edit takes one probe a layer, not probes at the layers {self.layers}")

    @property
    def layers(self) -> list[int]:
        return [probe.layer for probe in self.probes]

    def apply(self, probe: BoardProbe, cases: Cases, x: Last) -> Last:
        raise NotImplementedError


NO_EDIT = Edit()
E = TypeVar("E", bound=Edit)


def _states(probe: BoardProbe, cases: Cases, x: Last) -> Int[Tensor, "3 case"]:
    """Each case's square, and its state before and after in the probe's basis."""
    rows = np.arange(len(cases))
    states = [boards.labels(probe.basis)[rows, cases.squares] for boards in (cases.before, cases.after)]
    return torch.from_numpy(np.stack([cases.squares, *states])).to(x.device)


@dataclass(frozen=True)
class GradientEdit(Edit):
    """Li et al.: Adam moves the stream until the probe reads the square's new state.

    The other squares, at weight `others`, are held to what the probe read before, so that the true board
    never enters the model. `rate` is a fraction of the stream's standard deviation if `relative`. The paper
    used `steps=1000, rate=1e-3, relative=False`.
    """

    steps: int = 20
    rate: float = 0.01
    others: float = 0.2
    relative: bool = True

    def apply(self, probe: BoardProbe, cases: Cases, x: Last) -> Last:
        (squares, _, wanted), rows = _states(probe, cases, x), torch.arange(len(x))
        labels = probe.probe(x).argmax(-1)
        weights = x.new_full(labels.shape, self.others)
        labels[rows, squares], weights[rows, squares] = wanted, 1.0
        weights = weights[:, None]  # states go on the middle axis, where softmax is many times faster
        target = F.one_hot(labels, 3).mT * weights
        x = x.clone().requires_grad_()
        adam = torch.optim.Adam(
            [x], self.rate * (float(probe.probe.scale) if self.relative else 1), fused=True
        )
        for _ in range(self.steps):
            with torch.enable_grad():
                logits = probe.probe(x).mT
            slope = logits.softmax(1).mul_(weights).sub_(target)  # of the weighted cross-entropy
            (x.grad,) = torch.autograd.grad(logits, x, slope)
            adam.step()
        return x.detach()


@dataclass(frozen=True)
class VectorEdit(Edit):
    """Nanda et al.: add the linear probe's direction from the square's old state to its new one.

    Its length is `strength` times the stream's typical distance from its mean. With a `random` seed it is
    the control: each state of each square has a random vector instead, the same at every layer.
    """

    strength: float = 0.25
    random: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(isinstance(probe.probe.hidden, nn.Identity) for probe in self.probes):
            raise ValueError("a one-vector edit needs linear probes")

    def apply(self, probe: BoardProbe, cases: Cases, x: Last) -> Last:
        (squares, old, new), vectors = _states(probe, cases, x), probe.vectors
        if self.random is not None:
            vectors = torch.randn(vectors.shape, generator=generator(self.random, "direction")).to(x.device)
        direction = F.normalize(vectors[squares, new] - vectors[squares, old], dim=-1)
        return x + self.strength * probe.probe.scale * x.shape[-1] ** 0.5 * direction


Changes = dict[int, Callable[[Last], Last]]


def _changes(edit: Edit, cases: Cases) -> Changes:
    return {probe.layer: partial(edit.apply, probe, cases) for probe in edit.probes}


class _Cached:
    """Reruns only the last position, against the earlier ones' keys and values. Games come shortest first."""

    def __init__(self, model: Transformer, games: Games) -> None:
        self.model, self.blocks = model, cast(list[Block], list(model.blocks))
        starts = np.unique(games.lengths, return_index=True)[1]
        self.groups = [slice(*ends) for ends in pairwise([*starts, len(games)])]
        self.past: list[list[tuple[Tensor, Tensor]]] = [[] for _ in model.blocks]
        streams: list[list[Tensor]] = [[] for _ in model.blocks]
        for group in self.groups:
            moves, copies = np.unique(games.moves[group], axis=0, return_inverse=True)
            x, copies = model.embed_tokens(tokens(Games(moves, games.size), model)), copies.ravel()
            for layer, block in enumerate(self.blocks):
                q, k, v = block.project(x)
                if layer == len(model.blocks) - 1:
                    x, q = x[:, -1:], q[:, -1:]
                x = block.finish(x, block.attn.mix(q, k, v))
                self.past[layer].append((k[copies], v[copies]))
                streams[layer].append(x[copies, -1])
        self.streams = [torch.cat(parts) for parts in streams]

    def __call__(self, changes: Changes) -> Logits:
        start = min(changes, default=len(self.streams) - 1)
        x = self.streams[start]
        for layer in range(start, len(self.streams)):
            if layer > start:
                x = self._through(layer, x)
            if layer in changes:
                x = changes[layer](x)
        return self.model.read_out(x)

    def _through(self, layer: int, x: Last) -> Last:
        block, mixed = self.blocks[layer], []
        q, k, v = block.project(x[:, None])
        for group, (keys, values) in zip(self.groups, self.past[layer], strict=True):
            keys[:, -1:], values[:, -1:] = k[group], v[group]
            mixed.append(block.attn.mix(q[group], keys, values))
        return block.finish(x[:, None], torch.cat(mixed))[:, 0]


def _hooked(model: nn.Module, games: Games, changes: Changes) -> Logits:
    """The plain way, for any model with TransformerLens's sites: a whole forward pass under hooks."""
    last = np.arange(len(games)), games.lengths - 1

    def at_last(change: Callable[[Last], Last], stream: Tensor) -> Tensor:
        stream = stream.clone()
        stream[last] = change(stream[last])
        return stream

    with edited(model, {site(layer): partial(at_last, change) for layer, change in changes.items()}):
        return model(tokens(games, model))[last]


def _chunks(model: nn.Module, cases: Cases) -> Iterator[tuple[NDArray[np.intp], Callable[[Changes], Logits]]]:
    order = np.lexsort((*cases.games.moves.T, cases.games.lengths))
    for rows in np.split(order, range(CHUNK, len(cases), CHUNK)):
        games = cases.games[rows]
        yield (
            rows,
            _Cached(model, games) if isinstance(model, Transformer) else partial(_hooked, model, games),
        )


def edited_logits(model: nn.Module, cases: Cases, edits: Sequence[Edit]) -> Float[Tensor, "edit case token"]:
    """The next move's logits under each of `edits`, which share one pass over the games so far."""
    if not len(cases):
        raise ValueError("there are no cases to edit")
    for layer in {layer for edit in edits for layer in edit.layers} - set(range(layer_count(model))):
        raise ValueError(f"the model has no layer {layer} to edit")
    logits = torch.empty(len(edits), len(cases), cases.games.board.longest + 1)
    with measuring(model):
        for rows, run in _chunks(model, cases):
            chunk = cases[rows]
            for i, edit in enumerate(edits):
                logits[i, rows] = run(_changes(edit, chunk)).cpu()
    return logits


def edited_stream(model: nn.Module, cases: Cases, edit: Edit, layer: int) -> tuple[Last, Logits]:
    """The last position's stream as it leaves `layer` under `edit`, and the next move's logits."""
    changes, seen = _changes(edit, cases), []
    change = changes.get(layer, torch.clone)

    def keep(x: Last) -> Last:
        seen.append(change(x))
        return seen[0]

    with measuring(model):
        logits = _hooked(model, cases.games, changes | {layer: keep})
    return seen[0], logits


def top_n_errors(logits: Float[Tensor, "... case token"], legal: NDArray[np.bool_]) -> NDArray[np.intp]:
    """False positives plus false negatives among the top N tokens, N being the number of `legal` ones."""
    ranks = logits.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1).numpy()
    return ((ranks < legal.sum(-1, keepdims=True)) != legal).sum(-1)


def edit_errors(model: nn.Module, cases: Cases, edits: Sequence[Edit]) -> NDArray[np.intp]:
    """[edit, case] `top_n_errors` against the moves that are legal on the changed board."""
    return top_n_errors(edited_logits(model, cases, edits), cases.games.board.by_token(cases.after.legal))


def own_errors(model: nn.Module, cases: Cases) -> NDArray[np.intp]:
    """`top_n_errors` on the unchanged boards: about the least that an edit can hope for."""
    logits = edited_logits(model, cases, [NO_EDIT])[0]
    return top_n_errors(logits, cases.games.board.by_token(cases.before.legal))


def best_edit(model: nn.Module, validation: Cases, edits: Sequence[E]) -> E:
    """The one of `edits` with the least mean error. Report it on other cases."""
    return edits[edit_errors(model, validation, edits).mean(1).argmin()]
