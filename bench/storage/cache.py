"""The cache of what is expensive and independent of the method: trained agents and references."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import safetensors.torch
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor

from bench.core.seeding import digest
from bench.errors import UsageError
from bench.registry import identity

from . import files

Tensors = dict[str, Tensor]
_CHECKSUM = 64  # hexadecimal digits


Sharing = Callable[[str, Callable[[], bytes]], bytes]
_sharing: ContextVar[Sharing | None] = ContextVar("sharing", default=None)


@contextmanager
def shared_through(obtain: Sharing) -> Iterator[None]:
    """In here a missing entry comes from `obtain(key, build)`, so one machine can build for all."""
    token = _sharing.set(obtain)
    try:
        yield
    finally:
        _sharing.reset(token)


def folder() -> Path:
    return Path(os.environ.get("BENCH_CACHE_DIR") or user_cache_path("attribution-bench"))


def cached(
    name: str,
    key: Any,
    build: Callable[[], Mapping[str, Tensor]],
    *,
    sources: Iterable[str | Path] = (),
) -> Tensors:
    """The tensors that `build()` returns, made once however many processes ask.

    name: the kind of entry, as `bench cache` lists it; letters, digits and hyphens.
    key: the options and seed that the result depends on, as JSON-like values.
    sources: files that the result depends on. An edit to one of them, to the code of `build` or to
        anything that these import makes a new entry, and so does another version of a library.
    """
    code = identity.of(build, files=map(Path, sources), state=False)
    stem = f"{name}-{digest(key, code)[:32]}"
    path = folder() / "entries" / f"{stem}.safetensors"
    if (found := _read(path)) is not None:
        return found
    try:
        lock = FileLock(_made(folder() / "locks") / f"{stem}.lock").acquire()
    except OSError as error:
        raise UsageError(
            f"cannot write the cache {folder()}: {error.strerror}; set BENCH_CACHE_DIR"
        ) from error
    with lock:
        if (found := _read(path)) is not None:
            return found
        obtain = _sharing.get()
        content = obtain(stem, lambda: _encode(build())) if obtain else _encode(build())
        files.write(path, content)
    return safetensors.torch.load(content)


def _made(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    return path


def _encode(tensors: Mapping[str, Tensor]) -> bytes:
    """Safetensors whose metadata holds a checksum of the whole file, taken with that field zero."""
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    blank = safetensors.torch.save(plain, {"sha256": "0" * _CHECKSUM})
    return blank.replace(b"0" * _CHECKSUM, hashlib.sha256(blank).hexdigest().encode(), 1)


def _read(path: Path) -> Tensors | None:
    """The entry, or None if it is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum = content.partition(b'"sha256":"')[2][:_CHECKSUM]
    blank = content.replace(checksum, b"0" * _CHECKSUM, 1)
    if hashlib.sha256(blank).hexdigest().encode() != checksum:
        return None
    return safetensors.torch.load(content)


def usage() -> dict[str, tuple[int, int]]:
    """For each kind of entry: how many there are, and their bytes."""
    kinds: dict[str, tuple[int, int]] = {}
    for path in sorted((folder() / "entries").glob("*.safetensors")):
        kind = path.stem.rpartition("-")[0]
        entries, size = kinds.get(kind, (0, 0))
        kinds[kind] = entries + 1, size + path.stat().st_size
    return kinds


def clear() -> None:
    """Delete the entries, and nothing else that the folder holds."""
    for path in (folder() / "entries").glob("*.safetensors"):
        path.unlink(missing_ok=True)
