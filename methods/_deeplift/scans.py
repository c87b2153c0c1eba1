"""The Rescale rule back through all the steps of a recurrent layer, as one operation.

Within a step, each unit of the new state depends only on its own operands. So the slopes of all
steps are found at once, and only a few products are left to do in turn.

A "scan" is (steps, rows, states, width): after each step, the hidden state and an LSTM's cell. Its
arguments:

given: (steps, rows, gates · width), what the input adds to the gates.
hidden, cell: (rows, width), before the first step. Only an LSTM has a cell.
weight: (gates · width, width), from the hidden state to the gates.
slopes: (states, steps, rows, operands, width). The operands start with the gates that `given` adds
    to. They end with those that `weight` adds to, which may be the same, and then the old cell or,
    without one, the old hidden state.
"""

import torch
from torch import Tensor

from .linear import Flow
from .pairs import Pair


def back(pair: Pair, multiplier: Tensor) -> Flow:
    """The multipliers of the operands of a scan, given its own."""
    weight, slopes = pair.args["weight"], pair.args["slopes"]
    gates, on_operands = len(weight) // weight.shape[1], torch.empty_like(slopes[0])
    on_hidden, on_cell = multiplier.new_zeros(2, *multiplier.shape[1::2])
    steps = zip(multiplier.transpose(1, 2), slopes.transpose(0, 1), on_operands, strict=True)
    for own, slope, found in reversed(list(steps)):
        torch.mul(slope[0], (on_hidden + own[0])[:, None], out=found)
        if "cell" in pair.args:
            found.addcmul_(slope[1], (on_cell + own[1])[:, None])
            on_hidden, on_cell = found[:, -1 - gates : -1].flatten(1) @ weight, found[:, -1]
        else:
            on_hidden = torch.addmm(found[:, -1], found[:, -1 - gates : -1].flatten(1), weight)
    flow = {"given": on_operands[:, :, :gates].flatten(2), "hidden": on_hidden, "cell": on_cell}
    return [(pair.args[name], flow[name]) for name in flow if isinstance(pair.args.get(name), Pair)]
