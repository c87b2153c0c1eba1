"""Captum's DeepLift and DeepLiftShap (Shrikumar et al. 2017; Lundberg and Lee 2017).

These measure Captum, so they keep its values where those are wrong, and say why in a note.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

import bench
from bench.core.torch_names import saved

from ._captum.explainers import check_memory, explainer, for_repeats
from ._shared.autograd import WITH_GRADIENT, leaf
from ._shared.batches import background_sets, by_chunks, draw, over_background
from ._shared.graph import Operation, watching
from ._shared.steps import checked

# The argument that decides a routing operation's route.
_ROUTES = {"where": "condition", "masked_fill": "mask", "gather": "index"}
_BASELINES = 10
_PASSES = 2 * WITH_GRADIENT  # Captum takes the baseline's gradient too


@bench.method(
    "deeplift", needs="gradients", default=True, takes="rows", passes=lambda *_, **__: _PASSES
)
def deeplift(problem: bench.Problem, *, stock: bool = False) -> bench.Attribution:
    """Captum's DeepLift: the Rescale rule on the activation modules that Captum knows."""
    run = _Run(stock)
    values = by_chunks(problem, lambda part: run.explain(part)[0], cost=2, whole=stock)
    return bench.Attribution(checked(problem, values), notes=run.notes())


def _count(problem: bench.Problem, baselines: int | None) -> int:
    """How many background rows deepliftshap uses."""
    size = background_sets(problem).shape[1]
    return min(size, baselines or (size if problem.averaged else _BASELINES))


def _passes(problem: bench.Problem, _: int, *, baselines: int | None, stock: bool) -> float:
    return _PASSES * _count(problem, baselines)


@bench.method("deepliftshap", needs="gradients", takes="rows", averages=False, passes=_passes)
def deepliftshap(
    problem: bench.Problem, *, baselines: bench.Count | None = None, stock: bool = False
) -> bench.Attribution:
    """Captum's DeepLiftShap: DeepLift averaged over baselines drawn from the background.

    baselines: by default, the whole background where it is the reference, and otherwise 10.
    """
    from ._captum.private_names import ReusableDeepLiftShap

    chosen = draw(problem, _count(problem, baselines))
    run = _Run(stock)
    # DeepLiftShap is DeepLift on every pair, but takes only one set of two or more baselines.
    if stock and not problem.background_per_row and len(chosen) > 1:
        repeats = for_repeats(problem, len(chosen))
        with run.watched(ReusableDeepLiftShap, repeats, cost=2 * len(chosen)) as captum:
            values = captum.attribute(leaf(problem.inputs), problem.background[chosen])
        found = bench.Attribution(values, run.outputs[1].reshape(len(values), -1).mean(1))
    else:
        if stock:
            check_memory(problem, 2 * len(chosen) * len(problem.inputs))
        found = over_background(problem, chosen, run.explain, whole=stock)
    return replace(found, values=checked(problem, found.values), notes=run.notes())


@dataclass
class _Run:
    """Calls of Captum, and what their passes showed about the model."""

    stock: bool
    outputs: tuple[Tensor, ...] = ()
    plain: set[str] = field(default_factory=set)
    faults: set[str] = field(default_factory=set)

    @contextmanager
    def watched(self, kind: type, problem: bench.Problem, *, cost: int) -> Iterator[Any]:
        from ._captum.private_names import SUPPORTED_NON_LINEAR

        captum = explainer(kind, problem, stock=self.stock, cost=cost, gradient=_paired_gradient)
        ruled = [part for part in captum.model.modules() if type(part) in SUPPORTED_NON_LINEAR]
        with watching(captum.model, ruled, self.inspect, reusable=True):
            yield captum

    def explain(self, problem: bench.Problem) -> tuple[Tensor, Tensor]:
        from ._captum.private_names import ReusableDeepLift, RowByRowDeepLift

        inputs = problem.inputs
        kind = ReusableDeepLift if self.stock else RowByRowDeepLift
        with self.watched(kind, problem, cost=2) as captum:
            captum.rows = len(inputs)
            # Captum would repeat a single baseline by joining a list of one tensor per row.
            values = captum.attribute(leaf(inputs), problem.baseline.expand_as(inputs)).detach()
        at_inputs, at_baselines = self.outputs
        if not (self.plain or self.faults):
            change = at_inputs - at_baselines
            gap = (values.flatten(1).sum(1) - change).abs()
            digits = 4 * torch.finfo(values.dtype).eps * at_inputs.abs()
            if (gap > 1e-3 * change.abs().max() + digits).any():
                self.faults.add("misses part of the change in output")
        return values, at_baselines

    def inspect(self, operations: list[Operation], output: Tensor) -> None:
        self.outputs = output.detach().chunk(2)
        ruled = {step.node: step.module for step in operations if step.module is not None}
        for step in operations:
            if step.module is None:
                if not step.linear or _rerouted(step, len(output)):
                    self.plain.add(step.name)
                continue
            kind, before = type(step.module).__name__, ruled.get(step.sources[0], step.module)
            if step.shared:
                self.faults.add(f"applies the rule of {kind} to other uses of its input too")
            if before is not step.module:
                self.faults.add(f"mixes up the rules of {type(before).__name__} and a {kind} on it")
            if isinstance(step.module, nn.Softmax):
                across = " and depends on the other rows in the batch" if self.stock else ""
                self.faults.add(f"has a Softmax rule that does not add up{across}")

    def notes(self) -> tuple[str, ...]:
        found = sorted(self.faults)
        if self.plain:
            found.insert(0, f"fell back to the plain gradient for {', '.join(sorted(self.plain))}")
        return tuple(f"Captum {text}" for text in found)


def _paired_gradient(forward: Any, inputs: Any) -> tuple[Tensor, ...]:
    """`summed_gradient` for DeepLift, whose `forward` already holds its inputs and baselines."""
    with torch.enable_grad():
        return torch.autograd.grad(forward().sum(), inputs)


def _rerouted(step: Operation, rows: int) -> bool:
    """Whether a selection chose differently for the inputs than for the baselines."""
    route = saved(step.node, _ROUTES[step.name]) if step.name in _ROUTES else None
    return route is not None and route.shape[:1] == (rows,) and not torch.equal(*route.chunk(2))
