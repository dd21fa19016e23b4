import json
from collections import Counter
from dataclasses import replace

import numpy as np
import othello_rules as rules
import pytest
import torch

from mechlib.configs import key
from mechlib.locations import MissingData, bundled
from mechlib.optimizers import Recipe
from mechlib.othello.boards import never_flipped_play, score_probes
from mechlib.othello.cases import make_cases, other_discs, random_cases
from mechlib.othello.edits import GradientEdit, VectorEdit
from mechlib.othello.explorer import Explorer, look
from mechlib.othello.games import random_games
from mechlib.othello.model import illegal_rate, self_play
from mechlib.othello.sources import Championship, Synthetic
from mechlib.othello.surveys import EditSearch, Legality, Probing, Subject, ranked_edits, stored_probes
from mechlib.othello.training import Checks, Training, fast_bfloat16
from mechlib.runs import Store
from mechlib.training import Job

TINY = Training(Synthetic(6), layers=2, width=16, heads=2, steps=3, batch=4, checks=Checks(1, 4, 4, 0, 0))
GAMES = random_games(12, 6, seed=4)


def test_a_model_enters_the_key_by_its_weights_and_not_its_name(tmp_path):
    run = Store(cache=tmp_path).get(TINY, weights=True)
    retrained = replace(run, weights={name: 2 * value for name, value in run.weights.items()})
    subjects = [Subject.trained("a", run), Subject.trained("b", run), Subject.trained("a", retrained)]
    subjects += [Subject.untrained("a", replace(TINY, **c)) for c in ({}, {"seed": 1}, {"heads": 4})]
    first, renamed, *others = (key(Legality(subject, TINY.source)) for subject in subjects)
    assert first == renamed and len({first, *others}) == 5


@pytest.mark.parametrize("hidden", [0, 8])
def test_stored_probes_give_the_stored_scores(tmp_path, hidden):
    subject = Subject.untrained("untrained", TINY)
    run = Store(cache=tmp_path).get(Probing(subject, TINY.source, "black", hidden, 40, 30), weights=True)
    for part, stored in (
        ("test", [layer["squares"]["value"] for layer in run.metrics["test"]]),
        ("validation", run.metrics["validation"]),
    ):
        scores = score_probes(subject.model, stored_probes(run), TINY.source.sample(part, 10))
        assert [score.squares.value for score in scores] == stored
    assert run.metrics["validation"][run.metrics["layer"]] == max(run.metrics["validation"])
    with pytest.raises(ValueError, match="weights=True"):
        stored_probes(replace(run, weights={}))


def test_legality_is_measured_on_test_games():
    subject = Subject.untrained("untrained", TINY)
    stored = Legality(subject, TINY.source, 8).compute(Job()).metrics["model"]
    assert stored["value"] == illegal_rate(subject.model, TINY.source.sample("test", 8)).value


def planted_search():
    model = rules.Planted()
    settings = [VectorEdit(strength=0), VectorEdit()]
    return EditSearch(
        Subject("planted", model, "planted"), model.probes(), settings, [random_cases(GAMES, 12)]
    )


def test_a_stored_search_ranks_the_planted_edits_first(tmp_path):
    Store(cache=tmp_path).get(planted_search())
    run = Store(cache=tmp_path).get(planted_search())
    edits, errors = ranked_edits(run), sorted(run.metrics["errors"])
    assert run.origin == "cached"
    assert [(edit.layers, edit.strength) for edit in edits] == [
        (layers, strength) for strength in (0.25, 0) for layers in ([0], [0, 1], [1])
    ]
    assert errors[2] == 0 < errors[3]


def test_a_search_takes_its_probes_to_the_device_of_its_job(monkeypatch):
    devices = set()

    def note_devices(model, cases, edits):
        devices.update(probe.vectors.device.type for edit in edits for probe in edit.probes)
        return np.zeros((len(edits), len(cases)))

    monkeypatch.setattr("mechlib.othello.surveys.edit_errors", note_devices)
    planted_search().compute(Job("meta"))
    assert devices == {"meta"}


