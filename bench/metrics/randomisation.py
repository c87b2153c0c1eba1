"""Whether attributions depend on what the model has learnt."""

from dataclasses import replace

import torch
from torch import Tensor, nn

import bench
from bench.core import ties
from bench.core.isolation import isolate
from bench.core.seeding import seeded

_TIED = 1e-5  # or rounding, which differs between processors, would order equal attributions


@bench.metric(
    "model_randomisation",
    better="lower",
    needs="module",
    per_row=True,
    role="informs",
    takes="features",
)
def model_randomisation(evaluation: bench.Evaluation) -> Tensor:
    """Rank correlation of absolute attributions before and after all layers are re-initialised.

    Adebayo et al. (2018). A method that ignores the model scores 1. The method is run twice.
    """
    problem = evaluation.problem
    untrained = isolate(problem.model)
    if not isinstance(untrained, nn.Module) or not list(untrained.parameters()):
        raise bench.Skip("needs weights to re-initialise, and this model has none")
    with seeded(int(torch.randint(2**31, (), generator=problem.generator))):
        # On the CPU, since a GPU would draw other weights from the same seed.
        device = next(untrained.parameters()).device
        _reinitialise(untrained.cpu())
        untrained.to(device)
    # Both afresh, so that a sampling method makes the same draws and only the model differs.
    before, after = (
        ties.ranks(evaluation.explain(replace(problem, model=model)).flatten(1).abs(), _TIED)
        for model in (problem.model, untrained)
    )
    # A constant row has no correlation, but one that stays constant has not noticed the change.
    return torch.where((before == after).all(1), 1.0, ties.pearson(before, after))


@torch.no_grad()
def _reinitialise(model: nn.Module) -> None:
    for module in model.modules():
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
            continue
        # Exported, scripted and home-made layers do not say how they began: keep their scale.
        for weights in module.parameters(recurse=False):
            if weights.is_floating_point():
                weights.copy_(torch.randn_like(weights) * weights.square().mean().sqrt())
