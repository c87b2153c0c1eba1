"""Which sources a language model's answer attends to, and what that attention is worth."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

import bench
from bench.subjects.answers import scoring
from bench.subjects.answers.attention import Context

# These were tuned on SmolLM2. A gate is never quite closed, so that its source still has a slope.
OPEN, CLOSED, HARM = 0.7, 0.03, 0.5
LONG = 0.9  # the share of a pass's tokens that are read only once, if its context is long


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
    problem: bench.Problem, *, level: Annotated[float, Field(gt=0, le=1)] = 0.3
) -> Tensor:
    """What attention to each source adds to the answer's log-probability, with half of them hidden.

    level: the share of their attention to each other that the sources have while they are read.
    """
    values = torch.zeros_like(problem.inputs)
    for context, rows in scoring.contexts_of(problem, 2, level):
        gates = torch.where(_halves(context), OPEN, CLOSED).to(values.device)
        effects = context.effects(gates, list(rows.values()))
        values[list(rows), : context.sources] = _as_deletions(effects).to(values)
    return values


def _halves(context: Context) -> Tensor:
    """(settings, sources): every other source, every other two and so on, and their opposites.

    A second pair gains a little, and is taken where it is cheap beside reading the context.
    """
    pairs = 2 if context.known >= LONG * len(context.owners) else 1
    halves = (torch.arange(context.sources) >> torch.arange(pairs)[:, None]) % 2 == 0
    return torch.cat([halves, ~halves])


def _as_deletions(effects: Tensor) -> Tensor:
    """Effects (rows, sources) overstate the harm that deleting a source would undo, in two ways.

    Every source takes attention from the evidence, so the median one counts as harmless. The added
    zero keeps the sign of a lone source. And a rival harms mostly while the evidence is there.
    """
    effects = effects - functional.pad(effects, (0, 1)).quantile(0.5, 1, keepdim=True).clamp(max=0)
    return effects.where(effects > 0, HARM * effects)
