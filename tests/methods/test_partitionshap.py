"""partitionshap against SHAP on its own maskers, and against closed forms."""

import numpy as np
import pytest
import shap
import torch

import bench
from bench.core.calling import attribute
from bench.core.models import RowCounter
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one


def explain(problem, spec="partitionshap", **more):
    return attribute(resolve_one(METHODS, spec), problem, **more).values


def tangled(rows):
    flat = rows.flatten(1)
    weights = torch.linspace(-1, 2, flat.shape[1], dtype=rows.dtype)
    return (flat @ weights).tanh() + flat[:, 0] * flat[:, -1] * flat[:, 2]


def on_arrays(rows):
    return tangled(torch.from_numpy(rows)).numpy()


def test_on_a_table_it_is_shap_with_its_partition_masker():
    draw = bench.generator("partition")
    rows = torch.randn(14, 6, generator=draw, dtype=torch.float64)
    inputs, background = rows[:2], rows[2:]
    found = explain(bench.Problem(tangled, inputs, background=background, averaged=True))
    masker = shap.maskers.Partition(background.numpy())
    expected = shap.PartitionExplainer(on_arrays, masker)(inputs.numpy(), silent=True).values
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_on_patches_it_is_shap_with_its_image_masker():
    small = torch.randn(1, 3, 4, 1, generator=bench.generator("partition"), dtype=torch.float64)
    masker = shap.maskers.Image(np.zeros((3, 4, 1)))
    expected = shap.PartitionExplainer(on_arrays, masker)(small.numpy(), silent=True).values
    large = small.permute(0, 3, 1, 2).repeat_interleave(2, 2).repeat_interleave(2, 3)
    groups = torch.arange(12).view(3, 4).repeat_interleave(2, 0).repeat_interleave(2, 1)
    problem = bench.Problem(lambda x: tangled(x[..., ::2, ::2]), large, groups=groups, kind="image")
    found = explain(problem, "partitionshap[budget=500]")
    np.testing.assert_allclose(found, expected.reshape(1, 12), atol=1e-9)


def test_on_words_a_joint_effect_is_split_at_each_level_of_the_tree():
    inputs = torch.ones(2, 5, 2)
    groups = torch.tensor([[0, 1, 2, 3, -1], [0, -1, -1, -1, -1]])[..., None]
    baseline = inputs * (groups < 0)
    problem = bench.Problem(
        lambda x: x[:, :3, 0].prod(1), inputs, baseline, groups=groups, kind="text"
    )
    # Shapley values would give the first three words a third each.
    assert explain(problem).tolist() == [[0.25, 0.25, 0.5, 0], [1, 0, 0, 0]]


@pytest.mark.parametrize("budget", [4, 21, 64])
def test_it_keeps_to_its_budget_and_adds_up(budget):
    inputs, counter = torch.randn(1, 30, generator=bench.generator("partition")), RowCounter()
    problem = bench.Problem(tangled, inputs)
    found = explain(problem, f"partitionshap[budget={budget}]", counter=counter)
    assert budget - 1 <= counter.rows <= budget
    assert float(found.sum()) == pytest.approx(float(tangled(inputs)), abs=1e-5)
    with pytest.raises(bench.Skip, match="the least is 4"):
        explain(problem, "partitionshap[budget=3]")


def in_steps(rows):
    """Whole numbers, so that many branches tie."""
    return (rows > 0).flatten(1)[:, ::2].cumprod(1).sum(1) + (rows.flatten(1).sum(1) > 0).double()


@pytest.mark.parametrize("model", [tangled, in_steps])
@pytest.mark.parametrize("budget", [4, 13, 60, 500, 10**9])
@pytest.mark.parametrize("tree", ["halving", "correlation"])
def test_it_gives_the_values_of_shaps_own_loop_from_as_many_model_rows(model, budget, tree):
    features = 6 if budget > 500 else 27
    rows = torch.randn(30, features, generator=bench.generator("stock"), dtype=torch.float64)
    inputs = rows[:6].clone()
    inputs[1, 2] = inputs[2, 4] = inputs[3, 1:] = 0  # other players, and so other trees
    problem = bench.Problem(model, inputs, background=rows if tree == "correlation" else None)
    ours, theirs = RowCounter(), RowCounter()
    found = explain(problem, f"partitionshap[budget={budget}]", counter=ours)
    expected = explain(problem, f"partitionshap[budget={budget},stock=true]", counter=theirs)
    np.testing.assert_allclose(found, expected, atol=1e-12)
    assert ours.rows == theirs.rows
