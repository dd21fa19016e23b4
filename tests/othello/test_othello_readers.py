import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mechlib.locations import MissingData, data_folder
from mechlib.othello import readers, wthor
from mechlib.othello.games import random_games
from mechlib.othello.readers import read_games

DATA = data_folder()
needs_data = pytest.mark.skipif(not (DATA / "wthor").is_dir(), reason="the public games are not here")
TWO = ["f5d6c3d3c4", "f5f6e6f4"]


def wtb(transcripts, size=8):
    content = struct.pack("<4BIHH4B", 20, 24, 1, 1, len(transcripts), 0, 2024, size, 0, 22, 0)
    for text in transcripts:
        codes = [10 * int(row) + ord(column) - 96 for column, row in zip(text[::2], text[1::2], strict=True)]
        content += bytes(8) + bytes(codes).ljust(60, b"\0")
    return content


def read(folder, content, name="games.txt", size=8):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_games(folder / name, size)


@pytest.mark.parametrize(
    "content",
    [
        "f5d6c3d3c4\nf5f6e6f4",
        "\ufeffF5D6C3D3C4\r\n\r\n  F5F6E6F4  \r\n\r\n",
        "f5d6c3d3c4\rf5f6e6f4\r",
        "Club games, 2024\n\nf5 d6 c3 d3 c4 33-31\n# a draw\nf5,f6,e6,f4 # short\n",
        'id;winner;moves\n17;-1;"f5d6c3d3c4"\n;;\n18;1;"f5f6e6f4"\n',
        "```\nAnn Lee,#N/A,f5d6c3d3c4,checked\nBo,−1,f5 f6 e6 f4,\n```\n",
        "1. f5 d6 2. c3 d3 3. c4\n1.f5-f6 2.e6-f4 *\n",
        '[Event "a"]\n1. F5 D6\n2. C3 D3\n3. C4\n\n[Event "b"]\n1. F5 F6\n2. E6 F4\n',
        '[Event "the "A" cup [b4]"]\r\n[White "Li\r\nNa"]\n1. f5 d6\r\r\n3. c3 d3\n5. c4\n*\n'
        '[Event ""]\n1. f5 f6\n3. e6 f4\n31-33\n',
        'Title\n[Event "a"] [Date "?"]\n'
        "1.f5 {or e6} d6 (1...f6 (1...f4) 2.e6) 2.c3! $1 d3 ; b3\n3.c4 1/2-1/2\n"
        "1. f5 f6 2. e6 f4 0-1",
        '[White "Jérôme"]\nf5d6c3d3c4\n[White "Zoë"]\nf5f6e6f4'.encode("latin-1"),
    ],
)
def test_ways_to_write_the_same_games(tmp_path, content):
    found = read(tmp_path, content)
    assert found.games.transcripts() == TWO and not found.skipped


@given(st.integers(0, 2**32), st.sampled_from([6, 8]))
def test_random_games_survive_each_format(tmp_path_factory, seed, size):
    folder, games = tmp_path_factory.mktemp("games"), random_games(4, size, seed)
    texts = games.transcripts()
    files = {"a.txt": "\n".join(texts), "b.pgn": "".join(f'[Round "1"]\n{text}\n' for text in texts)}
    for name, content in (files | ({"c.WTB": wtb(texts)} if size == 8 else {})).items():
        assert read(folder, content, name, size).games.fingerprint == games.fingerprint


def test_written_passes_are_passed_over(tmp_path):
    games = random_games(20)
    positions = games.positions()
    forced = positions[positions.passed][0]
    text, at = games[forced.game].transcripts()[0], 2 * forced.moves_made[0]
    written = "\n".join(text[:at] + mark + text[at:] for mark in ("PA", " pass ", "--"))
    assert read(tmp_path, written).games.transcripts() == [text] * 3


