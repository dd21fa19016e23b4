from collections import Counter

import numpy as np
import othello_rules as rules
import pytest
from scipy.stats import chisquare

from mechlib.othello.engine import BLACK_START, ONE, WHITE_START, board, flips, legal_moves, nth_square
from mechlib.othello.games import BLOCK, Games, first_illegal, random_games

PERFT = [4, 12, 56, 244, 1396, 8200, 55092, 390216, 3005288, 24571284]


def test_perft():
    mine, yours, counts = np.array([BLACK_START]), np.array([WHITE_START]), []
    for depth in range(1, len(PERFT) + 1):
        legal = legal_moves(mine, yours, board(8).inside)
        branches = np.maximum(np.bitwise_count(legal), 1)  # a pass uses a ply
        counts.append(branches.sum())
        if depth < len(PERFT):
            nth = np.arange(branches.sum()) - np.repeat(branches.cumsum() - branches, branches)
            mine, yours, legal = (np.repeat(sets, branches) for sets in (mine, yours, legal))
            moves = nth_square(legal, nth.astype(np.uint8))
            turned = flips(mine, yours, moves)
            mine, yours = yours ^ turned, mine | turned | moves
    assert counts == PERFT


def test_nth_square_walks_a_whole_set():
    squares = nth_square(np.full(65, ~np.uint64(0)), np.arange(65, dtype=np.uint8))
    assert squares.tolist() == [1 << n for n in range(64)] + [0]


def test_boards_and_moves_match_rust_reversi():
    reversi = pytest.importorskip("rust_reversi")
    games = random_games(200, seed=1)
    positions = games.positions()
    expected = zip(positions.labels("black"), games.board.by_square(positions.legal), strict=True)
    for row in games.moves:
        peer = reversi.Board()
        for token in row[row > 0]:
            peer.do_move(int(games.board.token_squares[token - 1]))
            if peer.is_game_over():
                break
            if peer.is_pass():
                peer.do_pass()
            cells, legal = next(expected)
            assert peer.get_board_line() == "".join("-XO"[cell] for cell in cells)
            assert peer.get_legal_moves_tf() == legal.tolist()
        assert peer.is_game_over()
    assert next(expected, None) is None
    assert positions.passed.sum() > 20


@pytest.mark.parametrize("size", [6, 8])
def test_every_label_matches_the_rule_book(size):
    games = random_games(25, size, seed=2)
    positions, layout = games.positions(), games.board
    black, mine = positions.labels("black"), positions.labels("mine")
    row = 0
    for game, tokens in enumerate(games.moves):
        placed, (*states, (final, _, _)) = list(rules.start(size)), rules.history(tokens, size)
        assert not rules.moves(final, 1) and not rules.moves(final, 2)
        for index, (cells, moved, following) in enumerate(states):
            placed[rules.playable(size)[tokens[index] - 1]] = moved
            assert (positions.game[row], positions.moves_made[row]) == (game, index + 1)
            assert black[row].tolist() == list(cells)
            assert mine[row].tolist() == [cell and 1 + (cell == moved) for cell in cells]
            assert layout.by_square(positions.flipped[row]).tolist() == np.not_equal(cells, placed).tolist()
            legal = np.flatnonzero(layout.by_token(positions.legal[row]))
            assert layout.token_squares[legal - 1].tolist() == rules.moves(cells, following)
            assert positions.passed[row] == (moved == following)
            row += 1
    assert row == len(positions) and positions.passed.any()


def test_moves_are_uniform_among_the_legal_ones():
    games = random_games(2 * BLOCK + 1, 6)
    counts = Counter(map(tuple, games.moves[:, :3].tolist()))
    chances = [
        1 / 12 / len(rules.moves(rules.history(opening[:2], 6)[-1][0], rules.BLACK)) for opening in counts
    ]
    assert len(counts) == 56
    assert chisquare(list(counts.values()), np.multiply(chances, len(games))).pvalue > 0.001
    assert len(games.distinct()) > 0.999 * len(games)


def test_a_seed_fixes_the_games():
    assert random_games(9, seed=3).transcripts() == random_games(9, seed=3).transcripts()
    assert len(random_games(9, seed=3).without(random_games(9, seed=4))) == 9


@pytest.mark.parametrize("size", [6, 8])
def test_symmetries_give_legal_duplicates(size):
    games = random_games(30, size)
    images = Games(np.concatenate([games.mapped(symmetry).moves for symmetry in range(4)]), size)
    assert (first_illegal(images.moves, images.lengths, size) == -1).all()
    assert len(set(images.transcripts())) == 120
    assert len(images.distinct()) == 30 and len(images.without(games[:10])) == 80
    assert {text[:2] for text in images.canonical().transcripts()} == {"f5" if size == 8 else "e4"}


def test_a_split_is_by_game_at_random_and_after_removing_duplicates():
    games = random_games(1000).canonical()
    doubled = Games(np.concatenate([games.moves, games.mapped(1).moves]))
    train, validation, test = doubled[np.argsort(doubled.transcripts())].split()
    assert (len(train), len(validation), len(test)) == (800, 100, 100)
    assert len(train.without(validation).without(test)) == 800 and len(test.without(validation)) == 100
    for part in (train, validation, test):  # cutting sorted games would leave out second moves
        assert min(np.unique_counts(part.canonical().moves[:, 1]).counts / len(part)) > 0.2
        assert len(set(part.canonical().moves[:, 1])) == 3
    assert doubled[::-1].split()[2].transcripts() == test.transcripts()
    assert doubled[::-1].fingerprint == doubled.fingerprint != games.fingerprint


def test_bad_games_are_refused():
    with pytest.raises(ValueError, match="6 or 8, not 7"):
        random_games(1, 7)
    with pytest.raises(ValueError, match="needs 3 games"):
        random_games(2).split()
    games = random_games(3)
    games.moves[1, 2] = board(8).tokens(ONE)
    with pytest.raises(ValueError, match="game 2 has an illegal move 3"):
        games.positions()
