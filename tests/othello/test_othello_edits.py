from collections import Counter

import numpy as np
import othello_rules as rules
import pytest
import torch
from torch.nn import functional as F

from mechlib.lens import to_lens
from mechlib.othello import edits
from mechlib.othello.boards import fit_board_probes, score_probes
from mechlib.othello.cases import DecidedCases, last_positions, make_cases, random_cases
from mechlib.othello.edits import (
    NO_EDIT,
    GradientEdit,
    VectorEdit,
    best_edit,
    edit_errors,
    edited_logits,
    own_errors,
    top_n_errors,
)
from mechlib.othello.games import random_games
from mechlib.othello.model import illegal_rate, othello_shape
from mechlib.othello.reachability import decide
from mechlib.othello.saliency import saliency
from mechlib.runs import Store
from mechlib.training import seeded
from mechlib.transformer import Transformer

GAMES = random_games(20, 6, seed=2)


@pytest.fixture(scope="module")
def probed():
    with seeded(0):
        model = Transformer(othello_shape(6, layers=3, width=16, heads=2), dropout=0.3)
    return model, fit_board_probes(model, random_games(10, 6), steps=10)


def reaches(target, mover, size):
    """By trying every order of play on the target's squares."""
    level = {(rules.start(size), rules.WHITE, rules.BLACK)}
    for _ in range(np.count_nonzero(target) - 4):
        options = [(c, s, p) for c, _, p in level for s in np.flatnonzero(target) if rules.lines(c, s, p)]
        level = {(after, p, following) for c, s, p in options for after, following in [rules.play(c, s, p)]}
    return any((cells, moved) == (target, mover) for cells, moved, _ in level)


@pytest.mark.parametrize("size", [6, 8])
def test_reachability_agrees_with_trying_every_game(size):
    verdicts = Counter()
    for game in random_games(40, size, seed=5).cut(7):
        known = game.positions()
        for disc in game.board.square_bits[known[-1].labels("black")[0] > 0]:
            target = known[-1].turned(disc)
            verdict, _ = decide(target, game, known)
            if verdicts[verdict] < 10:
                verdicts[verdict] += 1
                cells, mover = tuple(target.labels("black")[0].tolist()), 1 + target.mine_is_black[0]
                assert verdict == ("reachable" if reaches(cells, mover, size) else "unreachable")
    assert verdicts == {"reachable": 10, "unreachable": 10}


@pytest.mark.parametrize("size", [6, 8])
def test_a_played_board_is_reachable_even_through_a_pass(size):
    games = random_games(8000, size).cut(11)
    positions, stranger = games.positions(), random_games(1, size, seed=9)
    passing = positions.game[positions.passed & (positions.moves_made < 10)][:5]
    assert len(passing)
    for game in [*passing, *range(20)]:
        target = positions[positions.game == game][-1]
        verdict, witness = decide(target, stranger, stranger.positions(), beam=10**6)
        assert verdict == "reachable"
        assert rules.history(witness, size)[-1][:2] == rules.history(games.moves[game], size)[-1][:2]


def test_a_narrow_search_never_calls_a_played_board_unreachable():
    stranger = random_games(1, 6, seed=9)
    targets = last_positions(GAMES.cut(18))
    verdicts = {decide(targets[i], stranger, stranger.positions(), beam=2)[0] for i in range(len(targets))}
    assert "undecided" in verdicts and "unreachable" not in verdicts


def test_decided_sets_have_matched_lengths_and_true_witnesses(tmp_path):
    config = DecidedCases(6, count=12, moves=(8, 11))
    reachable, unreachable, witnesses = config.unpack(Store(cache=tmp_path).get(config).arrays)
    assert (
        reachable.games.lengths.tolist() == unreachable.games.lengths.tolist() == sorted([8, 9, 10, 11] * 3)
    )
    for row, cells in zip(witnesses.moves, reachable.after.labels("black"), strict=True):
        assert rules.history(row, 6)[-1][0] == tuple(cells)
    for case in (unreachable[0], unreachable[1]):
        assert not reaches(tuple(case.after.labels("black")[0].tolist()), 1 + case.after.mine_is_black[0], 6)


@pytest.mark.parametrize("change", ["flip", "erase"])
def test_a_case_changes_one_disc_and_with_it_the_moves(change):
    cases = random_cases(GAMES, 60, change)
    assert len(set(cases.games.transcripts())) > 50
    for row, square, legal in zip(cases.games.moves, cases.squares, cases.after.legal, strict=True):
        cells, moved, player = rules.history(row, 6)[-1]
        after = (*cells[:square], (3 - cells[square]) * (change == "flip"), *cells[square + 1 :])
        assert cells[square] and moved != player
        assert np.flatnonzero(GAMES.board.by_square(legal)).tolist() == rules.moves(after, player)
        assert [] != rules.moves(after, player) != rules.moves(cells, player)


def test_top_n_errors_count_both_kinds():
    logits = torch.tensor([[0.0, 3, 2, 1], [9, 3, 2, 1], [0, 3, 2, 1]])
    legal = np.array([[0, 1, 1, 0], [0, 1, 1, 0], [1, 0, 0, 1]], dtype=bool)
    assert top_n_errors(logits, legal).tolist() == [0, 2, 4]


