"""Latent saliency: how far a move's probability falls when one disc is turned over in the stream."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import nn

from mechlib.othello.boards import outranks
from mechlib.othello.cases import Cases, changed, last_positions
from mechlib.othello.edits import NO_EDIT, Edit, edited_logits
from mechlib.othello.engine import flips
from mechlib.othello.games import Games, Positions


@dataclass(frozen=True)
class Saliency:
    """A [position, square] map for each position's move, NaN on empty squares, beside what the rules say.

    `lines` are the discs that the move turns over and those that close their lines. `decisive` are the
    discs whose turning makes the move illegal. Both are empty for a move that is illegal already.
    """

    positions: Positions
    moves: NDArray[np.intp]
    maps: NDArray[np.floating]
    lines: NDArray[np.bool_]
    decisive: NDArray[np.bool_]

    def scores(self) -> dict[str, NDArray[np.floating]]:
        """For each position, NaN where there is nothing to mark:

        "ranking" is the chance that a decisive disc is more salient than another (0.5 for noise). "share" is
        the part of the absolute saliency that lies on `lines`, and "even_share" that of a uniform map.
        """
        occupied, size = ~np.isnan(self.maps), np.nan_to_num(np.abs(self.maps))
        ranking = [
            outranks(values[discs], marked[discs]) if marked.any() and not marked[discs].all() else np.nan
            for values, marked, discs in zip(self.maps, self.decisive, occupied, strict=True)
        ]
        on_lines = np.where(self.lines.any(1, keepdims=True), self.lines, np.nan)
        with np.errstate(invalid="ignore"):
            share = (size * on_lines).sum(1) / size.sum(1)
        return {"ranking": np.array(ranking), "share": share, "even_share": on_lines.sum(1) / occupied.sum(1)}


def saliency(model: nn.Module, games: Games, edit: Edit, moves: NDArray[np.intp] | None = None) -> Saliency:
    """The maps at the end of unfinished `games`, for the tokens `moves` (by default the top moves)."""
    board, positions = games.board, last_positions(games)
    rows, squares = np.nonzero(board.by_square(positions.mine | positions.yours))
    discs, before = board.square_bits[squares], positions[rows]
    cases = Cases(games[rows], squares, before, changed(before, discs))
    plain, turned = edited_logits(model, cases, [NO_EDIT, edit]).softmax(-1).numpy()
    if moves is None:
        moves = plain[np.searchsorted(rows, np.arange(len(games)))].argmax(-1)
    played = board.token_bits[moves][rows] & before.legal

    mover = np.where(before.passed, before.yours, before.mine)
    other = mover ^ (before.mine | before.yours)
    enclosed = flips(mover, other, played)
    closes = flips(mover & ~discs, other, played) != enclosed  # without this disc, a line stays open

    def by_square(values: np.ndarray, empty: float | bool) -> np.ndarray:
        table = np.full((len(games), board.squares), empty)
        table[rows, squares] = values
        return table

    return Saliency(
        positions,
        moves,
        maps=by_square((plain - turned)[np.arange(len(rows)), moves[rows]], np.nan),
        lines=by_square(closes | (enclosed & discs != 0), False),
        decisive=by_square(played & ~cases.after.legal != 0, False),
    )
