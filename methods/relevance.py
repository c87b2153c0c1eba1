"""Layer-wise relevance propagation and deep Taylor decomposition, through Captum's LRP."""

from typing import Annotated

from pydantic import Field

import bench

_NEEDS = ("gradients", "module")


@bench.method("lrp", needs=_NEEDS, takes="rows", averages=False)
def lrp(
    problem: bench.Problem,
    *,
    epsilon: Annotated[float, Field(ge=1e-30, le=1e30)] = 1e-9,
    stock: bool = False,
) -> bench.Attribution:
    """Captum's layer-wise relevance propagation with the ε rule (Bach et al. 2015)."""
    from ._captum.lrp import relevance

    return relevance(problem, epsilon=epsilon, domain=None, stock=stock)


@bench.method("deep-taylor", needs=_NEEDS, takes="rows", averages=False)
def deep_taylor(
    problem: bench.Problem,
    *,
    low: float | None = None,
    high: float | None = None,
    stock: bool = False,
) -> bench.Attribution:
    """Deep Taylor decomposition (Montavon et al. 2017), in Captum's LRP.

    Hidden layers use the z⁺ rule. So does the first where no input is negative, and otherwise it
    uses the w² rule.

    low, high: bounds on what the first layer is given, such as pixels. It then uses the zᴮ rule.
    """
    from ._captum.lrp import relevance
    from ._captum.taylor import Domain

    if (low is None) != (high is None):
        raise bench.UsageError("deep-taylor takes both low and high, or neither")
    signed = bool(problem.inputs.min() < 0 or problem.background.min() < 0)
    bounds = None if low is None or high is None else (low, high)
    return relevance(problem, epsilon=1e-9, domain=Domain(signed, bounds), stock=stock)
