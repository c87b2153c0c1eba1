"""Where a model runs, and in what arithmetic."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from bench.errors import UsageError

from .isolation import claim
from .models import call
from .problem import Problem

MISPLACED = (
    "the model holds a tensor or a network that is not on the same device as its rows, and that "
    "cannot be moved for it; give a torch module that has it as an attribute, or put it on the "
    "device yourself"
)


def require(device: str | None) -> None:
    """Refuse a GPU that is not there."""
    if device == "cuda" and not torch.cuda.is_available():
        build = "" if torch.version.cuda else f" (torch {torch.__version__} is built without CUDA)"
        raise UsageError(f"--device {device} needs a GPU, and torch finds none{build}")


def move(module: nn.Module, device: str) -> nn.Module:
    """Move a private module, with what `Module.to` leaves behind.

    That is its plain tensors, also in lists and dicts, and the devices that it has noted down.
    """
    if not all(weight.device.type == device for weight in module.parameters()):
        module.to(device)
    for part in module.modules():
        for name, buffer in part.named_buffers(recurse=False, remove_duplicate=False):
            setattr(part, name, _moved(buffer, device))
        for name, value in list(vars(part).items()):
            if (moved := _moved(value, device)) is not value:
                vars(part)[name] = moved
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                node.args = fx.node.map_aggregate(node.args, lambda v: _moved(v, device))
                node.kwargs = fx.node.map_aggregate(node.kwargs, lambda v: _moved(v, device))
            part.recompile()
    return claim(module)


def _moved(value: Any, device: str) -> Any:
    """The value itself, unless something in it has to move."""
    if isinstance(value, Tensor):
        return value if value.device.type == device else value.to(device)
    if isinstance(value, torch.device):
        return value if value.type == device else torch.device(device)
    if type(value) not in (list, tuple, dict):
        return value
    parts = list(value.values() if isinstance(value, dict) else value)
    moved = [_moved(part, device) for part in parts]
    if all(new is old for new, old in zip(moved, parts, strict=True)):
        return value
    return dict(zip(value, moved, strict=True)) if isinstance(value, dict) else type(value)(moved)


def require_for(precision: str | None, problem: Problem) -> None:
    if precision == "tf32" and used_by(problem) != "cuda":
        raise UsageError("the precision tf32 is for a GPU; add the device cuda, or leave it out")


def is_mismatch(error: BaseException | None) -> bool:
    """Whether torch raised it for tensors on different devices. It has no class for that."""
    phrases = ("same device", "should be the same", "indices should be either on cpu")
    message = str(error) if isinstance(error, RuntimeError) else ""
    return "cuda" in message and any(phrase in message for phrase in phrases)


def used_by(problem: Problem) -> str:
    """Where the model computes. A function may take its rows to a GPU by itself."""
    if problem.inputs.is_cuda or not torch.cuda.is_initialized():
        return problem.inputs.device.type
    first, seen = problem.take(slice(1)), _SeesGpu()
    # A model that fails will fail again where that is reported.
    with torch.no_grad(), suppress(Exception), seen:
        call(first.model, first.inputs.clone())
    return "cuda" if seen.gpu else "cpu"


class _SeesGpu(TorchFunctionMode):
    gpu = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.gpu |= isinstance(result, Tensor) and result.is_cuda
        return result


@contextmanager
def arithmetic(precision: str | None = None, *, on_gpu: bool = True) -> Iterator[None]:
    """On a GPU, float32 keeps all its digits unless `precision` is "tf32", which keeps three.

    on_gpu: the work may run there. If not, the switches are left alone, as they are the process's.
    """
    with ExitStack() as undo:
        if on_gpu and torch.cuda.is_available():
            _set_precision("tf32" if precision == "tf32" else "ieee", undo)
        yield


def _set_precision(wanted: str, undo: ExitStack) -> None:
    """torch has an older and a newer set of switches, and reading an older one raises where the
    two disagree. So both are set, and a newer one that followed its parent goes on doing so."""
    backends: Any = torch.backends
    allowed = wanted == "tf32"
    for kernels in _gpu_kernels():
        _restore_later(kernels, backends.cudnn, undo)  # whose switch is the parent of all three
    _restore_later(backends.mkldnn.matmul, backends.mkldnn, undo)
    with suppress(RuntimeError):
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        backends.cudnn.allow_tf32 = allowed
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        backends.cuda.matmul.allow_tf32 = allowed
    for kernels in _gpu_kernels():
        kernels.fp32_precision = wanted


def _restore_later(switch: Any, parent: Any, undo: ExitStack) -> None:
    follows = switch.fp32_precision == parent.fp32_precision
    undo.callback(setattr, switch, "fp32_precision", "none" if follows else switch.fp32_precision)


def _gpu_kernels() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]


def rounds_to_tf32(values: Tensor) -> bool:
    """Whether products of these values are rounded to TF32 now."""
    single = values.is_cuda and values.dtype == torch.float32
    return single and any(kernels.fp32_precision == "tf32" for kernels in _gpu_kernels())
