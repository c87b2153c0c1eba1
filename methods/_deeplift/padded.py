"""Packed sequences whose lengths the model takes from its input.

Those lengths differ at the baseline, and so would the operations. Here every row runs every step,
and keeps its state past its length, so both ends are one computation with a mask.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.core.recurrent import RECURRENT_LAYERS, is_packed
from bench.core.torch_names import PACK, UNPACK


class Padded(TorchFunctionMode):
    """It changes some models, such as one that sorts for other ends, so compare the outputs."""

    def __init__(self) -> None:
        super().__init__()
        # By a packed sequence's batch sizes: (steps, rows, 1), true within each row's length.
        self.masks: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sort, Tensor.sort) and args[0].ndim == 1 and args[0].dtype == torch.int64:
            order = torch.arange(len(args[0]), device=args[0].device)
            return torch.return_types.sort((args[0], order))  # the rows need no order now
        if func is PACK:
            return self._pack(*args)
        if func is UNPACK and args[1] in self.masks:
            return self._unpack(*args)
        if func in RECURRENT_LAYERS and is_packed(args) and args[1] in self.masks:
            return self._layers(func, *args)
        return func(*args, **(kwargs or {}))

    def _pack(self, rows: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        steps = rows.transpose(0, 1) if batch_first else rows
        sizes = torch.full(steps.shape[:1], steps.shape[1])
        within = torch.arange(len(steps))[:, None] < lengths
        self.masks[sizes] = within.to(rows.device)[..., None]
        return steps.flatten(0, 1), sizes

    def _unpack(
        self, data: Tensor, sizes: Tensor, batch_first: bool, padding: float, _: int
    ) -> tuple[Tensor, Tensor]:
        mask = self.masks[sizes]
        steps = data.reshape(*mask.shape[:2], -1).where(mask, padding)
        steps = steps.view(*mask.shape[:2], *data.shape[1:])
        return steps.transpose(0, 1) if batch_first else steps, mask.sum((0, 2)).cpu()

    def _layers(self, func: Any, data: Tensor, sizes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        start, weights, biased, layers, _, _, both_ways = rest
        mask, ways = self.masks[sizes], 2 if both_ways else 1
        starts = [start] if isinstance(start, Tensor) else start
        each = len(weights) // (layers * ways)
        steps, ends = data.unflatten(0, mask.shape[:2]), []
        for layer in range(layers):
            outputs = []
            for way in range(ways):
                at = layer * ways + way
                own, state = weights[at * each : (at + 1) * each], [s[at : at + 1] for s in starts]
                output, end = _run(func, steps, mask, state, own, biased, backwards=way == 1)
                outputs.append(output)
                ends.append(end)
            steps = torch.cat(outputs, 2)
        return steps.flatten(0, 1), *map(torch.cat, zip(*ends, strict=True))


def _run(
    func: Any,
    steps: Tensor,
    mask: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    biased: bool,
    *,
    backwards: bool,
) -> tuple[Tensor, list[Tensor]]:
    """One layer in one direction: its output at each step, and its last state."""
    outputs = {}
    for step in sorted(range(len(steps)), reverse=backwards):
        given = state if func is torch.lstm else state[0]
        # One layer and no dropout; not in train mode, not both ways, and not batch first.
        _, *new = func(steps[step : step + 1], given, weights, biased, 1, 0.0, False, False, False)
        state = [after.where(mask[step], before) for after, before in zip(new, state, strict=True)]
        outputs[step] = state[0]
    return torch.cat([outputs[step] for step in sorted(outputs)]), state
