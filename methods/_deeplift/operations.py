"""What torch declares about its operations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bench.core import torch_names

aten = torch.ops.aten


def leaves(args: Mapping[str, Any], kind: type) -> list[Any]:
    """The arguments of one type, including those inside lists."""
    found = []
    for arg in args.values():
        if isinstance(arg, kind):
            found.append(arg)
        elif isinstance(arg, list):
            found += [item for item in arg if isinstance(item, kind)]
    return found


def mapped(args: Mapping[str, Any], kind: type, change: Callable[[Any], Any]) -> dict[str, Any]:
    """The arguments, with `change` applied to their `leaves`."""
    result = dict(args)
    for name, arg in args.items():
        if isinstance(arg, kind):
            result[name] = change(arg)
        elif isinstance(arg, list):
            result[name] = [change(item) if isinstance(item, kind) else item for item in arg]
    return result


def quicker(op: Any) -> Any:
    """A function that gives what `op` gives. torch's softmax for masks takes four times as long."""
    return _safe_softmax if op is aten._safe_softmax.default else op


def _safe_softmax(self: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    shares = self.softmax(dim, dtype)
    if self.is_cpu and self.numel() and not self.amax(dim).isneginf().any():
        return shares
    return shares.masked_fill_(self.isneginf().all(dim, keepdim=True), 0)


@dataclass(frozen=True)
class Schema:
    """What torch declares about an operation. `pure` does the same without writing in place."""

    name: str
    positional: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    tags: frozenset[torch.Tag]
    pure: Any

    @property
    def blind(self) -> bool:
        """Whether it takes only the shape of its first argument."""
        name = self.name
        return name.endswith("_like") or name.startswith("new_") or name in ("copy", "fill", "zero")

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.positional, args, strict=False)), **kwargs}


@cache
def schema(op: Any) -> Schema:
    arguments = torch_names.arguments(op)
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    name, pure = op.overloadpacket.__name__, op
    if written == ("self",) and (packet := getattr(aten, name.removesuffix("_"), None)):
        overload = torch_names.overload(op)
        # pow_.Scalar is pow.Tensor_Scalar, and transpose_ is transpose.int.
        for candidate in (overload, *packet.overloads()):
            found = getattr(packet, candidate, None)
            if found is not None and _signature(found) == _signature(op):
                name, pure = packet.__name__, found
                break
    if "out" in written:
        name += "(out=)"
    return Schema(
        name,
        tuple(a.name for a in arguments),
        {a.name: a.default_value for a in arguments if a.has_default_value()},
        written,
        frozenset(pure.tags) | frozenset(op.tags),
        pure,
    )


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in torch_names.arguments(op)]
