"""Which sources a language model's answer attends to, and what that attention is worth."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

import bench
from bench.subjects.answers import scoring

# These shares and the levels were tuned on SmolLM2, and an encoder-decoder's level on FLAN-T5.
LOW, HARM = 0.15, 0.4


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
    for context, rows in scoring.contexts_of(problem, passes=1):
        by_token = context.attention()
        for row, tokens in rows.items():
            values[row, : context.sources] = by_token[tokens].mean(0)
    return values


@bench.method(
    "attention-gates", takes="features", passes=lambda *_, **__: 2, suits=scoring.has_gates
)
def attention_gates(
    problem: bench.Problem, *, level: Annotated[float, Field(gt=0, le=1)] | None = None
) -> Tensor:
    """The slope of the answer's log-probability in the attention that each source is given.

    level: the share of its attention that every source has there; by default 0.3, and 0.1 for an
        encoder-decoder. Slopes vanish where the model is sure, so those at a quarter are added.
    """
    values = torch.zeros_like(problem.inputs)
    level = level or (0.1 if scoring.rows_of(problem)[0].network.prompts.apart else 0.3)
    for context, rows in scoring.contexts_of(problem, 2, level):
        high, low = context.slopes([level, level / 4], list(rows.values()))
        values[list(rows), : context.sources] = _as_deletions(high + LOW * low).to(values)
    return values


def _as_deletions(slopes: Tensor) -> Tensor:
    """Slopes (rows, sources) overstate the harm that deleting a source would undo, in two ways.

    Every source takes attention from the evidence, so the median one counts as harmless. The added
    zero keeps the sign of a lone source. And a rival harms mostly while the evidence is there.
    """
    slopes = slopes - functional.pad(slopes, (0, 1)).quantile(0.5, 1, keepdim=True).clamp(max=0)
    return slopes.where(slopes > 0, HARM * slopes)
