"""ContextCite (Cohen-Wang et al. 2024): a sparse linear fit to random deletions of sources."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import bench
from bench.core import coalitions
from bench.shapley import draws
from bench.subjects.answers import scoring

_SUREST = -1e-7  # the log-probability nearest to 0 that float32 logits can tell from it


@bench.method(
    "contextcite",
    takes="features",
    passes=lambda problem, players, deletions, alpha: deletions * problem.reference.shape[1],
    suits=scoring.is_scored,
)
def contextcite(
    problem: bench.Problem,
    *,
    deletions: Annotated[int, Field(ge=2)] = 64,
    alpha: Annotated[float, Field(gt=0)] = 0.01,
) -> Tensor:
    """A Lasso on random halves of the sources, fitted to the logit of the answer's probability.

    deletions: how many halves. Each source is kept with probability one half.
    alpha: the penalty, on standardised masks and the logit for each token of the answer. On any
        other model of text, the output is fitted as it is, in units of its own deviation.
    """
    if problem.kind != "text":
        raise bench.Skip("needs texts, or a language model's answers; on other data, try lime")

    def fit(game: coalitions.Game) -> Tensor:
        masks = kept_sources(draws.seed_of(problem), game.size, deletions)
        outputs = game.values(torch.from_numpy(masks)).double().cpu()
        if scoring.is_scored(problem):
            outputs = outputs.clamp(max=_SUREST)
            outputs = outputs - outputs.expm1().neg().log()
            units = [float(row.length) for row in scoring.rows_of(game.problem)]
        else:
            units = [deviation or 1.0 for deviation in outputs.std(1).tolist()]
        each = zip(outputs.numpy(), units, strict=True)
        return torch.from_numpy(
            np.stack([_lasso(masks, y / unit, alpha) * unit for y, unit in each])
        )

    return coalitions.solve(problem, lambda players: fit)


def kept_sources(seed: int, sources: int, count: int) -> np.ndarray:
    """(count, sources). They are sorted, so that each prompt starts much as the one before it."""
    masks = draws.design_generator(seed, sources).random((count, sources)) < 0.5
    return masks[np.lexsort(masks.T[::-1])]


def _lasso(masks: np.ndarray, outputs: np.ndarray, alpha: float) -> np.ndarray:
    from sklearn.linear_model import Lasso

    deviations = masks.std(0)
    deviations[deviations == 0] = 1
    fitted = Lasso(alpha, max_iter=100_000, random_state=0).fit(masks / deviations, outputs)
    return np.asarray(fitted.coef_ / deviations)
