import pytest
import torch

import bench
from bench.running import yardsticks
from bench.running.yardsticks import mean_effects


def pairwise(x):
    return x[:, 0] * x[:, 1] + 2 * x[:, 2] + x[:, 3] ** 2


def test_it_is_the_shapley_value_where_features_interact_in_pairs():
    x = torch.randn(7, 40, generator=bench.generator("pairs"), dtype=torch.float64)
    x[0, 2] = 0  # a row with fewer players
    expected = torch.zeros_like(x)
    expected[:, :2] = x[:, :1] * x[:, 1:2] / 2
    expected[:, 2], expected[:, 3] = 2 * x[:, 2], x[:, 3] ** 2
    found = mean_effects(bench.Problem(pairwise, x, batch=50))
    torch.testing.assert_close(found, expected)
    assert not found[:, 4:].any()


def test_it_works_on_groups_and_an_averaged_reference():
    draws = bench.generator("groups")
    x, background = torch.randn(5, 4, generator=draws), torch.randn(6, 4, generator=draws)
    problem = bench.Problem(pairwise, x, background=background, averaged=True, groups=[0, 0, 1, 2])

    def parts(rows):
        return torch.stack([rows[:, 0] * rows[:, 1], 2 * rows[:, 2], rows[:, 3] ** 2], 1)

    torch.testing.assert_close(mean_effects(problem), parts(x) - parts(background).mean(0))


@pytest.mark.parametrize(("features", "passes"), [(1, 2), (10, 60), (50, 100), (3000, 1024)])
def test_its_passes_are_few_and_it_adds_up(features, passes):
    seen = []

    def model(x):
        seen.append(len(x))
        return x.mean(1).exp()

    x = torch.rand(2, features, generator=bench.generator("few"), dtype=torch.float64)
    found = mean_effects(bench.Problem(model, x))
    assert sum(seen) == 2 * passes <= 4 * yardsticks.MOST_STEPS
    torch.testing.assert_close(found.sum(1), x.mean(1).exp() - 1)
