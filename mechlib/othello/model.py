"""Run an Othello model, ours or a TransformerLens bridge, and ask whether its moves are legal."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor, nn

from mechlib.othello.engine import Tables, board
from mechlib.othello.games import Games, Positions
from mechlib.sites import recorded
from mechlib.stats import wilson
from mechlib.training import generator
from mechlib.transformer import Shape

CHUNK = 64  # games in one forward pass


def othello_shape(size: int, layers: int, width: int, heads: int, mlp_ratio: int = 4) -> Shape:
    longest = board(size).longest
    return Shape(longest + 1, longest + 1, longest - 1, layers, width, heads, mlp_ratio * width)


def site(layer: int) -> str:
    """Layer 0 is the stream after the first block."""
    return f"blocks.{layer}.hook_resid_post"


def layer_count(model: nn.Module) -> int:
    return len(list(model.get_submodule("blocks").children()))


def tokens(games: Games, model: nn.Module) -> Int[Tensor, "game move"]:
    """The games as `model`'s input, without the move that fills the board or needless padding."""
    vocab = next(model.get_submodule("embed").parameters())
    if len(vocab) != games.board.longest + 1:
        raise ValueError(f"a model of {len(vocab)} tokens cannot read {games.size}×{games.size} games")
    length = min(games.lengths.max(), games.board.longest - 1)
    return torch.tensor(games.moves[:, :length], dtype=torch.long, device=vocab.device)


@contextmanager
def measuring(model: nn.Module) -> Iterator[None]:
    """Inside the block there is no dropout and no gradient, whatever mode `model` was left in."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def outputs(model: nn.Module, games: Games, layers: Sequence[int] = ()) -> tuple[Positions, list[Tensor]]:
    """The games' positions, and at each of them the stream at `layers` and then the logits."""
    positions, names = games.positions(), [site(layer) for layer in layers]
    if not len(positions):
        raise ValueError(f"{games.name} hold no position to measure")
    bounds = np.searchsorted(positions.game, np.arange(0, len(games) + CHUNK, CHUNK))
    gathered: list[Tensor] = []
    with measuring(model), recorded(model, names) as seen:
        for chunk, rows in enumerate(map(slice, bounds, bounds[1:])):
            logits = model(tokens(games[chunk * CHUNK : (chunk + 1) * CHUNK], model))
            values = [*(seen[name] for name in names), logits]
            gathered = gathered or [value.new_empty(len(positions), value.shape[-1]) for value in values]
            for whole, value in zip(gathered, values, strict=True):
                whole[rows] = value[positions.game[rows] % CHUNK, positions.moves_made[rows] - 1]
    return positions, gathered


@dataclass(frozen=True)
class Rate:
    """`hits` out of `tries` at each of some positions."""

    positions: Positions
    hits: NDArray[np.generic]
    tries: NDArray[np.generic] | int = 1

    def _by(self, group: NDArray[np.intp]) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        hits, tries = np.broadcast_arrays(self.hits, self.tries)
        return np.bincount(group, hits).astype(float), np.bincount(group, tries).astype(float)

    @property
    def n(self) -> int:
        return int(self._by(self.positions.game)[1].sum())

    @property
    def value(self) -> float:
        return float(self.hits.sum() / self.n) if self.n else np.nan

    @property
    def by_move(self) -> NDArray[np.floating]:
        """The rate after 1, 2, … moves."""
        with np.errstate(invalid="ignore"):
            return np.divide(*self._by(self.positions.moves_made - 1))

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% Wilson interval, widened because one game's positions are not independent."""
        (hits, tries), p = self._by(self.positions.game), self.value
        spread = np.square(hits - p * tries).sum() / (self.n * p * (1 - p)) if 0 < p < 1 else 1
        effective = max(1, round(self.n / max(spread, 1)))
        return wilson(p * effective, effective) if self.n else (np.nan, np.nan)

    def summary(self) -> dict[str, Any]:
        """The rate as JSON values."""
        by_move = self.by_move.round(5).tolist()
        return {"value": self.value, "interval": self.interval, "n": self.n, "by_move": by_move}


def illegal_top_moves(positions: Positions, logits: Float[Tensor, "position token"]) -> Rate:
    """How often the likeliest token is not a move for the player whose turn it is. Padding is illegal."""
    top = positions.board.token_bits[logits.argmax(-1).cpu().numpy()]
    return Rate(positions, (top & positions.legal == 0) | logits.isnan().any(-1).cpu().numpy())


def illegal_rate(model: nn.Module, games: Games) -> Rate:
    """`illegal_top_moves` at every position of `games`."""
    positions, (logits,) = outputs(model, games)
    return illegal_top_moves(positions, logits)


def self_play(model: nn.Module, count: int, size: int, moves: int, seed: int = 0) -> Games:
    """Up to `count` unfinished games of `moves` moves, each drawn from `model`'s odds on the legal ones.

    The first move, which no model predicts, is drawn evenly.
    """
    layout, tables, draws = board(size), Tables(count, size), generator(seed, "self-play")
    games = Games(np.zeros((count, layout.longest), np.uint8), size, "self-play")
    with measuring(model):
        for made in range(moves):
            legal = torch.from_numpy(layout.by_token(tables.legal))
            logits = model(tokens(games, model))[:, -1].cpu() if made else torch.zeros(legal.shape)
            noise = -torch.empty(legal.shape).exponential_(generator=draws).log()
            games.moves[:, made] = (logits.nan_to_num() + noise).masked_fill(~legal, -torch.inf).argmax(-1)
            tables.play(layout.token_bits[games.moves[:, made]])
    return games[(games.lengths == moves) & (tables.legal != 0)]
