"""A GRU or a plain RNN as one operation for each layer and direction.

On the CPU torch runs them as a dozen operations for each step, which are slow to record one by one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.core.recurrent import is_packed

from .._shared.watching import Call, Watcher

_KINDS = ("gru", "rnn_tanh", "rnn_relu")
LEAST_STEPS = 4


def _layer(steps: Tensor, hidden: Tensor, weights: list[Tensor], kind: str) -> Tensor:
    """(steps, rows, inputs) and the first state (rows, width) -> the state after each step."""
    # One layer and no dropout; not in train mode, not both ways, and not batch first.
    settings = len(weights) == 4, 1, 0.0, False, False, False
    states: Tensor = getattr(torch, kind)(steps, hidden[None], weights, *settings)[0]
    return states


_LIBRARY = torch.library.Library("attribution_bench", "DEF")
_LIBRARY.define(
    "recurrent_layer(Tensor steps, Tensor hidden, Tensor[] weights, str kind) -> Tensor"
)
_LIBRARY.impl("recurrent_layer", _layer, "CPU")


class WholeLayers(Watcher):
    """varies: whether a tensor depends on the input. A layer's weights must not."""

    def __init__(self, varies: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.varies = varies

    def run(self, call: Call) -> Any:
        if call.name not in _KINDS or call.kwargs or is_packed(call.args):
            return call()
        rows, first, weights, _, layers, dropout, training, both_ways, batch_first = call.args
        steps = rows.transpose(0, 1) if batch_first else rows
        is_plain = rows.is_cpu and not torch.is_autocast_enabled("cpu") and not dropout * training
        if not is_plain or len(steps) < LEAST_STEPS or any(map(self.varies, weights)):
            return call()
        ways, each, last = 2 if both_ways else 1, len(weights) // len(first), []
        for layer in range(layers):
            outputs = []
            for way in range(ways):
                at = layer * ways + way
                states = torch.ops.attribution_bench.recurrent_layer(
                    steps.flip(0) if way else steps,
                    first[at],
                    weights[at * each : (at + 1) * each],
                    call.name,
                )
                outputs.append(states.flip(0) if way else states)
                last.append(states[-1])
            steps = torch.cat(outputs, 2)
        return steps.transpose(0, 1) if batch_first else steps, torch.stack(last)
