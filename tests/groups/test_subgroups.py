import itertools

import numpy as np
import pytest

from mechlib.groups import subgroups
from mechlib.groups.characters import sectors
from mechlib.groups.families import load_group
from mechlib.groups.group import Group, generated
from mechlib.groups.subgroups import cosets, subgroup_classes

S5 = load_group("S5")


def named(group, name):
    return next(h for h in subgroup_classes(group) if h.name == name)


# From GAP 4.12: classes of proper non-trivial subgroups with at most two generators, and subgroups in them.
@pytest.mark.parametrize(
    ("name", "classes", "total"),
    [
        ("S4", 9, 28),
        ("S5", 17, 154),
        ("S6", 50, 1368),
        ("A5", 7, 57),
        ("Q8", 4, 4),
        ("SL(2,5)", 10, 74),
        ("PSL(2,7)", 13, 177),
        ("D12", 14, 32),
        ("D59", 2, 60),
        ("C12", 4, 4),
    ],
)
def test_counts_agree_with_gap(name, classes, total):
    found = subgroup_classes(load_group(name))
    assert len(found) == len({h.name for h in found}) == classes
    assert sum(len(h.conjugates) for h in found) == total
    assert all(h.conjugates.shape[1] == h.order for h in found)


def test_a_group_of_prime_order_has_none():
    assert subgroup_classes(load_group("C113")) == ()


@pytest.mark.parametrize("name", ["S4", "D6", "SL(2,3)"])
def test_every_pair_of_elements_generates_a_listed_subgroup(name):
    group = load_group(name)
    expected = set()
    for pair in itertools.combinations(range(group.order), 2):
        members = np.array(pair)
        for _ in range(5):
            members = np.union1d(members, group.table[np.ix_(members, members)])
        if len(members) < group.order:
            expected.add(tuple(members))
    assert sorted(tuple(row) for h in subgroup_classes(group) for row in h.conjugates) == sorted(expected)


@pytest.mark.parametrize(
    ("name", "generators"),
    [
        ("S2", ["(1 2)"]),
        ("C2", ["(1 2)(3 4)"]),
        ("C4", ["(1 2 3 4)"]),
        ("S2×S2", ["(1 2)", "(3 4)"]),
        ("V4", ["(1 2)(3 4)", "(1 3)(2 4)"]),
        ("C6", ["(1 2 3)(4 5)"]),
        ("S3", ["(1 2 3)", "(1 2)"]),
        ("twisted S3", ["(1 2 3)", "(1 2)(4 5)"]),
        ("D10", ["(1 2 3 4 5)", "(2 5)(3 4)"]),
        ("A4", ["(1 2 3)", "(2 3 4)"]),
        ("S3×S2", ["(1 2 3)", "(1 2)", "(4 5)"]),
        ("F20", ["(1 2 3 4 5)", "(2 3 5 4)"]),
        ("S4", ["(1 2 3 4)", "(1 2)"]),
        ("A5", ["(1 2 3 4 5)", "(1 2 3)"]),
    ],
)
def test_s5_names_hold_in_any_element_order(name, generators):
    old = np.random.default_rng(0).permutation(120)
    other = Group("mine", tuple(S5.labels[g] for g in old), np.argsort(old)[S5.table[np.ix_(old, old)]])
    for group in (S5, other):
        members = generated(group.table, group.identity, [group.labels.index(g) for g in generators])
        assert np.flatnonzero(members).tolist() in named(group, name).conjugates.tolist()


# Stander et al., "Grokking Group Multiplication with Cosets" (2023).
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("name", "span"),
    [
        ("S4", {"[4,1]"}),
        ("A4", {"sign", "[4,1]", "[2,1,1,1]"}),
        ("F20", {"[2,2,1]"}),
        ("D10", {"sign", "[3,2]", "[2,2,1]"}),
        ("S3×S2", {"[4,1]", "[3,2]"}),
        ("A5", {"sign"}),
    ],
)
def test_functions_on_cosets_span_known_sectors(name, span, side):
    subgroup = named(S5, name)
    indicators = np.hstack([np.eye(120 // subgroup.order)[cosets(S5, h, side)] for h in subgroup.conjugates])
    reached = [s for s in sectors(S5) if np.abs(s.basis.T @ indicators).max() > 1e-8]
    assert {s.name for s in reached} == span | {"trivial"}
    assert np.linalg.matrix_rank(indicators) == sum(s.rank for s in reached)


def test_left_cosets_of_a_stabiliser_say_where_a_point_goes_and_right_ones_what_goes_there():
    stabiliser = np.flatnonzero(S5.permutations[:, 0] == 0)
    assert np.array_equal(cosets(S5, stabiliser, "left"), S5.permutations[:, 0])
    assert np.array_equal(cosets(S5, stabiliser, "right"), S5.permutations[S5.inverse, 0])


@pytest.mark.parametrize(
    ("elements", "side", "message"),
    [
        ([0, 1], "up", "'left' or 'right'"),
        ([0, 1, 2], "left", r"not a subgroup of S5: \(4 5\) \* \(3 4\)"),
        ([0, 120], "left", "0 to 119"),
        ([0, -1], "left", "0 to 119"),
        ([[0, 1], [0, 2]], "left", "one row"),
        ([], "left", "one row"),
    ],
)
def test_cosets_refuses_what_is_not_a_subgroup(elements, side, message):
    with pytest.raises(ValueError, match=message):
        cosets(S5, elements, side)


def test_too_many_classes_are_refused(monkeypatch):
    monkeypatch.setattr(subgroups, "MAX_CLASSES", 16)
    with pytest.raises(ValueError, match="too many classes"):
        subgroup_classes.__wrapped__(S5)
