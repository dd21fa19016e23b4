"""Read games from WTHOR files, PGN, transcripts, or a folder of them, and replay each by the rules."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mechlib.files import visible_files
from mechlib.othello.engine import board
from mechlib.othello.games import Games, Moves, first_illegal

SUFFIXES = (".wtb", ".pgn", ".txt", ".csv", ".tsv")  # what is read from a folder
MOST_BYTES = 500_000_000  # of all files together; the whole WTHOR base has 10 MB

WTB_HEADER = struct.Struct("<4xI4xBB2x")  # games, board size, whether it holds puzzles
WTB_RECORD, WTB_MOVES = 68, 60

# Real tags hold unescaped quotes and line breaks.
TAG = r"""\[[ \t]*(?P<tag>[A-Za-z]\w*)\s+["“](?s:.{0,500}?)["”][ \t]*\]"""
TAG_LINE = re.compile(rf"^[ \t]*{TAG}", re.MULTILINE)
PGN_PART = re.compile(
    rf"{TAG}|\{{[^{{}}]*\}}|(?:;|^[%#]).*|\$\d+|\d+\.+|(?P<result>\*|(?:\d+|1/2)[-–:](?:1/2|\d+)(?![.\w]))"
    r"|(?P<word>[^\s(){}\[;,*]+|[(){}\[])",
    re.MULTILINE,
)
FIELD = re.compile(r"""[^\s,;|"'“”‘’]+""")
CELL = re.compile(r"[^,;|\t]+")
COMMENT = re.compile(r"(?:^\s*#|\s#\s).*")
PASS = r"pass|pa|ps|--"
PLAYS = re.compile(rf"(?:\d+[.):]+)?(?:(?:[a-z]\d|{PASS})[-.!?]*+)++")
NUMBER = re.compile(r"[-–+*\d.:/()]+")  # a move's number, a score, a game's id
SQUARE = re.compile(r"[a-z]\d")
STARTS_WITH_SQUARE = re.compile(r"[\W\d]*[a-h][1-8]", re.IGNORECASE)
TWO_SQUARES = re.compile(r"[a-h][1-8]\W*[a-h][1-8]", re.IGNORECASE)


@dataclass(frozen=True)
class Skipped:
    """A game that was left out. `game` and `move` count from 1; an empty game has no `move`."""

    file: str
    game: int
    move: int | None
    reason: str

    def __str__(self) -> str:
        return f"{self.file}, game {self.game}{f', move {self.move}' if self.move else ''}: {self.reason}"


@dataclass(frozen=True)
class Collection:
    """The legal games that were read, in order and with their duplicates, and those that were skipped."""

    games: Games
    skipped: tuple[Skipped, ...]

    @property
    def inputs(self) -> dict[str, int]:
        return {"games": len(self.games), "skipped": len(self.skipped)}

    def summary(self, most: int = 10) -> str:
        lines = [f"{self.games.name}: {len(self.games):,} legal games, {len(self.skipped):,} skipped"]
        lines += [f"  {skipped}" for skipped in self.skipped[:most]]
        return "\n".join(lines + [f"  and {len(self.skipped) - most:,} more"] * (len(self.skipped) > most))


def read_games(path: str | Path, size: int = 8) -> Collection:
    """The games in a file, or in a folder and its subfolders. A truncated or foreign file is refused."""
    path, longest = Path(path).expanduser(), board(size).longest
    files = _files(path)
    if sum(file.stat().st_size for file in files) > MOST_BYTES:
        raise ValueError(f"{path} holds more than the limit of {MOST_BYTES // 10**6} MB of games")
    legal, skipped = [], []
    for file in files:
        name = file.name if file == path else file.relative_to(path).as_posix()
        written = _read_wtb(file, size) if file.suffix.lower() == ".wtb" else _read_text(file, size)
        faults = first_illegal(written.moves[:, :longest], written.lengths, size)
        bad = (faults >= 0) | (written.lengths == 0)
        skipped += [written.skip(name, int(row), int(faults[row]), size) for row in np.flatnonzero(bad)]
        legal.append(written.moves[~bad, :longest])
    found = Collection(Games(np.concatenate(legal), size, path.resolve().name), tuple(skipped))
    if not len(found.games):
        raise ValueError(f"no legal {size}×{size} Othello game in {found.summary(3)}")
    return found


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder of games at {path}")
    if not path.is_dir():
        return [path]
    if found := visible_files(path, SUFFIXES):
        return found
    raise ValueError(f"{path} holds no file of games ({', '.join(SUFFIXES)})")


@dataclass(frozen=True)
class _Written:
    """Games as a file gives them. What is no token is 0 in `moves`; `odd` tells of a game's first such."""

    moves: Moves
    lengths: np.ndarray
    odd: dict[int, str]

    def skip(self, file: str, row: int, index: int, size: int) -> Skipped:
        layout = board(size)
        if index < 0:
            return Skipped(file, row + 1, None, "it has no moves")
        if index == layout.longest:
            reason = "the board is already full"
        elif token := self.moves[row, index]:
            reason = f"{layout.names[layout.token_squares[token - 1]]} is illegal"
        else:
            reason = f"{self.odd[row]} is not a move on the {size}×{size} board"
        return Skipped(file, row + 1, index + 1, reason)


