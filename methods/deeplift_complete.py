"""DeepLIFT (Shrikumar et al. 2017) that sums to f(x) − f(baseline) on any model that it accepts."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

import bench
from bench.core import batching
from bench.core.devices import rounds_to_tf32
from bench.core.problem import Model
from bench.shapley import interactions

from ._deeplift import rescale, revealcancel
from ._deeplift.checking import checked
from ._deeplift.pairing import paired
from ._deeplift.tracing import Trace, trace
from ._deeplift.values import room_for
from ._shared.batches import background_sets, by_chunks, draw, over_background

_RULES = {"rescale": rescale.multipliers, "revealcancel": revealcancel.multipliers}


def _passes(problem: bench.Problem, _: int, *, rule: str, baselines: int) -> float:
    count = min(baselines, background_sets(problem).shape[1]) or problem.reference.shape[1]
    return count * (5 if rule == "rescale" else 10)


def _interactions(problem: bench.Problem, *, rule: str, baselines: int) -> Tensor:
    """Those of Shapley values, which this default method for networks comes near."""
    if baselines:
        raise bench.Skip("gives no interactions with the option baselines; leave it out")
    return interactions.estimate(problem)


@bench.method(
    "deeplift-complete",
    needs="gradients",
    default=True,
    takes="rows",
    averages=False,
    passes=_passes,
    interactions=_interactions,
)
def deeplift_complete(
    problem: bench.Problem,
    *,
    rule: Literal["rescale", "revealcancel"] = "rescale",
    baselines: Annotated[int, Field(ge=0)] = 0,
) -> bench.Attribution:
    """DeepLIFT with a rule for every operation, so that it adds up to the change in output.

    With `baselines` above 0, it averages over that many background rows instead of the reference.
    """
    explain = _Explainer(rule)
    with room_for(_room(problem)):
        if baselines or problem.averaged:
            found = over_background(problem, draw(problem, baselines or None), explain)
        else:
            found = _on_baseline(problem, explain)
    return replace(found, notes=explain.notes())


def _room(problem: bench.Problem) -> int:
    """The bytes for values that could be dropped. Batches keep within them unless a row is huge."""
    one_pass = batching.pass_bytes(problem.inputs.device)
    return 4 * one_pass if problem.batch_rows > 1 else one_pass // 2


def _on_baseline(problem: bench.Problem, explain: "_Explainer") -> bench.Attribution:
    """With the base values that it finds on the way, which would otherwise take another pass."""
    bases, done = problem.inputs.new_empty(len(problem.inputs)), 0

    def values_of(part: bench.Problem) -> Tensor:
        nonlocal done
        values, bases[done : done + len(part.inputs)] = explain(part)
        done += len(values)
        return values

    values = by_chunks(problem, values_of, cost=2)
    return bench.Attribution(values, None if explain.last and explain.last.noise else bases)


@dataclass
class _Explainer:
    """Explains batches, and keeps the last pass on the baselines, as the next often repeats it."""

    rule: str
    last: Trace | None = None
    last_model: Model | None = None
    precision: torch.dtype = torch.float64
    tf32: bool = False
    gap: float = 0.0
    change: float = 0.0

    @torch.no_grad()
    def __call__(self, problem: bench.Problem) -> tuple[Tensor, Tensor]:
        at_baselines = self._at_baselines(problem)
        at_inputs = trace(problem.model, problem.inputs, self.rule, at_baselines.noise)
        start, end = paired(at_inputs, at_baselines, self.rule)
        values = start.delta.mul_(_RULES[self.rule](start, end))
        values, self.precision, gap = checked(problem, values, end)
        self.tf32 = self.precision == torch.float16 and rounds_to_tf32(values)
        self.gap, self.change = max(self.gap, gap), max(self.change, float(end.delta.abs().max()))
        return values, end.base

    def _at_baselines(self, problem: bench.Problem) -> Trace:
        rows = problem.baseline.expand_as(problem.inputs)
        repeats = self.last and not self.last.noise and self.last_model is problem.model
        if not (self.last and repeats and torch.equal(self.last.rows.tensor, rows)):
            self.last = None  # freed before the next is made
            self.last, self.last_model = trace(problem.model, rows, self.rule), problem.model
        return self.last

    def notes(self) -> tuple[str, ...]:
        if self.precision.itemsize > 2:
            return ()
        name = "tf32" if self.tf32 else str(self.precision).removeprefix("torch.")
        return (
            f"in {name}, rounding leaves its sums up to {self.gap:.2g} off, "
            f"where the output changes by up to {self.change:.3g}",
        )
