"""Following, through one pass of a model, where in the input each number of a tensor comes from.

Every number of the input starts with its coordinates. An operation that moves numbers moves their
coordinates, one that mixes along an axis keeps the largest, and a convolution spreads their range
over its output. Attention keeps its queries'. After any other operation the origin is lost.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bench.core.torch_names import DispatchMode, viewed

from .watching import Call

_RESHAPES = frozenset({"reshape_alias", "squeeze", "unsafe_view", "unsqueeze", "view"})
_JOINS = frozenset({"cat", "stack"})
_MOVES = _JOINS | frozenset(
    {"channel_shuffle", "constant_pad_nd", "expand", "flip", "gather", "im2col", "index"}
    | {"index_select", "permute", "pixel_shuffle", "pixel_unshuffle", "repeat", "roll", "select"}
    | {"slice", "split", "split_with_sizes", "t", "transpose", "unbind", "unfold", "unsafe_split"}
    | {f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)}
)
# These leave each number in its place, though torch does not call them all pointwise.
_STAYS = frozenset(
    {"alias", "clone", "detach", "elu", "gelu", "hardsigmoid", "hardswish", "hardtanh"}
    | {"leaky_relu", "log_sigmoid_forward", "log_softmax", "masked_fill", "mish", "prelu_kernel"}
    | {"rrelu_with_noise", "safe_softmax", "silu", "softmax", "softplus", "threshold", "to_copy"}
)
_PRODUCTS = frozenset({"addmm", "baddbmm", "bmm", "mm"})
_REDUCTIONS = frozenset({"amax", "amin", "max", "mean", "min", "sum"})


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a tensor's numbers come from.

    coordinates: for each axis of the input, a tensor of this tensor's shape. They count from 1, and
        0 is for a number that has no place along that axis, such as a class token's.
    window: (axes, 2), the first and last coordinates that were there to be mixed, as after a crop.
        None before any mixing.
    """

    coordinates: tuple[Tensor, ...]
    window: Tensor | None = None

    @cached_property
    def ranges(self) -> Tensor:
        """(axes, 2): the least and the greatest coordinate."""
        return torch.stack([_range(_compact(along)) for along in self.coordinates])

    @property
    def seen(self) -> Tensor:
        return self.ranges if self.window is None else self.window

    @property
    def spread(self) -> float:
        """0 where all numbers have the same place, or none."""
        return float(self.ranges.diff().sum())

    def expanded(self, shape: Sequence[int]) -> "Origin":
        if self is LOST or self.coordinates[0].shape == shape:
            return self
        return Origin(tuple(along.expand(shape) for along in self.coordinates), self.window)


LOST = Origin(())
"""Of a tensor that depends on the input, or on chance, in a way that was not followed."""


