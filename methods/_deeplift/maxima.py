"""Maxima, minima and their positions, as a contest between two entries.

With i the winner at the input, j at the baseline and u = wᵢ − wⱼ, the maximum at both is
wⱼ + relu(u), which equals wᵢ + relu(−u), and its position is a step in u.
"""

import math
from typing import Any

from torch import Tensor

from .masks import unmasked
from .operations import aten
from .pairs import Pair, apply


def number(pair: Pair) -> Pair:
    """Decisions and indices as real numbers."""
    return Pair(pair.x.to(pair.dtype), pair.base.to(pair.dtype), "view", {"self": pair})


def along_last(pair: Pair, dims: int | list[int] | None) -> Pair:
    """The axes `dims` (all, if there are none) moved to the end and joined into one."""
    rank = len(pair.shape)
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    last = [axis % rank for axis in listed] if rank else []
    if last == [rank - 1]:
        return pair
    first = [axis for axis in range(rank) if axis not in last]
    moved = apply(aten.permute.default, pair, first + last)
    return moved.reshape(*moved.shape[: len(first)], math.prod(moved.shape[len(first) :]))


def reduction(outputs: list[Pair], self: Pair, dim: Any = None, **rest: Any) -> Any:
    """max, min, amax, amin, argmax, argmin, any and all."""
    name, shape = outputs[0].name, outputs[0].shape
    sign = -1 if "min" in name or name == "all" else 1
    if name in ("any", "all") and not self.is_boolean:
        self = apply(aten.ne.Scalar, self, 0)
    entries = along_last(self if self.is_real else number(self), dim)
    entries = entries if sign > 0 else entries * -1
    if name.startswith("arg") or len(outputs) == 2:
        i, j = (at.reshape(*entries.shape[:-1], 1) for at in (outputs[-1].x, outputs[-1].base))
    else:
        i, j = (end.max(-1, keepdim=True).indices for end in (entries.x, entries.base))
    entries = unmasked(entries)
    best, lead = _contest(entries, i, j)
    position = outputs[-1].made_by("step", self=lead.reshape(*shape))
    if name.startswith("arg"):
        return position
    # Where several tie at the baseline, the strongest at the input is the winner's rival. Taking
    # the first instead would make RevealCancel depend on their order.
    tied = entries.base == entries.base.gather(-1, j)
    if tied.count_nonzero() > j.numel():
        rivals = tied.scatter(-1, i, False)
        strongest = entries.x.masked_fill(~rivals, -math.inf).argmax(-1, keepdim=True)
        best, _ = _contest(entries, i, strongest.where(rivals.any(-1, keepdim=True), i))
    best = (best if sign > 0 else best * -1).reshape(*shape)
    return [best, position] if len(outputs) == 2 else best


def _pooling(outputs: list[Pair], self: Pair, **_: Any) -> Pair:
    axes = 3 if "3d" in outputs[0].name else 2
    entries = self.reshape(*self.shape[:-axes], -1)
    i, j = outputs[1].x.flatten(-axes), outputs[1].base.flatten(-axes)
    # A winner that also ties for the lead at the baseline has no rival.
    overtook = entries.base.gather(-1, i) != outputs[0].base.flatten(-axes)
    return _contest(entries, i, j.where(overtook, i))[0].reshape(*outputs[0].shape)


def _contest(entries: Pair, i: Tensor, j: Tensor) -> tuple[Pair, Pair]:
    """The larger of two entries along the last axis, and the lead of entry j over entry i."""
    winner, rival = (apply(aten.gather.default, entries, -1, at) for at in (i, j))
    # An entry is no rival to itself, although its positive and negative parts would be.
    lead = (rival - winner) * (i != j).to(entries.dtype)
    return winner + apply(aten.relu.default, lead), lead


def _larger(first: Any, second: Any, sign: int) -> Any:
    if isinstance(first, Pair) and isinstance(second, Pair):
        return first + apply(aten.relu.default, (number(second) - number(first)) * sign) * sign
    return apply((aten.maximum if sign > 0 else aten.minimum).default, first, second)


def _of_two(outputs: list[Pair], self: Any, other: Any) -> Pair:
    return _larger(self, other, 1 if outputs[0].name == "maximum" else -1)


def _clamp(outputs: list[Pair], self: Any, min: Any = None, max: Any = None) -> Any:
    if len(outputs[0].sources) == 1:
        return None
    floored = self if min is None else _larger(self, min, 1)
    return floored if max is None else _larger(floored, max, -1)


REWRITES: dict[str, Any] = {
    **dict.fromkeys(("max", "min", "amax", "amin", "argmax", "argmin", "any", "all"), reduction),
    **dict.fromkeys(("max_pool2d_with_indices", "max_pool3d_with_indices"), _pooling),
    **dict.fromkeys(("adaptive_max_pool2d", "adaptive_max_pool3d"), _pooling),
    **dict.fromkeys(("maximum", "minimum"), _of_two),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamp),
}
