"""LibraGrad (Mehri et al. 2025): input × gradient, through a backward pass that adds up."""

import torch
from torch import Tensor

import bench

from ._shared.autograd import leaf
from ._shared.libra import Rules
from ._shared.places import in_batches, on_inputs, rows_axis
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
    answers = list(in_batches(problem, lambda part: _explain(part, blocks)))
    detail, outputs = (torch.cat(parts) for parts in zip(*answers, strict=True))
    values = problem.by_feature(detail)
    # The bias terms, and the share of whatever is no feature, such as a class token.
    base = outputs - values.flatten(1).sum(1)
    return bench.Attribution(values, base, detail=None if problem.groups is None else detail)


def _explain(part: bench.Problem, blocks: bool) -> tuple[Tensor, Tensor]:
    """Values of the inputs' shape, and the outputs."""
    inputs = leaf(part.inputs)
    with Rules(inputs) as rules:
        output = part.model(inputs.clone())
    if not output.requires_grad:
        raise bench.Skip("its rules leave no gradient, as the input only sets gates or attention")
    sources = [inputs, *rules.blocks] if blocks else [inputs]
    gradients = torch.autograd.grad(output.sum(), sources, materialize_grads=True)
    values, *deeper = (x.detach() * g for x, g in zip(sources, gradients, strict=True))
    _check(values, output.detach(), rules)
    layers = []
    for products in deeper:
        if (axis := rows_axis(products, len(inputs))) is not None:
            placed = on_inputs(part, products.sum(2).movedim(axis, 0))
            if placed is not None:
                layers.append(placed)
    return torch.stack(layers or [values]).mean(0), output.detach().to(values)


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
