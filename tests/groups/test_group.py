import dataclasses
import itertools
import pickle
import re

import numpy as np
import pytest

from mechlib.groups.families import load_group
from mechlib.groups.group import MAX_ORDER, Group, conjugation, element_orders


def make(table):
    return Group("G", tuple("abcdefgh"[: len(table)]), np.array(table))


def test_identity_and_inverses_are_found_anywhere():
    group = make([[1, 2, 0], [2, 0, 1], [0, 1, 2]])
    assert (group.order, group.identity, group.inverse.tolist()) == (3, 2, [1, 0, 2])
    assert repr(group) == "Group('G', order=3)"


def test_groups_are_equal_when_their_tables_are():
    c3 = load_group("C3")
    same = make(np.asfortranarray(c3.table, dtype=np.uint8))
    assert same == c3 and hash(same) == hash(c3) and same.table.dtype == np.int64
    assert c3 != make([[1, 2, 0], [2, 0, 1], [0, 1, 2]]) and c3 != "C3"


def test_a_group_survives_pickling_and_cannot_be_changed():
    s4 = load_group("S4")
    copy = pickle.loads(pickle.dumps(s4))
    assert (copy, copy.name, copy.labels) == (s4, "S4", s4.labels)
    assert np.array_equal(copy.permutations, s4.permutations)
    with pytest.raises(dataclasses.FrozenInstanceError):
        copy.name = "other"
    with pytest.raises(ValueError, match="read-only"):
        copy.table[0, 0] = 1


def test_a_group_keeps_its_own_copy_of_the_table():
    table = np.array([[0, 1], [1, 0]])
    group = Group("G", ("e", "a"), table)
    table[0, 0] = 1
    assert group.table[0, 0] == 0


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[0, 1], [1, 2]], "closure fails, as b * b = 2"),
        ([[0, -1], [1, 0]], "closure fails, as a * b = -1"),
        ([[0, 2, 1], [1, 0, 2], [2, 1, 0]], "no identity; a comes closest, but a * b = c"),
        ([[0, 1], [0, 1]], "no identity; a comes closest, but b * a = a"),
        ([[0, 0], [0, 1]], "inverses fail, as no element x has a * x = x * a = b"),
        (
            [[0, 1, 2, 3, 4], [1, 0, 3, 4, 2], [2, 4, 0, 1, 3], [3, 2, 4, 0, 1], [4, 3, 1, 2, 0]],
            "associativity fails, as (b * b) * c = c but b * (b * c) = e",
        ),
        ([[0]], "at least 2"),
        ([[0, 1, 0], [1, 0, 1]], "must be 2×2"),
        ([[0.0, 1.5], [1.0, 0.0]], "integers"),
    ],
)
def test_refusals_name_the_axiom_and_the_elements(table, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make(table)


def test_repeated_labels_and_large_orders_are_refused():
    with pytest.raises(ValueError, match="2 elements labelled 'a'"):
        Group("G", ("a", "a"), np.array([[0, 1], [1, 0]]))
    with pytest.raises(ValueError, match="too large"):
        Group("G", tuple(map(str, range(MAX_ORDER + 1))), np.zeros((1, 1), dtype=int))


@pytest.mark.parametrize("name", ["C4", "D2", "S3", "Q8", "D6"])
def test_lights_test_agrees_with_checking_every_triple(name):
    """Swapping the symbols of a 2×2 Latin subsquare keeps the identity and inverses, and little else."""
    table = load_group(name).table
    n = len(table)
    tables = [table]
    for rows, columns in itertools.product(itertools.combinations(range(1, n), 2), repeat=2):
        block = table[np.ix_(rows, columns)]
        if np.array_equal(block, block[::-1, ::-1]) and (block.all() or rows == columns):
            tables.append(table.copy())
            tables[-1][np.ix_(rows, columns)] = block[::-1]
    assert len(tables) > 1
    for t in tables:
        if np.array_equal(t[t], t[:, t]):
            assert Group("G", tuple(range(n)), t).order == n
        else:
            with pytest.raises(ValueError, match="associativity"):
                Group("G", tuple(range(n)), t)


def test_one_wrong_product_in_a_million_is_found():
    group = load_group("C1000")
    table = group.table.copy()
    table[700, 811] += 1
    with pytest.raises(ValueError, match="associativity"):
        Group("G", group.labels, table)


def test_orders_and_conjugates_in_s4():
    s4 = load_group("S4")
    assert np.bincount(element_orders(s4)).tolist() == [0, 1, 9, 8, 6]
    g, x = s4.labels.index("(1 2 3)"), s4.labels.index("(1 4)")
    assert s4.labels[conjugation(s4)[g, x]] == "(2 4)"
