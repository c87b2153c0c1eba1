"""The floor that every leaderboard includes."""

import math

import torch

import bench
from bench.core import coalitions


@bench.method("random", control=True, takes="features", passes=lambda problem, players: 1)
def random(problem: bench.Problem) -> torch.Tensor:
    """Normal noise on the model's scale: the floor that a useful method must beat."""
    inputs = problem.inputs
    shape = len(inputs), *problem.feature_shape
    noise = torch.randn(shape, generator=problem.generator, dtype=inputs.dtype)
    # A row's noise sums to about as much as the output moves, whatever the output's units.
    moves = problem.outputs(inputs).double() - coalitions.base_values(problem)
    size = float(moves.square().mean().sqrt()) or 1.0
    return noise * (size / math.sqrt(problem.features))
