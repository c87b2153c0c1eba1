"""How many rows a pass takes: what fits this model on this device, and fewer if memory runs out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .models import call
from .problem import Problem
from .torch_names import viewed

PASS_BYTES = 2**27  # what one pass may hold on the CPU
GPU_SHARE = 0.2  # and on a GPU, of its memory; a method may hold several passes at once
GPU_ROWS = 2**15  # CUDA's grids end at 65,535, past which fused attention has failed

T = TypeVar("T")


def pass_bytes(device: torch.device) -> int:
    """What one pass may hold."""
    if device.type == "cuda":
        return int(GPU_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return PASS_BYTES


def fitted(problem: Problem) -> Problem:
    """With a batch that suits what a pass of the model holds, unless it has one already."""
    if problem.batch is not None:
        return problem
    room, one = pass_bytes(problem.inputs.device), _counted_pass(problem, 1)
    if one.activations > room:
        return replace(problem, batch=1, batch_fitted=True)
    # The difference between two sizes leaves out what does not grow with the rows: the weights.
    per_row = max(_counted_pass(problem, 2).bytes - one.bytes, problem.inputs[0].nbytes)
    rows = max(1, room // per_row)
    if problem.inputs.is_cuda:
        return replace(problem, batch=min(GPU_ROWS, rows), batch_fitted=True)
    if rows >= problem.batch_rows:
        return problem
    return replace(problem, batch=rows, batch_fitted=True)


def shrinking(problem: Problem, work: Callable[[Problem], T]) -> T:
    """`work(problem)`, again with half the batch for as long as it runs out of memory."""
    while True:
        try:
            return work(problem)
        except (MemoryError, RuntimeError) as error:
            if problem.batch_rows == 1 or not _is_out_of_memory(error):
                raise
        problem = replace(problem, batch=problem.batch_rows // 2)


def _is_out_of_memory(error: Exception) -> bool:
    # On the CPU torch raises a plain RuntimeError.
    known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known or "DefaultCPUAllocator" in str(error)


def _counted_pass(problem: Problem, rows: int) -> "_Results":
    """All that a pass makes, or keeps for its backward pass. It is counted, and not held."""
    few = problem.take(torch.zeros(rows, dtype=torch.long, device=problem.inputs.device))
    seen = _Results()
    saving: Any = torch.autograd.graph.saved_tensors_hooks(seen.count, lambda tensor: tensor)
    with torch.enable_grad(), saving, seen:
        try:
            call(few.model, few.inputs.detach().clone().requires_grad_() + 0)
        except Exception:  # such as a model that takes no rows which ask for gradients
            return _Results()
    return seen


class _Results(TorchFunctionMode):
    """Counts each block of memory that a result lies in, once.

    activations: the bytes of those results that surely grow with the rows.
    """

    def __init__(self) -> None:
        super().__init__()
        self.bytes = self.activations = 0
        self.counted: WeakSet[torch.UntypedStorage] = WeakSet()

    def count(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided:
            return
        if (storage := tensor.untyped_storage()) not in self.counted:
            self.counted.add(storage)
            self.bytes += storage.nbytes()
            if tensor.grad_fn is not None and viewed(tensor) is None:
                self.activations += storage.nbytes()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for part in result if isinstance(result, tuple | list) else [result]:
            if isinstance(part, Tensor):
                self.count(part)
        return result
