import csv
import io
import re

import numpy as np
import pytest

from mechlib.groups.families import load_group
from mechlib.groups.tables import MAX_BYTES, read_table

S3 = """\
*,e,r,R,x,y,z
e,e,r,R,x,y,z
r,r,R,e,y,z,x
R,R,e,r,z,x,y
x,x,z,y,e,R,r
y,y,x,z,r,e,R
z,z,y,x,R,r,e
"""
LAYOUTS = ["empty corner", "symbol corner", "element corner", "no corner", "header", "column"]


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "mine.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path)

    return read


def products(group, labels=None):
    labels = labels or group.labels
    return {(labels[a], labels[b]): labels[c] for (a, b), c in np.ndenumerate(group.table)}


def write(group, labels, layout, delimiter, rows, columns):
    cells = [[labels[group.table[a, b]] for b in columns] for a in rows]
    header = [labels[b] for b in columns]
    if layout == "header":
        cells = [header, *cells]
    elif layout != "bare":
        cells = [[labels[a], *row] for a, row in zip(rows, cells, strict=True)]
        corners = {"empty": [""], "symbol": ["∘"], "element": [labels[1]], "no": []}
        if layout != "column":
            cells = [corners[layout.split()[0]] + header, *cells]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(cells)
    return text.getvalue()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["C2", "C3", "D2", "S3", "Q8", "A4", "SL(2,3)"])
def test_every_labelled_layout_in_any_order_gives_the_same_products(read, name, layout):
    group, random = load_group(name), np.random.default_rng(0)
    commas = [label.replace(" ", ",") for label in group.labels]
    for labels in (group.labels, commas, [str(i + 1) for i in range(group.order)]):
        for delimiter in ",;\t ":
            columns = random.permutation(group.order)
            rows = random.permutation(group.order) if "corner" in layout else columns
            found = read(write(group, labels, layout, delimiter, rows, columns))
            assert products(found) == products(group, labels)
            assert found.labels == tuple(labels[b] for b in columns)


@pytest.mark.parametrize("name", ["C2", "C3", "S3", "Q8", "D6"])
@pytest.mark.parametrize("base", [0, 1])
def test_bare_numbers_are_positions_with_the_identity_anywhere(read, name, base):
    group = load_group(name)
    for seed in range(4):
        order = np.random.default_rng(seed).permutation(group.order)
        labels = [str(position + base) for position in np.argsort(order)]
        found = read(write(group, labels, "bare", ",", order, order))
        assert products(found) == products(group, labels)
        assert order[found.identity] == group.identity


def test_bare_symbols_are_read_where_the_identity_is_clear(read):
    s3, order = load_group("S3"), [3, 5, 0, 1, 4, 2]
    assert products(read(write(s3, s3.labels, "bare", ",", order, order))) == products(s3)
    assert read("e,b,a\nb,a,e\na,e,b").labels == ("e", "b", "a")
    assert read("a,b,c\nb,c,a\nc,a,b").identity == 0
    assert read("1,2,4\n2,4,1\n4,1,2").labels == ("1", "2", "4")
    assert products(read("q,p\np,q"))["p", "p"] == "q"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + S3.replace("\n", "\r\n"),
        S3.replace("\n", "\r"),
        "\n" + S3.replace("\n", "\n,,,\n\n"),
        S3.replace("\n", ",,\n"),
        S3.replace(",", " , "),
        S3.replace(",", "    ").replace("*", " "),
        "".join(f",,{line}\n" for line in S3.splitlines()),
        "sep=;\n" + S3.replace(",", ";"),
        "Triangle,,,,,,\nrow times column, as usual\n\n" + S3,
        "The six symmetries of an equilateral triangle\n" + S3.replace(",", " "),
        re.sub(r"[^,\n]+", r'"\g<0>"', S3),
    ],
)
def test_files_as_people_save_them(read, text):
    group = read(text)
    assert (group, group.name, group.labels) == (load_group("D3"), "mine", tuple("erRxyz"))


def test_case_is_ignored_unless_it_tells_labels_apart(read):
    assert read(",E,A\ne,e,a\na,a,e") == load_group("C2")
    with pytest.raises(ValueError, match=re.escape("closure fails, as z * z = E")):
        read(S3[:-2] + "E")


def test_numbers_written_as_floats(tmp_path):
    group = load_group("D6")
    for style in ("%.18e", "%.1f", "%.1E"):
        np.savetxt(tmp_path / "table.txt", group.table, fmt=style)
        assert read_table(tmp_path / "table.txt") == group


