import json
import re
from collections import Counter

import numpy as np
import pytest

from mechlib.groups import characters
from mechlib.groups.characters import irrep_dims, sectors
from mechlib.groups.families import load_group
from mechlib.groups.group import Group, element_orders

# From GAP 4.12: the degrees of Irr(G), and the sizes above 1 of the orbits of Aut(G) on real characters.
GAP = {
    "S4": ([1, 1, 2, 3, 3], []),
    "S5": ([1, 1, 4, 4, 5, 5, 6], []),
    "S6": ([1, 1, 5, 5, 5, 5, 9, 9, 10, 10, 16], [2, 2, 2]),
    "A4": ([1, 1, 1, 3], []),
    "A5": ([1, 3, 3, 4, 5], [2]),
    "A6": ([1, 5, 5, 8, 8, 9, 10], [2, 2]),
    "Q8": ([1, 1, 1, 1, 2], [3]),
    "SL(2,3)": ([1, 1, 1, 2, 2, 2, 3], []),
    "SL(2,5)": ([1, 2, 2, 3, 3, 4, 4, 5, 6], [2, 2]),
    "SL(2,7)": ([1, 3, 3, 4, 4, 6, 6, 6, 7, 8, 8], []),
    "PSL(2,7)": ([1, 3, 3, 6, 7, 8], []),
    "PSL(2,13)": ([1, 7, 7, 12, 12, 12, 13, 14, 14], [2]),  # the 12s are Galois conjugates, yet unrelated
    "D12": ([1] * 4 + [2] * 5, [2, 2]),
    "D59": ([1] * 2 + [2] * 29, [29]),
    "C12": ([1] * 12, [2]),
}


def family_sizes(group):
    return sorted(size for size in Counter(s.family for s in sectors(group)).values() if size > 1)


def direct_product(*names):
    table = np.zeros((1, 1), dtype=int)
    for factor in map(load_group, names):
        table = table[:, None, :, None] * factor.order + factor.table[None, :, None, :]
        table = table.reshape(len(table) * factor.order, -1)
    return Group("×".join(names), tuple(range(len(table))), table)


def shuffled(group, seed):
    """An isomorphic table whose element i is the group's `old[i]`."""
    old = np.random.default_rng(seed).permutation(group.order)
    return Group("shuffled", tuple(old), np.argsort(old)[group.table[np.ix_(old, old)]]), old


def murnaghan_nakayama(beads, cycles):
    """On an abacus, removing a rim hook moves a bead down, with a sign for each bead that it passes."""
    if not cycles:
        return 1
    step, *rest = cycles
    return sum(
        (-1) ** sum(b - step < c < b for c in beads) * murnaghan_nakayama(beads - {b} | {b - step}, rest)
        for b in beads
        if b >= step and b - step not in beads
    )


@pytest.mark.parametrize("name", GAP)
def test_dimensions_and_families_agree_with_gap(name):
    group = load_group(name)
    assert (irrep_dims(group), family_sizes(group)) == GAP[name]
    sizes = Counter(s.family for s in sectors(group))
    assert all((s.family == s.name) == (sizes[s.family] == 1) for s in sectors(group))


@pytest.mark.parametrize("k", [2, 3, 4, 5, 6])
def test_partitions_name_the_characters_that_murnaghan_nakayama_gives(k):
    group = load_group(f"S{k}")
    types = [[len(cycle.split()) for cycle in re.findall(r"\((.+?)\)", label)] for label in group.labels]
    types = [tuple(sorted(t + [1] * (k - sum(t)))) for t in types]
    for sector in sectors(group):
        shape = {"trivial": [k], "sign": [1] * k}.get(sector.name) or json.loads(sector.name)
        beads = {length + i for i, length in enumerate(reversed(shape))}
        expected = {t: murnaghan_nakayama(beads, t) for t in set(types)}
        assert sector.character.tolist() == [expected[t] for t in types]


def test_s5_sectors_keep_their_order():
    s5 = load_group("S5")
    names = ["trivial", "sign", "[4,1]", "[2,1,1,1]", "[3,2]", "[2,2,1]", "[3,1,1]"]
    assert [s.name for s in sectors(s5)] == names
    assert np.array_equal(sectors(s5)[2].character, (s5.permutations == np.arange(5)).sum(axis=1) - 1)
    assert sectors(load_group("S5")) is sectors(s5)


