"""Turning what users bring into a torch model and tensors."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.core import models
from bench.core.isolation import isolate
from bench.core.problem import Model, Problem
from bench.core.seeding import seeded
from bench.errors import UsageError, describe

from . import exported, foreign
from .foreign import Function, Tidied
from .rows import (
    Names,
    as_tensor,
    first_gap,
    is_pandas,
    listing,
    names_of,
    order_of,
    require_finite,
)


class Unfit(UsageError):
    """The model does not take rows like these."""


class NotFinite(UsageError):
    """The model's answer for one row is NaN or infinite."""

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row

    def __str__(self) -> str:
        return f"the model returns NaN or infinity for row {self.row} (counting from 0)"


def as_problem(
    model: Any,
    inputs: Any,
    baseline: Any = None,
    background: Any = None,
    target: Any = None,
    *,
    names: Names | None = None,
) -> tuple[Problem, Tensor | None]:
    """The problem, and each row's target (None where the model has one output).

    A module is copied, and the rows take its precision and device. `names` are the columns' names,
    where `inputs` is not a DataFrame.
    """
    names = names or names_of(inputs)
    rows = as_tensor(inputs, "the inputs")
    if rows.ndim < 2 or rows.numel() == 0:
        raise UsageError(f"inputs must have shape (rows, features, ...), not {tuple(rows.shape)}")
    rows = rows if rows.is_floating_point() else rows.to(torch.get_default_dtype())
    require_finite(rows, "the inputs", names)
    names = names or foreign.fitted_names(model)
    # Seeded, so that a model that draws noise leaves the user's random state as it was.
    with seeded(0), torch.no_grad():
        ready, probe, outputs = _adapted(model, rows, names, isinstance(inputs, Tensor))
        if (rows.dtype, rows.device) != (probe.dtype, probe.device):
            rows = rows.to(probe)
            require_finite(rows, f"the inputs as {probe.dtype}", names)
        problem = Problem(
            ready,
            rows,
            _like_inputs(baseline, "the baseline", names),
            _like_inputs(background, "the background", names),
        )
        return problem, _targets(problem, target, outputs, foreign.classes_of(model))


def call(model: Model, rows: Tensor) -> Any:
    """The model's whole answer on a copy of `rows`, with any module that it uses in eval mode."""
    return models.call(model, rows.clone())


def _like_inputs(given: Any, what: str, names: Names | None) -> Tensor | None:
    if given is None:
        return None
    if is_pandas(given, "Series"):
        given = given.to_frame().T
    values, own = as_tensor(given, what), names_of(given)
    require_finite(values, what, own)
    return values[:, order_of(names, own, what, "the data")] if names and own else values


