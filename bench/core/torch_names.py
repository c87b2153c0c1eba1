"""Every private name of torch that we use, so that a new release breaks one file."""

from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

# What `pack_padded_sequence` and `pad_packed_sequence` call.
PACK, UNPACK = torch._pack_padded_sequence, torch._pad_packed_sequence

UNFUSED_ATTENTION = torch.ops.aten._scaled_dot_product_attention_math
"""Attention in simple operations, which gives its output and its weights."""

SHAPE_CHECKS = "_guards_fn"
"""The submodule with which an exported program checks its input."""

WEIGHT_TABLES = ("_parameters", "_buffers")
"""Where a module keeps its tensors."""

HOOK_KIND = "_is_full_backward_hook"
"""An attribute of a module that stays set once its backward hook is removed."""


def cpu_has_bfloat16() -> bool:
    """Whether it has instructions for that type. Older releases of torch tell it only for x86."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(capabilities.get("bf16") or torch.cpu._is_avx512_bf16_supported())


class DispatchMode(TorchDispatchMode):
    """Sees each operation that torch runs, in `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first call imports the compiler, which takes seconds


def attributes(module: nn.Module) -> dict[str, Any]:
    """Its own, with its submodules and buffers."""
    return vars(module) | module._modules | module._buffers


def name(op: Any) -> str:
    """The "aten::add" of aten.add.Tensor, and "" for what is no operation."""
    return str(op._schema.name) if hasattr(op, "_schema") else ""


def arguments(op: Any) -> list[Any]:
    """The arguments that an operation declares."""
    return list(op._schema.arguments)


def overload(op: Any) -> str:
    """The "Tensor" of aten.add.Tensor."""
    return str(op._overloadname)


def saved(node: Any, argument: str) -> Any:
    """The `argument` that an autograd node kept, or None."""
    return getattr(node, f"_saved_{argument}", None)


def with_weight(layer: nn.Module, rows: Tensor, weight: Tensor) -> Tensor:
    """A dense or convolutional layer with another weight and no bias."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return layer._conv_forward(rows, weight, None)
    return functional.linear(rows, weight)


def viewed(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, if any."""
    return tensor._base


def redispatch(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Run the body of one of torch's Python functions, so that a mode sees the calls in it."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    # Older releases: a copy of the function whose first step finds no mode to hand over to.
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    body = FunctionType(function.__code__, names, argdefs=function.__defaults__)
    return body(*args, **kwargs)


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` was given, or any other model as it is."""
    return getattr(model, "_orig_mod", model)


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that shares its memory until either is written to, unless NumPy or a file owns it."""
    with suppress(AttributeError, RuntimeError):
        return tensor._lazy_clone()
    return tensor.clone()
