"""How many rows a pass takes: what fits this model on this device, and fewer if memory runs out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .models import call
from .problem import Problem

PASS_BYTES = 2**27  # what one pass may hold on the CPU
GPU_SHARE = 0.2  # and on a GPU, of its memory; a method may hold several passes at once
GPU_ROWS = 2**15  # CUDA's grids end at 65,535, past which fused attention has failed

T = TypeVar("T")


def fitted(problem: Problem) -> Problem:
    """With a batch that suits what a pass of the model holds, unless it has one already."""
    if problem.batch is not None:
        return problem
    # The difference between two sizes leaves out what does not grow with the rows: the weights.
    per_row = max(_held_bytes(problem, 2) - _held_bytes(problem, 1), problem.inputs[0].nbytes)
    device = problem.inputs.device
    if device.type == "cuda":
        room = GPU_SHARE * torch.cuda.get_device_properties(device).total_memory
        return replace(
            problem, batch=max(1, min(GPU_ROWS, int(room // per_row))), batch_fitted=True
        )
    if PASS_BYTES // per_row >= problem.batch_rows:
        return problem
    return replace(problem, batch=max(1, PASS_BYTES // per_row), batch_fitted=True)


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


def _held_bytes(problem: Problem, rows: int) -> int:
    """All that a pass makes, or keeps for its backward pass."""
    few = problem.take(torch.zeros(rows, dtype=torch.long, device=problem.inputs.device))
    seen = _Results()
    saving = torch.autograd.graph.saved_tensors_hooks(seen.keep, lambda tensor: tensor)
    with torch.enable_grad(), saving, seen:
        try:
            call(few.model, few.inputs.detach().clone().requires_grad_() + 0)
        except Exception:  # such as a model that takes no rows which ask for gradients
            return 0
    return sum(storage.nbytes() for storage in seen.storages.values())


class _Results(TorchFunctionMode):
    """Holds on to the memory of every result, so that none is reused and counted once."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: dict[int, torch.UntypedStorage] = {}

    def keep(self, tensor: Tensor) -> Tensor:
        if tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            self.storages[id(storage)] = storage
        return tensor.detach()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for part in result if isinstance(result, tuple | list) else [result]:
            if isinstance(part, Tensor):
                self.keep(part)
        return result
