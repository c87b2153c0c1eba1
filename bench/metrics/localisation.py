"""Whether attributions fall where the evidence is known to lie (Arras et al. 2022).

A constant row scores what chance would: the mask's share of the features. An empty mask scores 0.
Each score is a mean over the rows that have a mask, which may be only some.
"""

import torch
from torch import Tensor

import bench
from bench.core import ties

from ._padding import scored_features
from .complexity import shares


def _against_mask(evaluation: bench.Evaluation) -> tuple[Tensor, Tensor, Tensor]:
    """Absolute attributions, the mask, and which features are scored; all (rows, features)."""
    attributions, mask = evaluation.against("mask")
    if not len(attributions):
        raise bench.Skip("none of these rows has a mask")
    scored = scored_features(evaluation)
    if (rows := evaluation.case.references["mask"].rows) is not None:
        scored = scored[rows]
    return attributions.abs() * scored, mask.bool() & scored, scored


@bench.metric("relevance_mass", better="higher", needs="mask", takes="features")
def relevance_mass(evaluation: bench.Evaluation) -> Tensor:
    """Share of the absolute attributions that lies inside the mask."""
    size, mask, scored = _against_mask(evaluation)
    return (shares(torch.where(size.any(1, keepdim=True), size, scored)) * mask).sum(1).mean()


@bench.metric("relevance_rank", better="higher", needs="mask", takes="features")
def relevance_rank(evaluation: bench.Evaluation) -> Tensor:
    """Share of the k largest absolute attributions that lie inside a mask of k features."""
    size, mask, scored = _against_mask(evaluation)
    k = mask.sum(1)
    chosen = ties.top_chance(size.masked_fill(~scored, -1), k[:, None])
    return ((chosen * mask).sum(1) / k.clamp(min=1)).mean()
