"""The RevealCancel rule (Shrikumar et al. 2017, section 3.5.3).

A difference Δ = Δ⁺ + Δ⁻ is held as Δ and its spread Δ⁺ − Δ⁻, and each has a multiplier. A linear
operation then acts on Δ as usual, and on the spread through the absolute values of its weights.
An operation with no such form starts afresh, as an input does: its spread is |Δ|.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import linear, rescale
from .elementwise import ACTIVATIONS, evaluate, secant, slopes
from .linear import Flow
from .pairs import Pair, history

# From the multipliers of a result's Δ and spread, to those of its operands.
Back = Callable[[Tensor, Tensor | None], tuple[Flow, Flow]]
Spreads = dict[Pair, Tensor]


def multipliers(start: Pair, end: Pair) -> Tensor:
    """The multiplier of each entry of `start` on its row's entry of `end`."""
    spreads: Spreads = {}
    backs: dict[Pair, Back] = {}
    for pair in history(end):
        spreads[pair], backs[pair] = _forward(pair, spreads)
    on_delta: dict[Pair, Tensor] = {end: torch.ones_like(end.x, dtype=end.dtype)}
    on_spread: dict[Pair, Tensor] = {}
    for pair, back in reversed(backs.items()):
        if pair is not start and pair in on_delta:
            flows = back(on_delta.pop(pair), on_spread.pop(pair, None))
            rescale.gather(on_delta, flows[0])
            rescale.gather(on_spread, flows[1])
    return _merged(start, on_delta.get(start, torch.zeros_like(start.x)), on_spread.get(start))


def _merged(pair: Pair, m: Tensor, n: Tensor | None) -> Tensor:
    """One multiplier for both, where the spread is |Δ|."""
    return m if n is None else torch.addcmul(m, n, pair.delta.sign_())


def _forward(pair: Pair, spreads: Spreads) -> tuple[Tensor, Back]:
    real = all(part.is_real for part in (pair, *linear.data(pair)))
    if real and not pair.masked:
        alone = len(pair.sources) == 1
        if linear.is_reshape(pair) or linear.is_move(pair):
            return _move(pair, spreads)
        if alone and linear.is_product(pair):
            return _layer(pair)
        if alone and pair.name in ACTIVATIONS:
            return _activation(pair, spreads)
        divides = pair.name == "div" and not isinstance(pair.args["other"], Pair)
        scales = alone and (pair.name == "mul" or (divides and not pair.args.get("rounding_mode")))
        if scales or pair.name in ("add", "sub", "rsub", "neg", "where"):
            return _weighted_sum(pair, spreads)
    return pair.delta.abs_(), lambda m, n: (rescale.back(pair, _merged(pair, m, n)), [])


def _move(pair: Pair, spreads: Spreads) -> tuple[Tensor, Back]:
    if linear.is_reshape(pair):
        spread = spreads[pair.sources[0]].reshape(pair.shape).to(pair.dtype)
    else:
        spread = linear.move(pair, spreads)
    return spread, lambda m, n: (rescale.back(pair, m), [] if n is None else rescale.back(pair, n))


def _weighted_sum(pair: Pair, spreads: Spreads) -> tuple[Tensor, Back]:
    terms = slopes(pair) or []
    spread = torch.zeros_like(pair.x)
    for source, slope in terms:
        spread += rescale.scaled(spreads[source], abs(slope))

    def back(m: Tensor, n: Tensor | None) -> tuple[Flow, Flow]:
        return (
            [(source, rescale.scaled(m, slope)) for source, slope in terms],
            [(source, rescale.scaled(n, abs(slope))) for source, slope in terms if n is not None],
        )

    return spread, back


def _layer(pair: Pair) -> tuple[Tensor, Back]:
    """A dense or convolutional layer sorts its terms w·Δx by their sign."""
    ((key, source, weights),) = linear.factors(pair)
    sizes, delta = weights.abs(), source.delta

    def back(m: Tensor, n: Tensor | None) -> tuple[Flow, Flow]:
        on_size = None if n is None else linear.product_back(pair, key, n, sizes)
        return [(source, _merged(source, linear.product_back(pair, key, m, weights), on_size))], []

    return linear.product(pair, key, delta.abs_(), sizes), back


def _activation(pair: Pair, spreads: Spreads) -> tuple[Tensor, Back]:
    """Each part's slope is the mean of those that it has before and after the other is added."""
    (source,) = pair.sources
    delta, spread = source.delta.nan_to_num_(0, 0, 0), spreads[source].nan_to_num(0, 0, 0)
    rise, fall = (delta + spread).div_(2), (delta - spread).div_(2)
    high, low = source.base + rise, source.base + fall
    at_high, at_low = evaluate(pair, high), evaluate(pair, low)
    up = secant(pair, high, source.base, at_high, pair.base)
    up = up.add_(secant(pair, source.x, low, pair.x, at_low)).div_(2)
    down = secant(pair, low, source.base, at_low, pair.base)
    down = down.add_(secant(pair, source.x, high, pair.x, at_high)).div_(2)

    def back(m: Tensor, n: Tensor | None) -> tuple[Flow, Flow]:
        on_rise, on_fall = m * up, m * down
        if n is not None:
            on_rise.addcmul_(n, up.abs())
            on_fall.addcmul_(n, down.abs(), value=-1)
        return [(source, (on_rise + on_fall).div_(2))], [(source, on_rise.sub_(on_fall).div_(2))]

    return (up.abs().mul_(rise)).sub_(down.abs().mul_(fall)), back