def wtb_records(content: bytes, name: object) -> Moves:
    """Each game's moves as WTHOR codes them: 10 × row + column, from 11, padded with 0."""
    if len(content) < WTB_HEADER.size:
        raise ValueError(f"{name} is truncated or is not a WTHOR file: it has only {len(content)} bytes")
    games, size, puzzles = WTB_HEADER.unpack_from(content)
    if size == 10 or puzzles == 1:
        raise ValueError(f"{name} is not a WTHOR file of 8×8 games: its header says 10×10, or puzzles")
    if size not in (0, 8) or puzzles:
        raise ValueError(f"{name} is not a WTHOR file: its header is of another format")
    if len(content) != (expected := WTB_HEADER.size + games * WTB_RECORD):
        raise ValueError(
            f"{name} is truncated or is not a WTHOR file of games: its header promises {games:,} games "
            f"in {expected:,} bytes, but it has {len(content):,}"
        )
    return np.frombuffer(content, np.uint8, offset=WTB_HEADER.size).reshape(-1, WTB_RECORD)[:, -WTB_MOVES:]


def _read_wtb(file: Path, size: int) -> _Written:
    codes = wtb_records(file.read_bytes(), file)
    if size != 8:
        raise ValueError(f"{file} holds 8×8 games, but the board's size is {size}")
    table, (rows, columns) = np.zeros(256, np.uint8), np.divmod(np.arange(64), 8)
    table[10 * rows + columns + 11] = board(8).square_tokens
    lengths = ((codes > 0) * np.arange(1, WTB_MOVES + 1, dtype=np.uint8)).max(axis=1).astype(np.intp)
    moves = table[codes]
    first = (moves == 0).argmax(axis=1)
    broken = np.flatnonzero(np.count_nonzero(moves, axis=1) < lengths)
    return _Written(moves, lengths, {int(row): f"the code {codes[row, first[row]]}" for row in broken})


@dataclass
class _Game:
    """A game's squares as text. A word that is no square stands among them, and makes it not `readable`."""

    words: list[str] = field(default_factory=list)
    readable: bool = True

    def add(self, word: str) -> None:
        if PLAYS.fullmatch(lower := word.lower()):
            self.words += SQUARE.findall(lower)
        elif not NUMBER.fullmatch(word):
            start = PLAYS.match(lower)
            self.words += [*SQUARE.findall(start[0]), word[start.end() :]] if start else [word]
            self.readable = False

    @property
    def ends_within_a_move(self) -> bool:
        return not self.readable and re.fullmatch("[a-hA-H]", self.words[-1]) is not None


def _read_text(file: Path, size: int) -> _Written:
    text, layout = file.read_text(encoding="utf-8-sig", errors="replace"), board(size)
    if "\0" in text:
        raise ValueError(f"{file} is not UTF-8 text: save text as UTF-8, and name a WTHOR file .wtb")
    first_tag = TAG_LINE.search(text)
    games = _pgn(text[first_tag.start() :], file) if first_tag else _transcripts(text)
    tokens, width = dict(zip(layout.names, layout.square_tokens.tolist(), strict=True)), layout.longest
    moves, lengths, odd, unreadable, game = bytearray(), [], {}, [], _Game()
    for row, game in enumerate(games):
        codes = bytes([tokens.get(word, 0) for word in game.words[:width]])
        moves += codes.ljust(width, b"\0")
        lengths.append(len(game.words))
        if 0 in codes:
            odd[row] = repr(game.words[codes.index(0)][:20])
        if not game.readable:
            unreadable.append(next(word for word in game.words if not SQUARE.fullmatch(word))[:20])
    if game.ends_within_a_move and not text[-1].isspace():
        raise ValueError(f"{file} is truncated: it ends within a move of game {len(lengths)}")
    if not (first_tag or any(lengths)) or 2 * len(unreadable) > np.count_nonzero(lengths):
        example = f" ({unreadable[0]!r} is not a move)" if unreadable else ": it has no moves"
        raise ValueError(f"{file} is not Othello PGN, nor one transcript such as f5d6c3 a line{example}")
    return _Written(np.frombuffer(moves, np.uint8).reshape(-1, width), np.array(lengths), odd)


def _transcripts(text: str) -> Iterator[_Game]:
    """One game a line. A table's other columns, numbers, comments and title lines are passed over."""
    begun = False
    for line in text.split("\n"):
        game, line = _Game(), COMMENT.sub("", line)
        cells = [cell for cell in CELL.findall(line) if STARTS_WITH_SQUARE.match(cell)]
        if len(cells) == 1 and TWO_SQUARES.search(cells[0]):
            line = cells[0]
        for word in FIELD.findall(line):
            game.add(word)
        begun = begun or bool(game.readable and game.words or TWO_SQUARES.search(line))
        if begun and any(map(str.isalnum, line)):
            yield game


def _pgn(text: str, file: Path) -> Iterator[_Game]:
    """A game ends at its result, at a tag that follows its moves, or at a tag that it already has."""
    game, ended, depth, count, all_ended = _Game(), False, 0, 0, True
    tags: set[str] = set()
    for part in PGN_PART.finditer(text):
        tag, word = part["tag"], part["word"]
        if word in ("[", "{") and not text.count("]" if word == "[" else "}", part.end(), part.end() + 9999):
            raise ValueError(f"{file} is truncated: a tag or comment after {count} games is never closed")
        if tag and (game.words or tag in tags) or ended and (tag or word):
            yield game
            count, all_ended = count + 1, all_ended and ended
            game, tags, ended, depth = _Game(), set(), False, 0
        if tag:
            tags.add(tag)
        elif word == "(" or word == ")" and depth:  # a variation, which was not played
            depth += 1 if word == "(" else -1
        elif word and not depth:
            game.add(word)
        elif part["result"] and not depth:
            ended = True
    if depth or count > 1 and all_ended and not ended and len(game.words) < WTB_MOVES:
        raise ValueError(
            f"{file} is truncated: game {count + 1} stops before its result (* if there is none)"
        )
    yield game
