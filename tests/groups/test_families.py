import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from mechlib.groups.families import load_group
from mechlib.groups.group import element_orders


@pytest.mark.parametrize(
    ("name", "order", "fingerprint"),
    [
        ("S5", 120, "2dabe39edeb5b448"),
        ("S6", 720, "9a5043d70bf02b9f"),
        ("A5", 60, "8141c7184b318a79"),
        ("C113", 113, "f59d7d3b1db3586c"),
        ("D59", 118, "898ffec318336d11"),
        ("Q8", 8, "ad417e51a0214d79"),
        ("SL(2,5)", 120, "9c1c0c8fb06acb28"),
        ("PSL(2,7)", 168, "026922d3c741dd48"),
    ],
)
def test_element_orders_are_frozen_because_they_key_stored_runs(name, order, fingerprint):
    group = load_group(name)
    assert (group.name, group.order, group.fingerprint) == (name, order, fingerprint)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("A5", {1: 1, 2: 15, 3: 20, 5: 24}),
        ("PSL(2,5)", {1: 1, 2: 15, 3: 20, 5: 24}),
        ("SL(2,5)", {1: 1, 2: 1, 3: 20, 4: 30, 5: 24, 6: 20, 10: 24}),
        ("PSL(2,7)", {1: 1, 2: 21, 3: 56, 4: 42, 7: 48}),
        ("PSL(2,2)", {1: 1, 2: 3, 3: 2}),
        ("Q8", {1: 1, 2: 1, 4: 6}),
        ("D1", {1: 1, 2: 1}),
        ("D4", {1: 1, 2: 5, 4: 2}),
        ("C6", {1: 1, 2: 1, 3: 2, 6: 2}),
    ],
)
def test_numbers_of_elements_of_each_order(name, counts):
    assert Counter(element_orders(load_group(name)).tolist()) == counts


@pytest.mark.parametrize("name", ["S4", "A4"])
def test_permutations_compose_right_to_left(name):
    group = load_group(name)
    images = group.permutations.tolist()
    assert images == sorted(images) and images[group.identity] == [0, 1, 2, 3]
    for (i, a), (j, b) in itertools.product(enumerate(images), repeat=2):
        assert images[group.table[i, j]] == [a[b[point]] for point in range(4)]
    assert images[group.labels.index("(1 2 3)")] == [1, 2, 0, 3]


@pytest.mark.parametrize(
    ("name", "a", "b", "product"),
    [
        ("S5", "(1 2)", "(2 3)", "(1 2 3)"),
        ("S5", "(1 2)(4 5)", "(1 2)(4 5)", "()"),
        ("C7", "5", "4", "2"),
        ("D5", "s", "r", "r4s"),
        ("D5", "r2", "s", "r2s"),
        ("Q8", "i", "j", "k"),
        ("Q8", "j", "i", "-k"),
        ("SL(2,3)", "[1 1; 0 1]", "[1 0; 1 1]", "[2 1; 1 1]"),
        ("PSL(2,3)", "[1 1; 0 1]", "[1 0; 1 1]", "[1 2; 2 2]"),
    ],
)
def test_labels_mean_what_they_say(name, a, b, product):
    group = load_group(name)
    assert group.labels[group.table[group.labels.index(a), group.labels.index(b)]] == product
    assert (group.permutations is None) == (name != "S5")


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("s_5", "S5"),
        (" a 4 ", "A4"),
        ("q_8", "Q8"),
        ("sl(2, 5)", "SL(2,5)"),
        ("SL_2(3)", "SL(2,3)"),
        ("psl_2_7", "PSL(2,7)"),
    ],
)
def test_names_as_people_type_them(typed, name):
    assert load_group(typed).name == name


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "too large") for name in ["S7", "S20", "A999999999", "C1000000", "D601", "SL(2,11)"]),
        ("PSL(2,2305843009213693951)", "too large"),
        *((name, "at least 2") for name in ["S0", "S1", "A2", "C0", "C1", "D0"]),
        *((name, "needs a prime") for name in ["SL(2,0)", "SL(2,1)", "SL(2,4)", "PSL(2,9)"]),
        *((name, "neither a table file nor") for name in ["", "Q16", "SL(3,2)", "S 1 2", "missing.csv"]),
        (5, "a name or a table file"),
    ],
)
def test_refusals(name, message):
    with pytest.raises(ValueError, match=message):
        load_group(name)


def test_a_string_is_a_name_first_and_a_path_is_always_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in ("S3", "mine.csv"):
        np.savetxt(file, load_group("C4").table, fmt="%d", delimiter=",")
    assert load_group("S3").order == 6
    assert load_group(Path("S3")) == load_group("mine.csv") == load_group("C4")
