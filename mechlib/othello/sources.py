"""Where a model's games come from. A source gives training batches, and samples that share no game."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from mechlib.othello import wthor
from mechlib.othello.engine import board
from mechlib.othello.games import Games, random_games
from mechlib.training import derive_seed

Part = Literal["fit", "validation", "test"]
"""Games to fit probes on, games to choose by, and games to report on."""

PARTS = ("fit", "validation", "test")


def _part_index(part: Part) -> int:
    if part not in PARTS:
        raise ValueError(f"part must be one of {', '.join(PARTS)}, not {part!r}")
    return PARTS.index(part)


@dataclass(frozen=True)
class Synthetic:
    """Random games, fresh at every step. `skewed` ones never open d3 (on 6×6, c2)."""

    size: int = 8
    skewed: bool = False

    def __post_init__(self) -> None:
        board(self.size)

    def __str__(self) -> str:
        return f"{'skewed' if self.skewed else 'synthetic'} {self.size}×{self.size} games"

    def batch(self, count: int, seed: int) -> Games:
        return random_games(count, self.size, seed, range(self.skewed, 4))

    def sample(self, part: Part, count: int) -> Games:
        return self.batch(count, derive_seed("othello sample", _part_index(part)))

    def withheld(self, count: int) -> Games:
        """Test games that all begin with the opening that skewed games lack."""
        return random_games(count, self.size, derive_seed("othello withheld"), openings=[0])


class _Recorded:
    """Recorded games, split by game. Probes are fitted on the training part.

    With `symmetries`, every game is seen in a random one of its four images, in samples too. Without, every
    game is turned to open f5, as WTHOR's all do, and the model is judged on that opening alone.
    """

    symmetries: bool

    def _games(self) -> Games:
        raise NotImplementedError

    @cached_property
    def parts(self) -> tuple[Games, ...]:
        """The training, validation and test games."""
        return self._games().canonical().split()

    def _oriented(self, games: Games, rng: np.random.Generator) -> Games:
        return games.mapped(rng.integers(4, size=len(games))) if self.symmetries else games

    def batch(self, count: int, seed: int) -> Games:
        rng, games = np.random.default_rng(seed), self.parts[0]
        return self._oriented(games[rng.integers(len(games), size=count)], rng)

    def sample(self, part: Part, count: int) -> Games:
        """`count` games of the part, or all that it has."""
        return self._oriented(self.parts[_part_index(part)][:count], np.random.default_rng(0))


@dataclass(frozen=True)
class Given(_Recorded):
    """The user's games, which enter a run's key by content."""

    games: Games
    symmetries: bool = True

    def __str__(self) -> str:
        return self.games.name

    @property
    def size(self) -> int:
        return self.games.size

    def _games(self) -> Games:
        return self.games


@dataclass(frozen=True)
class Championship(_Recorded):
    """The WTHOR base, which enters a run's key by name and is read only when games are needed."""

    symmetries: bool = True
    base: Literal["WTHOR 1977–2025"] = "WTHOR 1977–2025"

    def __str__(self) -> str:
        return self.base

    @property
    def size(self) -> int:
        return 8

    def _games(self) -> Games:
        return wthor.read_wthor().games


Source = Synthetic | Given | Championship
