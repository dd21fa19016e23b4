"""Split the functions on a group into real sectors, one for each irrep or complex-conjugate pair."""

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cmp_to_key, lru_cache

import numpy as np
from numpy.typing import NDArray

from mechlib.groups.families import symmetric
from mechlib.groups.group import Group, Indices, conjugation, element_orders, generated, read_only

Floats = NDArray[np.float64]

TOLERANCE = 1e-7  # above the characters' rounding error, below the gaps between their distinct values
MAX_TRIALS = 50_000  # generator images that one search for automorphisms may try


@dataclass(frozen=True, eq=False, repr=False)
class Sector:
    """A real isotypic component of the functions on a group. Its arrays are read-only."""

    name: str
    dim: int  # complex dimension of one irrep
    rank: int  # real dimension of the component: dim², or 2 dim² for a conjugate pair
    character: Floats  # per element; the sum of the two characters for a conjugate pair
    basis: Floats  # order × rank, orthonormal columns; row g is the sector's ideal code of g
    family: str  # shared by the sectors that automorphisms exchange

    def __repr__(self) -> str:
        return f"Sector({self.name!r}, dim={self.dim}, rank={self.rank})"


def irrep_dims(group: Group) -> list[int]:
    """The dimensions of the complex irreps, sorted."""
    return sorted(s.dim for s in sectors(group) for _ in range(s.rank // s.dim**2))


@lru_cache(maxsize=16)
def sectors(group: Group) -> tuple[Sector, ...]:
    """The sectors by dimension, then rank, then character (largest first), so the trivial one leads.

    Names, order and (to rounding error) bases depend on the table alone.
    """
    bases = _isotypic_bases(group)
    ranks = [basis.shape[1] for basis in bases]
    dims = [math.isqrt(r) if math.isqrt(r) ** 2 == r else math.isqrt(r // 2) for r in ranks]
    # The projector is dim · χ(g h⁻¹) / n, so its column at the identity holds the character.
    characters = np.array([b @ b[group.identity] * group.order / d for b, d in zip(bases, dims, strict=True)])
    whole = characters.round() + 0.0
    characters = np.where(np.abs(characters - whole) < TOLERANCE, whole, characters)

    def compare(i: int, j: int) -> int:
        difference = characters[j] - characters[i]
        first = difference[(np.abs(difference) > TOLERANCE).argmax()]
        return dims[i] - dims[j] or ranks[i] - ranks[j] or int(np.sign(first))

    order = sorted(range(len(bases)), key=cmp_to_key(compare))
    characters, dims = read_only(characters[order]), [dims[i] for i in order]
    names = _partition_names(group, dims, characters) or _letter_names(dims)
    families = _family_names(group, names, characters)
    return tuple(
        Sector(names[k], dims[k], ranks[i], characters[k], read_only(bases[i]), families[k])
        for k, i in enumerate(order)
    )


def _isotypic_bases(group: Group) -> list[Floats]:
    """Burnside's method in the regular representation.

    A combination of class sums acts on each irrep as a scalar. With equal weight on a class and its
    inverse the matrix is symmetric and conjugate irreps share their scalar; with random weights no others
    do. So its eigenspaces are the sectors, and there are as many as there are such pairs of classes.
    """
    classes = conjugation(group).min(axis=0)
    paired = np.minimum(classes, classes[group.inverse])
    sizes = np.bincount(paired)
    count = np.count_nonzero(sizes)
    random = np.random.RandomState(0)  # NumPy promises never to change this generator's stream
    probe = random.standard_normal((group.order, group.order))
    while True:  # draw again in the rare case that two scalars nearly coincide
        weights = random.standard_normal(group.order)[paired] / np.sqrt(sizes[paired])
        values, vectors = np.linalg.eigh(weights[group.table[:, group.inverse]])
        gaps = np.diff(values)
        cuts = np.argsort(-gaps)[: count - 1]
        if gaps[cuts].min() > 3e-7 * np.abs(values).max():
            break
    bases = []
    for space in np.split(vectors, np.sort(cuts) + 1, axis=1):
        # LAPACK may return any basis of an eigenspace. Orthonormalising fixed vectors' shadows picks one.
        q, r = np.linalg.qr(space.T @ probe[:, : space.shape[1]])
        bases.append(space @ (q * np.sign(np.diag(r))))
    return bases


def _letter_names(dims: list[int]) -> list[str]:
    """The trivial sector, then 3a, 3b, ... 3z, 3aa, ... within each dimension."""
    alphabet = "abcdefghijklmnopqrstuvwxyz"
    letters = ["".join(word) for size in (1, 2, 3) for word in itertools.product(alphabet, repeat=size)]
    return ["trivial"] + [f"{d}{letters[i]}" for d, count in Counter(dims[1:]).items() for i in range(count)]


def _partition_names(group: Group, dims: list[int], characters: Floats) -> list[str] | None:
    """Name the sectors by partitions if the group is isomorphic to a symmetric group.

    Up to S8 a partition is fixed by its dimension (the hook length formula) and by the scalar by which the
    sum of all transpositions acts (the sum of column minus row over its boxes).
    """
    k = next(k for k in itertools.count(2) if math.factorial(k) >= group.order)
    if math.factorial(k) != group.order or len(dims) != len(shapes := list(_partitions(k, k))):
        return None
    # Element 1 of Sk is a transposition. S6 has two classes that can play that part: the earlier one does.
    search = _IsomorphismSearch(symmetric(k), group, first=1)
    if (isomorphism := search.complete([])) is None:
        return None
    names = {}
    for shape in shapes:
        boxes = [(row, column) for row, length in enumerate(shape) for column in range(length)]
        hooks = [shape[r] - c + sum(length > c for length in shape[r + 1 :]) for r, c in boxes]
        name = "trivial" if shape[0] == k else "sign" if shape[0] == 1 else str(list(shape)).replace(" ", "")
        names[group.order // math.prod(hooks), sum(c - r for r, c in boxes)] = name
    traces = characters[:, isomorphism[1]] * math.comb(k, 2)
    return [names[d, round(trace / d)] for d, trace in zip(dims, traces, strict=True)]


def _partitions(total: int, largest: int) -> Iterator[tuple[int, ...]]:
    if total == 0:
        yield ()
    for first in range(min(total, largest), 0, -1):
        yield from ((first, *rest) for rest in _partitions(total - first, first))


def _family_names(group: Group, names: list[str], characters: Floats) -> list[str]:
    """Averaged over automorphisms, related sectors' characters are equal and all others orthogonal."""
    orbits = _automorphism_orbits(group)
    indicators = orbits[:, None] == np.unique(orbits)
    averaged = characters @ (indicators / np.sqrt(indicators.sum(axis=0)))
    related = averaged @ averaged.T > 0.5  # otherwise at least order / size of the family, which is over 1
    families = [[names[i] for i in np.flatnonzero(row)] for row in related]
    return ["/".join(f) if len(f) <= 3 else f"{f[0]} and {len(f) - 1} others" for f in families]


def _automorphism_orbits(group: Group) -> Indices:
    """For each element, the first element to which an automorphism sends it.

    Going from the last generator to the first, find automorphisms that fix the earlier generators and move
    this one to each image not yet reached. Together they generate all automorphisms, without listing them.
    """
    search = _IsomorphismSearch(group, group)
    orbits = np.arange(group.order)
    for depth, generator in reversed(list(enumerate(search.generators))):
        failed: list[int] = []
        for image in search.candidates[depth]:
            if orbits[image] in orbits[[generator, *failed]]:
                continue
            automorphism = search.complete([*search.generators[:depth], image])
            if automorphism is None:
                failed.append(image)
                continue
            for x, y in enumerate(automorphism):
                if orbits[x] != orbits[y]:
                    orbits[orbits == max(orbits[x], orbits[y])] = min(orbits[x], orbits[y])
    if search.trials > MAX_TRIALS:
        warnings.warn(
            f"The search for automorphisms of {group.name} stopped after {MAX_TRIALS:,} trials. Sectors in "
            "one family are related by an automorphism, but some in different families may be too.",
            stacklevel=4,
        )
    return orbits


class _IsomorphismSearch:
    """Backtracking over the images of the source's generators, for at most `MAX_TRIALS` trials in all."""

    def __init__(self, source: Group, target: Group, first: int | None = None) -> None:
        self.source, self.target, self.trials = source, target, 0
        self.source_kinds = _element_kinds(source)
        self.target_kinds = self.source_kinds if target is source else _element_kinds(target)
        self.generators = [] if first is None else [first]
        orders = element_orders(source)
        while not (inside := generated(source.table, source.identity, self.generators)).all():
            self.generators.append(int(np.where(inside, 0, orders).argmax()))
        self.columns = [source.table[:, g].tolist() for g in self.generators]
        self.candidates = [
            [h for h, kind in enumerate(self.target_kinds) if kind == self.source_kinds[g]]
            for g in self.generators
        ]

    def complete(self, images: list[int]) -> list[int] | None:
        """An isomorphism that sends the first generators to `images`, if there is one."""
        self.trials += 1
        if self.trials > MAX_TRIALS or (mapping := self._extend(images)) is None:
            return None
        if len(images) == len(self.generators):
            return mapping
        taken = set(mapping)
        attempts = (self.complete([*images, h]) for h in self.candidates[len(images)] if h not in taken)
        return next(filter(None, attempts), None)

    def _extend(self, images: list[int]) -> list[int] | None:
        """The one-to-one homomorphism on the subgroup that these images cover (-1 elsewhere), or None."""
        columns = list(zip(self.columns, (self.target.table[:, h].tolist() for h in images), strict=False))
        mapping = [-1] * self.source.order
        mapping[self.source.identity] = self.target.identity
        queue = [self.source.identity]
        for x in queue:
            for source_column, target_column in columns:
                y, image = source_column[x], target_column[mapping[x]]
                # Only the identity is of the identity's kind, so equal kinds also keep the kernel trivial.
                if mapping[y] < 0 and self.source_kinds[y] == self.target_kinds[image]:
                    mapping[y] = image
                    queue.append(y)
                elif mapping[y] != image:
                    return None
        return mapping


def _element_kinds(group: Group) -> list[bytes]:
    """What any isomorphism preserves of each element: its order, centraliser size and numbers of roots."""
    orders = element_orders(group)
    facts = [orders, (group.table == group.table.T).sum(axis=1)]
    elements = power = np.arange(group.order)
    for exponent in range(2, orders.max() + 1):
        power = group.table[power, elements]
        if group.order % exponent == 0:
            facts.append(np.bincount(power, minlength=group.order))
    return [row.tobytes() for row in np.stack(facts, axis=1)]
