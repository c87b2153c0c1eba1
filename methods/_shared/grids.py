"""The grid on which a model's feature maps or tokens lie on its input."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

import bench
from bench.shapley import setups

from .autograd import leaf
from .origins import LOST, Origin, Origins, changes_along, largest

T = TypeVar("T")

_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


class Unclear(Exception):
    """A tensor's shape does not show which axis holds the rows. With fewer rows it may."""


def in_batches(problem: bench.Problem, explain: Callable[[bench.Problem], T]) -> Iterator[T]:
    """`explain` on consecutive parts, each halved for as long as it raises `Unclear`."""
    for part in problem.chunks():
        try:
            yield explain(part)
        except Unclear:
            half = len(part.inputs) // 2
            if not half:
                raise bench.Skip("needs the model to run the same layers on every pass") from None
            yield from in_batches(part.take(slice(half)), explain)
            yield from in_batches(part.take(slice(half, None)), explain)


@dataclass(frozen=True)
class Grid:
    """How the positions of a tensor lie on the input.

    shape: the tensor's, for one row.
    spatial: its axes that hold positions. The others hold rows and channels.
    cells: in the grid's shape, the number of each cell's position. Class tokens and the like are
        no cell.
    covers: for each axis of the input that the grid lies along, the part that the model reads.
    """

    shape: torch.Size
    spatial: tuple[int, ...]
    cells: Tensor
    covers: dict[int, range]

    @property
    def nbytes(self) -> int:
        return self.cells.nbytes

    @property
    def channel_axes(self) -> int:
        return sum(size > 1 for axis, size in enumerate(self.shape) if axis not in self.spatial)

    def maps(self, tensor: Tensor, rows: int) -> Tensor:
        """Such a tensor as (rows, channels, *grid). Use it within `in_batches`."""
        others = [axis for axis in range(len(self.shape)) if axis not in self.spatial]
        grown = [axis for axis in others if tensor.shape[axis : axis + 1] != (self.shape[axis],)]
        expected = [rows * size if axis in grown else size for axis, size in enumerate(self.shape)]
        if list(tensor.shape) != expected or [self.shape[a] for a in grown] != [1] * (rows > 1):
            raise Unclear
        others.sort(key=lambda axis: axis not in grown)  # the rows first
        positions = math.prod(self.shape[axis] for axis in self.spatial)
        flat = tensor.permute(*others, *self.spatial).reshape(rows, -1, positions)
        return flat.index_select(2, self.cells.flatten()).unflatten(2, self.cells.shape)

    def enlarged(self, values: Tensor, inputs: Tensor, *, smooth: bool) -> Tensor:
        """(rows, *grid) at the inputs' size, with axes of size 1 where the grid has none."""
        mode = _LINEAR[self.cells.ndim] if smooth else "nearest"
        sizes = [len(part) for part in self.covers.values()]
        maps = functional.interpolate(values.to(inputs)[:, None], sizes, mode=mode)
        margins = [
            margin
            for axis, part in reversed(self.covers.items())
            for margin in (part.start, inputs.shape[axis] - part.stop)
        ]
        shape = [size if axis in self.covers else 1 for axis, size in enumerate(inputs.shape)]
        return (functional.pad(maps, margins) if any(margins) else maps).view(-1, *shape[1:])

    def shared_out(self, values: Tensor, inputs: Tensor) -> Tensor:
        """(rows, *grid) in the inputs' shape: a cell's value is shared by the numbers in it."""
        maps = self.enlarged(values, inputs, smooth=False)
        numbers = math.prod(map(len, self.covers.values())) * inputs.numel() / maps.numel()
        return (maps * (self.cells.numel() / numbers)).expand_as(inputs)


Found = Grid | Literal["nowhere", "unknown"]
"""A tensor lies "nowhere" if it has no positions, as after global pooling."""


class Grids:
    """Finds the grids of some tensors of a pass, from one more pass on one row.

    An explainer keeps them, so its later calls need no such pass.

    name: says which tensors these are.
    tensors: runs a part's model on the given inputs, and returns those tensors.
    """

    def __init__(self, name: str, tensors: Callable[[bench.Problem, Tensor], list[Tensor]]) -> None:
        self._name, self._tensors = name, tensors
        self._origins: list[Origin] = []

    def of(self, part: bench.Problem, tensors: Sequence[Tensor], number: int) -> Found:
        """The grid of `tensors[number]`, of a pass on `part`. Use it within `in_batches`."""

        def find() -> Found:
            if len(self._origins) != len(tensors):
                self._follow(part.take(slice(1)))
            if len(self._origins) != len(tensors):
                raise Unclear
            return _grid(self._origins[number])

        size = tensors[number].numel() // len(part.inputs)
        key = self._name, part.inputs.shape[1:], len(tensors), number, size
        return setups.kept(key, find)

    def _follow(self, first: bench.Problem) -> None:
        row = leaf(first.inputs).clone()
        with Origins(row) as origins:
            self._origins = [origins.of(tensor) for tensor in self._tensors(first, row)]


def _grid(origin: Origin) -> Found:
    if origin is LOST:
        return "unknown"
    changes = [changes_along(along) for along in origin.coordinates]
    axes = [axis for axis, lines in enumerate(changes) if lines]
    if not axes:
        return "nowhere"
    shape, spatial = origin.coordinates[0].shape, sorted(set().union(*changes))
    others = [axis for axis in range(len(shape)) if axis not in spatial]
    places = [origin.coordinates[axis] for axis in axes]
    flat = torch.stack([(largest(at, others) if others else at).flatten() for at in places])
    (positions,) = (flat > 0).all(0).nonzero(as_tuple=True)
    lines, steps = zip(*(at.unique(return_inverse=True) for at in flat[:, positions]), strict=True)
    sizes = [len(line) for line in lines]
    if len(axes) > len(_LINEAR) or math.prod(sizes) != len(positions):
        return "unknown"
    cells = positions.new_full(sizes, -1).index_put_(steps, positions)
    if (cells < 0).any():
        return "unknown"
    ends = origin.seen.round().long().tolist()
    covers = {axis: range(ends[axis][0] - 1, ends[axis][1]) for axis in axes}
    return Grid(shape, tuple(spatial), cells, covers)
