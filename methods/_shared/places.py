"""Where a model's feature maps and tokens lie on its input, an image or a text."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import Tensor
from torch.nn import functional

import bench

T = TypeVar("T")

MAX_CHANNELS = 4
MAX_EXTRA_TOKENS = 8  # before a vision transformer's patches: class, distillation, registers


class _SquareBatch(Exception):
    """There are as many rows as tokens, so a shape does not show which come first."""


def image_size(problem: bench.Problem) -> tuple[int, int]:
    """Height and width. Skips what is not an image."""
    if problem.inputs.ndim != 4:
        raise bench.Skip("needs images, of shape (rows, channels, height, width)")
    _, first, second, third = problem.inputs.shape
    return (first, second) if channels_last(problem) else (second, third)


def channels_last(problem: bench.Problem) -> bool:
    """Whether the inputs are images of shape (rows, height, width, channels)."""
    shape = problem.inputs.shape
    return len(shape) == 4 and shape[3] <= MAX_CHANNELS < shape[1]


def on_channels(problem: bench.Problem, maps: Tensor) -> Tensor:
    """(..., height, width), with an axis of size 1 where the inputs have their channels."""
    return maps.unsqueeze(-1 if channels_last(problem) else -3)


def on_pixels(problem: bench.Problem, maps: Tensor) -> Tensor:
    """(rows, height, width) in the inputs' shape. A pixel's channels share its value."""
    return _shared(on_channels(problem, maps), problem)


def _shared(values: Tensor, problem: bench.Problem) -> Tensor:
    sharers = problem.inputs.numel() // values.numel()
    return (values.to(problem.inputs) / sharers).expand_as(problem.inputs)


def token_grid(tokens: int, image: tuple[int, int]) -> tuple[int, int] | None:
    """The patches that a vision transformer's last tokens stand for: 197 tokens are 14 × 14."""
    for patch in range(1, min(image) + 1):
        height, width = image[0] // patch, image[1] // patch
        if height * width <= tokens:
            fits = height * width > 1 and tokens - height * width <= MAX_EXTRA_TOKENS
            return (height, width) if fits else None
    return None


def on_grid(values: Tensor, grid: tuple[int, int]) -> Tensor:
    """(..., tokens) -> (..., *grid), without the tokens that are not patches."""
    return values[..., -grid[0] * grid[1] :].unflatten(-1, grid)


def on_inputs(problem: bench.Problem, values: Tensor) -> Tensor | None:
    """(rows, tokens), each shared by the numbers that it stands for. None if that is not known."""
    inputs, tokens = problem.inputs, values.shape[1]
    if problem.kind == "text" and tokens < inputs.shape[1]:
        # A pass leaves out the padding that all its rows have.
        values = functional.pad(values, (0, inputs.shape[1] - tokens))
    if inputs.ndim == 3 and inputs.shape[1] == values.shape[1]:
        return _shared(values[..., None], problem)
    if inputs.ndim != 4 or (grid := token_grid(tokens, image_size(problem))) is None:
        return None
    maps = functional.interpolate(on_grid(values, grid)[:, None], image_size(problem))[:, 0]
    return on_pixels(problem, maps * (grid[0] * grid[1] / maps[0].numel()))


def rows_axis(states: Tensor, rows: int) -> int | None:
    """0 for states of shape (rows, tokens, width), 1 for (tokens, rows, width), or else None.

    Use it within `in_batches`.
    """
    if states.ndim != 3 or rows not in states.shape[:2]:
        return None
    if states.shape[0] == states.shape[1] > 1:
        raise _SquareBatch
    return states.shape.index(rows)


def in_batches(problem: bench.Problem, explain: Callable[[bench.Problem], T]) -> Iterator[T]:
    """`explain` on consecutive parts, none of which has as many rows as the model has tokens."""
    for part in problem.chunks():
        try:
            yield explain(part)
        except _SquareBatch:
            half = len(part.inputs) // 2
            yield from in_batches(part.take(slice(half)), explain)
            yield from in_batches(part.take(slice(half, None)), explain)
