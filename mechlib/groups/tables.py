"""Read a group from a multiplication table as people save it."""

import csv
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mechlib.groups.group import MAX_ORDER, Group, check_labels, check_order

MAX_BYTES = 64_000_000  # over 40 bytes a cell at the largest order
MAX_EXTRA_ROWS = 20  # titles and the header
IDENTITY_NAMES = {"e", "1", "0", "i", "id", "identity", "()"}

Cells = list[list[str]]


class Layout(NamedTuple):
    """Which element each row and column of products stands for, and a phrase that says how we know."""

    columns: list[str]
    rows: list[str]
    products: Cells
    reading: str


def read_table(path: str | Path) -> Group:
    """The group whose product ab stands in row a, column b of a CSV file. docs/groups.md lists the layouts.

    The elements keep the order of the columns.
    """
    path = Path(path)
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(
            f"{path.name} is too large: the limits are {MAX_ORDER:,} elements and {MAX_BYTES // 10**6} MB"
        )
    rows: dict[int, list[str]] = {}
    try:
        rows = _read_rows(path.read_text(encoding="utf-8-sig"))
        layout = _find_layout(_rectangle(rows))
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8 text: save the table as 'CSV UTF-8'") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path.name}: {error}{_stray_column(rows)}") from None
    try:
        return _build(path.stem, layout)
    except ValueError as error:
        reading = f"{path.name} was read as a table {layout.reading}"
        raise ValueError(f"{error} ({reading}){_stray_column(rows)}") from None


def _read_rows(text: str) -> dict[int, list[str]]:
    """The rows by line number, without titles or empty margins."""
    lines = text.split("\n")
    if (longest := max(map(len, lines))) > MAX_BYTES // MAX_ORDER:
        raise ValueError(f"the table is too large: a line of {longest:,} characters is past the limit")
    sample = [line for line in lines if line.strip(' \t,;"')][-10:]
    if not sample:
        raise ValueError("the file is empty")
    delimiter = max("\t;, ", key=lambda d: _likeness([row for _, row in _split(sample, d)]))
    numbered = []
    for number, row in _split(lines, delimiter):
        numbered.append((number, row))
        check_order("the table", max(2, len(row) - 1, len(numbered) - MAX_EXTRA_ROWS))
    counts = Counter(cell for _, row in numbered for cell in set(row))
    common = {cell.casefold() for cell, count in counts.items() if count > 1}
    while len(numbered) > 2 and _is_title(numbered[0][1], common):
        del numbered[0]
    return dict(numbered)


def _rectangle(rows: dict[int, list[str]]) -> Cells:
    """The rows, if all are equally long. The first may be one short."""
    width = statistics.mode(map(len, reversed(rows.values())))
    for i, (number, row) in enumerate(rows.items()):
        if "" in row:
            raise ValueError(f"line {number} has an empty cell after {row[row.index('') - 1]!r}")
        if len(row) != width and (i, len(row)) != (0, width - 1):
            raise ValueError(f"line {number} has {len(row)} cells, where other rows have {width}")
    if width < 2 or len(rows) < 2:
        raise ValueError(
            "a table needs at least 2 rows of 2 cells, separated by commas, semicolons, tabs or spaces"
        )
    return list(rows.values())


def _stray_column(rows: dict[int, list[str]]) -> str:
    """For a refused table whose rows each hold every element: a sentence on a column out of place."""
    first, *body = list(rows.values()) or [[]]
    columns = [column[1:] for column in zip_longest(first, *body, fillvalue="")]
    counts = Counter(cell for column in columns for cell in set(column) if cell)
    elements = {cell for cell, count in counts.items() if 2 * count >= len(columns)}
    if len(elements) < 3 or not all(elements <= set(row) for row in body):
        return ""
    if odd := [j for j, column in enumerate(columns) if 2 * len(elements & set(column)) <= len(elements)]:
        strays = (cell for row in (*body, first[1:]) for cell in row if cell not in elements)
        remark = next(filter(None, chain(strays, columns[odd[0]])), "")
        held = f"remarks, such as {remark!r:.40}" if remark else "nothing"
        return f". A column seems to hold {held}: delete it"
    places: dict[tuple[str, ...], int] = {}
    for j, column in enumerate(columns):  # the labels repeat the identity's column
        i = places.setdefault(column, j)
        if i < j and (j > 1 or not elements.issuperset(first[1:2])):
            return f". If column {j + 1}{f' or {i + 1}' * (i > 0)} holds the rows' labels, make it the first"
    return ""


