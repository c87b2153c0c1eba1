"""Prime-implicant explanations by Frank-Wolfe (Macdonald et al. 2021; Wäldchen et al. 2022)."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import bench
from bench.core import coalitions

from ._batches import by_chunks


@bench.method("frank-wolfe", needs="gradients", returns="mask")
def frank_wolfe(
    problem: bench.Problem,
    *,
    share: Annotated[float, Field(gt=0, le=1)] = 0.5,
    steps: bench.Count = 50,
) -> Tensor:
    """A soft mask that keeps a share of the features and the output as near f(x) as it can.

    It minimises (f(x) − f(baseline + s · (x − baseline)))² over s in [0, 1] with Σ s ≤ k.

    share: k as a share of the features that differ from the baseline, rounded down; at least 1.
    steps: Frank-Wolfe steps. The best mask met on the way is returned.
    """
    return by_chunks(problem, lambda part: _optimise(part, share, steps).view(part.inputs.shape))


def _optimise(problem: bench.Problem, share: float, steps: int) -> Tensor:
    """(rows, features), for at most one batch of rows."""
    baseline = problem.baseline.detach().flatten(1)
    change = problem.inputs.detach().flatten(1) - baseline
    players = coalitions.players(problem).sum(1, keepdim=True)
    # The nudge keeps 0.29 × 100 from rounding down to 28.
    kept = (players.cpu().double() * share + 1e-9).floor().clamp(min=1).to(players)
    wanted = problem.outputs(problem.inputs)

    def probe(mask: Tensor) -> tuple[Tensor, Tensor]:
        """How far the output is from f(x), and how fast each entry of the mask brings it nearer."""
        rows = baseline.addcmul(mask, change).requires_grad_()
        output = problem.model(rows.view(problem.inputs.shape).clone())
        gap = wanted - output.detach()
        (slope,) = torch.autograd.grad(output, rows, gap.sign(), materialize_grads=True)
        return gap.abs(), slope * change

    # The start is inside the polytope: at the baseline, products and ReLUs often have no slope.
    mask = (kept / players.clamp(min=1)).to(change).expand_as(change)
    _, gain = probe(mask)
    best, least = torch.zeros_like(change), torch.full_like(wanted, torch.inf)
    for step in range(steps):
        mask = mask.lerp(_best_direction(gain.float(), kept).to(mask), 2 / (step + 2))
        gap, gain = probe(mask)
        best.lerp_(mask, (gap < least).to(best)[:, None])
        least = least.fmin(gap)
    return best.clamp_(max=1)


def _best_direction(gain: Tensor, kept: Tensor) -> Tensor:
    """The mask that gains most: ones on the `kept` largest gains, if positive. Ties share."""
    # NumPy's vectorised sort is five times as fast as torch.topk.
    rising = torch.from_numpy(np.sort(gain.cpu().numpy()))
    least = rising.gather(1, gain.shape[1] - kept.cpu()).clamp_(min=0).to(gain)
    side = (gain - least).sign_()
    above, tied = side.relu(), 1 - side.abs_()
    places = (kept - above.sum(1, keepdim=True)) * least.sign()
    return above.addcmul_(tied, places / tied.sum(1, keepdim=True).clamp_(min=1))
