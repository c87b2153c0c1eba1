import pytest
import torch

import bench
from bench.core import coalitions
from bench.core import problem as problem_module


def model(rows):
    flat = rows.flatten(1).nan_to_num(7.0)
    return (flat * torch.arange(1, flat.shape[1] + 1)).sum(1).sin()


def boards(dtype=torch.float32):
    """Rows with baselines of their own, and from no players to all twelve."""
    draw = torch.Generator().manual_seed(0)
    baseline = torch.randn(13, 2, 2, 3, generator=draw).to(dtype)
    plays = torch.rand(13, 12, generator=draw).argsort(1) < torch.arange(13)[:, None]
    return bench.Problem(model, baseline + plays.view_as(baseline), baseline)


def one_by_one(problem, present):
    x, baseline = problem.inputs.flatten(1), problem.baseline.flatten(1)
    mixed = torch.where(present, x[:, None], baseline[:, None])
    return torch.stack([model(rows) for rows in mixed])


@pytest.fixture(params=[5, 40, 8192], autouse=True)
def batch_rows(request, monkeypatch):
    monkeypatch.setattr(problem_module, "BATCH_ROWS", request.param)
    return request.param


@pytest.mark.parametrize("shape", [(9, 12), (13, 9, 12)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_values_equal_a_plain_selection(shape, dtype):
    problem = boards(dtype)
    problem.inputs[3, 0, 0, 0] = torch.nan
    present = torch.rand(shape, generator=problem.generator) < 0.5
    torch.testing.assert_close(coalitions.values(problem, present), one_by_one(problem, present))


def test_no_batch_is_larger_than_the_limit(batch_rows):
    seen = []
    problem = bench.Problem(lambda rows: seen.append(len(rows)) or rows.sum(1), torch.ones(7, 3))
    coalitions.values(problem, torch.ones(23, 3, dtype=torch.bool))
    assert max(seen) <= batch_rows
    assert sum(seen) == 7 * 23


def test_drops_equal_leaving_each_feature_out():
    problem = boards()
    expected = model(problem.inputs)[:, None] - one_by_one(problem, ~torch.eye(12, dtype=bool))
    torch.testing.assert_close(coalitions.drops(problem).flatten(1), expected)


def test_reordered_players_keep_their_features():
    problem = boards()

    def alone(game):
        game = game.reordered(torch.rand(game.features.shape).argsort(1))
        worth = game.spread(game.values(torch.eye(game.size, dtype=bool)))
        expected = one_by_one(game.problem, torch.eye(12, dtype=bool))
        torch.testing.assert_close(worth, expected * coalitions.players(game.problem))
        return torch.ones(len(game.rows), game.size)

    marked = coalitions.solve(problem, lambda size: alone)
    assert marked.flatten(1).bool().equal(coalitions.players(problem))


def test_a_model_that_works_in_place_leaves_transposed_inputs_alone():
    inputs = torch.ones(3, 4).T
    problem = bench.Problem(lambda rows: rows.mul_(2).view(-1, 3, 1).sum((1, 2)), inputs)
    assert coalitions.drops(problem).eq(2).all()
    assert inputs.eq(1).all()
