import pytest
import torch

import bench
from bench.core.calling import attribute
from bench.core.models import RowCounter
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one


def run(spec, problem, **more):
    return attribute(resolve_one(METHODS, spec), problem, **more).values


def normal(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()


def error(found, expected):
    return float((found - expected).square().sum() / expected.square().sum())


def test_on_a_wide_network_it_beats_ig_and_gp():
    first, second, out = normal(120, 16, seed=2) / 11, normal(16, 16, seed=3) / 4, normal(16)
    problem = bench.Problem(
        lambda x: ((x @ first + 0.1).relu() @ second).relu() @ out, normal(4, 120, seed=4)
    )
    known = run("shapley-gp[budget=65536]", problem)
    ours = error(run("shapley-gradient[budget=128]", problem), known)
    assert 10 * ours < error(run("ig[steps=128]", problem), known)
    # A pass with gradients costs about as much as two and a half without.
    assert 4 * ours < error(run("shapley-gp[budget=320]", problem), known)


@pytest.mark.parametrize("batch", [1, 5, None])
def test_one_pair_is_exact_on_pairwise_games_of_groups(batch):
    pairs, inputs, baseline = normal(12, 12, seed=5), normal(3, 4, 3), normal(3, 4, 3, seed=2)
    problem = bench.Problem(
        lambda x: ((x.flatten(1) @ pairs) * x.flatten(1)).sum(1),
        inputs,
        baseline,
        groups=torch.tensor([[0], [1], [1], [2]]),
        batch=batch,
    )
    counter = RowCounter()
    found = run("shapley-gradient[budget=5]", problem, counter=counter)
    torch.testing.assert_close(found, run("shapley-exact", problem))
    assert counter.rows <= 3 * 5


def test_a_baseline_on_a_kink_does_not_hide_a_feature():
    inputs = normal(3, 6)
    problem = bench.Problem(lambda x: (x.relu() - (-x).relu()).sum(1), inputs)
    torch.testing.assert_close(run("shapley-gradient", problem), inputs)


def test_a_feature_that_moves_the_output_without_a_gradient_is_named():
    problem = bench.Problem(lambda x: x[:, 0] + x[:, 1].long() + x[:, 2], torch.full((1, 3), 2.5))
    with pytest.raises(bench.Skip, match=r"features \[1\] .* no gradient"):
        run("shapley-gradient", problem)


def test_codes_are_not_read_as_quantities():
    problem = bench.Problem(lambda x: x.sum(1), normal(2, 3), codes=["colour"])
    with pytest.raises(bench.Skip, match="categories in 'colour'"):
        run("shapley-gradient", problem)
