"""Attention rollout, from the attention that a pass is seen to compute."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

import bench

from ._shared.autograd import leaf
from ._shared.grids import Grid, Grids, in_batches
from ._shared.places import on_tokens
from ._shared.watching import Call, Watcher


@bench.method(
    "attention-rollout",
    needs="gradients",
    returns="sensitivities",
    takes="rows",
    averages=False,
    passes=lambda *_, **__: 1.3,
    suits=lambda problem: has_attention(problem),
)
def attention_rollout(
    problem: bench.Problem, *, residual: Annotated[float, Field(ge=0, lt=1)] = 0.5
) -> Tensor:
    """The layers' attention multiplied together, whatever the target (Abnar and Zuidema 2020).

    residual: the share of each token that passes a layer by.
    """
    grids = Grids("attention", lambda first, row: _watched(first, row)[0].results)
    return torch.cat(list(in_batches(problem, lambda part: _rollout(part, residual, grids))))


def has_attention(problem: bench.Problem) -> bool:
    """Whether a pass of a model with gradients computes any attention, in windows or not."""
    first = problem.take(slice(1))
    try:
        return bool(_watched(first, leaf(first.inputs).clone())[0].results)
    except bench.Skip:
        return True


def _watched(part: bench.Problem, inputs: Tensor) -> tuple["_Attention", Tensor]:
    with torch.enable_grad(), _Attention(len(part.inputs)) as seen:
        return seen, part.model(inputs)


def _rollout(part: bench.Problem, residual: float, grids: Grids) -> Tensor:
    seen, output = _watched(part, leaf(part.inputs).clone())
    if not seen.results:
        raise bench.Skip("needs self-attention, and this model has none")
    # It starts from the tokens that the output reads, which are those with a gradient: a class
    # token, the last token, or all that are pooled.
    (gradient,) = torch.autograd.grad(output.sum(), seen.results[-1], materialize_grads=True)
    read = seen.by_head(gradient).ne(0).any(3).any(1)[:, None].to(part.inputs)
    flow = read / read.sum(2, keepdim=True).clamp(min=1)
    for weights in reversed(seen.layers):
        flow = torch.lerp(flow @ weights.to(flow), flow, residual)
    if part.kind == "text":
        values = on_tokens(part, flow[:, 0])
    else:
        values = _on_grid(part, flow[:, 0], seen.results, grids)
    if values is None:
        raise bench.Skip(f"cannot tell where the model's {flow.shape[2]} tokens lie in its input")
    return values


def _on_grid(
    part: bench.Problem, flow: Tensor, results: list[Tensor], grids: Grids
) -> Tensor | None:
    """None unless the tokens lie on a grid, in one order in the first layer and the last."""
    first, last = (grids.of(part, results, at) for at in (0, len(results) - 1))
    if not isinstance(first, Grid) or not isinstance(last, Grid) or part.inputs.ndim < 3:
        return None
    if first.spatial != (len(first.shape) - 2,) or not torch.equal(first.cells, last.cells):
        return None
    return first.shared_out(flow[:, first.cells], part.inputs)


class _Attention(Watcher):
    """Keeps the weights and the result of each attention.

    layers: each (rows, tokens, tokens), the mean of the heads.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows
        self.layers: list[Tensor] = []
        self.results: list[Tensor] = []

    def run(self, call: Call) -> Any:
        result = call()
        if call.name == "scaled_dot_product_attention":
            self._keep(_fused_weights(call), result)
        elif call.name == "softmax" and _is_attention(result, call.argument(1, "dim")):
            self._keep(result.detach(), result)
        return result

    def by_head(self, values: Tensor) -> Tensor:
        """(rows, heads, tokens, ...), also where rows and heads share an axis."""
        return values.reshape(self.rows, -1, *values.shape[-2:])

    def _keep(self, weights: Tensor, result: Tensor) -> None:
        if not result.requires_grad:
            return
        tokens = self.layers[0].shape[1] if self.layers else weights.shape[-1]
        windowed = len(weights) != self.rows if weights.ndim > 3 else len(weights) % self.rows
        if windowed or weights.shape[-2:] != (tokens, tokens):
            raise bench.Skip("needs every layer to attend among the same tokens, with no windows")
        self.layers.append(self.by_head(weights).mean(1))
        self.results.append(result)


def _is_attention(weights: Tensor, axis: int | None) -> bool:
    if axis not in (-1, weights.ndim - 1):
        return False
    return weights.ndim > 3 or (weights.ndim == 3 and weights.shape[1] == weights.shape[2])


@torch.no_grad()
def _fused_weights(call: Call) -> Tensor:
    """Fused attention does not give its weights, but applied to the identity it returns them."""
    values = call.argument(2, "value")
    identity = torch.eye(values.shape[-2]).to(values).expand(*values.shape[:-1], -1)
    weights: Tensor = call.with_argument(2, "value", identity)()
    return weights
