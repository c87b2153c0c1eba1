"""Which axes of the inputs hold an image's pixels and channels, or a text's tokens."""

from torch import Tensor
from torch.nn import functional

import bench

MAX_CHANNELS = 4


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


def on_tokens(problem: bench.Problem, values: Tensor) -> Tensor | None:
    """A text's (rows, tokens) in the inputs' shape. None if the model has added tokens."""
    # A pass leaves out the padding that all its rows have.
    padding = problem.inputs.shape[1] - values.shape[1]
    if problem.inputs.ndim != 3 or padding < 0:
        return None
    return _shared(functional.pad(values, (0, padding))[..., None], problem)
