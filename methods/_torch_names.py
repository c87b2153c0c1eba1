"""Every private name of torch that the methods use, so that a new release breaks one file."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

# What `pack_padded_sequence` and `pad_packed_sequence` call.
PACK, UNPACK = torch._pack_padded_sequence, torch._pad_packed_sequence


class DispatchMode(TorchDispatchMode):
    """Sees each operation that torch runs, in `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first call imports the compiler, which takes seconds


def arguments(op: Any) -> list[Any]:
    """The arguments that an operation declares."""
    return list(op._schema.arguments)


def overload(op: Any) -> str:
    """The "Tensor" of aten.add.Tensor."""
    return str(op._overloadname)


def saved(node: Any, name: str) -> Any:
    """The argument `name` that an autograd node kept, or None."""
    return getattr(node, f"_saved_{name}", None)


def with_weight(layer: nn.Module, rows: Tensor, weight: Tensor) -> Tensor:
    """A dense or convolutional layer with another weight and no bias."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return layer._conv_forward(rows, weight, None)
    return functional.linear(rows, weight)


def viewed(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, if any."""
    return tensor._base
