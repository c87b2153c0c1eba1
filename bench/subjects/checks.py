"""Making sure that a model is a fixed, finite function of each row, as every metric assumes."""

import torch
from torch import Tensor

from bench.core.problem import Problem
from bench.core.seeding import seeded
from bench.errors import UsageError, describe

from .adapt import NotFinite, call
from .rows import first_gap


def checked_outputs(problem: Problem) -> Tensor:
    """(rows, outputs), on the CPU."""
    outputs = outputs_of(problem)
    if (gap := first_gap(outputs)) is not None:
        raise NotFinite(gap[0])
    if not close(outputs_of(problem, seed=1), outputs):
        raise UsageError(
            "the model gives different answers for the same rows; turn off its dropout or noise"
        )
    alone = torch.cat(
        [outputs_of(problem.take(slice(at, at + 1))) for at in range(len(outputs[:8]))]
    )
    if not close(torch.cat([alone, outputs[8:]]), outputs):
        raise UsageError(
            "the model's answer for a row depends on the other rows in its batch; look for a "
            "softmax, mean or normalisation over the first axis"
        )
    advice = "choose another baseline, such as median"
    try:
        start = outputs_of(Problem(problem.model, problem.baseline))
    except Exception as error:
        raise UsageError(
            f"the model fails on the baseline ({describe(error)}); {advice}"
        ) from error
    if first_gap(start) is not None:
        raise UsageError(f"the model returns NaN or infinity for the baseline; {advice}")
    return outputs


def outputs_of(problem: Problem, seed: int = 0) -> Tensor:
    with seeded(seed), torch.no_grad():
        parts = [call(problem.model, part) for part in problem.inputs.split(problem.batch_rows)]
    return torch.cat([part.flatten() for part in parts]).view(len(problem.inputs), -1).cpu()


def close(found: Tensor, expected: Tensor) -> bool:
    """Equal but for rounding, which differs with the batch's size and the processor."""
    rounding = min(100 * max(torch.finfo(expected.dtype).eps, 1e-7), 0.05)
    allowed = 1e-3 * (expected.max() - expected.min()) + rounding * expected.abs().max()
    return found.shape == expected.shape and bool(((found - expected).abs() <= allowed).all())
