"""Othello by the rule book, square by square, and a model with the board planted in its stream."""

from functools import cache

import torch
from torch import nn

from mechlib.othello.boards import BoardProbe
from mechlib.othello.games import random_games
from mechlib.probes import Probe

DIRECTIONS = [(r, c) for r in (-1, 0, 1) for c in (-1, 0, 1) if r or c]
BLACK, WHITE = 1, 2


def start(size):
    cells, corner = [0] * size**2, (size // 2 - 1) * (size + 1)
    cells[corner] = cells[corner + size + 1] = WHITE
    cells[corner + 1] = cells[corner + size] = BLACK
    return tuple(cells)


@cache
def playable(size):
    return [square for square, cell in enumerate(start(size)) if not cell]


@cache
def rays(size, square):
    row, column = divmod(square, size)
    lines = [[(row + i * r, column + i * c) for i in range(1, size)] for r, c in DIRECTIONS]
    return [[r * size + c for r, c in line if 0 <= r < size and 0 <= c < size] for line in lines]


def lines(cells, square, player):
    """The runs that a move encloses, each with the disc that closes it at its end."""
    found = []
    for ray in [] if cells[square] else rays(round(len(cells) ** 0.5), square):
        run = 0
        while run < len(ray) and cells[ray[run]] == 3 - player:
            run += 1
        if 0 < run < len(ray) and cells[ray[run]] == player:
            found.append(ray[: run + 1])
    return found


def moves(cells, player):
    return [square for square in range(len(cells)) if lines(cells, square, player)]


def play(cells, square, player):
    """The next board, and who moves on it."""
    taken = {square}.union(*lines(cells, square, player))
    assert len(taken) > 1, "an illegal move"
    cells = tuple(player if i in taken else cell for i, cell in enumerate(cells))
    return cells, 3 - player if moves(cells, 3 - player) else player


@cache
def replay(tokens, size):
    """After each move: the board, who moved, and who moves next."""
    if not tokens:
        return []
    earlier = replay(tokens[:-1], size)
    cells, _, player = earlier[-1] if earlier else (start(size), WHITE, BLACK)
    cells, following = play(cells, playable(size)[tokens[-1] - 1], player)
    return [*earlier, (cells, player, following)]


def history(row, size):
    return replay(tuple(int(token) for token in row if token), size)


class Planted(nn.Module):
    """A 6×6 model whose stream is a rotation of the mine/yours board, and which plays by what it holds.

    If not `causal`, it plays by the true board and ignores its stream.
    """

    def __init__(self, causal=True):
        super().__init__()
        self.causal, self.embed = causal, nn.Embedding(33, 108)
        self.blocks = nn.ModuleList(nn.ModuleDict({"hook_resid_post": nn.Identity()}) for _ in range(2))
        self.rotation = torch.linalg.qr(torch.randn(108, 108, generator=torch.Generator().manual_seed(0))).Q

    def forward(self, tokens):
        states = torch.zeros(*tokens.shape, 36, dtype=torch.long)
        for game, row in enumerate(tokens.tolist()):
            boards = [[c and 1 + (c == moved) for c in cells] for cells, moved, _ in history(row, 6)]
            states[game, : len(boards)] = torch.tensor(boards)
        x = nn.functional.one_hot(states, 3).flatten(2).float() @ self.rotation
        for block in self.blocks:
            x = block["hook_resid_post"](x)
        if self.causal:
            states = (x @ self.rotation.T).unflatten(-1, (36, 3)).argmax(-1)
        return torch.tensor([[_logits(tuple(cells)) for cells in game] for game in states.tolist()])

    def probes(self):
        """The true probes, one a layer."""
        probe = Probe(108, 3, (36,)).requires_grad_(False)
        probe.scale.fill_(0.4)
        probe.out.weight.copy_(self.rotation)
        probe.out.bias.zero_()
        return [BoardProbe(probe, layer, "mine", random_games(0, 6)) for layer in range(2)]


@cache
def _logits(cells):
    legal = moves(cells, 1) or moves(cells, 2)
    return [0.0] + [30.0 * (square in legal) for square in playable(6)]
