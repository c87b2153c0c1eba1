"""Rewrites of packed sequences and fused kernels, in the form that `lowering` describes."""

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


def _lstm_step(gates: list[Any], cell: Any) -> list[Any]:
    admit, forget, new, emit = gates
    cell = _sigmoid(forget) * cell + _sigmoid(admit) * _tanh(new)
    return [_sigmoid(emit) * _tanh(cell), cell]


def _lstm_cell(outputs: list[Pair], cx: Any, **rest: Any) -> list[Pair]:
    return _lstm_step([a + b for a, b in zip(*_both_gates(rest, 4), strict=True)], cx)


def _lstm_layer(outputs: list[Pair], input: Any, hx_: Any, cx_: Any, **rest: Any) -> list[Pair]:
    """oneDNN's kernel: one layer in one direction, on (steps, rows, width)."""
    steps, rows, width = outputs[0].shape
    given = apply(aten.mm.default, input.reshape(steps * rows, -1), rest["weight0"].T)
    if rest["has_biases"]:
        given = given + (rest["weight2"] + rest["weight3"])
    hidden, cell, states = hx_.reshape(rows, width), cx_.reshape(rows, width), {}
    for step in sorted(range(steps), reverse=rest["reverse"]):
        gates = apply(aten.slice.Tensor, given, 0, step * rows, (step + 1) * rows)
        gates = gates + apply(aten.mm.default, hidden, rest["weight1"].T)
        hidden, cell = _lstm_step(_gates(gates, None, 4), cell)
        states[step] = hidden
    joined = apply(aten.cat.default, [states[step] for step in range(steps)], 0)
    return [
        new.reshape(*old.shape)
        for new, old in zip((joined, hidden, cell), outputs[:3], strict=True)
    ]


def _gru_cell(outputs: list[Pair], hx: Any, **rest: Any) -> Pair:
    given, hidden = _both_gates(rest, 3)
    reset, keep = _sigmoid(given[0] + hidden[0]), _sigmoid(given[1] + hidden[1])
    new = _tanh(given[2] + reset * hidden[2])
    return (hx - new) * keep + new


REWRITES: dict[str, Any] = {
    "_pack_padded_sequence": _pack,
    "mkldnn_rnn_layer": _lstm_layer,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
