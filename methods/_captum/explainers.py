"""What every Captum adapter shares: the tuned gradient, and the limit on running as shipped."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil
import torch
from torch import Tensor

import bench
from bench.core.models import Output, RowCounter, for_rows

from .._shared.autograd import leaf

# As shipped, Captum makes a tensor and a gradient for each model row.
_BYTES_PER_OUTPUT = 500


def module_of(problem: bench.Problem) -> Output:
    """The problem's model as a module, which is what Captum attaches its hooks to."""
    return problem.model if isinstance(problem.model, Output) else Output(problem.model)


def for_repeats(problem: bench.Problem, times: int) -> bench.Problem:
    """With the model for each row `times` times in succession, as Captum repeats its samples."""
    owners = torch.arange(len(problem.inputs), device=problem.inputs.device)
    return replace(problem, model=for_rows(problem.model, owners.repeat_interleave(times)))


def summed_gradient(
    forward_fn: Callable[..., Tensor], inputs: tuple[Tensor, ...], *_: Any, **__: Any
) -> tuple[Tensor, ...]:
    """Every row's gradient from one autograd node, where Captum's own makes a node per row."""
    with torch.enable_grad():
        # The copy is for models that work in place on their input.
        return torch.autograd.grad(forward_fn(inputs[0].clone()).sum(), inputs)


def explainer(
    kind: str | type,
    problem: bench.Problem,
    *,
    stock: bool,
    cost: int = 1,
    gradient: Callable[..., tuple[Tensor, ...]] = summed_gradient,
) -> Any:
    """Captum's class `kind` on the problem's model, where a row takes `cost` model rows."""
    import captum.attr

    if stock:
        check_memory(problem, len(problem.inputs) * cost)
    made = (getattr(captum.attr, kind) if isinstance(kind, str) else kind)(module_of(problem))
    if not stock:
        made.gradient_func = gradient
    return made


def check_memory(problem: bench.Problem, model_rows: int) -> None:
    """Refuse one batch whose inputs and saved activations alone take half the machine's memory."""
    if model_rows <= problem.batch_rows:
        return
    first = problem.take(slice(1))
    row = leaf(first.inputs)
    saved: dict[int, int] = {}

    def measure(tensor: Tensor) -> Tensor:
        if not tensor.is_leaf:
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(measure, lambda tensor: tensor):
        Output.of(first.model, None, RowCounter())(row.clone())  # not a counted row
    needed = model_rows * (sum(saved.values()) + 3 * row.nbytes + _BYTES_PER_OUTPUT)
    limit = psutil.virtual_memory().total / 2
    if needed > limit:
        raise bench.Skip(
            f"as shipped, Captum takes all {model_rows:,} model rows at once, which needs over "
            f"{needed / 2**30:,.1f} GiB; the limit is {limit / 2**30:,.1f} GiB, half this "
            "machine's memory. Use fewer rows, or leave out stock=true"
        )
