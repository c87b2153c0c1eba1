"""Models as methods see them: a private copy, in eval mode, with one number per row."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bench.errors import UsageError

from .problem import Model, Problem


@dataclass
class RowCounter:
    """Model rows evaluated. Copies of a model keep counting on the same one."""

    rows: int = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def call(model: Model, rows: Tensor) -> Any:
    """The model's whole answer. Any module that a plain function uses is in eval mode meanwhile."""
    if isinstance(model, nn.Module):
        return model(rows)
    switched: list[nn.Module] = []

    def switch(module: nn.Module, _: Any) -> None:
        if module.training:
            module.training = False
            switched.append(module)

    try:
        with register_module_forward_pre_hook(switch):
            return model(rows)
    finally:
        for module in switched:
            module.training = True


class Output(nn.Module):
    """One output of `model`: column `target`, or its only one."""

    def __init__(
        self, model: Model, target: int | Tensor | None = None, counter: RowCounter | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.target = target
        self.counter = counter or RowCounter()
        self.training = False

    def forward(self, rows: Tensor) -> Tensor:
        self.counter.rows += rows.shape[0]
        result: Tensor = call(self.model, rows)
        if isinstance(self.target, Tensor):
            if len(rows) != len(self.target):
                raise UsageError(
                    "these rows have different targets; declare the metric with per_row=True"
                )
            return result.gather(1, self.target[:, None])[:, 0]
        if self.target is not None:
            return result[:, self.target]
        if result.numel() != rows.shape[0]:
            raise UsageError(
                f"the model returned shape {tuple(result.shape)} for {len(rows)} rows; "
                "expected one number per row, or targets"
            )
        return result if result.ndim == 1 else result.reshape(-1)

    def train(self, mode: bool = True) -> Self:
        if isinstance(self.model, nn.Module):
            _set_mode(self.model, mode)
        self.training = mode
        return self


def _set_mode(module: nn.Module, training: bool) -> None:
    # Through the class: torch.export puts a `train` that raises on the instance.
    type(module).train(module, training)


def isolate(model: Model) -> Model:
    """A frozen copy in eval mode, so that nothing a method does reaches the original."""
    if not isinstance(model, nn.Module):
        return model
    # Activations that a module keeps from a training step cannot be deep-copied while attached.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    private = copy.deepcopy(model, memo)
    _set_mode(private, False)
    for parameter in private.parameters():
        parameter.requires_grad_(False)
    for module in private.modules():
        if isinstance(module, nn.TransformerEncoder):
            # Its shortcut, taken only without gradients, zeroes padded positions: methods with and
            # without gradients would explain two different functions.
            module.use_nested_tensor = False
    return private


def weights(model: Model) -> list[Tensor]:
    """A module's parameters and buffers. Other models show none."""
    state = model.state_dict().values() if isinstance(model, nn.Module) else ()
    return [value for value in state if isinstance(value, Tensor)]


def target_groups(
    problem: Problem, targets: Tensor | None
) -> Iterator[tuple[int | None, Tensor, Problem]]:
    """For each distinct target: it, the indices of its rows, and the problem on those rows."""
    if targets is None:
        yield None, torch.arange(len(problem.inputs), device=problem.inputs.device), problem
        return
    for target in targets.unique().tolist():
        rows = (targets == target).nonzero()[:, 0]
        yield target, rows, problem.take(rows)


def has_gradients(problem: Problem) -> bool:
    """Whether the model's output can be differentiated with respect to its input."""
    rows = problem.inputs[:2].detach().clone().requires_grad_()
    try:
        with torch.enable_grad():
            total = call(problem.model, rows + 0).sum()
            (gradient,) = torch.autograd.grad(total, rows, allow_unused=True)
    except (RuntimeError, TypeError):
        return False
    return gradient is not None
