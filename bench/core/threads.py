"""Holding every library to a cell's number of threads."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch
from threadpoolctl import ThreadpoolController


@contextmanager
def pinned(threads: int) -> Iterator[None]:
    """Limit every library to `threads`, and undo what the code inside does to torch's settings."""
    threads = usable(threads)
    before, dtype = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(threads)
    try:
        with _thread_pools(len(sys.modules)).limit(limits=threads):
            yield
    finally:
        torch.set_num_threads(before)
        torch.set_default_dtype(dtype)


def usable(threads: int) -> int:
    """On macOS, two OpenMP runtimes can crash once either starts a second thread.

    torch brings one, and LightGBM and XGBoost load another. Neither order of imports is safe
    (pytorch/pytorch issues 191933 and 155201).
    """
    if threads == 1 or sys.platform != "darwin":
        return threads
    runtimes = _thread_pools(len(sys.modules)).select(user_api="openmp").info()
    return 1 if len(runtimes) > 1 else threads


@lru_cache(maxsize=1)
def _thread_pools(modules_imported: int) -> ThreadpoolController:
    """Finding the pools takes milliseconds, and only an import can bring a new one."""
    return ThreadpoolController()
