"""The most memory that a process or a GPU has held."""

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch


def reset_peak(device: torch.device) -> int | None:
    """Start a new high-water mark, and return the bytes held now; None where there is no mark."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return peak(device)
    try:
        # Freed memory that the allocator keeps would be reused without showing in the mark.
        return_freed_memory()
        Path("/proc/self/clear_refs").write_bytes(b"5")
        return peak(device)
    except OSError:
        return None


def return_freed_memory() -> None:
    """To the system, where the allocator is glibc's, which would keep it."""
    with suppress(OSError, AttributeError, TypeError):
        _libc().malloc_trim(0)


def peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]) * 1024


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
