"""The two usual scores for the sources of a language model's answer (Cohen-Wang et al. 2024).

The order is by signed attribution, so a source that speaks against the answer comes last.
"""

from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import bench
from bench.core import coalitions, ties
from bench.core.seeding import permutations

from ._padding import ignoring_padding

_HELD = 2**20  # draws at a time


@bench.metric(
    "top_k_drop", better="higher", per_row=True, takes="features", passes=lambda *_, **__: 1
)
@ignoring_padding
def top_k_drop(evaluation: bench.Evaluation, *, k: bench.Count = 3) -> Tensor:
    """The fall in output without the k features of the largest attribution."""
    problem, values = evaluation.problem, evaluation.attributions.flatten(1)
    lot = permutations(problem.generator, *values.shape).to(values.device)  # it breaks ties
    top = lot.gather(1, values.gather(1, lot).argsort(dim=1, descending=True, stable=True)[:, :k])
    kept = torch.ones_like(values, dtype=torch.bool).scatter_(1, top, False)
    return evaluation.output - coalitions.values(problem, kept[:, None])[:, 0]


@bench.metric(
    "rank_correlation",
    better="higher",
    per_row=True,
    takes="features",
    passes=lambda problem, players, subsets: subsets,
    shares="kept at random",
)
@ignoring_padding
def rank_correlation(
    evaluation: bench.Evaluation, *, subsets: Annotated[int, Field(ge=2)] = 24
) -> Tensor:
    """Spearman's correlation of the kept features' summed attribution with the output.

    Each feature is kept with probability one half, in draws that no method has seen. It is also
    called the linear datamodeling score (LDS).
    """
    problem, shared, name = evaluation.problem, evaluation.shared, ("halves", subsets)
    generator, found = shared.generator(name), []
    step = max(1, _HELD // (subsets * problem.features))
    for start in range(0, len(problem.inputs), step):
        rows = slice(start, start + step)
        values = evaluation.attributions[rows].flatten(1).double()
        kept = torch.rand(len(values), subsets, problem.features, generator=generator) < 0.5
        outputs = shared.once((name, start), partial(coalitions.values, problem.take(rows), kept))
        claimed = (kept.to(values) @ values[:, :, None])[:, :, 0]
        found.append(ties.spearman(claimed, outputs.to(claimed.device)))
    return torch.cat(found)
