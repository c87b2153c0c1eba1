"""The rule for softmax, log-softmax and logsumexp."""

import torch
from torch import Tensor

from . import masks
from .linear import Flow
from .pairs import MASK_SIZE, Pair

NAMES = ("_softmax", "_safe_softmax", "_log_softmax", "logsumexp")
# Stands for log 0, so that a mask of −∞ is the limit of finite ones.
_LEAST_LOG = -1e20
_LEAST_GAP = 1e-10  # below it, tanh is the identity in any precision


def back(pair: Pair, multiplier: Tensor) -> Flow:
    """With L = Δp/Δlog p, ΣΔp = 0 gives Δlogsumexp = Σ L·Δx / Σ L.

    Unlike exp(x) / Σ exp(x) taken term by term, this ignores a shift of all the logits and has no
    large terms that cancel.
    """
    source, dim = pair.args["self"], pair.args["dim"]
    (shares, logs), (other_shares, other_logs) = _shares(source.x, dim), _shares(source.base, dim)
    change_in_logs = logs.sub_(other_logs)
    # Δp = (p + p′) · tanh(Δlog p / 2), in which nothing cancels. torch's expm1 is far slower.
    gap = torch.abs(change_in_logs, out=other_logs).clamp_(min=_LEAST_GAP)
    slope = shares.add_(other_shares).mul_((gap / 2).tanh_()).div_(gap).nan_to_num_(0)
    total = slope.sum(dim, keepdim=True)
    if pair.name == "logsumexp":
        result = multiplier.reshape(total.shape) * (slope / total).nan_to_num_(0)
    else:
        on_logs = multiplier if pair.name == "_log_softmax" else multiplier * slope
        result = on_logs - slope.mul_((on_logs.sum(dim, keepdim=True) / total).nan_to_num_(0))
    # Where all the logits are masked, the mask has erased them, and they move nothing.
    largest = torch.maximum(source.x.amax(dim, True), source.base.amax(dim, True))
    result = result.masked_fill_(largest <= -masks.ERASING_SIZE, 0)
    if not source.masked:
        return [(source, result)]
    return _across_masks(pair, multiplier, result, change_in_logs)


def _shares(logits: Tensor, dim: int | list[int]) -> tuple[Tensor, Tensor]:
    """The softmax and its logarithm."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if isinstance(dim, int):
        return logits.softmax(dim), logits.log_softmax(dim).clamp_(min=_LEAST_LOG)
    logs = logits - logits.logsumexp(dim, True)
    return logs.exp(), logs.clamp_(min=_LEAST_LOG)


def _across_masks(pair: Pair, multiplier: Tensor, result: Tensor, change_in_logs: Tensor) -> Flow:
    """An entry that is masked at one end only gets credit for the probability that it moved."""
    source, dim = pair.args["self"], pair.args["dim"]
    moving = masks.jumps(source)
    count = moving.sum(dim, keepdim=True)
    hidden = torch.minimum(source.x, source.base) <= -MASK_SIZE
    on_logits = result.masked_fill(moving | (hidden & (count > 0)), 0)
    credit = (result * change_in_logs).where(moving, 0).nan_to_num_(0)
    wanted = _product(multiplier, pair.delta)
    wanted = wanted.reshape(count.shape) if pair.name == "logsumexp" else wanted.sum(dim, True)
    # This is not 0 where one end has all its entries masked, and so falls back on even weights.
    rest = wanted - (credit + _product(on_logits, source.delta)).sum(dim, keepdim=True)
    return [(source, on_logits), *masks.blame(source, (credit + rest / count).where(moving, 0))]


def _product(multiplier: Tensor, delta: Tensor) -> Tensor:
    """Their product, with 0 · ∞ as 0."""
    return (multiplier * delta).where(multiplier != 0, 0)
