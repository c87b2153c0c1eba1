"""The Rescale rule: for each operation, multipliers m with Σ m · Δoperand = Δresult.

Δ is a value at the input less that at the baseline, and mean(a) is the mean of the two.

    linear operations      the gradient
    function of one entry  Δy/Δx, or the gradient halfway where Δy is mostly rounding error
    products, attention    Δ(ab) = Δa · mean(b) + Δb · mean(a)
    a / b                  the product of a and 1/b
    normalisation          y = a/s by the product rule on a = y · s, which suits an s near 0
    softmax, logsumexp     Δlogsumexp is the mean of Δx, weighted by Δp/Δlog p
    max, min, pooling      a contest between the winners at the input and at the baseline
    argmax, comparisons    a step in the difference that was compared
    masks such as −∞       the change that a masked entry makes goes to what masked it
"""

import torch
from torch import Tensor

import bench

from . import linear, masks, scans, softmax
from .elementwise import slopes
from .linear import Flow
from .pairs import Pair, history, middle, refusal


def multipliers(start: Pair, end: Pair) -> Tensor:
    """The multiplier of each entry of `start` on its row's entry of `end`."""
    found = {end: torch.ones_like(end.x, dtype=end.dtype)}
    for pair in reversed(history(end)):
        if pair is not start and pair in found:
            gather(found, back(pair, found.pop(pair)))
    return found[start] if start in found else torch.zeros_like(start.x)


def gather(found: dict[Pair, Tensor], flow: Flow) -> None:
    """Add each multiplier to those that its operand has from other uses."""
    for source, multiplier in flow:
        if multiplier.shape != source.shape:
            multiplier = multiplier.sum_to_size(source.shape)
        multiplier = multiplier.to(source.dtype)
        found[source] = found[source] + multiplier if source in found else multiplier


def scaled(multiplier: Tensor, slope: Tensor | float) -> Tensor:
    return multiplier if not isinstance(slope, Tensor) and slope == 1 else multiplier * slope


def back(pair: Pair, multiplier: Tensor) -> Flow:
    """The multipliers of the operands of `pair`, given its own."""
    if linear.is_reshape(pair):
        return [(source, multiplier.reshape(source.shape)) for source in pair.sources]
    if linear.is_product(pair):
        return [
            (factor, linear.product_back(pair, key, multiplier, middle(other)))
            for key, factor, other in linear.factors(pair)
        ]
    if linear.is_move(pair) or pair.name == "as_strided":
        return linear.move_back(pair, multiplier)
    if (found := slopes(pair)) is not None:
        flow = [(source, scaled(multiplier, slope)) for source, slope in found]
        return masks.mended(pair, multiplier, flow) if pair.masked else flow
    if pair.name in softmax.NAMES:
        return softmax.back(pair, multiplier)
    if pair.name == "scan":
        return scans.back(pair, multiplier)
    if pair.name == "unmask":
        return masks.unmask_back(pair, multiplier)
    if not pair.sources or not multiplier.any():
        return []
    if pair.name in linear.MOVES and "reduce" not in pair.args:
        return linear.pick_back(pair, multiplier)
    if pair.name == "detach":
        raise bench.Skip("has no rule for a path to the output that detach() cuts; remove the call")
    raise refusal(pair.name.strip("_"))
