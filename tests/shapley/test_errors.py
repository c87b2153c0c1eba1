"""The errors of `shapley-gp`, against enumeration."""

import numpy as np
import pytest
import torch

import bench
from bench.shapley import enumeration


def rough(rows):
    """Column 9 is never read."""
    x = np.asarray(rows)
    bent = np.tanh(x[:, :5].sum(1) * 1.5) + np.maximum(x[:, 3:8].sum(1) - 1, 0)
    return 3 * x[:, 0] + bent + (x[:, 6] > 0) * (x[:, 7] > 0) * x[:, 8]


def exact(model, rows, background):
    problem = bench.Problem(
        lambda x: torch.as_tensor(model(x)), rows, background=background, averaged=True
    )
    return enumeration.exact(problem).numpy()


@pytest.fixture
def table():
    return torch.randn(440, 10, generator=torch.Generator().manual_seed(3), dtype=torch.float64)


@pytest.mark.parametrize("size", [8, 30, 100])
def test_intervals_cover_the_values_on_a_small_background(table, size):
    rows, background = table[:40], table[40 : 40 + size]
    found = bench.Explainer(rough, background=background)(rows)
    assert found.method == "shapley-gp"
    misses = np.abs(found.values - exact(rough, rows, background))
    assert 0.9 <= (misses <= 1.96 * found.errors)[:, :9].mean() <= 0.99
    assert not found.values[:, 9].any()
    assert np.abs(found.errors[:, 9]).max() < 1e-12
    assert found.reasons(1).sure.mean() >= 0.7


def test_a_fixed_sample_has_errors_too(table):
    explainer = bench.Explainer(rough, background=table[40:], baseline="sample:120")
    found = explainer(table[:10])
    misses = np.abs(found.values - exact(rough, table[:10], table[40:][explainer.reference_rows]))
    assert (misses <= 1.96 * found.errors)[:, :9].mean() >= 0.9
    assert found.errors.max() < 0.05


def test_on_16_rows_the_errors_hold_the_rest_of_the_background(table):
    rows, background = table[:8], table[40:240]
    found = bench.Explainer(rough, background=background, method="shapley-gp")(rows)
    misses = np.abs(found.values - exact(rough, rows, background))
    assert (misses <= 1.96 * found.errors)[:, :9].mean() >= 0.9


def test_enumerated_values_have_no_error(table):
    def small(rows):
        return rows.prod(1)

    found = bench.Explainer(small, background=table[:20, :4], method="shapley-gp")(table[20:25, :4])
    assert np.allclose(found.values, exact(small, table[20:25, :4], table[:20, :4]))
    assert not found.errors.any()


def test_a_rows_errors_do_not_depend_on_its_batch(table):
    explainer = bench.Explainer(rough, background=table[40:90])
    assert np.allclose(explainer(table[:6]).errors[4], explainer(table[4:5]).errors[0])


def test_a_named_budget_is_kept_and_gives_no_errors(table):
    explainer = bench.Explainer(rough, background=table[40:90], method="shapley-gp[budget=2000]")
    assert np.isnan(explainer(table[:2]).errors).all()
