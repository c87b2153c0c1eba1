"""Making sure that a model is a fixed, finite function of each row, as every method assumes.

`run` and `explain` both check here, and nowhere else.
"""

import torch
from torch import Tensor

from bench.core import coalitions
from bench.core.case import Case
from bench.core.models import for_rows
from bench.core.problem import Problem
from bench.core.seeding import seeded
from bench.errors import UsageError, describe

_ADVICE = "choose another baseline, such as sample or median"


def checked(case: Case, outputs: Tensor) -> Tensor:
    """The output on the reference (rows,). `outputs` are the case's own, (rows,)."""
    problem = case.scored_problem
    try:
        with seeded(0):
            base = coalitions.base_values(problem)
    except Exception as error:
        raise UsageError(
            f"the model fails on the baseline ({describe(error)}); {_ADVICE}"
        ) from error
    if not base.isfinite().all():
        raise UsageError(f"the model returns NaN or infinity for the baseline; {_ADVICE}")
    try:
        _check_rows(problem, outputs, allowance(torch.cat([outputs, base])))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"the model must take any rows in any number, and fails ({describe(error)}); "
            "if it needs a mask for each row, give that as a further input"
        ) from error
    return base


def _check_rows(problem: Problem, outputs: Tensor, allowed: float) -> None:
    """Rows get the same answers in another order, in other company, and alone."""
    count = min(len(outputs), problem.batch_rows)
    # From all over the data, last first, so that none keeps its place in a batch.
    some = torch.linspace(len(outputs) - 1, 0, count).long().to(outputs.device)
    first = problem.take(some[-1:])
    removed = first.reference[:, 0]

    def beside_reference(seed: int) -> Tensor:
        model = for_rows(problem.model, torch.cat([some[-1:], some]))
        with seeded(seed), torch.no_grad():
            return model(torch.cat([removed, problem.inputs[some]]))

    together = beside_reference(1)
    with seeded(1):
        alone = torch.cat([first.outputs(removed), first.outputs(first.inputs)])
    gaps = torch.cat([together[1:] - outputs[some], together[[0, -1]] - alone]).abs()
    if (gaps <= allowed).all():
        return
    if not ((beside_reference(2) - together).abs() <= allowed).all():
        raise UsageError(
            "the model gives different answers for the same rows; turn off its dropout or noise"
        )
    raise UsageError(
        "the model's answer for a row depends on the other rows in its batch, or on its place "
        "there; look for a softmax, mean or recurrence over the first axis, or a mask for each row"
    )


def allowance(outputs: Tensor) -> float:
    """How far rounding, which differs with the batch and the processor, may move these outputs.

    It goes by their spread, so that a large constant in the output hides nothing.
    """
    wide = outputs.double()
    # A model may work in a narrower type than it returns.
    kinds = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
    narrowest = next(kind for kind in kinds if outputs.to(kind).double().equal(wide))
    if narrowest.itemsize == 2 and outputs.dtype.itemsize > 2 and wide.equal(wide.round()):
        narrowest = torch.float32  # whole numbers fit any type
    eps = torch.finfo(narrowest).eps
    rounding = min(16 * eps, 0.05) * float(wide.abs().max())
    spread = float(wide.max() - wide.min())
    # An output near 0 is often a difference of numbers near 1, and has their rounding.
    return max(1e-3 * spread, min(16 * eps, 0.05 * spread)) + rounding
