import pytest
import torch

import bench
from bench.core.calling import attribute
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one


def test_it_finds_the_features_that_make_the_output():
    weights = torch.tensor([0.01, 5, 0.02, 3, 0.01, 0.03, 4, 0.02])
    mask = bench.explain(lambda x: x @ weights, torch.ones(1, 8), "frank-wolfe[share=0.4]")
    torch.testing.assert_close(mask[0], (weights > 1).float())


def test_it_finds_a_conjunction_that_has_no_slope_at_the_baseline():
    mask = bench.explain(lambda x: x[:, [1, 4]].prod(1), torch.ones(1, 6), "frank-wolfe")
    assert mask[0].tolist() == [0, 1, 0, 0, 1, 0]


def test_it_matches_the_output_where_the_largest_features_overshoot():
    weights = torch.tensor([5.0, 4, 3, -2, -3, -4])
    mask = bench.explain(lambda x: x @ weights, torch.ones(1, 6), "frank-wolfe")
    assert float(mask[0] @ weights) == pytest.approx(3, abs=0.1)


def test_each_row_keeps_a_share_of_its_own_players():
    players = torch.tensor([0, 1, 7, 100])
    baseline = torch.randn(4, 100, generator=torch.Generator().manual_seed(0))
    plays = torch.arange(100) < players[:, None]
    spec = "frank-wolfe[share=0.29]"
    mask = bench.explain(lambda x: x.sum(1), baseline + plays, spec, baseline)
    torch.testing.assert_close(mask.sum(1), torch.tensor([0.0, 1, 2, 29]), rtol=0, atol=0.01)
    assert mask.min() == 0
    assert mask.max() <= 1
    assert mask[~plays].eq(0).all()


def test_it_needs_gradients():
    with pytest.raises(bench.Skip, match="needs gradients"):
        bench.explain(lambda x: x.detach().sum(1), torch.ones(1, 3), "frank-wolfe")


def optimised(model, share, x, **options):
    method = resolve_one(METHODS, f"frank-wolfe[share={share}]")
    return attribute(method, bench.Problem(model, x, **options)).values


def test_it_keeps_whole_groups():
    # The largest number is in a group whose numbers cancel.
    weights = torch.tensor([9.0, -9, 2, 2, 0.01, 0.01])
    mask = optimised(lambda x: x @ weights, 0.4, torch.ones(1, 6), groups=[0, 0, 1, 1, 2, 2])
    assert mask.tolist() == [[0, 1, 0]]


@pytest.mark.parametrize("batch", [None, 1])
def test_it_matches_the_mean_output_over_the_reference(batch):
    # From the mean row, the first feature would matter and the second would not.
    background = torch.tensor([[1.0, 2], [-1, -2]])
    x, options = torch.tensor([[1.0, 0]]), {"background": background, "averaged": True}
    mask = optimised(lambda x: x.square().sum(1), 0.5, x, batch=batch, **options)
    assert mask[0].tolist() == pytest.approx([0, 1], abs=0.1)
