"""Read a user's stimuli, and split them so that no text is on two sides of a split."""

import csv
import io
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from unicodedata import normalize

from scipy.cluster.hierarchy import DisjointSet

from mechlib.files import notify
from mechlib.repe.models import Model, Tokenizer
from mechlib.repe.prompts import encode
from mechlib.repe.vectors import Pair
from mechlib.training import derive_seed

T = TypeVar("T")
Splits = dict[str, list[Pair]]
"""Pairs to "fit" on, to "choose" a layer on, and to "test" on; any other entry is a further test."""

MIN_PAIRS = 5
MAX_BYTES = 50 * 2**20
LAYOUTS = (("positive", "negative"), ("statement", "label"))
LABELS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


def three_ways(items: Sequence[T], *seed: object) -> dict[str, list[T]]:
    """Two fifths of `items` to fit, a fifth to choose and two fifths to test, at random."""
    order = random.Random(derive_seed(*seed, "split")).sample(list(items), len(items))
    fit, choose = 2 * len(order) // 5, 3 * len(order) // 5
    return {"fit": order[:fit], "choose": order[fit:choose], "test": order[choose:]}


@dataclass(frozen=True)
class Stimuli:
    """The distinct texts of a file of `rows` rows. If `paired`, the two classes are in step."""

    name: str
    rows: int
    positive: tuple[str, ...]
    negative: tuple[str, ...]
    paired: bool
    lines: dict[str, int]  # where each text first stands in the file

    def pairs(self, seed: int = 0) -> list[Pair]:
        """The file's pairs; or its statements paired at random, as far as the smaller class goes."""
        if self.paired:
            return list(zip(self.positive, self.negative, strict=True))
        count, rng = min(len(self.positive), len(self.negative)), random.Random(derive_seed(seed, "pairs"))
        return list(zip(rng.sample(self.positive, count), rng.sample(self.negative, count), strict=True))

    def splits(self, seed: int = 0) -> Splits:
        """The pairs, split three ways. Pairs that share a text stay together."""
        pairs, linked = self.pairs(seed), DisjointSet(map(_plain, self.lines))
        for positive, negative in pairs:
            linked.merge(_plain(positive), _plain(negative))
        groups: dict[str, list[Pair]] = {}
        for pair in pairs:
            groups.setdefault(linked[_plain(pair[0])], []).append(pair)
        if len(groups) < MIN_PAIRS:
            raise ValueError(
                f"{self.name}: a split needs {MIN_PAIRS} pairs that share no text, not {len(groups)}"
            )
        parts = three_ways(list(groups.values()), seed)
        return {name: [pair for group in part for pair in group] for name, part in parts.items()}

    def check(self, model: Model, tokenizer: Tokenizer) -> None:
        """Refuse a text beyond the model's context length, naming its row."""
        names = [f"{self.name}, row {line}: the text" for line in self.lines.values()]
        encode(model, tokenizer, list(self.lines), names=names)


def read_stimuli(path: str | Path) -> Stimuli:
    """A UTF-8 CSV or JSON Lines file with `statement` and `label`, or with `positive` and `negative`.

    Rows are numbered as the file's lines. Whatever is left out is reported on stderr.
    """
    path = Path(path).expanduser()
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path.name} is larger than {MAX_BYTES // 2**20} MB")
    try:
        text = path.read_text(encoding="utf-8-sig")
        is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith("{")
        return _stimuli(path.name, dict(_json_rows(text) if is_json else _csv_rows(text)))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path.name} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _layout(names: Sequence[str]) -> tuple[str, str] | None:
    found = [layout for layout in LAYOUTS if set(layout) <= set(names)]
    if len(found) > 1 or any(names.count(name) > 1 for layout in found for name in layout):
        raise ValueError(
            "the columns are ambiguous; keep one `statement` and `label`, or one `positive` and `negative`"
        )
    return found[0] if found else None


def _json_rows(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                yield number, {_plain(name): value for name, value in json.loads(line).items()}
            except (ValueError, AttributeError, RecursionError):
                raise ValueError(
                    f"row {number} is not a JSON object; JSON Lines has one on each line"
                ) from None


def _csv_rows(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = io.StringIO(text).readlines()
    headers = (
        (skipped, separator, [_plain(name).strip('"') for name in line.split(separator)])
        for skipped, line in enumerate(lines[:20], 1)
        for separator in ",;\t|"
    )
    if not (found := next((header for header in headers if _layout(header[2])), None)):
        raise ValueError("found no header with `statement` and `label`, or with `positive` and `negative`")
    skipped, separator, _ = found
    reader = csv.reader(lines[skipped - 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    number = skipped
    try:
        names = [_plain(name) for name in next(reader)]
        number += 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ValueError(
                    f"row {number} has more cells than the header; quote a text with {separator!r}"
                )
            if any(cell.strip() for cell in cells) and [_plain(cell) for cell in cells] != names:
                yield number, dict(zip(names, cells, strict=False))
            number = skipped + reader.line_num
    except csv.Error as error:
        raise ValueError(f"row {number} is not valid CSV ({error})") from None


def _stimuli(name: str, rows: dict[int, dict[str, Any]]) -> Stimuli:
    if not rows:
        raise ValueError("there are no rows")
    if not (layout := _layout(list(rows[min(rows)]))):
        raise ValueError(
            f"row {min(rows)} has neither `statement` and `label`, nor `positive` and `negative`"
        )
    lines: dict[str, int] = {}

    def text(number: int, column: str) -> str:
        value = rows[number].get(column)
        if not isinstance(value, str) or not value.strip():
            raise ValueError(f"row {number} has no text under `{column}`")
        value = normalize("NFC", value).replace("\xa0", " ").strip()  # what looks alike must tokenize alike
        lines.setdefault(value, number)
        return value

    if paired := layout == LAYOUTS[0]:
        pairs = {(text(number, "positive"), text(number, "negative")): number for number in rows}
        if same := [number for pair, number in pairs.items() if pair[0] == pair[1]]:
            raise ValueError(f"row {same[0]} has the same text as its positive and its negative")
        positive, negative = (tuple(pair[side] for pair in pairs) for side in (0, 1))
    else:
        positive, negative = _classes(name, [(text(n, "statement"), _label(n, rows[n])) for n in rows], lines)
    usable = min(len(positive), len(negative))
    if usable < MIN_PAIRS:
        raise ValueError(f"too few rows: they make {usable} distinct pairs, and {MIN_PAIRS} are needed")
    if unused := len(rows) - usable * (1 if paired else 2):
        notify(f"{name}: {unused} of {len(rows)} rows are left out, as repeats or for want of a partner")
    return Stimuli(name, len(rows), positive, negative, paired, lines)


def _label(number: int, row: dict[str, Any]) -> bool:
    if (label := _plain(str(row.get("label", "")))) not in LABELS:
        raise ValueError(f"row {number} has the label {label!r:.40}; use 1 or 0, or true or false")
    return LABELS[label]


def _classes(name: str, labelled: list[tuple[str, bool]], lines: dict[str, int]) -> list[tuple[str, ...]]:
    """The distinct true statements, and the false ones."""
    true, false = (
        {_plain(text): text for text, label in labelled if label == side} for side in (True, False)
    )
    if not (true and false):
        raise ValueError(f"there is only one class: every label is {'true' if true else 'false'}")
    if both := true.keys() & false.keys():
        first = min(lines[true[key]] for key in both)
        notify(f"{name}: leaving out {len(both)} found under both labels, the first in row {first}")
    return [tuple(text for key, text in side.items() if key not in both) for side in (true, false)]
