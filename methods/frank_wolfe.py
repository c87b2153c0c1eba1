"""Prime-implicant explanations by Frank-Wolfe (Macdonald et al. 2021; Wäldchen et al. 2022)."""

from functools import reduce
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import bench
from bench.core import coalitions

from ._shared.autograd import WITH_GRADIENT
from ._shared.batches import by_chunks
from ._shared.steps import refuse_steps


def _passes(problem: bench.Problem, _: int, *, share: float, steps: int) -> float:
    return 1 + WITH_GRADIENT * (steps + 1) * problem.reference.shape[1]


@bench.method("frank-wolfe", needs="gradients", returns="mask", takes="features", passes=_passes)
def frank_wolfe(
    problem: bench.Problem,
    *,
    share: Annotated[float, Field(gt=0, le=1)] = 0.5,
    steps: bench.Count = 50,
) -> Tensor:
    """A soft mask that keeps a share of the features and the output as near f(x) as it can.

    It minimises (f(x) − f(baseline + s · (x − baseline)))² over s in [0, 1] with Σ s ≤ k.
    s has an entry for each feature, and f is averaged over the rows of the reference.

    share: k as a share of the features that differ from the baseline, rounded down; at least 1.
    steps: Frank-Wolfe steps. The best mask met on the way is returned.
    """
    problem.require_quantities()
    refuse_steps(problem)
    return by_chunks(
        problem,
        lambda part: _optimise(part, share, steps).view(-1, *part.feature_shape),
        cost=problem.reference.shape[1],
    )


def _optimise(problem: bench.Problem, share: float, steps: int) -> Tensor:
    """(rows, features), for one row, or for as many as fill a batch with their reference."""
    players = coalitions.players(problem).sum(1, keepdim=True)
    # The nudge keeps 0.29 × 100 from rounding down to 28.
    kept = (players.cpu().double() * share + 1e-9).floor().clamp(min=1).to(players)
    wanted = problem.outputs(problem.inputs)
    reference = problem.reference.transpose(0, 1)
    batches = [(some, problem.inputs - some) for some in reference.split(problem.batch_rows)]

    def probe(mask: Tensor) -> tuple[Tensor, Tensor]:
        """How far the output is from f(x), and how fast each entry of the mask brings it nearer."""
        outputs, slopes = [], []
        for baselines, change in batches:
            rows = baselines.addcmul(problem.by_number(mask), change).requires_grad_()
            output = problem.model(rows.flatten(0, 1).clone())
            (slope,) = torch.autograd.grad(output.sum(), rows, materialize_grads=True)
            outputs.append(output.detach().view(len(change), -1))
            slopes.append(_total(slope * change))
        gap = wanted - torch.cat(outputs).mean(0)
        slope = problem.by_feature(reduce(torch.add, slopes)).flatten(1)
        return gap.abs(), slope.mul_(gap.sign().to(slope)[:, None])

    # The start is inside the polytope: at the baseline, products and ReLUs often have no slope.
    mask = (kept / players.clamp(min=1)).to(problem.inputs).expand(-1, problem.features)
    _, gain = probe(mask)
    best, least = torch.zeros_like(gain), torch.full_like(wanted, torch.inf)
    for step in range(steps):
        mask = mask.lerp(_best_direction(gain.float(), kept).to(mask), 2 / (step + 2))
        gap, gain = probe(mask)
        best.lerp_(mask, (gap < least).to(best)[:, None])
        least = least.fmin(gap)
    return best.clamp_(max=1)


def _total(copies: Tensor) -> Tensor:
    return copies[0] if len(copies) == 1 else copies.sum(0)  # a sum of one would be a copy


def _best_direction(gain: Tensor, kept: Tensor) -> Tensor:
    """The mask that gains most: ones on the `kept` largest gains, if positive. Ties share."""
    # On the CPU, NumPy's vectorised sort is five times as fast as torch.topk.
    rising = torch.from_numpy(np.sort(gain.numpy())) if gain.is_cpu else gain.sort().values
    least = rising.gather(1, gain.shape[1] - kept).clamp_(min=0)
    side = (gain - least).sign_()
    above, tied = side.relu(), 1 - side.abs_()
    places = (kept - above.sum(1, keepdim=True)) * least.sign()
    return above.addcmul_(tied, places / tied.sum(1, keepdim=True).clamp_(min=1))