def _split(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row that has any, less the empty cells at its ends."""
    tidy = cache(_tidy)  # also makes equal cells share one string
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = list(map(tidy, row))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells[next(i for i, cell in enumerate(cells) if cell) :]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not CSV ({error})") from None


def _tidy(cell: str) -> str:
    """Spreadsheets and numpy.savetxt may write 3 as 3.0 or 3.000e+00."""
    cell = cell.strip()
    if re.fullmatch(r"-?\d+(\.\d+)?[eE]\+\d+|-?\d+\.0+", cell) and float(cell).is_integer():
        return str(int(float(cell)))
    return cell


def _likeness(rows: Cells) -> float:
    """Split at the right delimiter, every row holds the same cells, even if labels hold other delimiters."""
    symbols = set().union(*rows)
    unsplit = any(symbol.endswith((",", ";")) for symbol in symbols)  # "a, b" cut at the space
    if unsplit or not rows or statistics.median_high(map(len, rows)) < 2:
        return 0
    return statistics.mean(len(set(row)) for row in rows) / len(symbols)


def _is_title(row: list[str], common: set[str]) -> bool:
    """A lone cell, or different words of which most occur in no other row."""
    cells = {cell.casefold() for cell in row}
    return len(row) == 1 or (len(cells) > 1 and 2 * len(cells & common) < len(cells))


def _find_layout(cells: Cells) -> Layout:
    first, rest = cells[0], cells[1:]
    height, width = len(cells), len(cells[-1])
    # A row with a label holds it twice. Where none does, an odd top left cell is a mistyped product.
    unlabelled = all(len(set(row)) == width for row in rest) and len(set().union(*rest)) == width
    if len(first) < width and unlabelled and height > 2:
        raise ValueError(f"the first row has {len(first)} cells, where other rows have {width} and no label")
    if len(first) < width or (height <= width and not unlabelled and _has_corner(cells)):
        header, products = first[1 - width :], [row[1:] for row in rest]
        return Layout(header, [row[0] for row in rest], products, "with a header row and a label column")
    if height == width + 1:
        return Layout(first, first, rest, "with a header row, its rows in the same order")
    if height == width - 1:
        labels, products = [row[0] for row in cells], [row[1:] for row in cells]
        return Layout(labels, labels, products, "with a label column, its columns in the same order")
    if height != width:
        raise ValueError(f"the table is not square: it has {height} rows of {width} cells")
    if labels := _numbering(cells):
        return Layout(labels, labels, cells, f"without labels, its elements numbered from {labels[0]}")
    labels = _identity_row(cells)
    return Layout(labels, labels, cells, "without labels")


def _has_corner(cells: Cells) -> bool:
    """Whether the top left cell heads the labels, rather than being a product or a row's label."""
    corner, *header = cells[0]
    others = set(header).union(*cells[1:])
    if corner in others:  # then labels show by making the table one wider than it has symbols
        return len(cells) > len(header) and len(set(header)) == len(header) and others == set(header)
    return not (corner.isdecimal() and corner in _numbering(cells))


def _numbering(cells: Cells) -> list[str]:
    """The labels 0..n-1 or 1..n if the cells are those, perhaps with a few strays; otherwise no labels."""
    n, counts = len(cells), Counter(cell for row in cells for cell in row)
    options = [[str(base + i) for i in range(n)] for base in (0, 1)]
    labels = max(options, key=lambda option: sum(counts[label] for label in option))
    if len(counts) == n and all(count == n for count in counts.values()):
        return labels if set(labels) == set(counts) else []  # {1, 2, 4} modulo 7 are symbols, not positions
    return labels if 2 * sum(counts[label] for label in labels) > n * n else []


def _identity_row(cells: Cells) -> list[str]:
    """Without labels, the identity's row lists the elements in order, and so does its column.

    Any central element's row equals its column too, and taking it instead would call its square the identity.
    """
    columns = map(list, zip(*cells, strict=True))
    candidates: dict[str, list[str]] = {}
    for i, (row, column) in enumerate(zip(cells, columns, strict=True)):
        if row == column and len(set(row)) == len(row):
            candidates.setdefault(row[i], row)
    if not candidates:
        raise ValueError(
            "the table has no identity, as no row lists every element in the same order as its column; "
            "if rows and columns are in different orders, add a header row and a label column"
        )
    identity, row = next(iter(candidates.items()))
    conventional = row is cells[0] and (identity.casefold() in IDENTITY_NAMES or row == sorted(row))
    if len(candidates) > 1 and not conventional:
        raise ValueError(
            f"the table is ambiguous without labels, as the identity could be {identity!r} or "
            f"{list(candidates)[1]!r}: add a header row"
        )
    return row


def _build(name: str, layout: Layout) -> Group:
    labels = layout.columns
    check_labels(name, labels)
    index = {label: i for i, label in enumerate(labels)}
    if len(folded := {label.casefold(): i for label, i in index.items()}) == len(index):
        # Case matters only in a table with labels that differ by nothing else.
        spellings = set(layout.rows).union(*layout.products)
        index = {cell: folded[cell.casefold()] for cell in spellings if cell.casefold() in folded}
    table = np.full((len(labels), len(labels)), -1)
    for a, products in zip(layout.rows, layout.products, strict=True):
        if a not in index:
            raise ValueError(f"{name} has a row for {a!r} but no column")
        if table[index[a], 0] >= 0:
            raise ValueError(f"{name} has two rows for {a!r}")
        row = [index.get(product, -1) for product in products]
        if -1 in row:
            b = row.index(-1)
            raise ValueError(
                f"{name} is not a group: closure fails, "
                f"as {a} * {labels[b]} = {products[b]} is not an element"
            )
        table[index[a]] = row
    if len(layout.rows) < len(labels):
        raise ValueError(f"{name} has a column for {labels[table[:, 0].argmin()]!r} but no row")
    return Group(name, tuple(labels), table)
