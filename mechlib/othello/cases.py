"""Edit cases: a game so far, one disc to turn over or take away, and the moves that then are legal."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from mechlib.configs import Result
from mechlib.files import digest
from mechlib.othello.engine import CENTRE, Bits
from mechlib.othello.games import Games, Positions
from mechlib.othello.reachability import decide
from mechlib.othello.sources import Part, Synthetic
from mechlib.training import Job

Change = Literal["flip", "erase"]


@dataclass(frozen=True)
class Cases:
    """Each of `games` ends on the board `before`; the change to its square makes that the board `after`."""

    games: Games
    squares: NDArray[np.intp]
    before: Positions
    after: Positions

    def __len__(self) -> int:
        return len(self.squares)

    def __getitem__(self, rows: Any) -> "Cases":
        return Cases(self.games[rows], np.atleast_1d(self.squares[rows]), self.before[rows], self.after[rows])

    @property
    def name(self) -> str:
        return f"{len(self):,} boards"

    @property
    def fingerprint(self) -> str:
        return digest([self.games.moves.tolist(), self.after.mine.tolist(), self.after.yours.tolist()])


def last_positions(games: Games) -> Positions:
    """The board at the end of each of some unfinished games."""
    positions = games.positions()
    last = positions[positions.moves_made == games.lengths[positions.game]]
    if len(last) < len(games):
        raise ValueError("a game is empty or over, so there is no next move: cut it with games.cut(moves)")
    return last


def changed(before: Positions, discs: Bits, change: Change = "flip") -> Positions:
    """The boards after the change. `legal` is for the same player as before, even if that leaves none."""
    if change not in ("flip", "erase"):
        raise ValueError(f"change must be 'flip' or 'erase', not {change!r}")
    if (discs & (before.mine | before.yours) == 0).any():
        raise ValueError(f"cannot {change} an empty square")
    after = before.turned(discs)
    if change == "erase":
        after = replace(before, mine=before.mine & ~discs, yours=before.yours & ~discs)
    return after.with_legal_moves()


def make_cases(games: Games, squares: NDArray[np.intp], change: Change = "flip") -> Cases:
    """The cases that change `squares` at the end of `games`."""
    before = last_positions(games)
    return Cases(games, squares, before, changed(before, games.board.square_bits[squares], change))


def other_discs(cases: Cases, seed: int = 0) -> Cases:
    """The control that flips, in each case, a random disc other than the case's own."""
    discs = cases.before.board.by_square(cases.before.mine | cases.before.yours)
    discs[np.arange(len(cases)), cases.squares] = False
    return make_cases(cases.games, (discs * np.random.default_rng(seed).uniform(1, 2, discs.shape)).argmax(1))


def _candidates(
    positions: Positions, change: Change, rng: np.random.Generator
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """In random order, the rows and squares of changes that alter the legal moves and involve no pass."""
    board = positions.board
    discs = (positions.mine | positions.yours) & (~CENTRE if change == "erase" else board.inside)
    rows, squares = np.nonzero(board.by_square(discs * ~positions.passed))
    legal = changed(positions[rows], board.square_bits[squares], change).legal
    useful = rng.permutation(np.flatnonzero((legal != positions.legal[rows]) & (legal != 0)))
    return rows[useful], squares[useful]


def random_cases(games: Games, count: int, change: Change = "flip", seed: int = 0) -> Cases:
    """Up to `count` cases, each at another position of `games`, whether or not play can reach the result."""
    rng, positions = np.random.default_rng(seed), games.positions()
    positions = positions[rng.permutation(len(positions))[: 4 * count]]
    rows, squares = _candidates(positions, change, rng)
    first = np.unique(rows, return_index=True)[1][:count]
    chosen = positions[rows[first]]
    return make_cases(games[chosen.game].cut(chosen.moves_made), squares[first], change)


def decided_cases(
    games: Games, count: int, moves: tuple[int, int] = (10, 20), seed: int = 0
) -> tuple[Cases, Cases, Games]:
    """`count` flips that give a reachable board, `count` that do not, and games that reach the former.

    Both sets are spread evenly over boards of `moves[0]` to `moves[1]` moves, so that they differ in
    reachability alone. No game gives a set two cases of one length. Undecided boards are passed over.
    """
    rng, positions = np.random.default_rng(seed), games.positions()
    found: dict[str, list[Any]] = {"reachable": [], "unreachable": []}
    lengths = np.resize(np.arange(moves[0], moves[1] + 1), count)
    for length, quota in zip(*np.unique(lengths, return_counts=True), strict=True):
        wanted = dict.fromkeys(found, quota)
        for verdict, *case in _decisions(games, positions, length, wanted, rng):
            found[verdict].append(case)
        if short := [f"{left} {verdict}" for verdict, left in wanted.items() if left]:
            raise ValueError(
                f"{len(games)} games leave {' and '.join(short)} cases of {length} moves unfound"
            )
    sets = [list(map(np.array, zip(*cases, strict=True))) for cases in found.values()]
    reachable, unreachable = (make_cases(replace(games, moves=s[0]), s[1]) for s in sets)
    return reachable, unreachable, replace(games, moves=sets[0][2])


def _decisions(
    games: Games, positions: Positions, length: int, wanted: dict[str, Any], rng: np.random.Generator
) -> Iterator[tuple[Any, ...]]:
    """Yield (verdict, game, square, witness), counting `wanted` down to nothing."""
    boards, used = positions[positions.moves_made == length], set()
    for row, square in zip(*_candidates(boards, "flip", rng), strict=True):
        game = boards.game[row]
        known = positions[slice(*np.searchsorted(positions.game, [game, game + 1]))]
        target = boards[row].turned(games.board.square_bits[square])
        verdict, witness = decide(target, games[game], known)
        if wanted.get(verdict) and (verdict, game) not in used:
            wanted[verdict] -= 1
            used.add((verdict, game))
            yield verdict, games[game].cut(length).moves[0], square, witness
        if not any(wanted.values()):
            return


@dataclass(frozen=True)
class DecidedCases:
    """The run that finds `decided_cases` among synthetic games. `unpack` opens its arrays."""

    kind: ClassVar[str] = "othello-cases"
    size: int = 8
    count: int = 1000
    part: Part = "test"
    moves: tuple[int, int] = (10, 20)

    def __str__(self) -> str:
        return f"{self.count:,} reachable and unreachable {self.size}×{self.size} boards ({self.part})"

    def compute(self, job: Job) -> Result:
        games = Synthetic(self.size).sample(self.part, max(500, 2 * self.count))
        *sets, witnesses = decided_cases(games, self.count, self.moves)
        arrays = {
            "games": np.stack([cases.games.moves for cases in sets]),
            "squares": np.stack([cases.squares for cases in sets]).astype(np.uint8),
            "witnesses": witnesses.moves,
        }
        return Result({}, {name: torch.from_numpy(array) for name, array in arrays.items()})

    def unpack(self, arrays: Any) -> tuple[Cases, Cases, Games]:
        sets = zip(arrays["games"].numpy(), arrays["squares"].long().numpy(), strict=True)
        reachable, unreachable = (make_cases(Games(moves, self.size), squares) for moves, squares in sets)
        return reachable, unreachable, Games(arrays["witnesses"].numpy(), self.size)
