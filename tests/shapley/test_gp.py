import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bench
from bench.shapley import enumeration, gp
from bench.shapley.design import draw_pairs, pairs_of_size


def design(players, count, seed=0):
    return torch.from_numpy(draw_pairs(players, count, np.random.default_rng(seed)))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data(), st.integers(4, 70))
def test_a_design_holds_the_wanted_number_of_distinct_pairs(data, players):
    count = data.draw(st.integers(players + 1, min(2 ** (players - 1) - 1, 600)))
    pairs = design(players, count)
    assert pairs.shape == (count, players)
    assert len(torch.cat([pairs, ~pairs]).unique(dim=0)) == 2 * count
    assert torch.linalg.matrix_rank(pairs.double() * 2 - 1) == players


def test_sizes_share_what_the_small_ones_cannot_use_in_proportion_to_both_sides():
    pairs = design(20, 4000)
    per_size = torch.cat([pairs, ~pairs]).sum(1).bincount()
    assert per_size[:3].tolist() == [1, 20, math.comb(20, 2)]
    sizes = torch.arange(3, 18)
    shares = sizes * (20 - sizes)
    assert (per_size[3:18] - shares / shares.sum() * per_size[3:18].sum()).abs().max() <= 2


@pytest.mark.parametrize("players", range(4, 11))
def test_every_number_of_pairs_can_be_drawn(players):
    for count in range(players + 1, 2 ** (players - 1) + 1):
        assert len(design(players, count)) == count


def test_a_few_pairs_are_spread_over_all_sizes():
    sizes = design(100, 111)[101:].sum(1)
    assert sizes.min() < 20 and sizes.max() > 45


@pytest.mark.parametrize("players", [6, 7])
def test_pairs_are_counted_once(players):
    total = sum(pairs_of_size(players, size) for size in range(players // 2 + 1))
    assert total == 2 ** (players - 1)


def test_the_kernel_is_the_sum_over_odd_interactions():
    signs = design(7, 20).double() * 2 - 1
    expected = torch.zeros(20, 20, dtype=torch.float64)
    for order in (1, 3, 5, 7):
        for members in itertools.combinations(range(7), order):
            term = signs[:, members].prod(1)
            expected += gp.decay(7) ** order * term[:, None] * term
    torch.testing.assert_close(gp.kernel(signs, signs), expected)


def test_the_kernels_shapley_values_equal_enumeration():
    pairs = design(11, 20)
    ones = torch.ones(1, 11, dtype=torch.float64)
    for present, found in zip(pairs, gp.kernel_shapley(pairs), strict=True):
        centre = present[None].double() * 2 - 1
        game = bench.Problem(lambda s, c=centre: gp.kernel(s, c)[:, 0], ones, -ones)
        torch.testing.assert_close(found, enumeration.exact(game)[0])


def test_the_quadrature_holds_for_many_players():
    pairs = design(300, 500)
    signs = pairs.double() * 2 - 1
    change = 2 * gp.kernel(signs, torch.ones(1, 300))[:, 0]
    torch.testing.assert_close(gp.kernel_shapley(pairs).sum(1), change, rtol=0, atol=1e-10)


def test_the_weights_solve_the_whole_saddle_point_system():
    pairs = design(12, 100)
    signs = pairs.double() * 2 - 1
    system = torch.block_diag(gp.kernel(signs, signs), torch.zeros(12, 12))
    system[:100, 100:], system[100:, :100] = signs, signs.T
    wanted = torch.cat([gp.kernel_shapley(pairs), 2 * torch.eye(12)])
    found = gp.pair_weights(pairs, np.random.default_rng(0))
    torch.testing.assert_close(found, torch.linalg.solve(system, wanted)[:100])


@pytest.mark.parametrize("players", [8, 9])
def test_beyond_the_fit_every_pair_gives_exact_values(players, monkeypatch):
    monkeypatch.setattr(gp, "FITTED_PAIRS", 10)
    pairs = design(players, 2 ** (players - 1))
    assert len(pairs) == 2 ** (players - 1)
    weights = torch.linspace(-2, 3, players, dtype=torch.float64)

    def game(present):
        return (present.double() @ weights).sin()

    odd = (game(pairs) - game(~pairs)) / 2
    expected = enumeration.exact(bench.Problem(game, torch.ones(1, players, dtype=torch.float64)))
    torch.testing.assert_close(odd @ gp.pair_weights(pairs, np.random.default_rng(0)), expected[0])
