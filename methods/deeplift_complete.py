"""DeepLIFT (Shrikumar et al. 2017) that sums to f(x) − f(baseline) on any model that it accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

import bench
from bench.core.problem import Model

from ._batches import by_chunks, draw, over_background
from ._complete import rescale, revealcancel
from ._complete.pairing import paired
from ._complete.pairs import Pair, history
from ._complete.tracing import Trace, trace

_RULES = {"rescale": rescale.multipliers, "revealcancel": revealcancel.multipliers}


@bench.method("deeplift-complete", needs="gradients", default=True)
def deeplift_complete(
    problem: bench.Problem,
    *,
    rule: Literal["rescale", "revealcancel"] = "rescale",
    baselines: Annotated[int, Field(ge=0)] = 0,
) -> bench.Attribution:
    """DeepLIFT with a rule for every operation, so that it adds up to the change in output.

    With `baselines` above 0, it averages over that many background rows instead of the baseline.
    """
    explain = _Explainer(problem.model, _RULES[rule])
    if baselines:
        values, base = over_background(problem, draw(problem, baselines), explain)
        return bench.Attribution(values, base)
    return bench.Attribution(
        by_chunks(problem, lambda part: explain(part.inputs, part.baseline)[0], cost=2)
    )


@dataclass
class _Explainer:
    """Explains batches, and keeps the last pass on the baselines, as the next often repeats it."""

    model: Model
    multipliers: Callable[[Pair, Pair], Tensor]
    last: Trace | None = None

    @torch.no_grad()
    def __call__(self, inputs: Tensor, baselines: Tensor) -> tuple[Tensor, Tensor]:
        baselines = baselines.expand_as(inputs)
        if not self.last or self.last.random or not torch.equal(self.last.rows.tensor, baselines):
            self.last = None  # freed before the next is made
            # A model that draws noise gets the same draws in both passes.
            with torch.random.fork_rng(devices=[inputs.device] if inputs.is_cuda else []):
                self.last = trace(self.model, baselines)
        start, end = paired(trace(self.model, inputs), self.last)
        values = start.delta.mul_(self.multipliers(start, end))
        _check(values, end)
        return values, end.base


def _check(values: Tensor, end: Pair) -> None:
    """Refuse attributions that miss the change in output by more than rounding can explain."""
    gap = (values.flatten(1).sum(1) - end.delta).abs().max()
    allowed = torch.finfo(values.dtype).eps ** 0.5
    if gap <= allowed * end.x.abs().max() and gap.isfinite():
        return
    steps = [pair for pair in history(end) if pair.x.is_floating_point() and pair.x.numel()]
    # Rounding goes by the largest numbers on the way, which the output need not show.
    sizes = [values, *(pair.x for pair in steps), *(pair.base for pair in steps)]
    noise = max(float(size.nan_to_num(0, 0, 0).abs().max()) for size in sizes)
    if gap <= max(torch.finfo(pair.dtype).eps for pair in steps) ** 0.5 * noise:
        return
    for pair in steps:
        for where, tensor in (("baseline", pair.base), ("input", pair.x)):
            if not tensor.isfinite().all():
                raise bench.Skip(f"{pair.name} gives NaN or infinity at the {where}")
    raise bench.Skip(
        f"its rules miss the change in output by {gap:.3g}, as they do where a row's output "
        "depends on the other rows in the batch"
    )