def _adapted(
    model: Any, rows: Tensor, names: Names | None, tensors: bool
) -> tuple[Model, Tensor, int]:
    """A model of tensors, a few rows as it takes them, and how many outputs it has."""
    # Not as many rows as columns, or a function of one row could pass for one of a batch.
    probe = rows[torch.arange(3 if rows.shape[1] == 2 else 2, device=rows.device) % len(rows)]
    takes: Sequence[Any] | None = None
    candidates: Sequence[tuple[Model, Tensor]]
    if exported.is_exported(model):
        module, example, takes = exported.as_module(model)
        sizes = zip(takes, probe.shape[1:], strict=False)
        if len(takes) != probe.ndim - 1 or any(a not in (None, b) for a, b in sizes):
            raise _unfit(probe, names, takes, None)
        candidates = [(module, probe.to(example))]
    elif isinstance(model, nn.Module) or isinstance(getattr(model, "__self__", None), nn.Module):
        module = _private(model)
        weights = [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
        own = [probe.to(weights[0])] if weights else []
        candidates = [(module, form) for form in (*own, *_precisions(probe))]
        takes = _first_width(module)
    elif (estimator := foreign.estimator_of(model)) is not None:
        try:
            candidates = [(way, probe) for way in foreign.from_estimator(model, names)]
        except UsageError as error:
            raise Unfit(str(error)) from None
        takes = (width,) if (width := getattr(estimator, "n_features_in_", None)) else None
    elif callable(model) and not isinstance(model, type):
        candidates = _function_forms(model, probe, names, tensors)
    else:
        raise UsageError(
            "the model must be a torch module, an exported program, a fitted estimator or a "
            f"function, not {'a class' if isinstance(model, type) else type(model).__name__}"
        )
    errors = []
    for candidate, given in candidates:
        try:
            ready, outputs = _probed(candidate, given)
        except Exception as error:
            errors.append(error)
        else:
            return ready, given, outputs
    if ours := [error for error in errors if isinstance(error, UsageError)]:
        raise ours[0]
    telling = min(errors, key=_about_form)
    raise _unfit(probe, names, takes, telling) from telling


def _about_form(error: Exception) -> bool:
    """Whether it probably says only that the rows were of the wrong type or precision."""
    return isinstance(error, TypeError | AttributeError) or "double" in str(error).lower()


def _private(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        model = Tidied(model.__self__, model.__name__)
    model = getattr(model, "_orig_mod", model)  # torch.compile would compile for each batch size
    if any(nn.parameter.is_lazy(weights) for weights in model.parameters()):
        raise UsageError("the model has lazy layers without weights; train it or load them first")
    try:
        private = isolate(model)
    except Exception as error:
        raise UsageError(
            f"the model cannot be copied ({describe(error)}); pass a function that calls it"
        ) from error
    assert isinstance(private, nn.Module)
    return private


def _first_width(module: nn.Module) -> tuple[int] | None:
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    return (module.in_features,) if isinstance(module, nn.Linear) else None


def _precisions(probe: Tensor) -> list[Tensor]:
    return [probe, probe.double() if probe.dtype == torch.float32 else probe.float()]


def _function_forms(
    function: Any, probe: Tensor, names: Names | None, tensors: bool
) -> list[tuple[Model, Tensor]]:
    """The ways to call a plain function, best first. Tensors are best, as they carry gradients."""
    on_tensors = [(Function(function, "tensor"), form) for form in _precisions(probe)]
    on_arrays = [(Function(function, "array"), form) for form in _precisions(probe)]
    on_frames = [(Function(function, "DataFrame", names=names), probe)] if names else []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        of_tensor, of_array = (_answer(ways) for ways in (on_tensors, on_arrays))
    if names and any("feature names" in str(warning.message) for warning in caught):
        # It calls an estimator that knows its columns, and can check their order only by name.
        return [*on_frames]
    if of_tensor is None:
        return [*on_tensors[: int(tensors)], *on_arrays, *on_frames, *on_tensors]
    if of_array is not None:
        # Some names mean one thing on an array and another on a tensor: std, for one.
        same = of_array.shape == of_tensor.shape and torch.allclose(
            of_array.double(), of_tensor.double(), rtol=1e-4, atol=1e-6, equal_nan=True
        )
        if not of_tensor.requires_grad or not (same or tensors):
            return [*on_arrays]
    return [*on_tensors]


def _answer(ways: Sequence[tuple[Model, Tensor]]) -> Tensor | None:
    """What the first way that works returns, on rows that ask for gradients."""
    for way, rows in ways:
        with suppress(Exception), torch.enable_grad():
            answer: Tensor = call(way, rows.detach().requires_grad_())
            return answer
    return None


def _probed(model: Model, probe: Tensor) -> tuple[Model, int]:
    """The model, wrapped if its answer needs it, and how many outputs it has."""
    answer = call(model, probe)
    outputs = foreign.as_outputs(answer, probe).shape[1]
    if isinstance(model, nn.Module):
        plain = isinstance(answer, Tensor) and answer.ndim <= 2 and answer.dtype == probe.dtype
        if not plain or (outputs > 1 and call(model, probe[:1]).ndim != 2):
            return Tidied(model).eval(), outputs
    return model, outputs


def _unfit(
    probe: Tensor, names: Names | None, takes: Sequence[Any] | None, error: Exception | None
) -> Unfit:
    row = tuple(probe.shape[1:])
    given = f"{row[0]} columns" if len(row) == 1 else f"rows of shape {row}"
    given += f" ({listing(names)})" if names and len(row) == 1 and len(names) == row[0] else ""
    if takes is not None and (error is None or tuple(takes) != row):
        wanted = f"{takes[0]} columns" if len(takes) == 1 else f"rows of shape {tuple(takes)}"
        return Unfit(f"the model takes {wanted}, but the data has {given}")
    return Unfit(f"the model fails on the data's {given}: {describe(error) if error else ''}")


def _targets(
    problem: Problem, target: Any, outputs: int, classes: list[Any] | None
) -> Tensor | None:
    count, device = len(problem.inputs), problem.inputs.device
    if target is None:
        return None if outputs == 1 else _largest(problem)
    if classes is not None and len(classes) == 2 and outputs == 1:
        raise UsageError(
            f"the model has one output, its score for class {classes[1]!r}; leave the target out"
        )
    given = np.asarray(target.cpu() if isinstance(target, Tensor) else target).reshape(-1)
    if len(given) not in (1, count):
        raise UsageError(f"there are {len(given)} targets for {count} rows; give one, or one each")
    labels = classes if classes is not None and len(classes) == outputs else None
    try:
        distinct, which = np.unique(given, return_inverse=True)
    except TypeError:
        raise UsageError(
            "the targets must be all numbers or all labels, with none missing"
        ) from None
    columns = [_column(value, outputs, labels) for value in distinct.tolist()]
    return None if outputs == 1 else torch.tensor(columns)[which].to(device).expand(count)


def _column(target: Any, outputs: int, classes: list[Any] | None) -> int:
    """The output that a target names: a class label where there are any, or else a position."""
    for column, label in enumerate(classes or ()):
        if target == label or str(target) == str(label):
            return column
    position = target
    if isinstance(target, str):
        with suppress(ValueError):
            position = int(target)
    if classes and position in classes:
        return classes.index(position)
    # Where the labels are numbers, a position could be mistaken for one.
    by_position = not classes or isinstance(classes[0], str)
    if by_position and position in range(outputs):
        return int(position)
    if classes:
        raise UsageError(f"target {target!r} is not one of the model's classes: {listing(classes)}")
    if outputs == 1:
        raise UsageError(f"target {target!r} does not apply: the model has only one output")
    raise UsageError(f"target {target!r} is not one of the model's outputs, 0 to {outputs - 1}")


def _largest(problem: Problem) -> Tensor:
    largest = torch.empty(len(problem.inputs), dtype=torch.long, device=problem.inputs.device)
    for start in range(0, len(largest), problem.batch_rows):
        rows = slice(start, start + problem.batch_rows)
        outputs = call(problem.model, problem.inputs[rows])
        best, largest[rows] = outputs.max(1)
        if (gap := first_gap(best)) is not None:
            raise NotFinite(start + gap[0])
    return largest
