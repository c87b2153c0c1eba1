"""How few features carry an explanation. A row of zeros counts as spread evenly over all."""

import torch
from torch import Tensor

import bench

from ._padding import ignoring_padding


def shares(attributions: Tensor) -> Tensor:
    """(rows, features) in float64: absolute attributions that sum to 1 in each row."""
    size = attributions.flatten(1).abs().double()
    total = size.sum(1, keepdim=True)
    return torch.where(total > 0, size / total, 1 / size.shape[1])


@bench.metric("sparseness", better="higher", per_row=True, role="informs", takes="features")
@ignoring_padding
def sparseness(evaluation: bench.Evaluation) -> Tensor:
    """Gini index of the absolute attributions: 0 if all are equal, near 1 if one has it all.

    Chalasani et al. (2020).
    """
    rising = shares(evaluation.attributions).sort(1).values
    features = rising.shape[1]
    weights = torch.arange(1 - features, features, 2).to(rising) / features
    return (rising @ weights).clamp(min=0)


@bench.metric("complexity", better="lower", per_row=True, role="informs", takes="features")
@ignoring_padding
def complexity(evaluation: bench.Evaluation) -> Tensor:
    """Entropy, in nats, of the features' shares of the absolute attributions.

    Bhatt et al. (2020).
    """
    return torch.special.entr(shares(evaluation.attributions)).sum(1)
