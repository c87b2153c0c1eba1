"""Deep Taylor decomposition's rules for a dense or convolutional layer (Montavon et al. 2017)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import bench
from bench.core.torch_names import with_weight

from .._shared.autograd import leaf, transposed
from .private_names import EpsilonRule


@dataclass(frozen=True)
class Domain:
    """Where the inputs lie: whether any is negative, and their bounds if those are known."""

    signed: bool
    bounds: tuple[float, float] | None


class TaylorRule(EpsilonRule):
    """Shares relevance among the positive terms w·x, or by an input rule in a first layer.

    domain: set on the layers that read the input.
    negative: marks rows whose output is below zero, which the last layer's negative terms explain.
    signs: −1 for each channel that the batch normalisation after it turns round.
    """

    domain: Domain | None = None
    negative: Tensor | None = None
    signs: Tensor | None = None

    def forward_hook(self, module: Any, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        return _Redirect.apply(inputs[0], outputs.detach, partial(self.share, module))

    def share(self, layer: Any, rows: Tensor, relevance: Tensor) -> Tensor:
        weight = layer.weight.detach()
        if self.signs is not None:
            if len(self.signs) != len(weight) or rows.ndim != weight.ndim:
                raise bench.Skip("has no rule for batch_norm that turns a sign round")
            weight = weight * _along_first(self.signs, weight)
        if self.domain is None:
            return self._by_terms(layer, weight, rows, rows, relevance)
        if self.domain.bounds is not None:  # the zᴮ rule
            low, high = self.domain.bounds
            if rows.min() < low or rows.max() > high:
                raise bench.Skip(
                    "set low and high to hold what its first layer is given: "
                    f"values from {rows.min():.4g} to {rows.max():.4g}"
                )
            return self._by_terms(layer, weight, rows - low, rows - high, relevance)
        # A model may also centre its inputs itself.
        signed = _along_first((rows < 0).flatten(1).any(1) | self.domain.signed, rows)
        by_squares = _shared(layer, [(torch.ones_like(rows), weight.square())], relevance)
        if signed.all():
            return by_squares
        return by_squares.where(signed, self._by_terms(layer, weight, rows, rows, relevance))

    def _by_terms(
        self, layer: Any, weight: Tensor, above: Tensor, below: Tensor, relevance: Tensor
    ) -> Tensor:
        """In proportion to above⁺ · w⁺ + below⁻ · w⁻."""
        if self.negative is not None and self.negative.any():
            if len(above) != len(self.negative):
                raise bench.Skip("cannot tell which rows of its last layer gave a negative output")
            turned = _along_first(self.negative, above)
            above, below = above.where(~turned, -below), below.where(~turned, -above)
        if below.min() >= 0:
            return _shared(layer, [(above, weight.relu())], relevance)
        terms = [(above.relu(), weight.relu()), (below.clamp(max=0), weight.clamp(max=0))]
        return _shared(layer, terms, relevance)


def _along_first(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (like.ndim - 1))


def _shared(layer: Any, terms: list[tuple[Tensor, Tensor]], relevance: Tensor) -> Tensor:
    """Each unit's relevance, shared in proportion to the sum of `terms`: values times weights."""
    values = [leaf(value) for value, _ in terms]
    with torch.enable_grad():
        parts = [with_weight(layer, v, w) for v, (_, w) in zip(values, terms, strict=True)]
        total = sum(parts[1:], parts[0])
    slopes = transposed(total, values, (relevance / total.detach()).nan_to_num_(0, 0, 0))
    shares = [slope * value.detach() for slope, value in zip(slopes, values, strict=True)]
    return sum(shares[1:], shares[0])


class _Redirect(torch.autograd.Function):
    """A layer's true output, with `share` in place of its gradient."""

    @staticmethod
    def forward(context: Any, rows: Tensor, output: Callable[[], Tensor], share: Any) -> Tensor:
        context.save_for_backward(rows)
        context.share = share
        return output()

    @staticmethod
    def backward(context: Any, *relevance: Tensor) -> tuple[Tensor, None, None]:
        return context.share(*context.saved_tensors, *relevance), None, None
