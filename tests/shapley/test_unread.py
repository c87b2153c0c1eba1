"""`shapley-gp` gives a table's unread columns exactly 0, and leaves the rest as they were."""

import pytest
import torch

import bench
from bench.core.calling import attribute
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.shapley import enumeration

REFERENCES = pytest.mark.parametrize("reference", [1, 16, 100])


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).double()


def problem_of(model, inputs, reference, **more):
    background = normal(reference, inputs.shape[1], seed=9)
    return bench.Problem(model, inputs, background=background, averaged=True, **more)


def run(problem):
    return attribute(resolve_one(METHODS, "shapley-gp"), problem).values


def smooth(x):
    return (x @ torch.linspace(-2, 1.5, x.shape[1]).double()).sigmoid()


def stepped(x):
    """Like a tree: each column matters only in some coalitions."""
    return torch.where(x[:, 0] > 0, (x[:, 1] > 0) & (x[:, 2] < 0), x[:, 3] > x[:, 4]).double()


def rounded_by_place(x):
    return smooth(x) + 1e-9 * (torch.arange(len(x)) == len(x) - 1)


@REFERENCES
@pytest.mark.parametrize("features", [7, 19])
@pytest.mark.parametrize("model", [smooth, stepped, rounded_by_place])
def test_unread_columns_get_0_and_the_rest_are_right(model, features, reference):
    problem = problem_of(lambda x: model(x[:, :5]), normal(30, features), reference)
    found = run(problem)
    assert not found[:, 5:].any()
    read = problem.inputs[:, :5], None, problem.background[:, :5]
    truth = enumeration.exact(bench.Problem(model, *read, averaged=True))
    assert (found[:, :5] - truth).square().sum() < 0.01 * truth.square().sum()
    torch.testing.assert_close(found.sum(1), truth.sum(1))
    torch.testing.assert_close(run(problem.take(slice(7, 9))), found[7:9])


@REFERENCES
def test_a_model_that_reads_every_column_keeps_its_fit(reference):
    weights = torch.tensor([1e-9] + [1.0] * 11).double()
    problem = problem_of(lambda x: smooth(x * weights), normal(5, 12), reference)
    assert run(problem).equal(
        run(problem_of(problem.model, problem.inputs, reference, kind="array"))
    )


def test_columns_that_matter_only_apart_keep_their_shares():
    found = run(bench.Problem(lambda x: (1 - x[:, 0]) * x[:, 1] + x[:, 2], torch.ones(1, 12)))
    torch.testing.assert_close(found[0], torch.tensor([-0.5, 0.5, 1] + [0] * 9))


def test_a_column_that_is_read_only_for_one_row_of_the_reference_keeps_its_share():
    problem = problem_of(
        lambda x: smooth(x[:, :5]) + 9 * (x[:, 5] > 8) * x[:, 6], normal(4, 12), 16
    )
    problem.background[11, 5] = 10
    found = run(problem)
    torch.testing.assert_close(found, enumeration.exact(problem), rtol=0, atol=0.01)
    assert found[:, 6].all()
    assert not found[:, 7:].any()
