"""Shapley values of tree models, from their structure. Other models never load the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from bench.core.problem import Attribution, Problem
from bench.errors import Skip

if TYPE_CHECKING:
    from .reading import Reading

PROCEDURE = "trees"
PATHS = "the training data, as the trees recorded it"  # the reference with `paths`

_OUTPUTS: ContextVar[Tensor | None] = ContextVar("outputs", default=None)


@contextmanager
def knowing(outputs: Tensor) -> Iterator[None]:
    """In here, values that add up to these outputs (rows,) need no pass of the model as a check."""
    token = _OUTPUTS.set(outputs)
    try:
        yield
    finally:
        _OUTPUTS.reset(token)


def _reading(problem: Problem) -> "Reading | None":
    """The model's trees, or None if `treeshap` cannot explain it."""
    try:
        _require_trees(problem)
        from .reading import reading_of

        return reading_of(problem)
    except Skip:
        return None


def suits(problem: Problem) -> bool:
    """Whether `treeshap` can explain this problem, with no rescaling through a link."""
    reading = _reading(problem)
    return reading is not None and not reading.rescaled


def exact(problem: Problem) -> Tensor | None:
    """(rows, features): the Shapley values, if the trees give them without a sample.

    They are against the problem's population, or its reference where it has none.
    """
    if not suits(problem):
        return None
    problem = replace(problem, population_total=None)
    try:
        return None if are_deep(problem) else explain(problem).values
    except Skip:
        return None


def are_deep(problem: Problem) -> bool:
    """Whether `treeshap` suits, and some of the trees take a sample of the population."""
    if not suits(problem):
        return False
    from .explaining import takes_sample

    return takes_sample(problem)


def combines_categories(problem: Problem) -> bool:
    """Whether the trees have splits that read several columns, which are slow to explain."""
    reading = _reading(problem)
    joints = () if reading is None else reading.forest.joints.values()
    return any(len(set(joint.parts)) > 1 for joint in joints)


def explain(problem: Problem, *, paths: bool = False, stock: bool = False) -> Attribution:
    """What `treeshap` returns. It raises Skip for a model that it cannot read."""
    _require_trees(problem)
    if stock:
        from .stock import tree_explainer

        return tree_explainer(problem, paths)
    from .explaining import attribution

    return attribution(problem, paths, _OUTPUTS.get())


def interactions(problem: Problem, *, paths: bool = False, stock: bool = False) -> Tensor:
    """What `treeshap` declares: each pair's interaction, against what `explain` takes."""
    if paths or stock:
        option = "paths" if paths else "stock"
        raise Skip(f"gives no interactions with {option}=true; leave that option out")
    _require_trees(problem)
    from .pairwise import of_pairs

    return of_pairs(problem)


def _require_trees(problem: Problem) -> None:
    if hasattr(problem.adapter, "given"):  # a table's estimator
        from .. import steps
        from . import readers

        if readers.reader_for(steps.unwrap(problem.original)[1]):
            return
    raise Skip("needs the trees of XGBoost, LightGBM, CatBoost or scikit-learn")
