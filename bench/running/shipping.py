"""Sending a task, method or metric to a worker that may share no files with us."""

import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic

import cloudpickle

from bench.registry.entries import Bound, E

from . import provenance
from .workers import scratch


@dataclass
class Parcel(Generic[E]):
    """Pickled once however many cells carry it, along with the files that its options name."""

    bound: Bound[E] | None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    packed: tuple[bytes, dict[str, bytes]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self.packed is None:
            named = provenance.named_files(self.open())
            files = {option: path.read_bytes() for option, path in named.items()}
            self.packed = cloudpickle.dumps(self.bound), files
        return Parcel, (None, self.token, self.packed)

    def open(self) -> Bound[E]:
        if self.bound is None:
            assert self.packed is not None
            pickled, files = self.packed
            bound: Bound[E] = cloudpickle.loads(pickled)
            local = {name: self._local(bound.given[name], name, files[name]) for name in files}
            self.bound = replace(bound, given={**bound.given, **local})
            vars(self.bound)["label"] = bound.label
        return self.bound

    def _local(self, given: str | Path, option: str, content: bytes) -> str | Path:
        """The same path if the same file is there, and otherwise a copy's."""
        if Path(given).is_file() and Path(given).read_bytes() == content:
            return given
        copy = scratch() / f"{self.token}-{option}" / Path(given).name
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(content)
        return type(given)(copy)
