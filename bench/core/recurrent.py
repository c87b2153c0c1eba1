"""Gradients through recurrent layers on a GPU, where cuDNN gives none in eval mode."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

RECURRENT_LAYERS = frozenset({torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu})
"""The functions that `nn.LSTM`, `nn.GRU` and `nn.RNN` call."""


def differentiable(rows: Tensor) -> AbstractContextManager[Any]:
    """Surrounds a pass on `rows`, so that its gradient can be taken afterwards."""
    return WithoutDropout() if rows.is_cuda and rows.requires_grad else nullcontext()


class WithoutDropout(TorchFunctionMode):
    """Runs recurrent layers in train mode with no dropout, which gives eval mode's values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in RECURRENT_LAYERS:
            # The dropout rate and the mode come one place later for a packed sequence.
            at = 6 if is_packed(args) else 5
            args = (*args[:at], 0.0, True, *args[at + 2 :])
        return func(*args, **(kwargs or {}))


def is_packed(args: tuple[Any, ...]) -> bool:
    """Whether a recurrent layer's arguments start with a packed sequence's data and sizes."""
    return isinstance(args[1], Tensor) and args[1].dtype == torch.int64
