"""How far a method is from each axiom: 0 where it meets it, about 1 where it misses it wholly."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

import bench
from bench.core.models import Output
from bench.registry.entries import Bound, Method

from .networks import FEATURES, GATES, Gate, build, linear
from .probes import ROWS, answer, gap, private, run_method

TOLERANCE = 1e-3


@dataclass(frozen=True)
class Axiom:
    """`measure` raises Skip where the method declines the axiom's network."""

    name: str
    claim: str
    measure: Callable[[Bound[Method]], float]
    applies_to: tuple[str, ...] = ("contributions",)


def _case(name: str, gate: Gate | None = None) -> bench.Case:
    """Another `gate` gets the wiring and rows of the named one."""
    return build(gate or GATES[name], ROWS, bench.generator("axioms", name))


def _shallow(out: Tensor) -> bench.Problem:
    """One fixed ReLU layer, in which all features interact, under these output weights."""
    draws = bench.generator("axioms", "shallow")
    weight, rows = torch.randn(2, len(out), FEATURES, generator=draws)
    bias = torch.randn(len(out), generator=draws)
    return bench.Problem(nn.Sequential(linear(weight, bias), nn.ReLU(), linear(out[None])), rows)


def _completeness(method: Bound[Method]) -> float:
    problem = private(_shallow(torch.linspace(-1, 2, ROWS)))
    model = Output(problem.model)
    outputs, start = model(problem.inputs), model(problem.baseline)
    result = run_method(method, problem)
    change = outputs - (start if result.base_value is None else result.base_value)
    return gap(result.values.sum(1), change)


def _dummy(method: Bound[Method]) -> float:
    def credit(case: bench.Case) -> float:
        values = answer(method, case.problem)
        return gap(values, values * ~case.references["dummies"].values)

    # In the first the dummies have no weights; in the second, some have weights that cancel.
    return max(credit(_case("saturation")), credit(_case("dummy")))


def _symmetry(method: Bound[Method]) -> float:
    problem = _case("duplicates").problem
    values = answer(method, problem)
    left, right = (problem.inputs[0, :, None] == problem.inputs[0]).nonzero().T
    return gap(values[:, left], values[:, right])


def _linearity(method: Bound[Method]) -> float:
    first, second = torch.linspace(-1, 2, ROWS), torch.arange(ROWS).cos()
    f, g, both = (answer(method, _shallow(out)) for out in (first, second, first - 2 * second))
    return gap(both, f - 2 * g)


def _implementation_invariance(method: Bound[Method]) -> float:
    mirrored = replace(GATES["min"], hidden=[[0, 1], [-1, 1]])
    problems = _case("min").problem, _case("min", mirrored).problem
    return gap(*(answer(method, problem) for problem in problems))


def _shapley(name: str, method: Bound[Method]) -> float:
    case = _case(name)
    return gap(answer(method, case.problem), case.references["shapley"].values)


_ANY = ("contributions", "sensitivities", "mask")
AXIOMS = (
    Axiom("completeness", "values add up to the change in output", _completeness),
    Axiom("dummy", "ignored features get nothing", _dummy, _ANY),
    Axiom("symmetry", "duplicated features get the same", _symmetry, _ANY),
    Axiom("linearity", "f − 2g gets f's values − 2 × g's", _linearity, _ANY[:2]),
    Axiom("invariance", "two networks for min(a, b) agree", _implementation_invariance, _ANY),
    *(Axiom(f"shapley: {name}", "", partial(_shapley, name)) for name in GATES),
)
