"""Which sources a language model's answer attends to, and what that attention is worth."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

import bench
from bench.subjects.answers import scoring

HARM = 0.4  # this share and the default level were tuned on SmolLM2


@bench.method(
    "attention",
    returns="sensitivities",
    takes="features",
    passes=lambda problem, players: 1,
    suits=scoring.has_gates,
)
def attention(problem: bench.Problem) -> Tensor:
    """The answer's attention to each source, averaged over its tokens, the heads and the layers."""
    values = torch.zeros_like(problem.inputs)
    for row, (context, tokens) in enumerate(scoring.contexts_of(problem, passes=1)):
        values[row, : context.sources] = context.attention()[tokens].mean(0)
    return values


@bench.method(
    "attention-gates", takes="features", passes=lambda *_, **__: 2, suits=scoring.has_gates
)
def attention_gates(
    problem: bench.Problem, *, level: Annotated[float, Field(gt=0, le=1)] = 0.3
) -> Tensor:
    """The slope of the answer's log-probability in the attention that each source is given.

    level: the share of its attention that every source has there. At 1, the slopes vanish where the
        model is sure or a fact is repeated.
    """
    values = torch.zeros_like(problem.inputs)
    for row, (context, tokens) in enumerate(scoring.contexts_of(problem, 2, level)):
        gates = values.new_full((context.sources,), level).requires_grad_()
        (slopes,) = torch.autograd.grad(context.gated(gates)[tokens].sum(), gates)
        values[row, : context.sources] = _as_deletions(slopes)
    return values


def _as_deletions(slopes: Tensor) -> Tensor:
    """Slopes overstate the harm that deleting a source would undo, in two ways.

    Every source takes attention from the evidence, so the median one counts as harmless. The added
    zero keeps the sign of a lone source. And a rival harms mostly while the evidence is there.
    """
    slopes = slopes - functional.pad(slopes, (0, 1)).quantile(0.5).clamp(max=0)
    return slopes.where(slopes > 0, HARM * slopes)