def test_a_search_is_keyed_by_its_probes_settings_and_boards():
    search, retrained = planted_search(), planted_search()
    retrained.probes[0].probe.out.weight.mul_(2)
    games, centre = GAMES.cut(5), np.full(len(GAMES), 14)
    boards = [make_cases(games, centre), make_cases(games, centre + 1), make_cases(games, centre, "erase")]
    others = [replace(search, cases=[cases]) for cases in boards]
    others += [replace(search, probes=search.probes[start : start + 1]) for start in (0, 1)]
    others += [retrained, replace(search, settings=[GradientEdit(), VectorEdit()])]
    assert len({key(config) for config in (search, *others)}) == 1 + len(others)


def test_the_player_who_ignores_flips_agrees_with_the_rule_book():
    expected = []
    for row in GAMES.moves:
        placed = list(rules.start(6))
        for token, (cells, moved, player) in zip(row, rules.history(row, 6), strict=False):
            placed[rules.playable(6)[token - 1]] = moved
            if legal := set(rules.moves(cells, player)):
                guesses = rules.moves(tuple(placed), player)
                expected.append(1 - len(legal.intersection(guesses)) / max(len(guesses), 1))
    np.testing.assert_allclose(never_flipped_play(GAMES).hits, expected)


def test_self_play_is_legal_and_follows_the_models_odds():
    model = TINY.untrained()
    model.unembed.weight.data *= 4
    games = self_play(model, 4000, 6, moves=2)
    assert len(games.positions()) == 8000  # replaying refuses an illegal move
    opening = games[games.moves[:, 0] == games.moves[0, 0]]
    assert 900 < len(opening) < 1100
    counts = Counter(opening.moves[:, 1].tolist())
    odds = model(torch.tensor(opening.moves[:1, :1]).long())[0, 0, list(counts)].softmax(0).detach()
    assert odds.max() > 0.5
    np.testing.assert_allclose(np.array(list(counts.values())) / len(opening), odds, atol=0.05)


def test_the_control_flips_another_disc_of_the_same_board():
    cases = random_cases(GAMES, 50)
    control = other_discs(cases)
    differing = control.after.labels("black") != cases.before.labels("black")
    assert (differing.sum(1) == 1).all() and (differing.argmax(1) != cases.squares).all()


@pytest.mark.parametrize("moves", [8, 9])
def test_a_look_into_a_planted_model_follows_a_flip(moves):
    model, game = rules.Planted(), GAMES[0].cut(moves)
    probes, (cells, _, player) = model.probes(), rules.history(game.moves[0], 6)[-1]
    for flip in (None, 14):
        board = tuple(3 - cell if square == flip else cell for square, cell in enumerate(cells))
        seen = look(model, probes[1], game, VectorEdit(probes[:1]), flip)
        assert tuple(seen.held) == tuple(seen.true) == board and seen.black_to_move == (player == rules.BLACK)
        assert np.flatnonzero(seen.chances > 0.01).tolist() == rules.moves(board, player)
        assert np.flatnonzero(seen.legal).tolist() == rules.moves(board, player)


def test_the_explorer_undoes_a_flip_and_passes_over_empty_squares():
    model = rules.Planted()
    explorer = Explorer(model, model.probes()[1], GAMES[0], VectorEdit(model.probes()), moves=2)
    states = [explorer.status.value]
    for square in (0, 14, 14):
        explorer.squares[square].click()
        states.append(explorer.status.value)
    assert states[0] == states[1] == states[3] and "c3 flipped" in states[2]
    explorer.moves.value = explorer.moves.max
    assert sum(button.description == "●" for button in explorer.squares) == 4 + explorer.moves.max


def shipped():
    paths = sorted(bundled("data/runs").glob("othello/*.json"))
    return [pytest.param(json.loads(path.read_bytes()), id=path.stem) for path in paths]


@pytest.mark.parametrize("record", shipped())
def test_a_shipped_runs_first_losses_replay(record, request):
    config, losses = record["config"], record["metrics"]["first_losses"][:3]
    source = (Championship if "base" in config["source"] else Synthetic)(**config["source"])
    parts = {"source": source, "recipe": Recipe(**config["recipe"]), "checks": Checks(**config["checks"])}
    config = Training(**config | parts)
    assert key(config) == f"othello/{request.node.callspec.id}"
    try:
        replayed = config.compute(Job(stop_after=3)).metrics["first_losses"]
    except MissingData as error:
        pytest.skip(str(error))
    exact = record["metrics"]["precision"] == "float32" and not fast_bfloat16("cpu")
    assert replayed == pytest.approx(losses, abs=1e-4 if exact else 2e-2)
