"""Probes that read the board from a layer, their baselines, and the geometry of their squares."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike, NDArray
from scipy.stats import rankdata
from torch import Tensor, nn
from torch.nn import functional as F

from mechlib.files import digest, tensor_digest
from mechlib.othello.games import Basis, Games, Positions
from mechlib.othello.model import Rate, layer_count, outputs
from mechlib.probes import Probe, fit_probe

Contrast = Literal["colour", "empty"]

STREAM_BYTES = 2**29  # activations held at once; past this, layers take turns


@dataclass(frozen=True, eq=False)
class BoardProbe:
    """A probe of every square's state after block `layer`, and the games that it was fitted on."""

    probe: Probe = field(repr=False)
    layer: int
    basis: Basis
    fitted_on: Games = field(repr=False)

    @property
    def name(self) -> str:
        return f"the {self.basis} probe of layer {self.layer}"

    @property
    def fingerprint(self) -> str:
        return digest([self.name, tensor_digest(self.probe.state_dict())])

    def read(self, x: Float[Tensor, "n width"]) -> NDArray[np.uint8]:
        """[n, square] states."""
        return torch.cat([self.probe(part).argmax(-1).byte() for part in x.split(4096)]).cpu().numpy()

    @property
    def vectors(self) -> Float[Tensor, "square state width"]:
        """The output weights: over the stream for a linear probe, else over its hidden units."""
        return self.probe.out.weight.unflatten(0, self.probe.logit_shape)


@dataclass(frozen=True)
class Scores:
    """Accuracy on all squares, on the discs that show their other colour, and on whole boards."""

    squares: Rate
    flipped: Rate
    boards: Rate

    def values(self) -> dict[str, float]:
        return {name: getattr(self, name).value for name in ("squares", "flipped", "boards")}


def score_boards(positions: Positions, guesses: NDArray[np.uint8], basis: Basis) -> Scores:
    right, flipped = guesses == positions.labels(basis), positions.board.by_square(positions.flipped)
    return Scores(
        squares=Rate(positions, right.sum(1), positions.board.squares),
        flipped=Rate(positions, (right & flipped).sum(1), flipped.sum(1)),
        boards=Rate(positions, right.all(1)),
    )


def never_flipped(games: Games) -> Scores:
    """The baseline that leaves each disc as it was placed. It scores the same in both bases."""
    positions = games.positions()
    return score_boards(positions, positions.turned(positions.flipped).labels("black"), "black")


def never_flipped_play(games: Games) -> Rate:
    """Illegal moves by a player who picks at random among those legal on the never-flipped board."""
    positions = games.positions()
    guesses = positions.turned(positions.flipped).with_legal_moves().legal
    right = np.bitwise_count(guesses & positions.legal) / np.maximum(np.bitwise_count(guesses), 1)
    return Rate(positions, 1 - right)


def always_empty(games: Games) -> Scores:
    """The constant guess."""
    positions = games.positions()
    return score_boards(positions, np.zeros((len(positions), games.board.squares), np.uint8), "black")


def _streams(model: nn.Module, games: Games, layers: Sequence[int]) -> Iterator[tuple[Positions, Tensor]]:
    width = next(model.get_submodule("embed").parameters()).shape[1]
    together = max(1, STREAM_BYTES // max(1, 4 * width * games.moves.size))
    for start in range(0, len(layers), together):
        positions, streams = outputs(model, games, layers[start : start + together])
        while len(streams) > 1:
            yield positions, streams.pop(0)


def fit_board_probes(
    model: nn.Module,
    games: Games,
    basis: Basis = "mine",
    layers: Sequence[int] | None = None,
    **settings: Any,
) -> list[BoardProbe]:
    """A probe at each of `layers` (by default all). `settings` go to `fit_probe`: `hidden`, `steps`, …"""
    layers, probes = range(layer_count(model)) if layers is None else layers, []
    for layer, (positions, x) in zip(layers, _streams(model, games, layers), strict=True):
        labels = torch.from_numpy(positions.labels(basis)).to(x.device)
        probes.append(BoardProbe(fit_probe(x, labels, 3, **settings), layer, basis, games))
    return probes


def score_probes(model: nn.Module, probes: Sequence[BoardProbe], games: Games) -> list[Scores]:
    """Each probe's scores on `games`, less any game that one of them was fitted on."""
    for fitted_on in {probe.fitted_on for probe in probes}:
        games = games.without(fitted_on)
    if not len(games):
        raise ValueError("the probes were fitted on all of these games; score them on others")
    streams = _streams(model, games, [probe.layer for probe in probes])
    return [
        score_boards(positions, probe.read(x), probe.basis)
        for probe, (positions, x) in zip(probes, streams, strict=True)
    ]


def square_vectors(probe: BoardProbe, contrast: Contrast = "colour") -> Float[Tensor, "square width"]:
    """Unit vectors that tell one colour from the other, or an empty square from a disc."""
    weights = {"colour": [0.0, 1.0, -1.0], "empty": [1.0, -0.5, -0.5]}[contrast]
    return F.normalize(torch.tensor(weights) @ probe.vectors.cpu(), dim=-1)


def neighbours(size: int) -> NDArray[np.intp]:
    """[direction, edge, end] squares: the pairs side by side in a row, then those in a column."""
    grid = np.arange(size**2).reshape(size, size)
    return np.stack([np.c_[lines[:, :-1].ravel(), lines[:, 1:].ravel()] for lines in (grid, grid.T)])


def outranks(values: ArrayLike, marked: NDArray[np.bool_]) -> float:
    """The chance that a marked value exceeds an unmarked one, ties counting half (the area under the ROC)."""
    ranks = rankdata(values)
    return float((ranks[marked].mean() - (marked.sum() + 1) / 2) / (~marked).sum())


def geometry(vectors: Float[Tensor, "square width"]) -> float:
    """The chance that two neighbouring squares' vectors are closer than two other squares'.

    0.5 is no geometry, but neighbours' states are correlated, so compare with an untrained network's.
    """
    adjacent = np.zeros((len(vectors),) * 2, dtype=bool)
    adjacent[*neighbours(round(len(vectors) ** 0.5)).reshape(-1, 2).T] = True
    return outranks(-torch.pdist(vectors).numpy(), adjacent[np.triu_indices(len(vectors), 1)])


def mesh(vectors: Float[Tensor, "square width"]) -> tuple[NDArray[np.floating], float]:
    """[square, 3] principal coordinates, to join by `neighbours`, and their share of the variance."""
    u, s, _ = np.linalg.svd((vectors - vectors.mean(0)).numpy(), full_matrices=False)
    points = (u * s)[:, :3]
    signs = np.sign(points[np.abs(points).argmax(0), np.arange(3)])  # the same picture on every machine
    return points * signs, float(np.square(s[:3]).sum() / np.square(s).sum())
