"""Recorded tensors, of which the cheap ones are dropped for room and worked out again when read.

Most of a transformer's pass is attention weights and entry-by-entry steps, which take little time
to repeat. Only the results of its dense layers need be held throughout.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from bench.core import memory

from .operations import leaves, mapped, quicker, schema

LEAST_BYTES = 2**16  # a smaller tensor is not worth dropping
# Costs are in sweeps over a tensor's own entries. A value that would take more to remake is held.
_MOST_COST = 12
_VIEW_COST = 0.25  # so that a chain of views ends
_TERMS_IN_A_SWEEP = 32  # of a matrix product
_HELD_AT_ONCE = 8  # a rule reads several values, so there is room for so many of the largest
_RESHAPES = ("view", "_unsafe_view")
_SWEEPS = frozenset({"cat", "_to_copy", "_softmax", "_safe_softmax", "native_layer_norm"})


class Value:
    """A tensor as it was when a call read or made it, and whether it depends on the input.

    held: the tensor, or None while it is dropped. cost: of remaking it, or 0 if it is always held.
    """

    __slots__ = ("__weakref__", "cost", "dtype", "held", "recipe", "shape", "varies")

    def __init__(self, tensor: Tensor, varies: bool = True) -> None:
        self.held: Tensor | None = tensor
        self.shape, self.dtype, self.varies, self.cost = tensor.shape, tensor.dtype, varies, 0.0

    @property
    def tensor(self) -> Tensor:
        if (tensor := self.held) is None:
            op, args = self.recipe
            given = mapped(args, Value, lambda value: value.tensor)
            # A source that was itself remade may have other strides than it had.
            reshapes = schema(op).name in _RESHAPES and "dtype" not in args
            made = given["self"].reshape(self.shape) if reshapes else quicker(op)(**given)
            self.held = tensor = made[0] if isinstance(made, tuple) else made
            _ROOM.get().admit(self, op)
        return tensor

    def made_by(self, op: Any, args: dict[str, Any]) -> None:
        """Let it be dropped if it is cheap to remake. It is the first result of `op` on `args`."""
        size, about = self.shape.numel(), schema(op)
        if _is_view(op):
            source = args.get("self")
            if about.name == "as_strided" or not isinstance(source, Value) or not source.cost:
                return
            cost, most = source.cost + _VIEW_COST, 4 * _MOST_COST
        elif size * self.dtype.itemsize < LEAST_BYTES or about.written:
            return
        else:
            earlier = sum(part.cost * part.shape.numel() for part in leaves(args, Value)) / size
            cost, most = _own_cost(op, args) + earlier, _MOST_COST
        if cost <= most:
            self.cost, self.recipe = cost, (op, args)
            _ROOM.get().admit(self, op)


def _is_view(op: Any) -> bool:
    return bool(op.is_view) or schema(op).name in _RESHAPES


def _own_cost(op: Any, args: dict[str, Any]) -> float:
    about = schema(op)
    if about.name == "bmm":
        return 1 + int(args["self"].shape[-1]) / _TERMS_IN_A_SWEEP
    sweeps = about.name in _SWEEPS or torch.Tag.pointwise in about.tags
    return 1 if sweeps and torch.Tag.nondeterministic_seeded not in about.tags else torch.inf


class _Room:
    """The values that may be dropped and are now held, oldest first, with their bytes."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used, self.has_dropped = limit, 0, False
        self.sizes: dict[ref[Value], int] = {}

    def admit(self, value: Value, op: Any) -> None:
        size = 0 if _is_view(op) else value.shape.numel() * value.dtype.itemsize
        self.sizes[ref(value, self._leave)] = size
        self.used += size
        self.limit = max(self.limit, _HELD_AT_ONCE * size)
        while self.used > self.limit:
            self._leave(next(iter(self.sizes)))
            self.has_dropped = True

    def _leave(self, entry: ref[Value]) -> None:
        self.used -= self.sizes.pop(entry, 0)
        if (value := entry()) is not None:
            value.held = None


_ROOM: ContextVar[_Room] = ContextVar("room")


def return_gaps() -> None:
    """Dropped values leave gaps between those that are held, which the allocator would keep."""
    if _ROOM.get().has_dropped:
        memory.return_freed_memory()


@contextmanager
def room_for(limit: int) -> Iterator[None]:
    """Values are made and read in here. Those that may be dropped take about `limit` bytes."""
    token = _ROOM.set(_Room(limit))
    try:
        yield
    finally:
        _ROOM.reset(token)
