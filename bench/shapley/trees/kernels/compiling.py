"""Compiling once on a machine."""

from collections.abc import Callable
from typing import Any

import numba

from bench.storage import cache

_OPTIONS = {"nogil": True, "error_model": "numpy"}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as machine code, which is kept on disk wherever there is a folder to write to.

    numba tries its own setting, the source's folder and the user's cache. Ours comes after them.
    """
    usual = numba.config.CACHE_DIR
    for folder in (usual, str(cache.folder() / "kernels")):
        numba.config.CACHE_DIR = folder
        try:
            return numba.njit(function, cache=True, **_OPTIONS)
        except RuntimeError:  # numba's word for "nowhere to write"
            continue
        finally:
            numba.config.CACHE_DIR = usual
    return numba.njit(function, **_OPTIONS)


inlined = numba.njit(inline="always", **_OPTIONS)
