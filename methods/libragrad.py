"""LibraGrad (Mehri et al. 2025): input × gradient, through a backward pass that adds up."""

import torch
from torch import Tensor

import bench

from ._shared.autograd import leaf
from ._shared.grids import Grid, Grids, Unclear, in_batches
from ._shared.libra import Rules
from ._shared.places import on_tokens
from .rollout import has_attention


@bench.method(
    "libragrad",
    needs="gradients",
    takes="features",
    passes=lambda *_, **__: 2.7,
    suits=has_attention,  # on a network of ReLUs it is gradient-x-input
)
def libragrad(problem: bench.Problem, *, blocks: bool = True) -> bench.Attribution:
    """Input × gradient, with rules that make it add up to the output less its bias terms.

    blocks: on a transformer, take its mean over the blocks' inputs, by token, as FullGrad+ does.
    """
    problem.require_quantities()
    grids = Grids("blocks", _blocks) if blocks and problem.inputs.ndim > 2 else None
    answers = list(in_batches(problem, lambda part: _explain(part, grids)))
    detail, outputs = (torch.cat(parts) for parts in zip(*answers, strict=True))
    values = problem.by_feature(detail)
    # The bias terms, and the share of whatever is no feature, such as a class token.
    base = outputs - values.flatten(1).sum(1)
    return bench.Attribution(values, base, detail=None if problem.groups is None else detail)


def _explain(part: bench.Problem, grids: Grids | None) -> tuple[Tensor, Tensor]:
    """Values of the inputs' shape, and the outputs. Without `grids`, it reads no blocks."""
    inputs = leaf(part.inputs)
    with Rules(inputs) as rules:
        output = part.model(inputs.clone())
    if not output.requires_grad:
        raise bench.Skip("its rules leave no gradient, as the input only sets gates or attention")
    sources = [inputs, *rules.blocks] if grids else [inputs]
    gradients = torch.autograd.grad(output.sum(), sources, materialize_grads=True)
    values, *deeper = (x.detach() * g for x, g in zip(sources, gradients, strict=True))
    _check(values, output.detach(), rules)
    layers = [_placed(part, deeper, at, grids) for at in range(len(deeper))] if grids else []
    placed = [layer for layer in layers if layer is not None]
    return torch.stack(placed or [values]).mean(0), output.detach().to(values)


def _blocks(first: bench.Problem, row: Tensor) -> list[Tensor]:
    with Rules(row) as rules:
        first.model(row)
    return rules.blocks


def _placed(part: bench.Problem, blocks: list[Tensor], at: int, grids: Grids) -> Tensor | None:
    """One block's products in the inputs' shape. None if its tokens stand for no part of them."""
    products, rows = blocks[at], len(part.inputs)
    if part.kind == "text":
        if products.ndim != 3 or rows not in products.shape[:2]:
            return None
        if products.shape[0] == products.shape[1] > 1:
            raise Unclear
        return on_tokens(part, products.sum(2).movedim(products.shape.index(rows), 0))
    grid = grids.of(part, blocks, at)
    if grid == "unknown":
        raise bench.Skip(
            "cannot tell where the model's tokens lie in its input; use libragrad[blocks=false]"
        )
    if not isinstance(grid, Grid):
        return None
    return grid.shared_out(grid.maps(products, rows).sum(1), part.inputs)


def _check(values: Tensor, output: Tensor, rules: Rules) -> None:
    """Refuse a model where the rules have missed an operation, which shows in the sum."""
    terms = torch.stack([term.double() for term in (values.sum(), *rules.bias_terms)])
    gap = float((terms.sum() - output.double().sum()).abs())
    size = float(terms.norm() + values.norm() + output.norm())
    if not gap <= rules.rounding**0.5 * size:
        raise bench.Skip(
            f"with its bias terms it misses the output by {gap:.3g}: the model has an operation "
            "that its rules do not cover, such as a softmax at the end"
        )
