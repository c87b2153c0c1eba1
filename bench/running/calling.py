"""Calling a method: on a private model, seeded, one target at a time, with its answer checked."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.models import Output, RowCounter, has_gradients, isolate, target_groups
from bench.core.problem import Attribution, Problem
from bench.core.seeding import seeded, stream
from bench.errors import Skip, UsageError
from bench.registry import plugins
from bench.registry.entries import METHODS, Bound, Method
from bench.registry.specs import resolve_one
from bench.subjects.adapt import as_problem


class BadAttribution(UsageError):
    """A method broke its contract: a wrong shape, or values that are not finite."""


def require(
    needs: tuple[str, ...], problem: Problem, gradients: Callable[[], bool] | None = None
) -> None:
    """Raise Skip if the model lacks something that a method or metric declares it needs.

    `gradients` answers in place of a new probe of the model.
    """
    model = problem.model.model if isinstance(problem.model, Output) else problem.model
    if "gradients" in needs and not (gradients() if gradients else has_gradients(problem)):
        raise Skip("needs gradients, which this model does not give")
    if "module" in needs and not isinstance(model, nn.Module):
        raise Skip("needs a torch module, which this model is not")


def attribute(
    method: Bound[Method],
    problem: Problem,
    *,
    targets: Tensor | None = None,
    seed: int = 0,
    counter: RowCounter | None = None,
    meter: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Attribution:
    """Run `method`. The caller isolates the model and checks the method's needs.

    `meter` surrounds the method's own work alone. In the result, `values` has the inputs' shape and
    `base_value` is None or (rows,).
    """
    parts = []
    with seeded(seed) as generator:
        for target, rows, part in target_groups(problem, targets):
            private = Problem(
                Output(problem.model, target, counter),
                part.inputs.detach().clone(),
                part.baseline.detach().clone(),
                part.background.detach().clone(),
                generator,
            )
            # Also undoes whatever the method does to the gradient mode.
            with torch.enable_grad(), meter():
                answer = method(private)
            parts.append((rows, _checked(answer, part.inputs)))
    if targets is None:
        return parts[0][1]
    order = torch.cat([rows for rows, _ in parts]).argsort()
    answers = [answer for _, answer in parts]
    bases = [answer.base_value for answer in answers if isinstance(answer.base_value, Tensor)]
    if 0 < len(bases) < len(answers):
        raise BadAttribution("returned a base value for some targets only")
    return Attribution(
        torch.cat([answer.values for answer in answers])[order],
        torch.cat(bases)[order] if bases else None,
        tuple(dict.fromkeys(note for answer in answers for note in answer.notes)),
    )


def _checked(answer: Any, inputs: Tensor) -> Attribution:
    result = answer if isinstance(answer, Attribution) else Attribution(answer)
    values = _finite(result.values, inputs, "attributions")
    if values.shape != inputs.shape:
        raise BadAttribution(
            f"returned shape {tuple(values.shape)} for inputs of shape {tuple(inputs.shape)}"
        )
    base = None
    if result.base_value is not None:
        base = _finite(result.base_value, inputs, "a base value").reshape(-1)
        if len(base) not in (1, len(inputs)):
            raise BadAttribution(f"returned {len(base)} base values for {len(inputs)} rows")
        base = base.expand(len(inputs))
    notes = (result.notes,) if isinstance(result.notes, str) else tuple(result.notes)
    return Attribution(values, base, notes)


def _finite(answer: Any, inputs: Tensor, what: str) -> Tensor:
    try:
        # A copy in C order: torch refuses an array with negative strides.
        plain = answer.copy() if hasattr(answer, "strides") else answer
        values = torch.as_tensor(plain, dtype=inputs.dtype, device=inputs.device).detach()
    except (TypeError, ValueError, RuntimeError):
        raise BadAttribution(f"returned {type(answer).__name__} in place of {what}") from None
    # The sum is the quick test; it can also overflow, hence the count.
    if not values.sum().isfinite() and (bad := int((~values.isfinite()).sum())):
        raise BadAttribution(f"returned {what} with {bad:,} NaN or infinite values")
    return values


def explain(
    model: Any,
    inputs: Any,
    method: str = "deeplift-complete",
    baseline: Any = None,
    background: Any = None,
    target: Any = None,
    seed: int = 0,
) -> Tensor:
    """Explain `model` on `inputs` with one method, and return attributions of the inputs' shape.

    model: a torch module, a scikit-learn-style estimator or a function. It is left untouched.
    inputs: a tensor, array or DataFrame of shape (rows, ...).
    method: a spec, such as "ig[steps=16]".
    baseline: one row, or one per row; zeros by default.
    background: rows for methods that average over baselines; the baseline by default.
    target: the output to explain, one for all rows or one each; each row's largest by default.
    """
    plugins.load()
    bound = resolve_one(METHODS, method)
    with torch.inference_mode(False):
        problem, targets = as_problem(model, inputs, baseline, background, target)
        problem = replace(problem, model=isolate(problem.model))
        try:
            require(bound.entry.needs, problem)
            result = attribute(bound, problem, targets=targets, seed=stream(bound.entry.name, seed))
        except (Skip, BadAttribution) as error:
            raise type(error)(f"{bound.label}: {error}") from None
    for note in result.notes:
        warnings.warn(f"{bound.label}: {note}", stacklevel=2)
    return result.values
