"""Rewrites of packed sequences and fused kernels, in the form that `lowering` describes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import rescale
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


def _lstm_layer(
    scan: Callable[..., Pair], outputs: list[Pair], input: Any, hx_: Any, cx_: Any, **rest: Any
) -> list[Pair]:
    """oneDNN's kernel: one layer in one direction, on (steps, rows, width)."""
    steps, rows, width = outputs[0].shape

    def in_order(values: Any) -> Any:
        return apply(aten.flip.default, values, [0]) if rest["reverse"] else values

    given = apply(aten.mm.default, in_order(input).reshape(steps * rows, -1), rest["weight0"].T)
    if rest["has_biases"]:
        given = given + (rest["weight2"] + rest["weight3"])
    first = hx_.reshape(rows, width), cx_.reshape(rows, width)
    states = scan(given.reshape(steps, rows, -1), *first, rest["weight1"], in_order(outputs[0]))
    hidden, cells = (apply(aten.select.int, states, 2, at) for at in (0, 1))
    last = (apply(aten.select.int, part, 0, -1) for part in (hidden, cells))
    return [
        new.reshape(*old.shape)
        for new, old in zip((in_order(hidden), *last), outputs[:3], strict=True)
    ]


def _unrolled(given: Any, hidden: Any, cell: Any, weight: Tensor, known: Pair) -> Pair:
    """A scan as primitive operations, which any rule can follow."""
    states = []
    for step in range(given.shape[0]):
        gates = apply(aten.select.int, given, 0, step) + apply(aten.mm.default, hidden, weight.T)
        hidden, cell = _lstm_step(_gates(gates, None, 4), cell)
        states.append(apply(aten.stack.default, [hidden, cell], 1))
    joined: Pair = apply(aten.stack.default, states, 0)
    return joined


def _lstm_scan(given: Any, hidden: Any, cell: Any, weight: Tensor, known: Pair) -> Pair:
    """`known` holds the hidden state after each step."""
    gates = _ends(given) + _before(hidden, known) @ weight.T
    admit, forget, new, _ = gates.transpose(0, 1).chunk(4, -1)
    cells = [_ends(cell)]
    for kept, added in zip(forget.sigmoid(), admit.sigmoid() * new.tanh(), strict=True):
        cells.append(torch.addcmul(added, kept, cells[-1]))
    operands = [gates, torch.stack(cells[:-1], 1)]
    args = {"given": given, "hidden": hidden, "cell": cell, "weight": weight}
    return _scan(lambda *parts: _lstm_step(list(parts[:4]), parts[4]), operands, args)


def _whole_layer(
    outputs: list[Pair], steps: Any, hidden: Any, weights: list[Tensor], kind: str
) -> Pair:
    """The operation that `layers` records, as a scan."""
    (known,), (from_input, weight, *biases) = outputs, weights
    given = apply(aten.mm.default, steps.reshape(-1, steps.shape[2]), from_input.T)
    given = (given + biases[0] if biases else given).reshape(*known.shape[:2], -1)
    before = _before(hidden, known)
    recurrent = torch.nn.functional.linear(before, weight, *biases[1:])
    args = {"given": given, "hidden": hidden, "weight": weight}
    if kind == "gru":
        operands = [_ends(given), recurrent, before]
        scan = _scan(lambda *parts: [_gru_step(parts[:3], parts[3:6], parts[6])], operands, args)
    else:
        activation = aten.tanh.default if kind == "rnn_tanh" else aten.relu.default
        operands = [_ends(given) + recurrent, before]
        scan = _scan(lambda gate, _: [apply(activation, gate)], operands, args)
    return scan.reshape(*known.shape)


def _scan(step: Callable[..., list[Pair]], operands: list[Tensor], args: dict[str, Any]) -> Pair:
    """The operation that `scans` describes. `step` gives the new states from the old operands.

    operands: (2, steps, rows, some · width), at the inputs and at the baselines.
    """
    _, steps, rows, width = operands[-1].shape
    at_inputs, at_baselines = torch.cat(operands, -1).flatten(1, 2)
    start = Pair(at_inputs, at_baselines)
    after = step(*_gates(start, None, start.shape[1] // width))
    slopes = torch.stack([rescale.multipliers(start, state) for state in after])
    states = torch.stack([_ends(state) for state in after], 2).view(2, steps, rows, -1, width)
    args = args | {"slopes": slopes.view(len(after), steps, rows, -1, width)}
    return Pair(states[0], states[1], "scan", args)


def _ends(value: Any) -> Tensor:
    return torch.stack([value.x, value.base] if isinstance(value, Pair) else [value, value])


def _before(first: Any, after: Pair) -> Tensor:
    """(2, steps, rows, width): the hidden state that each step starts from."""
    return torch.cat([_ends(first)[:, None], _ends(after)[:, :-1]], 1)


def _gru_step(given: Sequence[Any], hidden: Sequence[Any], before: Any) -> Pair:
    reset, keep = _sigmoid(given[0] + hidden[0]), _sigmoid(given[1] + hidden[1])
    new = _tanh(given[2] + reset * hidden[2])
    return (before - new) * keep + new


def _gru_cell(outputs: list[Pair], hx: Any, **rest: Any) -> Pair:
    given, hidden = _both_gates(rest, 3)
    return _gru_step(given, hidden, hx)


REWRITES: dict[str, Any] = {
    "_pack_padded_sequence": _pack,
    "mkldnn_rnn_layer": partial(_lstm_layer, _unrolled),
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
FOR_RESCALE: dict[str, Any] = {
    "mkldnn_rnn_layer": partial(_lstm_layer, _lstm_scan),
    "recurrent_layer": _whole_layer,
}
"""Quicker rewrites, which give the same values under the Rescale rule alone."""