def test_the_character_table_of_a5():
    a5, golden = load_group("A5"), (1 + 5**0.5) / 2
    columns = [a5.labels.index(g) for g in ["()", "(1 2)(3 4)", "(1 2 3)", "(1 2 3 4 5)", "(1 3 5 2 4)"]]
    assert [s.name for s in sectors(a5)] == ["trivial", "3a", "3b", "4a", "5a"]
    assert [s.family for s in sectors(a5)] == ["trivial", "3a/3b", "3a/3b", "4a", "5a"]
    expected = [
        [1, 1, 1, 1, 1],
        [3, -1, 0, golden, 1 - golden],
        [3, -1, 0, 1 - golden, golden],
        [4, 0, 1, -1, -1],
        [5, 1, -1, 0, 0],
    ]
    np.testing.assert_allclose([s.character[columns] for s in sectors(a5)], expected, atol=1e-10)


def test_conjugate_irreps_merge_and_quaternionic_ones_do_not_double():
    group = load_group("PSL(2,7)")
    pair = sectors(group)[1]
    assert (pair.dim, pair.rank) == (3, 18)
    values = set(zip(element_orders(group), pair.character, strict=True))
    assert values == {(1, 6), (2, -2), (3, 0), (4, 2), (7, -1)}
    assert sectors(load_group("Q8"))[-1].rank == 4


@pytest.mark.parametrize(("n", "largest_family"), [(113, 56), (1000, 200)])
def test_the_sectors_of_a_cyclic_group_are_its_frequencies_in_order(n, largest_family):
    group = load_group(f"C{n}")
    waves = [s.character for s in sectors(group) if s.rank == 2]
    angles = 2 * np.pi / n * np.outer(np.arange(1, (n + 1) // 2), np.arange(n))
    np.testing.assert_allclose(waves, 2 * np.cos(angles), atol=characters.TOLERANCE / 10)
    assert family_sizes(group)[-1] == largest_family
    assert len({s.name for s in sectors(group)}) == n // 2 + 1


@pytest.mark.parametrize("name", ["C2", "C3", "C12", "Q8", "D7", "A4", "S5", "SL(2,3)", "SL(2,5)"])
def test_bases_give_the_character_projectors(name):
    group, _ = shuffled(load_group(name), seed=0)
    together = np.hstack([s.basis for s in sectors(group)])
    np.testing.assert_allclose(together @ together.T, np.eye(group.order), atol=1e-10)
    assert together.shape == (group.order, group.order)
    assert sectors(group)[0].name == "trivial" and (sectors(group)[0].character == 1).all()
    for s in sectors(group):
        assert s.basis.shape == (group.order, s.rank) and s.rank in (s.dim**2, 2 * s.dim**2)
        projector = s.dim / group.order * s.character[group.table[:, group.inverse]]
        np.testing.assert_allclose(s.basis @ s.basis.T, projector, atol=1e-10)


def test_bases_do_not_depend_on_which_eigenvectors_lapack_returns(monkeypatch):
    group, eigh = load_group("SL(2,3)"), np.linalg.eigh
    expected = sectors(group)

    def other_eigh(matrix):
        values, vectors = eigh(matrix[::-1, ::-1])
        return values, -vectors[::-1]

    monkeypatch.setattr(np.linalg, "eigh", other_eigh)
    for ours, theirs in zip(expected, sectors.__wrapped__(group), strict=True):
        np.testing.assert_allclose(ours.basis, theirs.basis, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["S3", "S4", "S5", "A5", "Q8", "D12", "C12", "SL(2,5)"])
def test_relabelling_moves_the_characters_and_keeps_partition_names(name, seed):
    group = load_group(name)
    other, old = shuffled(group, seed)
    matches = {
        s.name: t.name
        for s in sectors(group)
        for t in sectors(other)
        if np.allclose(s.character[old], t.character)
    }
    assert len(matches) == len(sectors(group)) and family_sizes(other) == family_sizes(group)
    if group.name in ("S3", "S4", "S5"):
        assert list(matches) == list(matches.values())


def test_only_symmetric_groups_get_partition_names():
    assert [s.name for s in sectors(load_group("SL(2,2)"))] == ["trivial", "sign", "[2,1]"]
    # As many elements and as many sectors as S4.
    assert [s.name for s in sectors(load_group("SL(2,3)"))] == ["trivial", "1a", "2a", "2b", "3a"]


def test_families_are_exact_where_automorphisms_are_too_many_to_list():
    assert family_sizes(direct_product(*["C2"] * 8)) == [255]  # GL(8,2) has 5e18 elements
    # Of the three real characters of order 2, one is a square and so stands alone.
    assert family_sizes(direct_product("C2", "C4")) == [2, 2]


def test_a_search_that_is_cut_short_warns_and_merges_only_what_it_proved(monkeypatch):
    monkeypatch.setattr(characters, "MAX_TRIALS", 0)
    with pytest.warns(UserWarning, match="automorphisms of A5 stopped"):
        found = sectors.__wrapped__(load_group("A5"))
    assert [s.family for s in found] == [s.name for s in found]