@pytest.mark.parametrize("change", ["flip", "erase"])
def test_edits_steer_a_model_that_uses_its_board_and_no_other(change):
    model, cases = rules.Planted(), random_cases(GAMES, 30, change)
    probes = model.probes()
    tried = [NO_EDIT, VectorEdit(probes, random=0), VectorEdit(probes), GradientEdit(probes[:1], rate=0.02)]
    none, control, vector, gradient = edit_errors(model, cases, tried).mean(1)
    assert vector == gradient == 0 and none > 1 and control > 1
    assert (edit_errors(rules.Planted(causal=False), cases, tried).mean(1) == none).all()
    assert not own_errors(model, cases).any()
    assert best_edit(model, cases, tried[:3]) is tried[2]


def test_the_control_has_the_same_norm(probed):
    (_, probes), cases, x = probed, random_cases(GAMES, 20), torch.zeros(20, 16)
    real, control = (VectorEdit(probes, random=seed).apply(probes[0], cases, x) for seed in (None, 0))
    torch.testing.assert_close(real.norm(dim=1), control.norm(dim=1))
    assert F.cosine_similarity(real, control).abs().mean() < 0.4


@pytest.mark.parametrize(("basis", "hidden"), [("mine", 0), ("black", 8)])
def test_a_gradient_edit_is_adam_on_each_cases_weighted_cross_entropy(probed, basis, hidden):
    (probe,) = fit_board_probes(probed[0], GAMES, basis, [0], steps=10, hidden=hidden)
    cases, starts = random_cases(GAMES, 3), torch.randn(3, 16, generator=torch.Generator().manual_seed(0))
    together = GradientEdit([probe], steps=8, rate=0.05, relative=False).apply(probe, cases, starts)
    for i, square in enumerate(cases.squares):
        x, weights = starts[i].clone().requires_grad_(), torch.full([36], 0.2)
        labels, adam = probe.probe(x).argmax(-1), torch.optim.Adam([x], 0.05)
        labels[square], weights[square] = 3 - int(cases.before.labels(basis)[i, square]), 1
        for _ in range(8):
            adam.zero_grad()
            (F.cross_entropy(probe.probe(x), labels, reduction="none") * weights).sum().backward()
            adam.step()
        torch.testing.assert_close(together[i], x, atol=1e-4, rtol=0)


def test_cached_keys_and_values_match_hooks_on_the_bridge(probed, monkeypatch):
    model, probes = probed
    bridge, cases = to_lens(model), random_cases(GAMES, 40)[[*range(40), 0, 0]]
    tried = [NO_EDIT, VectorEdit(probes[:1]), VectorEdit(probes[::2]), GradientEdit(probes[1:], steps=3)]
    expected = edited_logits(bridge, cases, tried)
    monkeypatch.setattr(edits, "CHUNK", 16)
    torch.testing.assert_close(edited_logits(model.train(), cases, tried), expected, atol=1e-4, rtol=0)
    assert (expected[1:] - expected[0]).abs().amax(-1).min() > 0.01
    assert illegal_rate(bridge, GAMES).value == illegal_rate(model, GAMES).value
    on_bridge, on_ours = (score_probes(m, probes, GAMES)[2].values() for m in (bridge, model))
    assert on_bridge == pytest.approx(on_ours, abs=1e-3)


def test_saliency_marks_the_discs_that_make_the_move_legal():
    model, games = rules.Planted(), GAMES[:6].cut(14)
    found = saliency(model, games, VectorEdit(model.probes()))
    for i, row in enumerate(games.moves):
        (cells, _, player), move = rules.history(row, 6)[-1], rules.playable(6)[found.moves[i] - 1]
        turned = {s: (*cells[:s], 3 - c, *cells[s + 1 :]) for s, c in enumerate(cells) if c}
        decisive = [square for square, after in turned.items() if not rules.lines(after, move, player)]
        assert np.flatnonzero(~np.isnan(found.maps[i])).tolist() == list(turned)
        assert np.flatnonzero(found.decisive[i]).tolist() == decisive
        assert np.flatnonzero(found.lines[i]).tolist() == sorted(sum(rules.lines(cells, move, player), []))
        assert found.maps[i, decisive] == pytest.approx(1 / len(rules.moves(cells, player)))
    scores = {name: np.nanmean(values) for name, values in found.scores().items()}
    assert scores["ranking"] == 1 and scores["share"] > 2 * scores["even_share"]
    deaf = saliency(rules.Planted(causal=False), games, VectorEdit(model.probes()))
    assert np.nanmean(deaf.scores()["ranking"]) == 0.5


def test_an_illegal_move_has_no_saliency_score(probed):
    model, probes = probed
    found = saliency(model, GAMES[:2].cut(5), VectorEdit(probes), moves=GAMES.moves[:2, 0])
    assert np.isnan(list(found.scores().values())).all()


def test_wrong_edits_are_refused(probed):
    model, probes = probed
    with pytest.raises(ValueError, match="no next move"):
        saliency(model, GAMES, VectorEdit(probes))
    with pytest.raises(ValueError, match="empty square"):
        make_cases(GAMES[0].cut(1), np.array([0]))
    with pytest.raises(ValueError, match="one probe a layer"):
        GradientEdit(probes + probes)
    with pytest.raises(ValueError, match="linear probes"):
        VectorEdit(fit_board_probes(model, GAMES, layers=[0], steps=1, hidden=4))
    with pytest.raises(ValueError, match="no layer 2"):
        edit_errors(Transformer(othello_shape(6, 2, 16, 2)), random_cases(GAMES, 2), [VectorEdit(probes)])
