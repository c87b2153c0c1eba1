"""Rewrites of packed sequences and CUDA's fused cells, in the form that `lowering` describes."""

from typing import Any

import torch
from torch import Tensor

from .operations import aten
from .pairs import Pair, apply


def _pack(
    outputs: list[Pair], input: Pair, lengths: Tensor, batch_first: bool
) -> list[Pair | Tensor]:
    """Packing picks steps. Packing the steps' own numbers shows which."""
    data, sizes = outputs
    numbers = torch.arange(input.shape[:2].numel(), device=data.x.device).view(input.shape[:2])
    picked, _ = data.op(numbers, lengths, batch_first)
    steps = input.reshape(-1, *input.shape[2:])
    return [apply(aten.index_select.default, steps, 0, picked), sizes.x]


def _gates(values: Any, bias: Tensor | None, count: int) -> list[Any]:
    values = values if bias is None else values + bias
    size = values.shape[1] // count
    return [apply(aten.slice.Tensor, values, 1, at * size, (at + 1) * size) for at in range(count)]


def _sigmoid(value: Any) -> Any:
    return apply(aten.sigmoid.default, value)


def _tanh(value: Any) -> Any:
    return apply(aten.tanh.default, value)


def _both_gates(args: dict[str, Any], count: int) -> list[list[Any]]:
    return [_gates(args[f"{of}_gates"], args[f"{of}_bias"], count) for of in ("input", "hidden")]


def _lstm_cell(outputs: list[Pair], cx: Any, **rest: Any) -> list[Pair]:
    admit, forget, new, emit = (a + b for a, b in zip(*_both_gates(rest, 4), strict=True))
    cell = _sigmoid(forget) * cx + _sigmoid(admit) * _tanh(new)
    return [_sigmoid(emit) * _tanh(cell), cell]


def _gru_cell(outputs: list[Pair], hx: Any, **rest: Any) -> Pair:
    given, hidden = _both_gates(rest, 3)
    reset, keep = _sigmoid(given[0] + hidden[0]), _sigmoid(given[1] + hidden[1])
    new = _tanh(given[2] + reset * hidden[2])
    return (hx - new) * keep + new


REWRITES: dict[str, Any] = {
    "_pack_padded_sequence": _pack,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
