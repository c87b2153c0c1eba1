"""Small uses of autograd that several methods share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

WITH_GRADIENT = 2.1
"""What a forward and a backward pass cost, in forward passes."""


def leaf(rows: Tensor) -> Tensor:
    """The same values, as a tensor of their own to take gradients at."""
    return rows.detach().requires_grad_()


def transposed(result: Tensor, sources: list[Tensor], vector: Tensor) -> tuple[Tensor, ...]:
    """The product of `vector` with the Jacobian of `result`, for each of `sources`."""
    # Through a scalar: given `grad_outputs`, autograd spends a second on importing SymPy.
    with torch.enable_grad():
        return torch.autograd.grad(_Seed.apply(result, vector), sources)


class _Seed(torch.autograd.Function):
    """A scalar whose gradient with respect to `result` is `vector`."""

    @staticmethod
    def forward(context: Any, result: Tensor, vector: Tensor) -> Tensor:
        context.vector = vector
        return result.new_zeros(())

    @staticmethod
    def backward(context: Any, *_: Any) -> tuple[Tensor, None]:
        return context.vector, None


def gradients(option: str | None = None) -> Callable[..., float]:
    """A method's `passes`, where a row takes one gradient, or as many as `option` says."""
    return lambda _, __, **options: WITH_GRADIENT * (options[option] if option else 1)
