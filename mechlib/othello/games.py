"""Games as arrays of tokens: random ones, their positions, their symmetries, and splits by game."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from mechlib.othello.engine import BLACK_START, CENTRE, Bits, Board, Tables, board, legal_moves, nth_square

Basis = Literal["mine", "black"]
"""How a disc is labelled: 1 is mine and 2 yours, or 1 is black and 2 white. 0 is an empty square."""

Moves = NDArray[np.uint8]

BLOCK = 4096  # games played at once: enough to hide numpy's overhead, and few enough to stay in cache


@dataclass(frozen=True)
class Positions:
    """Boards just after a move, as sets of squares.

    `yours` belongs to the player who has just moved and `mine` to the other, who moves next unless forced
    to pass (`passed`). `legal` is for whoever does move next. `flipped` discs show another colour than
    the one they were placed with.
    """

    board: Board
    game: NDArray[np.intp]
    moves_made: NDArray[np.intp]
    mine: Bits
    yours: Bits
    legal: Bits
    flipped: Bits
    mine_is_black: NDArray[np.bool_]
    passed: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.game)

    def __getitem__(self, rows: Any) -> Self:
        fields: dict[str, Any] = {n: np.atleast_1d(v[rows]) for n, v in vars(self).items() if n != "board"}
        return replace(self, **fields)

    def turned(self, discs: Bits) -> Self:
        """The same boards with `discs` turned over. `legal` is left as it was."""
        return replace(self, mine=self.mine ^ discs, yours=self.yours ^ discs)

    def with_legal_moves(self) -> Self:
        """`legal` worked out afresh, for the same player as before, even if that leaves none."""
        mover = np.where(self.passed, self.yours, self.mine)
        return replace(self, legal=legal_moves(mover, mover ^ (self.mine | self.yours), self.board.inside))

    def labels(self, basis: Basis) -> NDArray[np.uint8]:
        """[position, square] states in `basis`."""
        if basis not in ("mine", "black"):
            raise ValueError(f"basis must be 'mine' or 'black', not {basis!r}")
        first = self.mine if basis == "mine" else np.where(self.mine_is_black, self.mine, self.yours)
        occupied = self.board.by_square(self.mine | self.yours).view(np.uint8)
        return 2 * occupied - self.board.by_square(first)


@dataclass(frozen=True, eq=False)
class Games:
    """Legal games, one a row of `moves`, padded with 0 to the longest possible. Passes are implicit."""

    moves: Moves
    size: int = 8
    name: str = "games"

    def __post_init__(self) -> None:
        if self.moves.dtype != np.uint8 or self.moves.shape[1:] != (self.board.longest,):
            raise ValueError(f"moves must be uint8 with {self.board.longest} columns, not {self.moves.shape}")

    def __len__(self) -> int:
        return len(self.moves)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, moves=np.atleast_2d(self.moves[rows]))

    @property
    def board(self) -> Board:
        return board(self.size)

    @property
    def lengths(self) -> NDArray[np.intp]:
        return np.count_nonzero(self.moves, axis=1)

    @cached_property
    def fingerprint(self) -> str:
        """Depends on which games there are, and not on their order or their files."""
        return f"{self.size}:{hashlib.sha256(np.sort(_keys(self.moves)).tobytes()).hexdigest()[:16]}"

    def transcripts(self) -> list[str]:
        names = np.array(["", *np.take(self.board.names, self.board.token_squares)])
        return ["".join(row) for row in names[self.moves]]

    def cut(self, lengths: int | NDArray[np.intp]) -> Self:
        """Only the first `lengths` moves of each game."""
        return replace(self, moves=self.moves * (np.arange(self.board.longest) < np.c_[lengths]))

    def mapped(self, symmetry: int | NDArray[np.integer]) -> Self:
        """Each game's image under `board.symmetries[symmetry]`."""
        return replace(self, moves=self.board.symmetries[np.c_[symmetry], self.moves])

    def canonical(self) -> Self:
        """Each game's one image that opens f5 (on 6×6, e4)."""
        to_standard = (self.board.symmetries == self.board.openings[2]).argmax(0).astype(np.uint8)
        return self.mapped(to_standard[self.moves[:, 0]])

    def distinct(self) -> Self:
        """One of each set of games that are equal up to symmetry, whatever order they came in."""
        ordered = self[np.argsort(_keys(self.moves))]
        return ordered[np.unique(_keys(ordered.canonical().moves), return_index=True)[1]]

    def without(self, others: "Games") -> Self:
        """The games that are not among `others`, even up to symmetry."""
        return self[~np.isin(_keys(self.canonical().moves), _keys(others.canonical().moves))]

    def split(self, seed: int = 0) -> tuple[Self, Self, Self]:
        """The distinct games, shuffled: 80% to train on, 10% for validation and 10% to test."""
        games = self.distinct()
        if len(games) < 3:
            raise ValueError(
                f"a split needs 3 games that differ up to symmetry; {self.name} has {len(games)}"
            )
        games, held = games[np.random.default_rng(seed).permutation(len(games))], max(1, len(games) // 10)
        return games[2 * held :], games[:held], games[held : 2 * held]

    def positions(self) -> Positions:
        """The board after each move that leaves a move to make, game by game."""
        tables, placed_black = Tables(len(self), self.size), np.full(len(self), BLACK_START)
        black_moves, placed = np.ones(len(self), dtype=bool), np.full(len(self), CENTRE)
        columns: list[tuple[np.ndarray, ...]] = []
        for tokens in self.moves.T:
            moves = self.board.token_bits[tokens]
            if (illegal := np.flatnonzero(moves & ~tables.legal)).size:
                raise ValueError(f"{self.name}: game {illegal[0] + 1} has an illegal move {len(columns) + 1}")
            tables.play(moves)
            placed, placed_black = placed | moves, placed_black | moves * black_moves
            yours = np.where(tables.passed, tables.mine, tables.yours)
            mine = placed ^ yours
            flipped = np.where(black_moves, yours, mine) ^ placed_black
            columns.append((mine, yours, tables.legal * (tokens > 0), flipped, ~black_moves, tables.passed))
            black_moves = black_moves == tables.passed
        fields = [np.stack(field, axis=1) for field in zip(*columns, strict=True)]
        game, index = np.nonzero(fields[2])
        return Positions(self.board, game, index + 1, *(field[game, index] for field in fields))


def _keys(moves: Moves) -> NDArray[np.bytes_]:
    return np.ascontiguousarray(moves).view(f"S{moves.shape[1]}").ravel()


def random_games(count: int, size: int = 8, seed: int = 0, openings: Sequence[int] = (0, 1, 2, 3)) -> Games:
    """Whole games with each move drawn uniformly from the legal ones, the first from `openings`.

    `openings` index `board(size).openings`.
    """
    layout, rng = board(size), np.random.default_rng(seed)
    moves = np.empty((count, layout.longest), dtype=np.uint8)
    for start in range(0, count, BLOCK):
        block = moves[start : start + BLOCK]
        tables = Tables(len(block), size)
        tables.legal[:] = np.bitwise_or.reduce(layout.token_bits[layout.openings[list(openings)]])
        for column in block.T:
            choice = (rng.random(len(block)) * np.bitwise_count(tables.legal)).astype(np.uint8)
            played = nth_square(tables.legal, choice)
            column[:] = layout.tokens(played)
            tables.play(played)
    return Games(moves, size, "random games")


def first_illegal(moves: Moves, lengths: NDArray[np.intp], size: int) -> NDArray[np.intp]:
    """The index of each game's first illegal move (as token 0 always is), or -1 if there is none."""
    layout = board(size)
    tables, first = Tables(len(moves), size), np.full(len(moves), -1)
    for index, tokens in enumerate(moves.T):
        played = layout.token_bits[tokens] & tables.legal
        first[(played == 0) & (index < lengths) & (first < 0)] = index
        tables.play(played)
    return np.where((first < 0) & (lengths > layout.longest), layout.longest, first)