class Origins(DispatchMode):
    """Within `with`, follows whatever is computed from `row`, of shape (1, ...)."""

    def __init__(self, row: Tensor) -> None:
        super().__init__()
        lines = (torch.arange(1, size + 1, device=row.device).float() for size in row.shape)
        start = Origin(torch.meshgrid(*lines, indexing="ij"))
        self._known: Any = WeakIdKeyDictionary({row: start})

    def of(self, tensor: Tensor) -> Origin:
        found: Origin = self._known.get(tensor, LOST)
        return found

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(op, tuple(args), kwargs or {})
        result, name = call(), call.name
        given = [self._known[tensor] for tensor in call.tensors() if tensor in self._known]
        if name.endswith("_like") or name.startswith("new_"):  # these read only a shape
            given = []
        if not given and torch.Tag.nondeterministic_seeded not in op.tags:
            return result
        made = result if isinstance(result, tuple | list) else [result]
        made = [tensor for tensor in made if isinstance(tensor, Tensor)]
        found = []
        if made and made[0].numel() and any(origin is not LOST for origin in given):
            if name in _MOVES and not call.in_place:
                found = self._moved(call, given)
            else:
                found = [self._computed(call, given, made[0].shape)]
        self._known.update(dict.fromkeys(made, LOST) | dict(zip(made, found, strict=False)))
        if name == "copy":
            self._written(result)
        return result

    def _moved(self, call: Call, given: list[Origin]) -> list[Origin]:
        """The same call on the coordinates. Whatever is joined or padded on has no place."""
        if call.name not in _JOINS and (len(given) > 1 or call.args[0] not in self._known):
            return []  # the positions depend on the input, or on chance
        if call.name == "constant_pad_nd":
            call = call.with_argument(2, "value", 0)
        followed = [origin for origin in given if origin is not LOST]

        def along(axis: int) -> Sequence[Tensor]:
            def coordinates(tensor: Tensor) -> Tensor:
                if (origin := self.of(tensor)) is not LOST:
                    return origin.coordinates[axis]
                if call.name in _JOINS:
                    return tensor.new_zeros((), dtype=torch.float32).expand(tensor.shape)
                return tensor

            moved = call.with_tensors(coordinates)()
            return [moved] if isinstance(moved, Tensor) else list(moved)

        window = None
        if windows := [origin.window for origin in followed if origin.window is not None]:
            firsts, lasts = torch.stack(windows).unbind(2)
            window = torch.stack([firsts.amin(0), lasts.amax(0)], 1)
        parts = zip(*map(along, range(len(followed[0].coordinates))), strict=True)
        return [Origin(part, window) if part[0].numel() else LOST for part in parts]

    def _computed(self, call: Call, given: list[Origin], shape: torch.Size) -> Origin:
        name = call.name
        if name in _PRODUCTS:
            factors = zip(call.tensors()[-2:], (-1, -2), strict=True)
            mixed = [_mixed(self.of(t), [axis]) for t, axis in factors if t in self._known]
            # The left factor comes first, as it holds attention's queries.
            placed = [origin for origin in mixed if origin is not LOST and origin.spread]
            return _widest(placed[:1] or mixed or given).expanded(shape)
        if torch.Tag.pointwise in getattr(call.function, "tags", ()):
            return _widest(given).expanded(shape)
        source = call.args[1] if name == "copy" else call.tensors()[0]
        origin = self.of(source)
        if name.startswith("scaled_dot_product"):
            if source not in self._known:  # learnt queries
                origin = next(origin for origin in given if origin is not LOST)
                return _mixed(origin, [-2, -1]).expanded(shape)
            return _mixed(origin, [-1]).expanded(shape)
        if origin is LOST:
            return LOST
        if name in _RESHAPES:
            return _reshaped(origin, shape)
        if name == "copy" or ((name in _STAYS or "_norm" in name) and source.shape == shape):
            return origin.expanded(shape)
        if name in _REDUCTIONS:
            axes = call.argument(1, "dim") or []
            axes = [axes] if isinstance(axes, int) else axes
            return _reshaped(_mixed(origin, axes), shape) if axes else LOST
        if name == "glu":
            return _mixed(origin, [call.argument(1, "dim", -1)]).expanded(shape)
        if name == "col2im":  # it sums the patches where they overlap
            fold = [call.with_argument(0, "self", along) for along in origin.coordinates]
            count = call.with_argument(0, "self", torch.ones_like(origin.coordinates[0]))()
            return Origin(tuple(each() / count.clamp(min=1) for each in fold), origin.window)
        if name in ("convolution", "deform_conv2d"):
            return _resampled(_mixed(origin, [1]), shape)
        if ("pool" in name or name.startswith("upsample")) and source.ndim == len(shape):
            return _resampled(origin, shape)
        if len(given) == 1 and not origin.spread:  # it had no place to lose
            zero = origin.coordinates[0].new_zeros(()).expand(shape)
            return Origin((zero,) * len(origin.coordinates), origin.window)
        return LOST

    def _written(self, part: Tensor) -> None:
        """After a write to a part of a tensor, as circular padding makes."""
        whole, new = viewed(part), self.of(part)
        if whole is None:
            return
        old = self._known.get(whole)
        if LOST in (old, new):
            self._known[whole] = LOST
            return
        count, size = len(new.coordinates), whole.untyped_storage().nbytes() // whole.itemsize
        memories = new.coordinates[0].new_zeros(count * size).split(size)

        def lying_as(tensor: Tensor) -> tuple[Tensor, ...]:
            shape, strides, start = tensor.shape, tensor.stride(), tensor.storage_offset()
            return tuple(m.as_strided(shape, strides, m.storage_offset() + start) for m in memories)

        for tensor, origin in ((whole, old), (part, new)):
            if origin is not None:
                for place, along in zip(lying_as(tensor), origin.coordinates, strict=True):
                    place.copy_(along)
        self._known[whole] = Origin(lying_as(whole), new.window)


