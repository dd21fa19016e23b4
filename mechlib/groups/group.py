"""A finite group, held as its multiplication table and checked against the axioms."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

MAX_ORDER = 1200


@dataclass(frozen=True, eq=False, repr=False)
class Group:
    """The elements are 0..n-1 and `table[a, b]` is ab. Groups with the same table are equal.

    The arrays are read-only: copy them into tensors with `torch.tensor`.
    """

    name: str
    labels: tuple[str, ...]
    table: Indices
    permutations: Indices | None = None  # for Sn and An, row g holds g(0), g(1), ...
    identity: int = field(init=False)
    inverse: Indices = field(init=False)
    fingerprint: str = field(init=False)

    def __post_init__(self) -> None:
        labels = tuple(map(str, self.labels))
        check_labels(self.name, labels)
        table = np.asarray(self.table)
        if table.shape != (len(labels),) * 2 or table.dtype.kind not in "iu":
            raise ValueError(
                f"{self.name} has {len(labels)} labels, so its table must be {len(labels)}×{len(labels)} "
                f"integers, not {table.dtype} of shape {table.shape}"
            )
        table = read_only(table.astype(np.int64, order="C"))
        try:
            _check_closure(table, labels)
            identity = _find_identity(table, labels)
            inverse = _find_inverses(table, labels, identity)
            _check_associativity(table, labels, identity)
        except ValueError as error:
            raise ValueError(f"{self.name} is not a group: {error}") from None
        vars(self).update(
            labels=labels,
            table=table,
            permutations=None if self.permutations is None else read_only(np.array(self.permutations)),
            identity=identity,
            inverse=read_only(inverse),
            fingerprint=hashlib.sha256(table.astype("<u4").tobytes()).hexdigest()[:16],
        )

    @property
    def order(self) -> int:
        return len(self.labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return int(self.fingerprint, 16)

    def __repr__(self) -> str:
        return f"Group({self.name!r}, order={self.order})"

    def __reduce__(self) -> tuple:
        return Group, (self.name, self.labels, self.table, self.permutations)


def check_order(name: str, order: int) -> None:
    """Refuse a size out of range. Call it before building a table."""
    if order > MAX_ORDER:
        raise ValueError(f"{name} is too large: the limit is {MAX_ORDER:,} elements")
    if order < 2:
        raise ValueError(f"{name} is too small: a group to study needs at least 2 elements")


def check_labels(name: str, labels: Sequence[str]) -> None:
    """Refuse too many labels, too few, or one that is repeated."""
    check_order(name, len(labels))
    label, count = Counter(labels).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{name} has {count} elements labelled {label!r}")


def read_only(array: np.ndarray) -> np.ndarray:
    """Lock an array that a cache shares between callers."""
    array.setflags(write=False)
    return array


def generated(table: Indices, identity: int, generators: Sequence[int]) -> NDArray[np.bool_]:
    """A mask of the elements that are products of the generators."""
    columns = [table[:, g].tolist() for g in generators]
    inside = bytearray(len(table))
    inside[identity] = True
    queue = [identity]
    for x in queue:
        for column in columns:
            if not inside[y := column[x]]:
                inside[y] = True
                queue.append(y)
    return np.frombuffer(inside, dtype=bool)


def conjugation(group: Group) -> Indices:
    """The table of g x g⁻¹, indexed [g, x]."""
    return group.table[group.table, group.inverse[:, None]]


def element_orders(group: Group) -> Indices:
    """For each element, the least k > 0 for which its k-th power is the identity."""
    elements = power = np.arange(group.order)
    orders = np.ones(group.order, dtype=np.int64)
    while (running := power != group.identity).any():
        orders += running
        power = np.where(running, group.table[power, elements], power)
    return orders


def _check_closure(table: Indices, labels: tuple[str, ...]) -> None:
    outside = (table < 0) | (table >= len(table))
    if outside.any():
        a, b = divmod(int(outside.argmax()), len(table))
        raise ValueError(f"closure fails, as {labels[a]} * {labels[b]} = {table[a, b]} is not an element")


def _find_identity(table: Indices, labels: tuple[str, ...]) -> int:
    elements = np.arange(len(table))
    moved_left, moved_right = table != elements, elements != table.T  # [e, x]: ex != x, xe != x
    e = int((moved_left.sum(axis=1) + moved_right.sum(axis=1)).argmin())
    if moved_left[e].any():
        a, b = e, int(moved_left[e].argmax())
    elif moved_right[e].any():
        a, b = int(moved_right[e].argmax()), e
    else:
        return e
    raise ValueError(
        f"it has no identity; {labels[e]} comes closest, "
        f"but {labels[a]} * {labels[b]} = {labels[table[a, b]]}"
    )


def _find_inverses(table: Indices, labels: tuple[str, ...], identity: int) -> Indices:
    undoes = (table == identity) & (identity == table.T)
    if not (invertible := undoes.any(axis=1)).all():
        a, e = labels[invertible.argmin()], labels[identity]
        raise ValueError(f"inverses fail, as no element x has {a} * x = x * {a} = {e}")
    return undoes.argmax(axis=1)


def _check_associativity(table: Indices, labels: tuple[str, ...], identity: int) -> None:
    """Light's test: the b with (ab)c = a(bc) for all a and c are closed under products.

    So only generators need testing, and each new one at least doubles the part that is proved.
    """
    generators: list[int] = []
    while not (proved := generated(table, identity, generators)).all():
        b = int(proved.argmin())
        left, right = table[table[:, b]], table[:, table[b]]
        if (broken := left != right).any():
            a, c = divmod(int(broken.argmax()), len(table))
            x, y, z = labels[a], labels[b], labels[c]
            raise ValueError(
                f"associativity fails, as ({x} * {y}) * {z} = {labels[left[a, c]]} "
                f"but {x} * ({y} * {z}) = {labels[right[a, c]]}"
            )
        generators.append(b)
