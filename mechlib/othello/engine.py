"""The rules of Othello on bitboards, as numba kernels that advance many games at once.

A set of squares is a uint64, with bit 8 × row + column. The 6×6 board is the middle of the 8×8 one, so
both start alike.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from mechlib.jit import kernel

Bits = NDArray[np.uint64]

NONE, ONE = np.uint64(0), np.uint64(1)
BLACK_START, WHITE_START = np.uint64(1 << 28 | 1 << 35), np.uint64(1 << 27 | 1 << 36)
CENTRE = BLACK_START | WHITE_START
INNER_COLUMNS = np.uint64(0x7E7E7E7E7E7E7E7E)  # a run kept to these cannot wrap round the board's edge
EAST, SOUTH_WEST, SOUTH, SOUTH_EAST = (np.uint64(shift) for shift in (1, 7, 8, 9))


@kernel
def _run_up(start: np.uint64, discs: np.uint64, shift: np.uint64) -> np.uint64:
    """The unbroken runs of `discs` that begin next to `start`, towards the higher bits."""
    run = discs & (start << shift)
    run |= discs & (run << shift)
    pairs = discs & (discs << shift)
    run |= pairs & (run << (shift + shift))
    return run | pairs & (run << (shift + shift))


@kernel
def _run_down(start: np.uint64, discs: np.uint64, shift: np.uint64) -> np.uint64:
    run = discs & (start >> shift)
    run |= discs & (run >> shift)
    pairs = discs & (discs >> shift)
    run |= pairs & (run >> (shift + shift))
    return run | pairs & (run >> (shift + shift))


@kernel
def _beyond(start: np.uint64, discs: np.uint64, shift: np.uint64) -> np.uint64:
    return _run_up(start, discs, shift) << shift | _run_down(start, discs, shift) >> shift


@kernel
def _enclosed(mine: np.uint64, yours: np.uint64, move: np.uint64, shift: np.uint64) -> np.uint64:
    up, down = _run_up(move, yours, shift), _run_down(move, yours, shift)
    return (up if (up << shift) & mine else NONE) | (down if (down >> shift) & mine else NONE)


@kernel
def legal_moves(mine: Bits, yours: Bits, inside: np.uint64) -> Bits:
    """In each game, the squares of `inside` where the owner of `mine` may play."""
    legal = np.empty_like(mine)
    for i in range(len(mine)):
        ours, theirs, inner = mine[i], yours[i], yours[i] & INNER_COLUMNS
        ends = _beyond(ours, inner, EAST) | _beyond(ours, theirs, SOUTH)
        ends |= _beyond(ours, inner, SOUTH_WEST) | _beyond(ours, inner, SOUTH_EAST)
        legal[i] = ends & inside & ~(ours | theirs)
    return legal


@kernel
def flips(mine: Bits, yours: Bits, moves: Bits) -> Bits:
    """In each game, the discs of `yours` that turn over when the owner of `mine` plays its one square."""
    turned = np.empty_like(mine)
    for i in range(len(mine)):
        ours, move, inner = mine[i], moves[i], yours[i] & INNER_COLUMNS
        straight = _enclosed(ours, inner, move, EAST) | _enclosed(ours, yours[i], move, SOUTH)
        diagonal = _enclosed(ours, inner, move, SOUTH_WEST) | _enclosed(ours, inner, move, SOUTH_EAST)
        turned[i] = straight | diagonal
    return turned


@kernel
def nth_square(sets: Bits, n: NDArray[np.uint8]) -> Bits:
    """The `n`th lowest square of each set, from 0; no square where the set is too small."""
    squares, most = sets.copy(), 0
    for i in range(len(n)):
        most = max(most, n[i])
    for dropped in range(most):  # games in the inner loop, so that one instruction serves several
        for i in range(len(n)):
            squares[i] &= squares[i] - np.uint64(dropped < n[i])
    for i in range(len(n)):
        squares[i] &= ~squares[i] + ONE
    return squares


@dataclass(frozen=True)
class Board:
    """A board's squares and tokens.

    Squares are numbered in reading order from a1 = 0. Token 0 is padding, and tokens from 1 are the squares
    outside the centre, in the same order: on 8×8, the vocabulary of the public Othello-GPT.
    """

    size: int

    @property
    def squares(self) -> int:
        return self.size**2

    @property
    def longest(self) -> int:
        """The most moves that a game can have."""
        return self.squares - 4

    @cached_property
    def square_bits(self) -> Bits:
        lines = np.arange(self.size, dtype=np.uint64) + (8 - self.size) // 2
        return (ONE << (8 * lines[:, None] + lines)).ravel()

    @cached_property
    def inside(self) -> np.uint64:
        return np.bitwise_or.reduce(self.square_bits)

    @cached_property
    def token_squares(self) -> NDArray[np.intp]:
        """The square of each token from 1 on."""
        return np.flatnonzero(self.square_bits & CENTRE == 0)

    @cached_property
    def token_bits(self) -> Bits:
        return np.append(NONE, self.square_bits[self.token_squares])

    @cached_property
    def square_tokens(self) -> NDArray[np.uint8]:
        """Each square's token; 0 in the centre."""
        return self.tokens(self.square_bits)

    @cached_property
    def names(self) -> list[str]:
        return [f"{column}{row + 1}" for row in range(self.size) for column in "abcdefgh"[: self.size]]

    @cached_property
    def openings(self) -> NDArray[np.uint8]:
        """The four legal first moves' tokens: d3, c4, f5 and e6 on 8×8."""
        return self.tokens(ONE << np.array([19, 26, 37, 44], dtype=np.uint64))

    @cached_property
    def symmetries(self) -> NDArray[np.uint8]:
        """The four maps of tokens that keep the starting position; the first is the identity."""
        grid = self.square_tokens.reshape(self.size, self.size)
        images = (grid, grid.T, grid[::-1, ::-1], grid[::-1, ::-1].T)
        return np.pad([image.ravel()[self.token_squares] for image in images], ((0, 0), (1, 0)))

    @cached_property
    def _tokens_by_bit(self) -> NDArray[np.uint8]:
        table = np.zeros(65, dtype=np.uint8)
        table[np.bitwise_count(self.token_bits[1:] - ONE)] = np.arange(1, self.longest + 1)
        return table

    def tokens(self, moves: Bits) -> NDArray[np.uint8]:
        """The tokens of single squares; 0 for no square."""
        return self._tokens_by_bit.take(np.bitwise_count(moves - ONE))

    def by_square(self, sets: Bits) -> NDArray[np.bool_]:
        """Sets as masks, with a new last axis of squares."""
        return _unpack(sets)[..., np.bitwise_count(self.square_bits - ONE)]

    def by_token(self, sets: Bits) -> NDArray[np.bool_]:
        """Sets as masks, with a new last axis of tokens."""
        mask = _unpack(sets)[..., np.bitwise_count(self.token_bits - ONE) % 64]
        mask[..., 0] = False
        return mask


