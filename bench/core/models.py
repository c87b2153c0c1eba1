"""Models as methods see them: one number per row, with each row's target and further inputs.

A model that holds something for each row takes those rows in order, or several whole copies of them
one after another. `for_rows` gives the same model for other rows.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bench.errors import UsageError

from . import limits
from .recurrent import differentiable

Model = Callable[[Tensor], Tensor]


@dataclass
class RowCounter:
    """Model rows evaluated. Copies of a model keep counting on the same one."""

    rows: int = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


ALL_ROWS = RowCounter()
"""The rows that methods and metrics have passed in this process, which progress follows."""


def on_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
    """For a hook on all modules, which must leave alone those that other threads are running."""
    owner = threading.current_thread()
    return lambda *given: hook(*given) if threading.current_thread() is owner else None


def call(model: Callable[..., Any], rows: Tensor, /, **arguments: Tensor) -> Any:
    """The model's whole answer. Any module that a plain function uses is in eval mode meanwhile."""
    if isinstance(model, nn.Module):
        with differentiable(rows):
            return model(rows, **arguments)
    switched: list[nn.Module] = []

    def switch(module: nn.Module, _: Any) -> None:
        if module.training:
            module.training = False
            switched.append(module)

    try:
        with register_module_forward_pre_hook(on_this_thread(switch)), differentiable(rows):
            return model(rows, **arguments)
    finally:
        for module in switched:
            module.training = True


class _Wrapper(nn.Module):
    """A module around a model that may be a plain function."""

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.training = False

    def train(self, mode: bool = True) -> Self:
        if isinstance(self.model, nn.Module):
            set_mode(self.model, mode)
        self.training = mode
        return self


class WithArguments(_Wrapper):
    """Calls `model(rows, **arguments)`. Each argument, such as a mask, has one entry a row."""

    def __init__(self, model: Callable[..., Any], /, **arguments: Tensor) -> None:
        super().__init__(model)
        for name, values in arguments.items():
            self.register_buffer(name, values, persistent=False)

    @property
    def arguments(self) -> dict[str, Tensor]:
        return dict(self.named_buffers(recurse=False, remove_duplicate=False))

    def forward(self, rows: Tensor) -> Any:
        arguments = {name: _tiled(values, len(rows)) for name, values in self.arguments.items()}
        return call(self.model, rows, **arguments)


class Output(_Wrapper):
    """One output of `model`: column `target`, each row's own column, or its only one."""

    def __init__(
        self, model: Model, target: int | Tensor | None = None, counter: RowCounter | None = None
    ) -> None:
        super().__init__(model)
        self.target = target
        self.counter = counter or RowCounter()

    @classmethod
    def of(cls, model: Model, targets: Tensor | None, counter: RowCounter | None = None) -> Self:
        """With one number for targets that are all alike, and never one Output around another."""
        if isinstance(model, Output):
            return cls(model.model, model.target, counter or model.counter)
        if targets is not None and bool((targets == targets[0]).all()):
            return cls(model, int(targets[0]), counter)
        return cls(model, targets, counter)

    def count(self, rows: int) -> None:
        """Call this before a pass of so many rows, also one that goes around this module."""
        limits.spend(rows)
        self.counter.rows += rows
        ALL_ROWS.rows += rows

    def forward(self, rows: Tensor) -> Tensor:
        self.count(rows.shape[0])
        result: Tensor = call(self.model, rows)
        if isinstance(self.target, Tensor):
            return result.gather(1, _tiled(self.target, len(rows))[:, None])[:, 0]
        if self.target is not None:
            return result[:, self.target]
        if result.numel() != rows.shape[0]:
            raise UsageError(
                f"the model returned shape {tuple(result.shape)} for {len(rows)} rows; "
                "expected one number per row, or targets"
            )
        return result if result.ndim == 1 else result.reshape(-1)


def _tiled(values: Tensor, rows: int) -> Tensor:
    copies, rest = divmod(rows, len(values))
    if rest:
        raise UsageError(
            f"this model holds targets or arguments for {len(values)} rows and was given {rows}; "
            "choose rows with problem.take, which keeps them together"
        )
    return values if copies == 1 else values.repeat(copies, *[1] * (values.ndim - 1))


def held_per_row(model: Model) -> list[Tensor]:
    """The targets and arguments that `model` holds for more than one row."""
    if isinstance(model, Output):
        own = [model.target] if isinstance(model.target, Tensor) else []
    elif isinstance(model, WithArguments):
        own = list(model.arguments.values())
    else:
        return []
    return [values for values in own if len(values) > 1] + held_per_row(model.model)


def for_rows(model: Model, rows: slice | Tensor) -> Model:
    """The same model for some of its rows, in any order. One for a single row takes any batch."""
    if not held_per_row(model):
        return model

    def taken(values: Any) -> Any:
        return values[rows] if isinstance(values, Tensor) and len(values) > 1 else values

    if isinstance(model, Output):
        return Output(for_rows(model.model, rows), taken(model.target), model.counter)
    assert isinstance(model, WithArguments)
    arguments = {name: taken(values) for name, values in model.arguments.items()}
    return WithArguments(for_rows(model.model, rows), **arguments)


def innermost(model: Model) -> Model:
    """The model without its targets and arguments."""
    return innermost(model.model) if isinstance(model, _Wrapper) else model


def set_mode(module: nn.Module, training: bool) -> None:
    # Through the class: torch.export puts a `train` that raises on the instance.
    type(module).train(module, training)


def weights(model: Model) -> list[Tensor]:
    """A module's parameters and buffers. Other models show none."""
    state = model.state_dict().values() if isinstance(model, nn.Module) else ()
    return [value for value in state if isinstance(value, Tensor)]
