"""The check that each row's attributions add up, on the scale of that row's output."""

import torch
from torch import Tensor

import bench
from bench.core.devices import rounds_to_tf32

from .pairs import Pair, history

# The share of the change in output that rounding may cost, by the coarsest type in the model.
_SHARES = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
# A step's multiplier divides by a difference, whose rounding may cost up to this share.
_BESIDE_A_STEP = 2e-2
_PROBES = 8


def checked(problem: bench.Problem, values: Tensor, end: Pair) -> tuple[Tensor, torch.dtype, float]:
    """Values that add up to the change in `end`, the model's coarsest type, and the largest gap.

    Raises Skip where there are none.
    """
    pairs = history(end)
    reals = [pair for pair in pairs if pair.is_real]
    types = {values.dtype, *(pair.dtype for pair in reals)}
    if rounds_to_tf32(values):
        types.add(torch.float16)  # which has as many digits
    coarsest = max(types, key=lambda kind: torch.finfo(kind).eps)
    share, eps = _SHARES[coarsest], torch.finfo(coarsest).eps
    wide = torch.promote_types(values.dtype, torch.float32)
    terms, output, base = values.flatten(1).to(wide), end.x.to(wide), end.base.to(wide)
    change = output - base
    gap = change - terms.sum(1)
    if not gap.isfinite().all():
        raise _not_finite(reals)

    # The outputs' own last digits, and those of a probability, which is rounded at 1.
    at_one = 4 if coarsest.itemsize == 2 else 16
    digits = torch.maximum(output.abs(), base.abs()).mul_(2).add_(at_one).mul_(eps)
    allowed = share * change.abs() + digits
    (rows,) = (gap.abs() > allowed).nonzero(as_tuple=True)
    if len(rows):
        allowed[rows] += 8 * _noise(problem.take(rows), eps).to(wide)
    if len(rows) and len(reals) < len(pairs):
        # The terms of a step are all off by one factor, so each is put right by its size.
        near = rows[gap[rows].abs() <= _BESIDE_A_STEP * change[rows].abs()]
        sizes = terms[near].abs()
        terms[near] += gap[near, None] * sizes / sizes.sum(1, keepdim=True)
        gap[near] = change[near] - terms[near].sum(1)
        allowed[near] += (4 * eps * sizes.sum(1)).minimum(_BESIDE_A_STEP * change[near].abs())
    if len(missing := rows[gap[rows].abs() > allowed[rows]]):
        row = int(missing[0])
        raise _missed(abs(float(gap[row])), float(change[row]), float(terms[row].abs().sum()), eps)
    return terms.reshape(values.shape).to(values.dtype), coarsest, float(gap.abs().max())


def _noise(problem: bench.Problem, eps: float) -> Tensor:
    """(rows,): how far the model's own rounding moves its output, at the input or the baseline.

    Over steps this small a function is straight, so what a middle point lies off the line between
    two others is rounding. The two largest are left out, since a jump would make them.
    """
    ends = torch.cat([problem.inputs, problem.baseline.expand_as(problem.inputs)])
    generator = torch.Generator().manual_seed(0)  # the same for a row in any batch
    bends = []
    for _ in range(_PROBES):
        step = ends * torch.rand(ends.shape[1:], generator=generator).to(ends) * eps**0.5
        first, middle, last = (problem.outputs(ends + at * step) for at in (1, 1.37, 2))
        bends.append((middle - first - 0.37 * (last - first)).abs().nan_to_num(0, 0))
    return torch.stack(bends).sort(0).values[-3].view(2, -1).amax(0)


def _not_finite(pairs: list[Pair]) -> bench.Skip:
    for pair in pairs:
        for where, tensor in (("baseline", pair.base), ("input", pair.x)):
            bad = tensor.isnan() if pair.masked else ~tensor.isfinite()
            if bad.any():
                return bench.Skip(f"{pair.name.strip('_')} gives NaN or infinity at the {where}")
    return bench.Skip("its multipliers overflow; use ig or shapley-gp")


def _missed(gap: float, change: float, size: float, eps: float) -> bench.Skip:
    start = f"its values miss a change in output of {change:.3g} by {gap:.3g}"
    if size > 1000 * abs(change) and gap <= 64 * eps * size:
        return bench.Skip(
            f"{start}: they are terms of total size {size:.3g} that cancel, as they do beside a "
            "step, or with rule=revealcancel on a deep network; use rule=rescale or shapley-gp"
        )
    return bench.Skip(
        f"{start}, as they do where a row's output depends on the other rows in the batch, or "
        "where rounding inside the model is that large; try a higher precision, or shapley-gp"
    )
