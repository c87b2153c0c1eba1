"""Masks such as −1e9 or −∞ that differ between the input and the baseline.

Across one, Δ is huge and its multiplier next to nothing, so their product is lost to rounding. What
travels back is therefore the product itself, a credit, up to the decision that set the mask.
"""

import torch
from torch import Tensor

from . import linear
from .linear import Flow
from .pairs import MASK_SIZE, Pair, makes_mask

# From here on, adding a mask erases the value that it is added to.
ERASING_SIZE = 1e8


def jumps(pair: Pair, size: float = MASK_SIZE) -> Tensor:
    """The entries that are masked at one end only."""
    if not pair.masked:
        return torch.zeros_like(pair.x, dtype=torch.bool)
    return (pair.x.abs() >= size) != (pair.base.abs() >= size)


def blame(pair: Pair, credit: Tensor) -> Flow:
    """Multipliers that give the decisions behind the `jumps` of `pair` this `credit`."""
    credit = credit.sum_to_size(pair.shape).to(pair.dtype)
    if not credit.any():
        return []
    if not pair.masked:
        return [(pair, (credit / pair.delta).nan_to_num_(0, 0, 0))]
    if linear.is_reshape(pair):
        shares = [(source, credit.reshape(source.shape)) for source in pair.sources]
    elif linear.is_move(pair):
        shares = linear.move_back(pair, credit)
    else:
        shares = _among_operands(pair, credit)
    return [found for source, share in shares for found in blame(source, share)]


def _among_operands(pair: Pair, credit: Tensor) -> Flow:
    """Equal shares for the operands that jump, unless this operation's own decision changed."""
    causes = [(source, jumps(source)) for source in pair.sources]
    if makes_mask(pair):
        decision = pair.args["condition"] if pair.name == "where" else pair.sources[0]
        changed = decision.x != decision.base
        causes = [(decision, changed)] + [(source, at & ~changed) for source, at in causes]
    count = sum(at.to(credit.dtype) for _, at in causes)
    return [(source, (credit * at / count).nan_to_num_(0)) for source, at in causes]


def mended(pair: Pair, multiplier: Tensor, flow: Flow) -> Flow:
    """The `flow` of an entry-by-entry operation, put right where it makes or ends a mask."""
    if len(flow) != 1 or pair.name == "where":
        return flow
    ((source, given),) = flow
    if makes_mask(pair):  # a huge slope would overflow, even where nothing changed
        return [(source, given.where((source.x != source.base) & (multiplier != 0), 0))]
    ends = jumps(source, ERASING_SIZE) & ~jumps(pair, ERASING_SIZE)
    credit = (multiplier * pair.delta).where(ends, 0)
    return [(source, given.where(~ends, 0)), *blame(source, credit)]


def unmasked(entries: Pair) -> Pair:
    """Masked entries raised as far as changes no maximum along the last axis."""
    if not entries.masked:
        return entries
    floor = torch.minimum(*(end.amax(-1, keepdim=True) for end in (entries.x, entries.base)))
    moving = jumps(entries)
    x, base = (
        end.maximum(floor).where(moving & (end <= -MASK_SIZE), end)
        for end in (entries.x, entries.base)
    )
    return Pair(x, base, "unmask", {"self": entries})


def unmask_back(pair: Pair, multiplier: Tensor) -> Flow:
    (source,) = pair.sources
    raised = (pair.x != source.x) | (pair.base != source.base)
    credit = (multiplier * pair.delta).where(raised & (multiplier != 0), 0)
    return [(source, multiplier.where(~raised, 0)), *blame(source, credit)]
