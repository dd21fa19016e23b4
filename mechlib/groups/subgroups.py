"""Subgroups up to conjugacy, and their cosets."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from mechlib.groups.characters import sectors
from mechlib.groups.group import Group, Indices, conjugation, element_orders, generated, read_only

MAX_CLASSES = 2000

# Keyed by order, number of orbits on the five points, and largest order of an element.
# As in the literature on S5, D8 and D10 are named by their orders.
S5_NAMES = {
    (2, 4, 2): "S2",
    (2, 3, 2): "C2",
    (3, 3, 3): "C3",
    (4, 3, 2): "S2×S2",
    (4, 2, 2): "V4",
    (4, 2, 4): "C4",
    (5, 1, 5): "C5",
    (6, 3, 3): "S3",
    (6, 2, 3): "twisted S3",
    (6, 2, 6): "C6",
    (8, 2, 4): "D8",
    (10, 1, 5): "D10",
    (12, 2, 3): "A4",
    (12, 2, 6): "S3×S2",
    (20, 1, 5): "F20",
    (24, 2, 4): "S4",
    (60, 1, 5): "A5",
}


@dataclass(frozen=True, eq=False, repr=False)
class Subgroup:
    """A conjugacy class of subgroups."""

    name: str
    order: int
    conjugates: Indices  # one sorted row of elements for each subgroup in the class; read-only

    def __repr__(self) -> str:
        return f"Subgroup({self.name!r}, order={self.order}, conjugates={len(self.conjugates)})"


@lru_cache(maxsize=16)
def subgroup_classes(group: Group) -> tuple[Subgroup, ...]:
    """The classes of proper, non-trivial subgroups that one or two elements generate, smallest first.

    In S5 and A5 these are all the subgroups. A group of prime order has none.
    """
    conjugate = conjugation(group)
    classes: list[Indices] = []
    seen: set[bytes] = set()
    for elements in _two_generator_subgroups(group, conjugate):
        if not 1 < len(elements) < group.order or elements.tobytes() in seen:
            continue
        if len(classes) == MAX_CLASSES:
            raise ValueError(f"{group.name} has too many classes of subgroups: the limit is {MAX_CLASSES:,}")
        rows = {row.tobytes(): row for row in np.sort(conjugate[:, elements], axis=1)}
        seen.update(rows)
        classes.append(read_only(np.array(sorted(row.tolist() for row in rows.values()))))
    classes.sort(key=lambda rows: (rows.shape[1], rows[0].tolist()))
    names = _names(group, [rows[0] for rows in classes])
    return tuple(Subgroup(name, rows.shape[1], rows) for name, rows in zip(names, classes, strict=True))


def cosets(group: Group, elements: ArrayLike, side: Literal["left", "right"]) -> Indices:
    """For each g, the index of its coset gH (left) or Hg (right). Cosets count up as they first occur."""
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    members = np.asarray(elements)
    if members.ndim != 1 or members.dtype.kind not in "iu" or not members.size:
        raise ValueError("a subgroup is one row of element indices, such as subgroup.conjugates[0]")
    if members.min() < 0 or members.max() >= group.order:
        raise ValueError(f"the elements of {group.name} are numbered 0 to {group.order - 1}")
    if len(outside := np.argwhere(~np.isin(group.table[np.ix_(members, members)], members))):
        a, b = (group.labels[g] for g in members[outside[0]])
        raise ValueError(f"these elements are not a subgroup of {group.name}: {a} * {b} is not among them")
    products = group.table[:, members] if side == "left" else group.table[members].T
    return np.unique(products.min(axis=1), return_inverse=True)[1]


def _two_generator_subgroups(group: Group, conjugate: Indices) -> Iterator[Indices]:
    """At least one subgroup <a, b> of each class. Only <a> and <b> matter, and only up to conjugacy."""
    orders = element_orders(group)
    # Each cyclic subgroup stands under the first element that generates it.
    cyclic = np.array(
        [(generated(group.table, group.identity, [g]) & (orders == k)).argmax() for g, k in enumerate(orders)]
    )
    images = cyclic[conjugate]
    classes = images.min(axis=0)
    for a in np.unique(classes):
        normaliser = images[:, a] == a
        for b in np.unique(images[normaliser].min(axis=0)[classes >= a]):
            yield np.flatnonzero(generated(group.table, group.identity, [a, b]))


def _names(group: Group, subgroups: list[Indices]) -> list[str]:
    if group.order == 120 and (standard := [s for s in sectors(group) if s.name == "[4,1]"]):
        fixed_points, orders = standard[0].character + 1, element_orders(group)
        return [S5_NAMES[len(h), round(fixed_points[h].mean()), orders[h].max()] for h in subgroups]
    return [
        f"order {order}" + (f" #{i + 1}" if count > 1 else "")
        for order, count in Counter(map(len, subgroups)).items()
        for i in range(count)
    ]