def _unpack(sets: Bits) -> NDArray[np.bool_]:
    octets = np.ascontiguousarray(np.asarray(sets)[..., None], dtype="<u8").view(np.uint8)
    return np.unpackbits(octets, axis=-1, bitorder="little").view(np.bool_)


@cache
def board(size: int) -> Board:
    if size not in (6, 8):
        raise ValueError(f"the board's size must be 6 or 8, not {size!r}")
    return Board(int(size))


class Tables:
    """`count` games in play. `mine` belongs to the player to move, who has the moves `legal`.

    A player with no move passes at once (`passed`), so `legal` is empty only when the game is over.
    """

    def __init__(self, count: int, size: int) -> None:
        self.inside = board(size).inside
        self.mine, self.yours = np.full(count, BLACK_START), np.full(count, WHITE_START)
        self.legal = legal_moves(self.mine, self.yours, self.inside)
        self.passed = np.zeros(count, dtype=bool)

    def play(self, moves: Bits) -> None:
        """Make one legal move in each game. After an empty move, a game's state means nothing."""
        turned = flips(self.mine, self.yours, moves)
        self.mine, self.yours = self.yours ^ turned, self.mine | turned | moves
        self.legal = legal_moves(self.mine, self.yours, self.inside)
        self.passed = self.legal == 0
        if (stuck := np.flatnonzero(self.passed)).size:
            self.mine[stuck], self.yours[stuck] = self.yours[stuck], self.mine[stuck]
            self.legal[stuck] = legal_moves(self.mine[stuck], self.yours[stuck], self.inside)
