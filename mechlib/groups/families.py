"""Groups by name. Stored runs are keyed by a group's table, so no element order here may ever change."""

import itertools
import math
import re
from pathlib import Path

import numpy as np

from mechlib.groups.group import Group, Indices, check_order
from mechlib.groups.tables import read_table

NAMES = "Sn, An, Cn, Dn (order 2n), Q8, SL(2,p) or PSL(2,p)"


def load_group(name_or_path: str | Path) -> Group:
    """A group from its name (S5, A5, C113, D59, Q8, SL(2,5), PSL(2,7)) or from a table file.

    A string is tried as a name first; a `Path` is always a file.
    """
    if not isinstance(name_or_path, str | Path):
        raise ValueError(f"a group is a name or a table file, not {name_or_path!r}; the names are {NAMES}")
    if isinstance(name_or_path, str):
        name = re.sub(r"(?<=\d)[\s_]+(?=\d)", ",", name_or_path.upper())  # SL_2_5; and S 1 2 is not S12
        name = re.sub(r"[\s_]", "", name)
        if name == "Q8":
            return _quaternion()
        if match := re.fullmatch(r"([SACD])(\d+)", name):
            build = {"S": symmetric, "A": _alternating, "C": _cyclic, "D": _dihedral}[match[1]]
            return build(int(match[2]))
        if match := re.fullmatch(r"(P?)SL(?:\(2,(\d+)\)|2,(\d+)|2\((\d+)\))", name):
            return _special_linear(int(match[2] or match[3] or match[4]), projective=bool(match[1]))
    path = Path(name_or_path).expanduser()
    if not path.is_file():
        raise ValueError(f"{str(name_or_path)!r} is neither a table file nor a group's name ({NAMES})")
    return read_table(path)


def symmetric(k: int) -> Group:
    """Permutations of k points in lexicographic order, with (ab)(i) = a(b(i))."""
    return _permutation_group(f"S{k}", k, even_only=False)


def _alternating(k: int) -> Group:
    return _permutation_group(f"A{k}", k, even_only=True)


def _permutation_group(name: str, k: int, even_only: bool) -> Group:
    check_order(name, math.factorial(min(k, 20)) // (2 if even_only else 1))
    images = np.array(list(itertools.permutations(range(k))), dtype=np.int64)
    if even_only:
        inversions = np.triu(images[:, :, None] > images[:, None, :]).sum(axis=(1, 2))
        images = images[inversions % 2 == 0]
    digits = k ** np.arange(k)[::-1]
    table = np.searchsorted(images @ digits, [a[images] @ digits for a in images])
    return Group(name, tuple(map(_cycle_notation, images)), table, images)


def _cycle_notation(images: Indices) -> str:
    text, seen = "", set()
    for point in range(len(images)):
        cycle = []
        while point not in seen:
            seen.add(point)
            cycle.append(str(point + 1))
            point = int(images[point])
        if len(cycle) > 1:
            text += f"({' '.join(cycle)})"
    return text or "()"


def _cyclic(n: int) -> Group:
    check_order(f"C{n}", n)
    return Group(f"C{n}", tuple(map(str, range(n))), np.add.outer(np.arange(n), np.arange(n)) % n)


def _dihedral(n: int) -> Group:
    """The rotations r^i, then the reflections r^i s, where s r = r^-1 s."""
    check_order(f"D{n}", 2 * n)
    flip, turn = np.divmod(np.arange(2 * n), n)
    table = (flip[:, None] ^ flip) * n + (turn[:, None] + (1 - 2 * flip[:, None]) * turn) % n
    powers = ["", "r", *(f"r{i}" for i in range(2, n))][:n]
    return Group(f"D{n}", tuple(r + s or "e" for s in ("", "s") for r in powers), table)


def _quaternion() -> Group:
    i, j = np.array([[1j, 0], [0, -1j]]), np.array([[0, 1], [-1, 0]])
    matrices = np.array([sign * unit for unit in (np.eye(2), i, j, i @ j) for sign in (1, -1)])
    products = matrices[:, None] @ matrices
    table = (products[:, :, None] == matrices).all(axis=(3, 4)).argmax(axis=2)
    return Group("Q8", ("1", "-1", "i", "-i", "j", "-j", "k", "-k"), table)


def _special_linear(p: int, projective: bool) -> Group:
    """Matrices of determinant 1 modulo p in lexicographic order; PSL keeps the first of each pair ±M."""
    name = f"{'P' * projective}SL(2,{p})"
    if p > 1:
        check_order(name, p * (p * p - 1) // (2 if projective and p > 2 else 1))
    if p < 2 or any(p % divisor == 0 for divisor in range(2, p)):
        raise ValueError(f"{name} needs a prime, and {p} is not one; give any other group as a table file")
    digits = p ** np.arange(4)[::-1]
    entries = np.array(list(itertools.product(range(p), repeat=4)))
    codes = np.arange(p**4)
    first = np.minimum(codes, (-entries % p) @ digits) if projective else codes
    a, b, c, d = entries.T
    kept = np.flatnonzero(((a * d - b * c) % p == 1) & (first == codes))
    index = np.searchsorted(kept, first)
    matrices = entries[kept].reshape(-1, 2, 2)
    table = np.array([index[(m @ matrices % p).reshape(-1, 4) @ digits] for m in matrices])
    return Group(name, tuple("[{} {}; {} {}]".format(*row) for row in entries[kept]), table)