def test_a_folder_reports_each_skipped_game(tmp_path):
    full = next(text for text in random_games(5).transcripts() if len(text) == 120)
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "a.wtb").write_bytes(wtb([TWO[0], "f5f5", "", "f5i9"]))
    (tmp_path / "b.pgn").write_text(f'[Event "a"]\n\n[Event "b"]\n{TWO[0]}\n[Event "c"]\n1. f5 d6 2. Nf3\n')
    (tmp_path / "c.txt").write_text(f"{TWO[1]}\nf5d6a1\n{full}a1\nf5d4\nf5d6c33\n")
    for ignored in ("WTHOR.JOU", "._b.pgn"):
        (tmp_path / ignored).write_bytes(bytes(9))
    found = read_games(tmp_path)
    assert found.inputs == {"games": 3, "skipped": 9} and len(found.games.distinct()) == 2
    assert list(map(str, found.skipped)) == [
        "b.pgn, game 1: it has no moves",
        "b.pgn, game 3, move 3: 'Nf3' is not a move on the 8×8 board",
        "c.txt, game 2, move 3: a1 is illegal",
        "c.txt, game 3, move 61: the board is already full",
        "c.txt, game 4, move 2: 'd4' is not a move on the 8×8 board",
        "c.txt, game 5, move 4: '3' is not a move on the 8×8 board",
        "old/a.wtb, game 2, move 2: f5 is illegal",
        "old/a.wtb, game 3: it has no moves",
        "old/a.wtb, game 4, move 2: the code 99 is not a move on the 8×8 board",
    ]
    assert found.summary(2).endswith("and 7 more")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.wtb", wtb(TWO)[:-1], "truncated"),
        ("a.wtb", wtb(TWO)[:-68], "promises 2 games"),
        ("a.wtb", b"", "only 0 bytes"),
        ("a.wtb", wtb(TWO, size=10), "10×10"),
        ("a.wtb", wtb([]), "no legal"),
        ("a.wtb", b"<html>This page has moved</html>", "not a WTHOR file"),
        ("a.bin", wtb(TWO), "name a WTHOR file .wtb"),
        ("a.txt", TWO[0].encode("utf-16"), "save text as UTF-8"),
        ("a.txt", "", "not Othello"),
        ("a.txt", "It was a dark night.\nAnd stormy.", "not Othello"),
        ("a.txt", "f5d6c3\nf5d6c", "truncated"),
        ("a.txt", "a1b2\n", "no legal 8×8 Othello game(?s:.*)a1 is illegal"),
        ("a.pgn", '[Event "chess"]\n1. e4 e5 2. Nf3 Nc6 1-0', "'Nf3' is not a move"),
        ("a.pgn", '[Event "a"]\n1. f5 d6\n[Event "b', "truncated"),
        ("a.pgn", '[Event "a"]\n1. f5 d6 {a remark', "truncated"),
        ("a.pgn", '[Event "a"]\n1. f5 d', "truncated"),
        ("a.pgn", '[Event "a"]\n1. f5 *\n' * 2 + '[Event "b"]\n1. f5 d6\n', "truncated: game 3"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_truncated_and_foreign_files_are_refused_by_name(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        read(tmp_path, content, name)
    assert name in str(refusal.value)


def test_wrong_paths_sizes_and_amounts_are_refused(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="absent"):
        read_games(tmp_path / "absent")
    with pytest.raises(ValueError, match="no file of games"):
        read_games(tmp_path)
    with pytest.raises(ValueError, match="holds 8×8 games"):
        read(tmp_path, wtb(TWO), "a.wtb", size=6)
    monkeypatch.setattr(readers, "MOST_BYTES", 100)
    with pytest.raises(ValueError, match="more than the limit"):
        read_games(tmp_path)


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """A folder that is served on the loopback interface, and its address."""
    monkeypatch.setenv("MECHLIB_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(wthor, "YEARS", range(1977, 1980))
    (site := tmp_path / "site").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield site, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_keeps_whole_files_and_says_what_is_missing(publisher, tmp_path):
    (site, url), folder = publisher, tmp_path / "data" / "wthor"
    with pytest.raises(MissingData, match="put WTH_1977.wtb to WTH_1979.wtb from https") as missing:
        wthor.read_wthor()
    assert str(folder) in str(missing.value)
    (site / "WTH_1977.wtb").write_bytes(wtb(TWO))
    (site / "WTH_1978.wtb").write_bytes(wtb(TWO)[:-9])
    with pytest.raises(MissingData, match="truncated.*put WTH_1978.wtb, WTH_1979.wtb from"):
        wthor.download(url)
    assert [file.name for file in folder.iterdir()] == ["WTH_1977.wtb"]
    (site / "WTH_1977.wtb").rename(site / "WTH_1978.wtb")  # what is here already is not fetched again
    with pytest.raises(MissingData, match="404.*put WTH_1979.wtb from"):
        wthor.download(url)
    with pytest.raises(MissingData, match="put WTH_1979.wtb from"):
        wthor.read_wthor()
    (site / "WTH_1979.wtb").write_bytes(wtb(TWO))
    assert wthor.download(url) == folder
    assert wthor.read_wthor().games.transcripts() == TWO * 3


def test_without_a_network_the_error_says_which_files_go_where(publisher, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("requests.get", offline)
    with pytest.raises(MissingData, match="no route.*put WTH_1977.wtb to WTH_1979.wtb .* in .*wthor"):
        wthor.download(publisher[1])


@needs_data
def test_the_whole_wthor_base_replays():
    found = wthor.read_wthor()
    assert found.inputs == {"games": 137_548, "skipped": 0}
    assert (found.games.lengths < 60).sum() == 6_859
    assert len(found.games.distinct()) == 137_548 - 41


@needs_data
def test_real_pgn_agrees_with_wthor():
    pgn = read_games(DATA / "othello_pgn" / "WTH_1985.pgn").games
    assert pgn.transcripts() == read_games(DATA / "wthor" / "WTH_1985.wtb").games.transcripts()
    assert read_games(DATA / "othello_pgn").inputs == {"games": 7_486, "skipped": 3}
