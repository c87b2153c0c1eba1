"""RISE: random smooth masks, weighted by the output that each leaves."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

import bench

from ._shared.places import image_size, on_channels, on_pixels


@bench.method(
    "rise",
    returns="sensitivities",
    takes="rows",
    averages=False,
    passes=lambda *_, budget, **__: budget,
)
def rise(
    problem: bench.Problem,
    *,
    budget: Annotated[int, Field(ge=2, le=10**6)] = 512,
    cells: Annotated[int, Field(ge=1, le=64)] = 7,
    keep: Annotated[float, Field(gt=0, lt=1)] = 0.5,
) -> Tensor:
    """How much higher the output is when a random mask keeps a pixel (Petsiuk et al. 2018).

    budget: masks for each row. Hidden pixels take the rows of the reference in turn.
    cells: along each side of a mask, before it is enlarged and shifted.
    keep: the chance that a cell is kept.
    """
    size, inputs = image_size(problem), problem.inputs
    cell = torch.tensor([math.ceil(side / cells) for side in size])
    # Drawn once for all rows, so that a row's values do not depend on its batch.
    grids = torch.rand(budget, cells, cells, generator=problem.generator) < keep
    shifts = (torch.rand(budget, 2, generator=problem.generator) * cell).long()
    enlarged = (cell * (cells + 1)).tolist()

    weighted = inputs.new_zeros(len(inputs), math.prod(size), dtype=torch.float64)
    mask_total = torch.zeros_like(weighted[0])
    output_total = torch.zeros_like(weighted[:, :1])
    for some in torch.arange(budget).split(problem.batch_rows):
        numbers = some.to(inputs.device)
        smooth = functional.interpolate(grids[some, None].to(inputs), enlarged, mode="bilinear")
        masks = _cropped(smooth[:, 0], shifts[some], size)
        outputs = torch.cat([_outputs(part, masks, numbers) for part in problem.chunks(len(some))])
        flat = masks.flatten(1).double()
        weighted.addmm_(outputs, flat)
        mask_total += flat.sum(0)
        output_total += outputs.sum(1, keepdim=True)
    # Less the mean output. In the limit that shifts all pixels alike; short of it, it takes out
    # the noise of how often each pixel happened to be kept, which would swamp a logit's changes.
    weighted -= output_total * mask_total / budget
    return on_pixels(problem, weighted.unflatten(1, size) / (budget * keep))


def _cropped(masks: Tensor, shifts: Tensor, size: tuple[int, int]) -> Tensor:
    pairs = zip(masks, shifts.tolist(), strict=True)
    return torch.stack(
        [mask[top : top + size[0], left : left + size[1]] for mask, (top, left) in pairs]
    )


def _outputs(part: bench.Problem, masks: Tensor, numbers: Tensor) -> Tensor:
    """(rows, masks). `numbers` says which of all the masks these are."""
    reference = part.reference.transpose(0, 1)
    hidden = reference[numbers % len(reference)]
    mixed = torch.lerp(hidden, part.inputs, on_channels(part, masks)[:, None])
    return part.outputs(mixed.flatten(0, 1)).view(len(masks), -1).T.double()
