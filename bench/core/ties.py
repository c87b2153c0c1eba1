"""Orders and correlations that treat ties as chance would, never by index. All on the last axis."""

import torch
from torch import Tensor


def positions(values: Tensor, tolerance: float = 0.0) -> tuple[Tensor, Tensor]:
    """[start, stop): the places that each value shares with its ties, the largest value first.

    tolerance: neighbours also tie if they are within this share of the largest size.
    """
    ordered, order = values.sort(dim=-1, descending=True)
    size = values.shape[-1]
    place = torch.arange(size, device=values.device).expand_as(order)
    edge = torch.ones_like(ordered[..., :1], dtype=torch.bool)
    differs = ordered[..., 1:] != ordered[..., :-1]
    if tolerance:
        differs &= -ordered.diff() > tolerance * ordered.abs().amax(-1, keepdim=True)
    start = (place * torch.cat([edge, differs], -1)).cummax(-1).values
    ends = torch.where(torch.cat([differs, edge], -1), place + 1, size)
    stop = ends.flip(-1).cummin(-1).values.flip(-1)
    return start.scatter(-1, order, start), stop.scatter(-1, order, stop)


def ranks(values: Tensor, tolerance: float = 0.0) -> Tensor:
    """0 for the largest value; ties share their mean place."""
    start, stop = positions(values, tolerance)
    return (start + stop - 1).double() / 2


def top_chance(values: Tensor, k: int | Tensor) -> Tensor:
    """Each value's chance of being among the `k` largest. A tensor `k` has shape (..., 1)."""
    start, stop = positions(values)
    return ((k - start).double() / (stop - start)).clamp(0, 1)


def cosine(a: Tensor, b: Tensor) -> Tensor:
    """0 where either is all zeros."""
    a, b = a.double(), b.double()
    size = a.norm(dim=-1) * b.norm(dim=-1)
    return torch.where(size > 0, (a * b).sum(-1) / size, 0.0).clamp(-1, 1)


def pearson(a: Tensor, b: Tensor) -> Tensor:
    """0 where either is constant."""
    return cosine(_centred(a), _centred(b))


def spearman(a: Tensor, b: Tensor) -> Tensor:
    """0 where either is constant."""
    return pearson(ranks(a), ranks(b))


def _centred(values: Tensor) -> Tensor:
    # Taking the first value off makes a constant vector exactly zero, which its mean may not.
    shifted = values.double() - values[..., :1]
    return shifted - shifted.mean(-1, keepdim=True)
