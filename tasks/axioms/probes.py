"""The problems on which `check` calls a method, and how it calls it."""

from dataclasses import replace

import torch
from torch import Tensor, nn

import bench
from bench.core.calling import attribute, require
from bench.core.isolation import isolate
from bench.core.seeding import seeded
from bench.registry.entries import Bound, Method

from .networks import FEATURES

ROWS = 8


def problems() -> dict[str, bench.Problem]:
    """The kinds of problem that tasks pose, by a name that can follow "on"."""
    with seeded(0):
        norm = nn.BatchNorm1d(16)
        norm(torch.randn(32, 16))  # running statistics that are not the initial ones
        table = nn.Sequential(
            *(nn.Linear(FEATURES, 16), norm, nn.ReLU(), nn.Dropout()),
            *(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1)),
        )
        image = nn.Sequential(nn.Conv2d(2, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 1))
        rows, baselines = torch.randn(2, ROWS, FEATURES)
        backgrounds = torch.randn(ROWS, 5, FEATURES)
        pictures = torch.rand(ROWS, 2, 2, 3)
        # From a row that equals its baseline to one that differs from it nearly everywhere.
        baselines = baselines.where(
            torch.arange(FEATURES) < torch.arange(ROWS)[:, None] * 1.5, rows
        )
        encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        transformer = nn.Sequential(nn.Linear(4, 4), encoder, nn.Flatten(), nn.Linear(FEATURES, 1))
    return {
        "a table": bench.Problem(table, rows, backgrounds.mean((0, 1)), backgrounds[0]),
        "a single row": bench.Problem(table, rows[:1], None, backgrounds[0]),
        "images": bench.Problem(image, pictures, None, pictures.flip(0) / 2),
        "tokens": bench.Problem(transformer, rows.view(ROWS, -1, 4)),
        "a baseline for each row": bench.Problem(table, rows, baselines, backgrounds),
    }


def private(problem: bench.Problem) -> bench.Problem:
    """The problem on a copy of its model, as a run prepares it."""
    return replace(problem, model=isolate(problem.model))


def run_method(method: Bound[Method], problem: bench.Problem, seed: int = 0) -> bench.Attribution:
    """Call the method as a run does, on a `private` problem."""
    require(method.entry.needs, problem)
    return attribute(method, problem, seed=seed)


def answer(method: Bound[Method], problem: bench.Problem, seed: int = 0) -> Tensor:
    """The attributions, from a call that cannot affect the next one through the model."""
    return run_method(method, private(problem), seed).values


def gap(found: Tensor, expected: Tensor, scale: Tensor | None = None) -> float:
    """The largest difference, as a share of the largest value in `scale`, or else in either."""
    scale = torch.cat([found.flatten(), expected.flatten()]) if scale is None else scale
    difference = float((found - expected).abs().max())
    return difference / (float(scale.abs().max()) or 1.0)
