"""Scoring rows that have different numbers of features, such as texts of different lengths."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

import bench
from bench.core import coalitions

POINTS = 33
F = TypeVar("F", bound=Callable[..., Any])


def scored_features(evaluation: bench.Evaluation) -> Tensor:
    """(rows, features): true on all features or, where a case scores its players only, on those."""
    players = coalitions.players(evaluation.problem)
    return players if evaluation.case.players_only else torch.ones_like(players)


def ignoring_padding(metric: F) -> F:
    """Where a case scores its players only, this per-row metric sees no other features."""

    @wraps(metric)
    def on_players(evaluation: bench.Evaluation, **options: Any) -> Tensor | bench.Score:
        if not evaluation.case.players_only:
            return cast(Tensor | bench.Score, metric(evaluation, **options))
        parts = [(rows, metric(part, **options)) for rows, part in evaluation.without_padding()]
        order = torch.cat([rows for rows, _ in parts]).argsort()
        results = [result for _, result in parts]
        if not isinstance(results[0], bench.Score):
            return torch.cat(results)[order]
        return bench.Score(
            torch.cat([result.values for result in results])[order],
            torch.cat([_on_one_grid(result.curve) for result in results])[order],
        )

    return cast(F, on_players)


def _on_one_grid(curves: Tensor) -> Tensor:
    interpolate = torch.nn.functional.interpolate
    return interpolate(curves.double()[None], POINTS, mode="linear", align_corners=True)[0]