def changes_along(coordinates: Tensor) -> dict[int, Tensor]:
    """The axes along which the coordinates change, each with the largest at every position."""
    compact, found = _compact(coordinates), {}
    for axis, size in enumerate(compact.shape):
        if size > 1:
            line = compact.movedim(axis, 0).reshape(size, -1).amax(1)
            if _range(line).diff() > 0:
                found[axis] = line
    return found


def largest(coordinates: Tensor, axes: Sequence[int]) -> Tensor:
    """The largest coordinates along `axes`, which keep a size of 1."""
    shape = list(coordinates.shape)
    for axis in axes:
        shape[axis] = 1
    return _compact(coordinates).amax(list(axes), keepdim=True).expand(shape)


def _compact(coordinates: Tensor) -> Tensor:
    """Without the copies that `expand` stands for."""
    return coordinates[tuple(slice(None if step else 1) for step in coordinates.stride())]


def _range(coordinates: Tensor) -> Tensor:
    last = coordinates.max()
    return torch.stack([coordinates.where(coordinates > 0, last).min(), last])


def _widest(origins: list[Origin]) -> Origin:
    """The first that tells most places apart: a shortcut's, and not a gate's or a token mixer's."""
    if len(set(origins)) == 1:
        return origins[0]
    best = max(origins, key=lambda origin: -1 if origin is LOST else origin.spread)
    return LOST if LOST in origins and (best is LOST or not best.spread) else best


def _reshaped(origin: Origin, shape: torch.Size) -> Origin:
    return Origin(tuple(along.reshape(shape) for along in origin.coordinates), origin.window)


def _mixed(origin: Origin, axes: Sequence[int]) -> Origin:
    if origin is LOST:
        return LOST
    return Origin(tuple(_placed(largest(along, axes)) for along in origin.coordinates), origin.seen)


def _placed(coordinates: Tensor) -> Tensor:
    """What is the same everywhere is no place, and must not win over one that it is mixed with."""
    if _range(_compact(coordinates)).diff() > 0:
        return coordinates
    return coordinates.new_zeros(()).expand(coordinates.shape)


def _resampled(origin: Origin, shape: torch.Size) -> Origin:
    if origin.coordinates[0].shape[2:] == shape[2:]:
        return origin.expanded(shape)
    resampled = []
    for along in origin.coordinates:
        lines = changes_along(along)
        if len(lines) > 1:
            lines.pop(1, None)  # channels that were joined
        if len(lines) > 1:
            return LOST
        result = along.new_zeros(())
        for axis, line in lines.items():
            if len(line) != shape[axis]:
                line = _stretched(line[line > 0], shape[axis])
            result = _placed(line).view(-1, *[1] * (len(shape) - axis - 1))
        resampled.append(result.expand(shape))
    return Origin(tuple(resampled), origin.window)


def _stretched(line: Tensor, size: int) -> Tensor:
    """The middle shows the direction, as the ends may be padding."""
    first, last = _range(line).tolist()
    rising = torch.linspace(first, last, size, dtype=line.dtype, device=line.device)
    return rising.flip(0) if line[len(line) // 2] < line[len(line) // 2 - 1] else rising
