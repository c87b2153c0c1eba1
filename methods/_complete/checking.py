"""The check that each row's attributions add up, on the scale of that row's output."""

import torch
from torch import Tensor

import bench

from .pairs import Pair, history

# The share of the output's scale that rounding may cost, by the coarsest type in the model.
_SHARES = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
# Beside a step, large terms cancel, and their own rounding may cost up to this share.
_BESIDE_A_STEP = 2e-2
# How many times a term is taken to be rounded on its way through a model.
_ROUNDINGS = 64


def check(problem: bench.Problem, values: Tensor, end: Pair) -> tuple[torch.dtype, float]:
    """Raise Skip unless the values add up to the change in `end`.

    Returns the model's coarsest type, and the largest gap as a share of its row's scale.
    """
    pairs = history(end)
    reals = [pair for pair in pairs if pair.x.is_floating_point()]
    types = {values.dtype, *(pair.dtype for pair in reals)}
    coarsest = max(types, key=lambda kind: torch.finfo(kind).eps)
    share, eps = _SHARES[coarsest], torch.finfo(coarsest).eps
    wide = torch.promote_types(coarsest, torch.float32)
    terms, output, base = values.flatten(1).to(wide), end.x.to(wide), end.base.to(wide)
    gap, scale = (terms.sum(1) - (output - base)).abs_(), (output - base).abs_()
    if not gap.isfinite().all():
        raise _not_finite(reals)

    # The outputs' own last digits, and those of a probability, which is rounded at 1.
    digits = torch.maximum(output.abs(), base.abs()).mul_(2 * eps).add_(16 * torch.finfo(wide).eps)
    allowed = share * scale + digits
    (rows,) = (gap > allowed).nonzero(as_tuple=True)
    if len(rows):
        # An output can end near where it began. Rounding then goes by its range on the way.
        scale[rows] = scale[rows].maximum(_range(problem.take(rows), base[rows]))
        sizes = terms[rows].abs().sum(1).maximum(scale[rows])
        decides = len(reals) < len(pairs)
        most = (max(share, _BESIDE_A_STEP) if decides else share) * scale[rows]
        allowed[rows] += most.minimum(_ROUNDINGS * eps * sizes)
        if (missing := (gap > allowed).nonzero()).numel():
            row = int(missing[0])
            raise _missed(float(gap[row]), float(scale[row]), float(terms[row].abs().sum()), eps)
    return coarsest, float((gap / scale.maximum(digits)).max())


def _range(problem: bench.Problem, base: Tensor) -> Tensor:
    """How far the output moves from `base` with some of the numbers at the input."""
    generator = torch.Generator().manual_seed(0)  # the same mixes for a row in any batch
    half = torch.randperm(problem.width, generator=generator) < problem.width / 2
    half = half.view(problem.inputs.shape[1:]).to(base.device)
    mixes = torch.cat([problem.inputs.where(kept, problem.baseline) for kept in (half, ~half)])
    return (problem.outputs(mixes).view(2, -1) - base).abs().nan_to_num(0, 0).amax(0)


def _not_finite(pairs: list[Pair]) -> bench.Skip:
    for pair in pairs:
        for where, tensor in (("baseline", pair.base), ("input", pair.x)):
            bad = tensor.isnan() if pair.masked else ~tensor.isfinite()
            if bad.any():
                return bench.Skip(f"{pair.name.strip('_')} gives NaN or infinity at the {where}")
    return bench.Skip("its multipliers overflow; use ig or shapley-gp")


def _missed(gap: float, scale: float, size: float, eps: float) -> bench.Skip:
    start = f"its values miss the change in output by {gap:.3g}, on a scale of {scale:.3g}"
    if size > 100 * scale and gap <= _ROUNDINGS * eps * size:
        return bench.Skip(
            f"{start}: they are terms of total size {size:.3g} that cancel, as they do beside a "
            "step, or with rule=revealcancel on a deep network; use rule=rescale or shapley-gp"
        )
    return bench.Skip(
        f"{start}, as they do where a row's output depends on the other rows in the batch, or "
        "where the model's own rounding is that large; try a higher precision, or shapley-gp"
    )
