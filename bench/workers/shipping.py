"""Handing a task, method or metric to workers that may share no files with us.

A small one travels inside each job. A large one, such as a task that holds a model, is left in the
pool's depot, from which a worker takes it when it first needs it.
"""

import gc
import io
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar, cast

from bench.core.memory import return_freed_memory
from bench.errors import UsageError, describe
from bench.registry.entries import Bound
from bench.storage import provenance
from bench.subjects.models import parcel

from .worker import scratch

SMALL_BYTES = 2**15
LARGE_BYTES = 2**24
T = TypeVar("T")
Fetch = Callable[[], Path]  # in a worker, gives a file with the parcel's bytes


@dataclass(frozen=True)
class Parcel(Generic[T]):
    """A value that many jobs carry. `token` tells it from any other."""

    open: Callable[[], T]
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


def cannot_send(error: Exception) -> str:
    return f"cannot be sent to a worker ({describe(error)}); --jobs 0 runs it in this process"


def packed(value: T, folder: Path, deposit: Callable[[Path], Fetch]) -> Parcel[T]:
    """`deposit` is given a large parcel's file, in `folder`, and says how a worker will get it."""
    named = provenance.named_files(value) if isinstance(value, Bound) else {}
    path = folder / uuid.uuid4().hex
    try:
        files = {option: named[option].read_bytes() for option in named}
        with path.open("wb") as file:
            parcel.write((value, files), file)
    except OSError as error:
        raise UsageError(f"cannot pack for the workers in {folder}: {describe(error)}") from error
    except Exception as error:
        return Parcel(_Opener(path.name, fault=cannot_send(error)))
    if path.stat().st_size > LARGE_BYTES:  # so were the copies of it that planning has left behind
        gc.collect()
        return_freed_memory()
    if path.stat().st_size > SMALL_BYTES:
        return Parcel(_Opener(path.name, fetch=deposit(path)))
    content = path.read_bytes()
    path.unlink()
    return Parcel(_Opener(path.name, content=content))


@dataclass(frozen=True)
class _Opener:
    """Has the parcel's `content`, a way to `fetch` it, or the `fault` that stopped its packing."""

    name: str
    content: bytes = b""
    fetch: Fetch | None = None
    fault: str = ""

    def __call__(self) -> Any:
        if self.fault:
            raise UsageError(self.fault)
        with self.fetch().open("rb") if self.fetch else io.BytesIO(self.content) as file:
            value, files = parcel.read(cast(BinaryIO, file))
        if not files:
            return value
        local = {name: self._local(value.given[name], name, files[name]) for name in files}
        bound = replace(value, given={**value.given, **local})
        vars(bound)["label"] = value.label
        return bound

    def _local(self, given: str | Path, option: str, content: bytes) -> str | Path:
        """The same path if the same file is there, and otherwise a copy's."""
        if Path(given).is_file() and Path(given).read_bytes() == content:
            return given
        copy = scratch() / f"{self.name}-{option}" / Path(given).name
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(content)
        return type(given)(copy)
