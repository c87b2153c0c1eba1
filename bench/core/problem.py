"""What a method is given, and what it gives back."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from bench.errors import Skip, UsageError

from .models import Model as Model
from .models import Output, call, for_rows, held_per_row, innermost

Kind = Literal["table", "text", "image", "array"]

# Batches of this size stay in the processor's cache on small models and bound memory on large ones.
BATCH_ROWS = 8192
BATCH_VALUES = 2**18

# glibc returns freed memory to the system beyond twice the largest block that it has freed so far.
# A wide model's activations would then be paged in anew for each batch, at up to half their cost
# again. Freeing one large block, never touched, raises that bar.
torch.empty(31 * 2**20, dtype=torch.uint8)


@dataclass(frozen=True, init=False)
class Problem:
    """Rows to explain on one model.

    model: rows in, one number per row out, in eval mode.
    inputs: (rows, ...). A missing cell is NaN.
    baseline: (1, ...) or (rows, ...); zeros by default.
    background: (n, ...) or (rows, n, ...); the baseline by default.
    generator: seeded, and always on the CPU: draw there, then move to the inputs' device.
    averaged: the reference is the whole background in place of the baseline. A removed feature
        takes its value in each of those rows, and the outputs are averaged.
    population: (n, ...), all the rows that an averaged background was chosen to stand for. A method
        that can afford it explains against these, and returns their mean output as its base value.
        They are in random order, unless they are the background itself, and are only to be read.
    population_total: how many rows there are, where the population is itself a random sample.
    groups: the feature that each number belongs to, as integers that broadcast to the inputs.
        -1 is for a number that equals its reference and belongs to no feature, such as padding.
        Without groups, each number is a feature.
    group_count: how many features the groups make; by default, enough for the largest of them.
    codes: the names of the columns whose numbers stand for categories, and are not quantities.
    batch: model rows in one pass; by default, by the width of a row.
    batch_fitted: the batch was measured and not asked for, so another device measures its own.
    kind: what the rows are; by default a table if they are flat, and otherwise an array.
    """

    model: Model
    inputs: Tensor
    baseline: Tensor
    background: Tensor
    generator: torch.Generator = field(compare=False)
    averaged: bool
    population: Tensor | None
    population_total: int | None
    groups: Tensor | None
    group_count: int | None
    codes: tuple[str, ...]
    batch: int | None
    batch_fitted: bool
    kind: Kind

    def __init__(
        self,
        model: Model,
        inputs: Any,
        baseline: Any = None,
        background: Any = None,
        generator: torch.Generator | None = None,
        *,
        averaged: bool = False,
        population: Tensor | None = None,
        population_total: int | None = None,
        groups: Any = None,
        group_count: int | None = None,
        codes: Sequence[str] = (),
        batch: int | None = None,
        batch_fitted: bool = False,
        kind: Kind | None = None,
    ) -> None:
        inputs = as_real(torch.as_tensor(inputs))
        if inputs.ndim < 2 or inputs.numel() == 0:
            raise UsageError(
                f"inputs must have shape (rows, features, ...), not {tuple(inputs.shape)}"
            )
        if background is not None:
            background = _fit_background(background, inputs)
        if baseline is None and averaged and background is not None:
            baseline = background[:, 0] if background.ndim > inputs.ndim else background[:1]
        baseline = _fit_baseline(0.0 if baseline is None else baseline, inputs)
        if background is None:
            background = baseline if len(baseline) == 1 else baseline[:, None]
        if groups is not None:
            groups = _fit_groups(groups, inputs)
        vars(self).update(
            model=model,
            inputs=inputs,
            baseline=baseline,
            background=background,
            generator=generator or torch.Generator().manual_seed(0),
            averaged=averaged,
            population=population.to(inputs) if averaged and population is not None else None,
            population_total=population_total if averaged else None,
            groups=groups,
            group_count=None if groups is None else group_count or max(1, int(groups.max()) + 1),
            codes=tuple(codes),
            batch=batch,
            batch_fitted=batch_fitted,
            kind=kind or ("table" if inputs.ndim == 2 else "array"),
        )

    @property
    def width(self) -> int:
        """How many numbers a row holds."""
        return math.prod(self.inputs.shape[1:])

    @property
    def features(self) -> int:
        """How many features a row has."""
        return self.group_count or self.width

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of one row's attributions."""
        return tuple(self.inputs.shape[1:]) if self.groups is None else (self.features,)

    @property
    def background_per_row(self) -> bool:
        return self.background.ndim > self.inputs.ndim

    @property
    def is_sampled(self) -> bool:
        """Whether the reference is a sample of a larger population."""
        return self.population is not None and len(self.population) > self.reference.shape[1]

    @property
    def reference(self) -> Tensor:
        """(1 or rows, n, ...): the rows that removed features take their values from."""
        if not self.averaged:
            return self.baseline[:, None]
        return self.background if self.background_per_row else self.background[None]

    @property
    def targets(self) -> Tensor | None:
        """(rows,): which of the original model's outputs each row is explained for."""
        target = self.model.target if isinstance(self.model, Output) else None
        if target is None:
            return None
        return torch.as_tensor(target, device=self.inputs.device).expand(len(self.inputs))

    @property
    def adapter(self) -> Any:
        """The model of tensors with all its outputs, before targets and arguments are applied."""
        return innermost(self.model)

    @property
    def original(self) -> Any:
        """The user's own object: an estimator, a function, or a private copy of a module."""
        ours = type(self.adapter).__module__.startswith("bench.")
        return getattr(self.adapter, "original", self.adapter) if ours else self.adapter

    @property
    def batch_rows(self) -> int:
        """How many rows to give the model in one call."""
        return self.batch or max(4, min(BATCH_ROWS, BATCH_VALUES // self.width))

    def take(self, rows: slice | Tensor) -> "Problem":
        """The same problem on some of its rows, which may come in any order and repeat."""

        def taken(values: Tensor) -> Tensor:
            return values[rows] if len(values) > 1 else values

        return replace(
            self,
            model=for_rows(self.model, rows),
            inputs=self.inputs[rows],
            baseline=taken(self.baseline),
            background=self.background[rows] if self.background_per_row else self.background,
            groups=None if self.groups is None else taken(self.groups),
        )

    def chunks(self, cost: int = 1) -> Iterator["Problem"]:
        """Consecutive parts that each fill one batch, where a row takes `cost` model rows."""
        size = max(1, self.batch_rows // cost)
        for start in range(0, len(self.inputs), size):
            yield self.take(slice(start, start + size))

    def outputs(self, rows: Tensor) -> Tensor:
        """The model on any number of rows, in batches and without gradients.

        Where the model holds something for each row, `rows` are whole copies of the problem's.
        """
        count, size = len(self.inputs), self.batch_rows
        per_row = bool(held_per_row(self.model))
        if per_row and len(rows) % count:
            raise UsageError(
                f"the model holds targets or arguments for {count} rows, and was given {len(rows)}"
            )
        results = []
        with torch.no_grad():
            for start in range(0, len(rows), size):
                part, model = rows[start : start + size], self.model
                if per_row:
                    owners = torch.arange(start, start + len(part), device=rows.device) % count
                    model = for_rows(model, owners)
                results.append(model(part.clone()))  # a model may work in place on its input
        return torch.cat(results)

    def by_feature(self, values: Tensor) -> Tensor:
        """Values of the inputs' shape, summed within each feature: (rows, *feature_shape)."""
        if self.groups is None:
            return values
        values = values.sum_to_size(len(values), *self.groups.shape[1:]).flatten(1)
        places = (self.groups.flatten(1) + 1).expand_as(values)
        totals = values.new_zeros(len(values), self.features + 1)
        return totals.scatter_add_(1, places, values)[:, 1:]

    def by_number(self, values: Tensor) -> Tensor:
        """The inputs' shape, with each feature's value on all its numbers, and 0 on the rest."""
        if self.groups is None:
            return values.reshape(self.inputs.shape)
        places = (self.groups.flatten(1) + 1).expand(len(values), -1)
        padded = torch.cat([torch.zeros_like(values[:, :1]), values], 1)
        return padded.gather(1, places).view(-1, *self.groups.shape[1:]).expand_as(self.inputs)

    def require_quantities(self) -> None:
        """Raise Skip unless every number is a quantity, which can be scaled and interpolated."""
        if self.codes:
            more = f" and {len(self.codes) - 1} more" if len(self.codes) > 1 else ""
            raise Skip(f"needs real numbers, and there are categories in {self.codes[0]!r}{more}")
        for rows in (self.inputs, self.baseline, self.background):
            # The sum is the quick test.
            if not rows.sum().isfinite() and not rows.isfinite().all():
                raise Skip("needs real numbers, and some cells are missing or infinite")


@dataclass(frozen=True)
class Attribution:
    """A method's answer, where a bare tensor would not say enough.

    values: the inputs' shape or, from a method that takes features, (rows, *feature_shape).
    base_value: the output that the values start from, one number or (rows,); if None, the output
        on the reference.
    notes: caveats that reports show beside the method, one line each.
    detail: where features are groups, finer values of the inputs' shape, such as a map of pixels.
    errors: the values' standard errors, with the reference's share; 0 where exact. None if unknown.
    on_population: the values are against `Problem.population`, and not `Problem.reference`.
    """

    values: Tensor
    base_value: Tensor | float | None = None
    notes: tuple[str, ...] = ()
    detail: Tensor | None = None
    errors: Tensor | None = None
    on_population: bool = False


def has_gradients(problem: Problem) -> bool:
    """Whether the model's output can be differentiated with respect to its input."""
    few = problem.take(slice(2))
    rows = few.inputs.detach().clone().requires_grad_()
    try:
        with torch.enable_grad():
            total = call(few.model, rows + 0).sum()
            (gradient,) = torch.autograd.grad(total, rows, allow_unused=True)
    except (RuntimeError, TypeError):
        return False
    return gradient is not None


def as_real(values: Tensor) -> Tensor:
    """Whole numbers as floats, in a precision that holds every one of them exactly."""
    if values.is_floating_point():
        return values
    wide = values.double()
    largest = float(wide.abs().max()) if wide.numel() else 0.0
    require_exact(largest)
    return wide if largest > 2**24 else wide.to(torch.get_default_dtype())


def require_exact(largest: float) -> None:
    """Refuse whole numbers of a size that even float64 would round."""
    if largest >= 2**53:
        raise UsageError(f"a whole number near {largest:.3g} is too large to explain unrounded")


def _fit_baseline(baseline: Any, inputs: Tensor) -> Tensor:
    given = torch.as_tensor(baseline, dtype=inputs.dtype, device=inputs.device)
    row = inputs.shape[1:]
    if given.ndim == 0 or given.shape == row:
        return given.expand(1, *row).contiguous()
    if given.shape[1:] != row or len(given) not in (1, len(inputs)):
        raise UsageError(
            f"the baseline has shape {tuple(given.shape)}; give one row {tuple(row)} "
            f"or one per row {tuple(inputs.shape)}"
        )
    return given


def _fit_background(background: Any, inputs: Tensor) -> Tensor:
    given = torch.as_tensor(background, dtype=inputs.dtype, device=inputs.device)
    row = inputs.shape[1:]
    shared = given.shape[1:] == row
    per_row = given.shape[2:] == row and len(given) == len(inputs)
    if given.numel() == 0 or not (shared or per_row):
        raise UsageError(
            f"the background has shape {tuple(given.shape)}; give rows of shape {tuple(row)}, "
            "as one set or one set per row"
        )
    return given


def _fit_groups(groups: Any, inputs: Tensor) -> Tensor:
    given = torch.as_tensor(groups, device=inputs.device)
    shape = tuple(given.shape)
    while given.ndim < inputs.ndim:
        given = given[None]
    sizes = zip(given.shape, inputs.shape, strict=False)
    fits = given.ndim == inputs.ndim and all(size in (1, whole) for size, whole in sizes)
    if given.is_floating_point() or not fits:
        raise UsageError(
            f"groups must be integers in the shape of a row, {tuple(inputs.shape[1:])}, "
            f"not {str(given.dtype).removeprefix('torch.')} of shape {shape}"
        )
    return given.long()