def test_unquoted_commas_inside_labels(read):
    assert read(";(0,0);(0,1)\n(0,0);(0,0);(0,1)\n(0,1);(0,1);(0,0)").labels == ("(0,0)", "(0,1)")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (S3.replace("y,y,x", "y,y,w"), "closure fails, as y * r = w is not an element"),
        ("0,1,2\n1,2,3\n2,0,1", "closure fails, as 1 * 2 = 3"),
        ("nan,1,2\n1,2,0\n2,0,1", "closure fails, as 0 * 0 = nan"),
        ("1,2,3\n2,3,1\n3,1,0", "closure fails, as 3 * 3 = 0"),
        ("0,2,1\n1,0,2\n2,1,0", "no identity; 0 comes closest, but 0 * 1 = 2"),
        ("0,0\n1,1", "no identity"),
        ("0, 1, 2\n0, 0, 0\n0, 0, 0\n0, 0, 0", "no identity"),
        ("a,c,b\nb,a,c\nc,b,a", "no identity"),
        ("0,0,0\n0,1,2\n0,2,1", "inverses fail, as no element x has 0 * x"),
        ("0,1,2\n1,1,2\n2,2,1", "was read as a table without labels, its elements numbered from 0"),
        (S3.replace("x,x,z,y", "x,x,y,z"), "associativity fails, as ("),
        ("b,c,a\nc,a,b\na,b,c", "ambiguous without labels, as the identity could be 'b' or 'a'"),
        (S3.replace("y,y,x", "y,y,"), "line 6 has an empty cell after 'y'"),
        (S3.replace("y,y,x", "y,y"), "line 6 has 6 cells, where other rows have 7"),
        (",1,2\n1,2,0\n2,0,1", "the first row has 2 cells"),
        (S3.replace("\ny,", "\nx,"), "two rows for 'x'"),
        (S3.replace("\ny,", "\nw,"), "a row for 'w' but no column"),
        (S3.replace("y,y,x,z,r,e,R\n", ""), "a column for 'y' but no row"),
        (S3.replace("*,e,r", "*,e,e"), "2 elements labelled 'e'"),
        ("0,1,2,3\n1,2,3,0", "not square: it has 2 rows of 4 cells"),
        ("0|1\n1|0", "separated by commas"),
        (",e\ne,e", "at least 2"),
        ("e", "at least 2"),
        (" \n,,\n", "the file is empty"),
        (S3.encode("utf-16"), "not UTF-8"),
    ],
)
def test_refusals_name_the_file_and_the_cause(read, text, message):
    with pytest.raises(ValueError, match="^mine.*" + re.escape(message)):
        read(text)


def lines(rows):
    return "\n".join(map(",".join, rows))


@pytest.mark.parametrize(("corner", "place"), [("*", 2), ("*", 7), ("", 2), ("", 4), ("", 7), (None, 7)])
def test_a_label_column_that_is_not_first_is_named(read, corner, place):
    rows = [line.split(",") for line in S3.replace("*", corner or "").split()[corner is None :]]
    with pytest.raises(ValueError, match=f"If column {place} holds the rows' labels, make it the first"):
        read(lines([*row[1:place], row[0], *row[place:]] for row in rows))


@pytest.mark.parametrize("corner", ["*", ""])
@pytest.mark.parametrize("place", [0, 1, 7])
@pytest.mark.parametrize("remarks", ["n|ok|ok|ok|ok|ok|ok", "order|1|3|3|2|2|2", "notes|||ok|||", "|||ok|||"])
def test_a_column_of_remarks_is_named(read, corner, place, remarks):
    rows = zip((line.split(",") for line in S3.replace("*", corner).split()), remarks.split("|"), strict=True)
    with pytest.raises(ValueError, match="A column seems to hold remarks, such as '(ok|1)': delete it"):
        read(lines([*row[:place], remark, *row[place:]] for row, remark in rows))


def test_a_table_that_is_no_group_is_not_blamed_on_a_column(read):
    products = [["*", *"01234"], *([str(a), *(str(a * b % 5) for b in range(5))] for a in range(5))]
    for text in (lines(products), S3.replace("x,x,z,y", "x,x,y,z"), S3.replace("y,y,x", "y,w,x")):
        with pytest.raises(ValueError, match=r"label column\)$"):
            read(text)


@pytest.mark.parametrize(
    "text", ["0,1\n" * 5000, ("0," * 1300 + "\n") * 3, "0," * 100_000], ids=["tall", "wide", "one line"]
)
def test_too_many_rows_or_columns(read, text):
    with pytest.raises(ValueError, match="too large"):
        read(text)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.write(b"\xff")  # reading it would give another error
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(ValueError, match="too large"):
        read_table(tmp_path / "huge.csv")
