"""Making sure that what is explained is the user's model, and a fixed, finite function of each row.

`run` and `explain` both check here, and nowhere else.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.core import coalitions
from bench.core.case import Case
from bench.core.models import for_rows, weights
from bench.core.problem import Problem
from bench.errors import UsageError, describe

_ADVICE = "choose another baseline, such as sample or median"
_NOISY = "the model gives different answers for the same rows; turn off its dropout or noise"


def require_own_answer(
    found: Tensor,
    own_answer: Callable[[], Tensor],
    positions: Tensor,
    model: Any,
    precision: str | None,
) -> None:
    """Refuse unless `found` (rows, outputs), which we would explain, is the model's own answer."""

    def own() -> Tensor:
        try:
            return own_answer().reshape(len(found), -1).cpu()
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"the model's own call fails on the data: {describe(error)}"
            ) from error

    expected = own()
    if (place := first_mismatch(found, expected, model, precision)) is None:
        return
    if first_mismatch(own(), expected, model, precision) is not None:
        raise UsageError(_NOISY)
    row, column = place
    values = (f"{float(outputs[row, column]):.6g}" for outputs in (expected, found))
    gap = " where we would explain ".join(values)
    if found.shape != expected.shape:
        gap = f"{expected.shape[1]} outputs where we would explain {found.shape[1]}"
    raise UsageError(
        f"for row {int(positions[row])} (counting from 0), the model's own call gives {gap}, so it "
        "cannot be explained as it is; give a function that calls it on a batch of rows"
    )


def first_mismatch(
    found: Tensor, expected: Tensor, model: Any, precision: str | None
) -> tuple[int, int] | None:
    """The row and output where two answers of `model` differ by more than its rounding."""
    if found.shape != expected.shape:
        return 0, 0
    if found.dtype == expected.dtype and found.equal(expected):
        return None
    finite = expected[expected.isfinite()]
    allowed = allowance(finite) if len(finite) else 0.0
    # A network's rounding is that of its layers, which may be far larger than its outputs.
    network = getattr(model, "model", model)  # a pipeline of transformers has one
    sizes = [
        part.itemsize for part in weights(model) or weights(network) if part.is_floating_point()
    ]
    if len(finite) and (sizes or precision):
        share = 0.05 if precision == "bfloat16" or min(sizes, default=4) < 4 else 1e-3
        allowed += share * max(1.0, float(finite.abs().max()))
    close = torch.isclose(found.double(), expected.double(), 0, allowed, equal_nan=True)
    return None if close.all() else tuple(close.logical_not().nonzero()[0].tolist())


def checked(case: Case, outputs: Tensor) -> Tensor:
    """The output on the reference (rows,). `outputs` are the case's own, (rows,)."""
    problem = case.scored_problem
    try:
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

    def beside_reference() -> Tensor:
        model = for_rows(problem.model, torch.cat([some[-1:], some]))
        with torch.no_grad():
            return model(torch.cat([removed, problem.inputs[some]]))

    together = beside_reference()
    alone = torch.cat([first.outputs(removed), first.outputs(first.inputs)])
    gaps = torch.cat([together[1:] - outputs[some], together[[0, -1]] - alone]).abs()
    if (gaps <= allowed).all():
        return
    if not ((beside_reference() - together).abs() <= allowed).all():
        raise UsageError(_NOISY)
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
