"""What a method is given, and what it gives back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from bench.errors import UsageError

Model = Callable[[Tensor], Tensor]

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
    inputs: (rows, ...).
    baseline: (1, ...) or (rows, ...); zeros by default.
    background: (n, ...) or (rows, n, ...); the baseline by default.
    generator: seeded, and always on the CPU: draw there, then move to the inputs' device.
    """

    model: Model
    inputs: Tensor
    baseline: Tensor
    background: Tensor
    generator: torch.Generator = field(compare=False)

    def __init__(
        self,
        model: Model,
        inputs: Any,
        baseline: Any = None,
        background: Any = None,
        generator: torch.Generator | None = None,
    ) -> None:
        inputs = torch.as_tensor(inputs)
        if inputs.ndim < 2 or inputs.numel() == 0:
            raise UsageError(
                f"inputs must have shape (rows, features, ...), not {tuple(inputs.shape)}"
            )
        if not inputs.is_floating_point():
            inputs = inputs.to(torch.get_default_dtype())
        baseline = _fit_baseline(0.0 if baseline is None else baseline, inputs)
        if background is None:
            background = baseline if len(baseline) == 1 else baseline[:, None]
        vars(self).update(
            model=model,
            inputs=inputs,
            baseline=baseline,
            background=_fit_background(background, inputs),
            generator=generator or torch.Generator().manual_seed(0),
        )

    @property
    def features(self) -> int:
        """How many numbers a row holds."""
        return self.inputs[0].numel()

    @property
    def background_per_row(self) -> bool:
        return self.background.ndim > self.inputs.ndim

    @property
    def batch_rows(self) -> int:
        """How many rows to give the model in one call."""
        return max(4, min(BATCH_ROWS, BATCH_VALUES // self.features))

    def take(self, rows: slice | Tensor) -> "Problem":
        """The same problem on some of its rows."""
        return replace(
            self,
            inputs=self.inputs[rows],
            baseline=self.baseline[rows] if len(self.baseline) > 1 else self.baseline,
            background=self.background[rows] if self.background_per_row else self.background,
        )

    def chunks(self, cost: int = 1) -> Iterator["Problem"]:
        """Consecutive parts that each fill one batch, where a row takes `cost` model rows."""
        size = max(1, self.batch_rows // cost)
        for start in range(0, len(self.inputs), size):
            yield self.take(slice(start, start + size))

    def outputs(self, rows: Tensor) -> Tensor:
        """The model on any number of rows, in batches and without gradients."""
        with torch.no_grad():
            # The copy is for models that work in place on their input.
            return torch.cat([self.model(part.clone()) for part in rows.split(self.batch_rows)])


@dataclass(frozen=True)
class Attribution:
    """A method's answer, where a bare tensor would not say enough.

    values: the inputs' shape.
    base_value: the output that the values start from, one number or (rows,); f(baseline) if None.
    notes: caveats that reports show beside the method, one line each.
    """

    values: Tensor
    base_value: Tensor | float | None = None
    notes: tuple[str, ...] = ()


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
