"""Whether legal play can reach a board, decided by taking moves back.

Each round replaces every position by all those that could have stood one move earlier, passes included.
A board is *reachable* if the search meets a position of a known game, which gives a game that ends on the
board. It is *unreachable* if the positions run out and none was ever set aside. When a round holds more
than `beam` positions, those least like the known game are set aside, and the board can then only be
found reachable or left *undecided*. So both verdicts are proofs.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mechlib.jit import kernel
from mechlib.othello.engine import BLACK_START, CENTRE, NONE, ONE, WHITE_START, Bits, flips, legal_moves
from mechlib.othello.games import Games, Moves, Positions

Verdict = Literal["reachable", "unreachable", "undecided"]

NOT_FIRST_COLUMN, NOT_LAST_COLUMN = np.uint64(0xFEFEFEFEFEFEFEFE), np.uint64(0x7F7F7F7F7F7F7F7F)
SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


@kernel
def _step(squares: np.uint64, direction: int) -> np.uint64:
    """Move a set one square in one of the eight directions; what leaves the 8×8 board is lost."""
    shift = np.uint64((1, 9, 7, 8)[direction & 3])
    moved = squares << shift if direction < 4 else squares >> shift
    if direction & 3 == 3:
        return moved
    return moved & (NOT_FIRST_COLUMN if (direction & 3 == 2) == (direction >= 4) else NOT_LAST_COLUMN)


@kernel
def _can_grow(occupied: np.uint64) -> bool:
    """Whether the squares can be filled from the centre, each in line with two that are already there."""
    built, before = CENTRE, NONE
    while built != before:
        before = built
        for direction in range(8):
            built |= _step(built & _step(built, direction), direction) & occupied
    return built == occupied


@kernel
def _unflip(movers: Bits, moves: Bits, rows: NDArray[np.intp], turned: Bits) -> int:
    """List the sets of discs that each move could have turned, with the move's index; return how many.

    Along each direction the move turned some of the mover's unbroken run, but not its far end. Only as many
    sets are written as there is room for.
    """
    count = 0
    for row in range(len(moves)):
        first, count = count, count + 1
        if first < len(rows):
            rows[first], turned[first] = row, NONE
        for direction in range(8):
            known, run, disc = count - first, NONE, _step(moves[row], direction) & movers[row]
            while _step(disc, direction) & movers[row]:
                run, disc = run | disc, _step(disc, direction)
                for i in range(known):
                    if count < len(rows):
                        rows[count], turned[count] = row, turned[first + i] | run
                    count += 1
    return count


@kernel
def _last_moves(mine: Bits, yours: Bits, rows: NDArray[np.intp], moves: Bits) -> int:
    """List the discs of `yours` without which the board could still have grown; return how many."""
    count = 0
    for row in range(len(yours)):
        discs = yours[row] & ~CENTRE
        while discs:
            move = discs & (~discs + ONE)
            discs ^= move
            if _can_grow((mine[row] | yours[row]) ^ move):
                rows[count], moves[count] = row, move
                count += 1
    return count


def _earlier(mine: Bits, yours: Bits) -> tuple[NDArray[np.intp], Bits, Bits, Bits]:
    """Every way to take back a move by `yours`: its row, its square, the mover's discs and the other's."""
    rows, moves = np.empty(60 * len(mine), np.intp), np.empty(60 * len(mine), np.uint64)
    count = _last_moves(mine, yours, rows, moves)
    rows, moves = rows[:count], moves[:count]
    complete = flips(yours[rows], mine[rows], moves) == 0  # a move leaves nothing enclosed unturned
    rows, moves = rows[complete], moves[complete]
    count = _unflip(yours[rows], moves, rows[:0], moves[:0])
    index, turned = np.empty(count, np.intp), np.empty(count, np.uint64)
    _unflip(yours[rows], moves, index, turned)
    index, turned = index[turned > 0], turned[turned > 0]
    rows, moves = rows[index], moves[index]
    return rows, moves, yours[rows] ^ moves ^ turned, mine[rows] | turned


def decide(
    target: Positions, game: Games, known: Positions, beam: int = 2000
) -> tuple[Verdict, Moves | None]:
    """The verdict on one board, with its colours and last mover, and a game that reaches it if there is one.

    The search is drawn towards `game`, one game that is at least as long, whose positions are `known`.
    """
    board, whole = game.board, True
    trail: list[tuple[NDArray[np.intp], Bits]] = []
    path = (np.append(BLACK_START, known.mine), np.append(WHITE_START, known.yours))
    colours = np.append(True, known.mine_is_black)
    mine, yours, black = target.mine, target.yours, target.mine_is_black
    for made in range(int(mine[0] | yours[0]).bit_count() - 4, -1, -1):
        distance = np.bitwise_count(mine ^ path[0][made]) + np.bitwise_count(yours ^ path[1][made])
        if (met := np.flatnonzero((distance == 0) & (black == colours[made]))).size:
            return "reachable", _retrace(game.cut(made), trail, met[0])
        kept = _first_of_each(mine, yours, black)
        if len(kept) > beam:
            kept, whole = kept[np.argsort(distance[kept], kind="stable")[:beam]], False
        rows, moves, mover, other = _earlier(mine[kept], yours[kept])
        if not len(rows):
            break
        stuck = np.flatnonzero(legal_moves(other, mover, board.inside) == 0)
        rows = kept[rows]  # where the other player is stuck, the mover may have moved twice running
        mine, yours = np.append(mover, other[stuck]), np.append(other, mover[stuck])
        black = np.append(~black[rows], black[rows[stuck]])
        trail.append((np.append(rows, rows[stuck]), np.append(moves, moves[stuck])))
    return "unreachable" if whole else "undecided", None


def _retrace(start: Games, trail: list[tuple[NDArray[np.intp], Bits]], row: int) -> Moves:
    """Continue `start` by the moves that were taken back to reach `row` of the last round."""
    witness = start.moves[0]
    for index, (rows, moves) in enumerate(reversed(trail), start=start.lengths[0]):
        witness[index], row = start.board.tokens(moves[row]), rows[row]
    return witness


def _first_of_each(mine: Bits, yours: Bits, black: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The rows that are left without repeats. A clash of hashes can leave a repeat, but loses nothing."""
    order = np.argsort((mine * SCRAMBLE ^ mine >> np.uint64(29)) * SCRAMBLE + yours + yours + black)
    repeats = np.logical_and.reduce([field[order[1:]] == field[order[:-1]] for field in (mine, yours, black)])
    return order[np.append(True, ~repeats)]
