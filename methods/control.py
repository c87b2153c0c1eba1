"""The floor that every leaderboard includes."""

import torch

import bench


@bench.method("random", control=True, takes="features")
def random(problem: bench.Problem) -> torch.Tensor:
    """Standard normal noise: the floor that a useful method must beat."""
    inputs = problem.inputs
    shape = len(inputs), *problem.feature_shape
    return torch.randn(shape, generator=problem.generator, dtype=inputs.dtype)
