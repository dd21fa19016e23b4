"""Compile with numba, keeping the machine code in the user's cache and not beside the source."""

from collections.abc import Callable
from typing import Any

import numba
from platformdirs import user_cache_path

if not numba.config.CACHE_DIR:  # type: ignore[attr-defined]
    numba.config.CACHE_DIR = str(user_cache_path("mechlib") / "numba")  # type: ignore[attr-defined]


def kernel(function: Callable[..., Any]) -> Any:
    """`numba.njit`, cached; sums may be reordered so that they vectorise."""
    return numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})(function)
