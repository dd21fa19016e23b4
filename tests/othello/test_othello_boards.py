from dataclasses import replace

import numpy as np
import othello_rules as rules
import pytest
import torch
from scipy.spatial import procrustes

from mechlib.othello import boards
from mechlib.othello.boards import (
    always_empty,
    fit_board_probes,
    geometry,
    mesh,
    neighbours,
    never_flipped,
    score_boards,
    score_probes,
    square_vectors,
)
from mechlib.othello.games import Games, random_games
from mechlib.othello.model import CHUNK, Rate, illegal_rate, illegal_top_moves, othello_shape, outputs
from mechlib.stats import wilson
from mechlib.training import seeded
from mechlib.transformer import Transformer

FIT, TEST = random_games(CHUNK + 16, 6, seed=1), random_games(20, 6, seed=2)


def tiny(dropout=0.0):
    with seeded(0):
        return Transformer(othello_shape(6, layers=2, width=16, heads=2), dropout)


def test_a_perfect_player_is_never_illegal():
    rate = illegal_rate(rules.Planted(), FIT)
    assert rate.value == 0 and rate.n == (FIT.lengths - 1).sum()
    assert rate.interval[0] == 0 < rate.interval[1] < 0.01


def test_the_opponents_moves_and_padding_are_illegal():
    logits, expected = [], []
    for row in TEST.moves:
        for cells, _, player in rules.history(row, 6)[:-1]:
            theirs = rules.moves(cells, 3 - player)[:1]
            logits.append([0.5] + [float([square] == theirs) for square in rules.playable(6)])
            expected.append(not set(theirs) & set(rules.moves(cells, player)))
    assert illegal_top_moves(TEST.positions(), torch.tensor(logits)).hits.tolist() == expected
    assert np.mean(expected) > 0.5


def test_dropout_is_off_while_measuring():
    model = tiny(dropout=0.5).train()
    for ours, plain in zip(outputs(model, TEST, [1])[1], outputs(tiny(), TEST, [1])[1], strict=True):
        assert torch.equal(ours, plain)
    assert model.training


def test_an_interval_counts_games_when_their_positions_go_together():
    positions = random_games(200, 6).positions()
    assert Rate(positions, positions.game % 2).interval == pytest.approx(wilson(100, 200), abs=0.005)
    even = Rate(positions, positions.moves_made % 2)
    assert even.interval == wilson(even.hits.sum(), len(positions))
    assert even.by_move[:4].tolist() == [1, 0, 1, 0]


def test_probes_find_a_planted_board_in_its_own_basis_only(monkeypatch):
    model = rules.Planted(causal=False)
    monkeypatch.setattr(boards, "STREAM_BYTES", 1)
    probes = fit_board_probes(model, FIT, "mine", steps=120, rate=0.03)
    probes += fit_board_probes(model, FIT, "black", [1], steps=120, rate=0.03)
    first, second, black = (scores.values() for scores in score_probes(model, probes, TEST))
    assert [probe.layer for probe in probes] == [0, 1, 1]
    assert first == second and min(first.values()) > 0.99
    assert black["squares"] < 0.85 and black["boards"] < 0.1


def test_only_a_non_linear_probe_reads_colours_from_mine_yours_and_the_turn():
    class WithTurn(rules.Planted):
        def forward(self, tokens):
            played = [[2.0 * moved - 3 for _, moved, _ in rules.history(row, 6)] for row in tokens.tolist()]
            turn = torch.tensor([row + [0.0] * (tokens.shape[1] - len(row)) for row in played])
            with self.blocks[0]["hook_resid_post"].register_forward_hook(
                lambda _m, _i, x: torch.cat([x, 4 * turn[..., None]], -1)
            ):
                return super().forward(tokens)

    model = WithTurn(causal=False)
    probes = [fit_board_probes(model, FIT, "black", [1], steps=300, hidden=h)[0] for h in (0, 128)]
    linear, non_linear = (scores.squares.value for scores in score_probes(model, probes, TEST))
    assert linear < 0.85 and non_linear > 0.95


def test_a_probe_is_never_scored_on_a_game_that_it_was_fitted_on():
    model = tiny()
    probes = fit_board_probes(model, FIT[:8], layers=[0], steps=5)
    mixed = Games(np.concatenate([FIT[:8].mapped(2).moves, TEST.moves]), 6)
    assert score_probes(model, probes, mixed)[0].values() == score_probes(model, probes, TEST)[0].values()
    with pytest.raises(ValueError, match="fitted on all of these games"):
        score_probes(model, probes, FIT[:8])


def test_scores_count_squares_flipped_discs_and_whole_boards():
    positions = TEST[0].cut(2).positions()  # the first move turns one disc, and the second one
    guesses = positions.labels("black")
    guesses[0, TEST.board.by_square(positions.flipped[0])] = 0
    flipped = np.bitwise_count(positions.flipped).sum()
    scores = score_boards(positions, guesses, "black")
    assert scores.values() == {"squares": 71 / 72, "flipped": (flipped - 1) / flipped, "boards": 0.5}


def test_the_baselines_have_their_known_values():
    games = random_games(300)
    assert never_flipped(games).squares.value == pytest.approx(0.81, abs=0.01)
    assert never_flipped(games).flipped.value == 0
    assert always_empty(games).squares.value == pytest.approx(30 / 64, abs=0.002)


def test_geometry_and_mesh_recover_a_planted_sheet():
    with seeded(0):
        grid = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0))
        sheet = torch.cat([grid, 0.05 * (grid[:, :1] - 3.5) ** 2], 1)
        vectors, noise = sheet @ torch.linalg.qr(torch.randn(40, 3)).Q.T, torch.randn(64, 40)
        assert geometry(vectors) == 1
        assert geometry(vectors[torch.randperm(64)]) == pytest.approx(0.5, abs=0.1)
    assert geometry(noise) == pytest.approx(0.5, abs=0.1)
    points, kept = mesh(vectors)
    assert procrustes(sheet.numpy(), points)[2] < 1e-9 and kept == pytest.approx(1)
    assert mesh(noise)[1] < 0.3
    across, down = (grid[edges[:, 1]] - grid[edges[:, 0]] for edges in neighbours(8))
    assert across.tolist() == [[0, 1]] * 56 and down.tolist() == [[1, 0]] * 56


def test_square_vectors_are_contrasts_between_states():
    model = rules.Planted()
    empty, mine, yours = model.rotation.view(36, 3, -1).unbind(1)
    probe = model.probes()[0]
    torch.testing.assert_close(square_vectors(probe), (mine - yours) / 2**0.5)
    torch.testing.assert_close(square_vectors(probe, "empty"), (2 * empty - mine - yours) / 6**0.5)


def test_wrong_requests_are_refused():
    with pytest.raises(ValueError, match="33 tokens cannot read 8×8"):
        illegal_rate(tiny(), random_games(1))
    with pytest.raises(ValueError, match="no position"):
        illegal_rate(tiny(), TEST[:0])
    with pytest.raises(ValueError, match="'mine' or 'black'"):
        fit_board_probes(tiny(), TEST, "white")
    with pytest.raises(ValueError, match="no site 'blocks.5"):
        score_probes(tiny(), [replace(rules.Planted().probes()[0], layer=5)], TEST)
