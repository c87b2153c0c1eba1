"""The gradient methods keep each row with its target and its mask, and share one reference."""

import pytest
import torch
from torch import nn

import bench
from bench.core.calling import attribute
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one

EXACT = ["deeplift", "deepliftshap", "ig", "gradient", "gradient-x-input", "guided-backprop"]
EXACT += ["lrp", "deep-taylor"]
OURS = ["deeplift-complete", "deeplift-complete[baselines=3]", "frank-wolfe[steps=5]"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def run(spec, problem, targets=None):
    return attribute(resolve_one(METHODS, spec), problem, targets=targets)


class Masked(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), middle, nn.Linear(8, 5))
        self.passes = 0

    def forward(self, rows, mask):
        self.passes += 1
        return self.layers(rows * mask)


def masked_problem(middle, **options):
    net, masks = Masked(middle).requires_grad_(False), (torch.rand(9, 4) < 0.7).float()
    model = bench.WithArguments(net, mask=masks)
    problem = bench.Problem(model, torch.randn(9, 4), torch.randn(4), torch.randn(3, 4), **options)
    return problem, net, masks, torch.arange(9) % 5


@pytest.mark.parametrize("batch", [None, 4])
@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("spec", [*EXACT, *OURS, *(f"{name}[stock=true]" for name in EXACT)])
def test_a_row_gets_the_same_alone_and_among_other_targets_and_masks(spec, averaged, batch):
    problem, _, _, targets = masked_problem(nn.ReLU(), batch=batch, averaged=averaged)
    together = run(spec, problem, targets)
    for row in range(9):
        alone = run(spec, problem.take(slice(row, row + 1)), targets[row : row + 1])
        assert torch.allclose(together.values[row], alone.values[0], atol=1e-5)
        if alone.base_value is not None:
            assert torch.allclose(together.base_value[row], alone.base_value[0], atol=1e-5)


@pytest.mark.parametrize("stock", ["false", "true"])
@pytest.mark.parametrize("batch", [None, 4])
def test_the_methods_that_draw_keep_rows_with_their_targets_and_masks(stock, batch):
    problem, net, masks, targets = masked_problem(nn.Identity(), batch=batch)
    slopes = (net.layers[2].weight @ net.layers[0].weight)[targets] * masks
    smooth = run(f"smoothgrad[samples=6,stock={stock}]", problem, targets)
    assert torch.allclose(smooth.values, slopes, atol=1e-6)

    twice = problem.baseline.expand(2, 4)
    problem = bench.Problem(problem.model, problem.inputs, None, twice, averaged=True, batch=batch)
    shap = run(f"gradientshap[samples=6,stock={stock}]", problem, targets)
    assert torch.allclose(shap.values, slopes * (problem.inputs - twice[0]), atol=1e-6)
    assert torch.allclose(shap.base_value, net(twice[0], masks)[range(9), targets], atol=1e-6)


@pytest.mark.parametrize("spec", [*EXACT, *OURS, "smoothgrad", "gradientshap"])
def test_different_targets_share_their_passes(spec):
    problem, net, _, targets = masked_problem(nn.ReLU())
    run(spec, problem, torch.zeros_like(targets))
    with_one, net.passes = net.passes, 0
    run(spec, problem, targets)
    assert net.passes <= with_one + 1


@pytest.mark.parametrize("spec", ["deepliftshap", "deeplift", "deeplift-complete"])
def test_all_of_an_averaged_reference_is_used(spec):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)).requires_grad_(False)
    x, background = torch.randn(5, 4), torch.randn(30, 4)
    values = run(spec, bench.Problem(model, x, background=background, averaged=True)).values
    assert torch.allclose(values.sum(1), model(x)[:, 0] - model(background).mean(), atol=1e-5)
