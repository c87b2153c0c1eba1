"""Calling a method: seeded, on as much of the problem as it takes, with its answer checked."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from bench.errors import Skip, UsageError

from . import batching, views
from .declarations import Takes
from .models import Output, RowCounter
from .problem import Attribution, Problem, has_gradients
from .seeding import own_generator, seeded
from .spread import Spread
from .torch_names import copy_on_write

Explain = Callable[[Problem], Attribution]


class Declared(Protocol):
    """What a registered method says of itself."""

    @property
    def takes(self) -> Takes: ...
    @property
    def averages(self) -> bool: ...
    @property
    def builtin(self) -> bool: ...


class Runnable(Protocol):
    """A registered method with its options."""

    @property
    def entry(self) -> Declared: ...
    def __call__(self, problem: Problem, /) -> Any: ...


class BadAttribution(UsageError):
    """A method broke its contract: a wrong shape, or values that are not finite."""


def require(
    needs: tuple[str, ...], problem: Problem, gradients: Callable[[], bool] | None = None
) -> None:
    """Raise Skip if the model lacks something that a method or metric declares it needs.

    `gradients` answers in place of a new probe of the model.
    """
    if "gradients" in needs and not (gradients() if gradients else has_gradients(problem)):
        raise Skip("needs gradients, which this model does not give")
    if "module" in needs and not isinstance(problem.adapter, nn.Module):
        raise Skip("needs a torch module, which this model is not")


def attribute(
    method: Runnable,
    problem: Problem,
    *,
    targets: Tensor | None = None,
    seed: int = 0,
    counter: RowCounter | None = None,
    meter: Callable[[], AbstractContextManager[Any]] = nullcontext,
    owns_process: bool = True,
) -> Attribution:
    """Run `method`. The caller isolates the model and checks the method's needs.

    meter: surrounds the method's own work alone.
    owns_process: the global generators may be seeded, for a model that draws noise. In someone
        else's program they are seeded only for a plugin, which may draw on them.

    In the result, `values` is (rows, *feature_shape) and `base_value` is None or (rows,).
    """

    def attempt(whole: Problem) -> Attribution:
        generator = own_generator(seed)
        with seeded(seed) if owns_process or not method.entry.builtin else nullcontext():

            def explain(part: Problem) -> Attribution:
                private = replace(
                    part,
                    inputs=part.inputs.detach().clone(),
                    baseline=part.baseline.detach().clone(),
                    background=part.background.detach().clone(),
                    population=part.population if method.entry.builtin else _own(part.population),
                    generator=generator,
                )
                # Also undoes whatever the method does to the gradient mode.
                with torch.enable_grad(), meter():
                    answer = method(private)
                return _checked(answer, part)

            if method.entry.takes == "features":
                return explain(whole)
            return _on_numbers(method.entry, explain, whole)

    model = Output.of(problem.model, targets, counter)
    return batching.shrinking(replace(problem, model=model), attempt)


def _own(population: Tensor | None) -> Tensor | None:
    """A copy for a plugin, which may write to it. It shares the memory until then."""
    return None if population is None else copy_on_write(population)


def _on_numbers(method: Declared, explain: Explain, problem: Problem) -> Attribution:
    """For a method that takes numbers: its answer on each baseline, averaged and summed."""
    problem.require_quantities()

    def on_reference(part: Problem) -> Attribution:
        if part.averaged and method.averages:
            return _averaged(explain, part)
        baseline = part.reference.mean(1) if part.averaged else part.baseline
        answer = explain(replace(part, baseline=baseline, groups=None))
        if answer.errors is None:
            return answer
        # A sum's error is at most the sum of the errors.
        return replace(answer, errors=part.by_feature(answer.errors))

    kinds = views.alike_rows(problem) if method.takes == "numbers" else []
    if len(kinds) > 1:
        answers = [on_reference(views.of_one_kind(problem.take(rows))) for rows in kinds]
        answer = _joined(answers, torch.cat(kinds).argsort())
    else:
        answer = on_reference(views.of_one_kind(problem) if kinds else problem)
    if problem.groups is None:
        return answer
    return replace(answer, values=problem.by_feature(answer.values), detail=answer.values)


def _averaged(explain: Explain, problem: Problem) -> Attribution:
    """The mean over the reference's rows. Shapley values and their kin are linear in the game."""
    count, size = len(problem.inputs), problem.reference.shape[1]
    total, bases = torch.zeros_like(problem.inputs), []
    notes: dict[str, None] = {}
    spread = Spread(problem) if problem.is_sampled else None
    for part in views.on_several_baselines(problem):
        answer = explain(part)
        total += answer.values.unflatten(0, (-1, count)).sum(0)
        if spread is not None:
            spread.add(problem.by_feature(answer.values))
        bases.append(answer.base_value)
        notes.update(dict.fromkeys(answer.notes))
    base = _all_or_none(bases)
    mean_base = None if base is None else base.view(size, count).mean(0)
    errors = None if spread is None else spread.errors()
    return Attribution(total / size, mean_base, tuple(notes), errors=errors)


def _joined(answers: list[Attribution], order: Tensor) -> Attribution:
    base = _all_or_none([answer.base_value for answer in answers])
    errors = [answer.errors for answer in answers if answer.errors is not None]
    return Attribution(
        torch.cat([answer.values for answer in answers])[order],
        None if base is None else base[order],
        tuple(dict.fromkeys(note for answer in answers for note in answer.notes)),
        errors=torch.cat(errors)[order] if len(errors) == len(answers) else None,
        on_population=all(answer.on_population for answer in answers),
    )


def _all_or_none(bases: list[Any]) -> Tensor | None:
    given = [base for base in bases if base is not None]
    if 0 < len(given) < len(bases):
        raise BadAttribution("returned a base value for some rows only")
    return torch.cat(given) if given else None


def _checked(answer: Any, problem: Problem) -> Attribution:
    inputs = problem.inputs
    result = answer if isinstance(answer, Attribution) else Attribution(answer)
    values = _finite(result.values, inputs, "attributions")
    if values.shape != (expected := (len(inputs), *problem.feature_shape)):
        what = "inputs" if problem.groups is None else "features"
        raise BadAttribution(f"returned shape {tuple(values.shape)} for {what} of shape {expected}")
    base = None
    if result.base_value is not None:
        base = _finite(result.base_value, inputs, "a base value").reshape(-1)
        if len(base) not in (1, len(inputs)):
            raise BadAttribution(f"returned {len(base)} base values for {len(inputs)} rows")
        base = base.expand(len(inputs))
    notes = (result.notes,) if isinstance(result.notes, str) else tuple(result.notes)
    errors = None if result.errors is None else _errors(result.errors, values)
    return replace(result, values=values, base_value=base, notes=notes, errors=errors)


def _errors(given: Any, values: Tensor) -> Tensor:
    errors = torch.as_tensor(given, dtype=values.dtype, device=values.device).detach()
    if errors.shape != values.shape:
        raise BadAttribution(
            f"returned errors of shape {tuple(errors.shape)} for values of {tuple(values.shape)}"
        )
    if (errors < 0).any():
        raise BadAttribution("returned negative errors")
    return errors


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
