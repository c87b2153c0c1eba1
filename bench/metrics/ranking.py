"""Agreement between the order of a method's importances and a reference's (thesis, section 3.1).

A reference for the whole case is compared with the method's global importance. A reference for each
row is compared with that row's absolute attributions, and the rows' scores are averaged; where
the case scores its players only, the other features take no place in the order.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import bench
from bench.core import coalitions, ties
from bench.registry.options import Share


def _agreement(evaluation: bench.Evaluation, score: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The mean of `score(found, expected)`, which maps two (n, features) to (n,)."""
    known, problem = evaluation.case.references["importance"], evaluation.problem
    if known.rows is None:
        return score(evaluation.importance[None], known.values.reshape(1, -1)).mean()
    found, expected = evaluation.against("importance")
    if not evaluation.case.players_only:
        return score(found.abs(), expected).mean()
    players = coalitions.players(problem)[known.rows]
    counts, scores = players.sum(1), []
    for count in counts[counts > 0].unique().tolist():
        kept = players & (counts == count)[:, None]
        scores.append(score(found[kept].abs().view(-1, count), expected[kept].view(-1, count)))
    return torch.cat(scores).mean()


@bench.metric("total_ordering", better="higher", needs="importance", takes="features")
def total_ordering(evaluation: bench.Evaluation) -> Tensor:
    """Share of places at which the method's order and the reference's hold the same feature."""

    def score(found: Tensor, expected: Tensor) -> Tensor:
        (start, stop), (start2, stop2) = ties.positions(found), ties.positions(expected)
        shared = (torch.minimum(stop, stop2) - torch.maximum(start, start2)).clamp(min=0)
        return (shared.double() / ((stop - start) * (stop2 - start2))).mean(1)

    return _agreement(evaluation, score)


@bench.metric("top_k_recall", better="higher", needs="importance", takes="features")
def top_k_recall(evaluation: bench.Evaluation, *, k: bench.Count | Share = 0.25) -> Tensor:
    """Share of the reference's top k features that are in the method's; k is a count or a share."""

    def score(found: Tensor, expected: Tensor) -> Tensor:
        features = found.shape[1]
        # Rounded first, since 0.28 × 25 is a hair over 7 in floating point.
        top = k if isinstance(k, int) else max(1, math.ceil(round(k * features, 9)))
        if top > features:
            raise bench.Skip(f"k is {top}, and there are only {features} features")
        return (ties.top_chance(found, top) * ties.top_chance(expected, top)).sum(1) / top

    return _agreement(evaluation, score)


@bench.metric("spearman", better="higher", needs="importance", takes="features")
def spearman(evaluation: bench.Evaluation) -> Tensor:
    """Rank correlation of the method's importances with the reference's."""
    return _agreement(evaluation, ties.spearman)


@bench.metric("cosine", better="higher", needs="importance", takes="features")
def cosine(evaluation: bench.Evaluation) -> Tensor:
    """Cosine of the method's importances and the reference's. It flatters even noise."""
    return _agreement(evaluation, ties.cosine)
