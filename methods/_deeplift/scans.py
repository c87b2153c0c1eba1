"""The Rescale rule back through all the steps of an LSTM, as one operation.

Within a step, each unit of the new state depends only on its own gates and cell. So the slopes of
all steps are found at once, and only a few products are left to do in turn.

A "scan" is (steps, rows, 2, width): the hidden state and the cell after each step. Its arguments:

given: (steps, rows, 4 · width), what the input adds to the gates.
hidden, cell: (rows, width), before the first step.
weight: (4 · width, width), from the hidden state to the gates.
slopes: (2, steps, rows, 5, width), of the hidden state and the cell on the gates and the old cell.
"""

import torch
from torch import Tensor

from .linear import Flow
from .pairs import Pair


def back(pair: Pair, multiplier: Tensor) -> Flow:
    """The multipliers of the operands of a scan, given its own."""
    weight, slopes = pair.args["weight"], pair.args["slopes"]
    on_operands = torch.empty_like(slopes[0])
    on_hidden, on_cell = multiplier.new_zeros(2, *multiplier.shape[1::2])
    steps = zip(*multiplier.unbind(2), *slopes, on_operands, strict=True)
    for own_hidden, own_cell, of_hidden, of_cell, found in reversed(list(steps)):
        torch.mul(of_hidden, (on_hidden + own_hidden)[:, None], out=found)
        found.addcmul_(of_cell, (on_cell + own_cell)[:, None])
        on_hidden, on_cell = found[:, :4].flatten(1) @ weight, found[:, 4]
    flow = {"given": on_operands[:, :, :4].flatten(2), "hidden": on_hidden, "cell": on_cell}
    return [(pair.args[name], flow[name]) for name in flow if isinstance(pair.args[name], Pair)]
