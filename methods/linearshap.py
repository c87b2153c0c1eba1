"""Shapley values of linear models, in closed form."""

import bench
from bench.shapley import interactions

TRIAL_ROWS = 8


def _suits(problem: bench.Problem) -> bool:
    try:
        _explain(problem.take(slice(TRIAL_ROWS)))
    except bench.Skip:
        return False
    return True


@bench.method(
    "linearshap",
    takes="features",
    procedure="linear",
    passes=lambda *_: 10,
    suits=_suits,
    takes_population=lambda problem: True,
    interactions=interactions.none,
)
def linearshap(problem: bench.Problem) -> bench.Attribution:
    """Exact Shapley values of a linear model, against the whole background.

    It takes scikit-learn and statsmodels, also behind steps that work column by column.
    """
    return _explain(problem)


def _explain(problem: bench.Problem) -> bench.Attribution:
    if not hasattr(problem.adapter, "given"):  # only a table's estimator has it
        raise bench.Skip("needs a linear model of scikit-learn or statsmodels")
    from bench.shapley import linear  # it loads SciPy

    return linear.explain(problem)
