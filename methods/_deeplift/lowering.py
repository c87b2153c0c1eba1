"""Composite operations, rewritten as the primitive ones that have rules.

Each rewrite takes the operation's outputs and its arguments (`self` is torch's name for the first),
and returns a stand-in for its first output, or a list for its first few.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import maxima, normalisation, recurrent
from .operations import aten, mapped
from .pairs import Pair, apply

Rewrite = Callable[..., Any]
_REWRITES: dict[str, Rewrite] = maxima.REWRITES | normalisation.REWRITES | recurrent.REWRITES


def lowered(outputs: list[Pair], rule: str) -> list[Pair | Tensor]:
    """The outputs of one call, with the same values but made by primitive operations."""
    first = outputs[0]
    if not first.sources:  # they cancelled
        return [output.x for output in outputs]
    if not first.is_real:  # a decision had no gradient for a detach to cut
        args = mapped(first.args, Pair, lambda p: p.args["self"] if p.name == "detach" else p)
        outputs = [Pair(*output.ends, first.name, args, first.op) for output in outputs]
    rewrite = _REWRITES.get(first.name)
    if rule == "rescale":
        rewrite = recurrent.FOR_RESCALE.get(first.name, rewrite)
    made = rewrite(outputs, **outputs[0].args) if rewrite else None
    if made is None:
        return list(outputs)
    made = made if isinstance(made, list) else [made]
    return [
        Pair(*old.ends, new.name, new.args, new.op) if isinstance(new, Pair) else old.x
        for new, old in zip(made, outputs, strict=False)
    ] + outputs[len(made) :]


def _rewrites(*names: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        _REWRITES.update(dict.fromkeys(names, rewrite))
        return rewrite

    return register


# Moving values about


@_rewrites("_to_copy", "copy")
def _cast(outputs: list[Pair], self: Any, src: Any = None, **_: Any) -> Pair:
    source, result = src if self is None else self, outputs[0]
    if source.shape != result.shape:
        source = apply(aten.expand.default, source, list(result.shape))
    rounds = not result.is_real and (source.is_real or result.is_boolean)
    return result.made_by("step" if rounds else "view", self=source)


@_rewrites("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes", "unbind")
def _split(outputs: list[Pair], self: Pair, dim: int, **_: Any) -> list[Pair]:
    parts, start = [], 0
    for output in outputs:
        end = start + (1 if output.name == "unbind" else output.shape[dim])
        parts.append(apply(aten.slice.Tensor, self, dim, start, end).reshape(*output.shape))
        start = end
    return parts


@_rewrites("masked_fill")
def _masked_fill(outputs: list[Pair], self: Any, mask: Any, value: Any) -> Pair:
    return outputs[0].made_by("where", condition=mask, other=self, self=value)


@_rewrites("index_put")
def _assign(outputs: list[Pair], self: Any, indices: Any, values: Any, accumulate: bool) -> Any:
    """x[mask] = one number."""
    mask = indices[0]
    masks = len(indices) == 1 and isinstance(mask, Pair) and mask.is_boolean
    if masks and not accumulate and math.prod(values.shape) == 1:
        padding = [1] * (len(self.shape) - len(mask.shape))
        return _masked_fill(outputs, self, mask.reshape(*mask.shape, *padding), values)
    return None


@_rewrites("scatter")
def _one_hot(outputs: list[Pair], self: Any, dim: int, index: Any, **rest: Any) -> Any:
    """Writing at one position that depends on the input, such as an argmax."""
    shape = [1 if axis == dim % len(self.shape) else n for axis, n in enumerate(self.shape)]
    source = rest.get("src", rest.get("value"))
    sizes = (index.shape, getattr(source, "shape", index.shape))
    if not isinstance(index, Pair) or "reduce" in rest or any(list(s) != shape for s in sizes):
        return None
    positions = torch.arange(self.shape[dim], device=index.x.device)
    positions = positions.reshape(-1, *[1] * (len(shape) - 1)).movedim(0, dim)
    return _masked_fill(outputs, self, apply(aten.eq.Tensor, index, positions), source)


# Decisions


@_rewrites("eq", "ne", "gt", "ge", "lt", "le")
def _compare(outputs: list[Pair], self: Any, other: Any) -> Pair | None:
    if len(outputs[0].sources) == 1:
        return None
    return outputs[0].made_by("step", self=maxima.number(self) - maxima.number(other))


@_rewrites("bucketize", "searchsorted")
def _bin(outputs: list[Pair], self: Any, **_: Any) -> Pair | None:
    return outputs[0].made_by("step", self=self) if outputs[0].sources == [self] else None


_LOGIC: dict[str, Callable[[Pair, Pair], Pair]] = {
    "and": lambda a, b: a * b,
    "or": lambda a, b: a + b - a * b,
    "xor": lambda a, b: a + b - a * b * 2,
}


@_rewrites(*(f"{kind}_{name}" for kind in ("logical", "bitwise") for name in _LOGIC))
def _logic(outputs: list[Pair], name: str | None = None, **_: Any) -> Pair | None:
    if [source.is_boolean for source in outputs[0].sources] != [True, True]:
        return None
    return _LOGIC[name or outputs[0].name.partition("_")[2]](
        *map(maxima.number, outputs[0].sources)
    )


# Arithmetic


@_rewrites("add")
def _add(outputs: list[Pair], self: Any, other: Any, alpha: float) -> Pair | None:
    if not outputs[0].is_boolean:
        return None
    return _logic(outputs, "or") or outputs[0].made_by("step", self=outputs[0].sources[0])


@_rewrites("sub")
def _straight_through(outputs: list[Pair], self: Any, other: Any, alpha: float) -> Tensor | None:
    """a − a.detach() is zero: it is there to give another value a gradient."""
    detached = isinstance(other, Pair) and other.name == "detach" and other.args["self"] is self
    return outputs[0].x if detached and alpha == 1 else None


@_rewrites("addmm", "addmv", "baddbmm")
def _affine(outputs: list[Pair], self: Any, beta: float, alpha: float, **rest: Any) -> Pair:
    name = {"addmm": "mm", "addmv": "mv", "baddbmm": "bmm"}[outputs[0].name]
    left, right = rest.values()
    if name == "mv":
        return _matrix_product(left, right) * alpha + self * beta
    op = getattr(aten, name).default
    if alpha == 1 and not isinstance(self, Pair):  # a constant bias changes no difference
        return Pair(*outputs[0].ends, name, {"self": left, "mat2": right}, op)
    return apply(op, left, right) * alpha + self * beta


@_rewrites("mv", "dot")
def _with_vector(outputs: list[Pair], **factors: Any) -> Pair:
    return _matrix_product(*factors.values()).reshape(*outputs[0].shape)


def _matrix_product(left: Any, vector: Any) -> Any:
    size = vector.shape[0]
    return apply(aten.mm.default, left.reshape(-1, size), vector.reshape(size, 1)).reshape(-1)


@_rewrites("addcmul")
def _addcmul(outputs: list[Pair], self: Any, tensor1: Any, tensor2: Any, value: float) -> Pair:
    return self + tensor1 * tensor2 * value


@_rewrites("lerp")
def _lerp(outputs: list[Pair], self: Any, end: Any, weight: Any) -> Pair:
    return self + (end - self) * weight


@_rewrites("logaddexp")
def _logaddexp(outputs: list[Pair], self: Any, other: Any) -> Pair:
    return other + apply(aten.softplus.default, self - other, 1, 40)


@_rewrites("glu")
def _glu(outputs: list[Pair], self: Pair, dim: int) -> Pair:
    half = self.shape[dim] // 2
    gate = apply(aten.sigmoid.default, apply(aten.slice.Tensor, self, dim, half))
    return apply(aten.slice.Tensor, self, dim, 0, half) * gate


@_rewrites("prod")
def _product(outputs: list[Pair], self: Pair, dim: int | None = None, **_: Any) -> Pair:
    """Neighbours in pairs, then those products in pairs, and so on."""
    rest = maxima.along_last(self, dim)
    while (size := rest.shape[-1]) > 1:
        even, odd = (apply(aten.slice.Tensor, rest, -1, at, size - size % 2, 2) for at in (0, 1))
        last = apply(aten.slice.Tensor, rest, -1, size - size % 2)
        rest = apply(aten.cat.default, [even * odd, last], -1)
    return rest.reshape(*outputs[0].shape)
