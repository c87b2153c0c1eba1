"""Rows that each have a target of their own go through the trees in one call."""

import numpy as np
import pytest
import torch
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

import bench


@pytest.mark.parametrize("size", [1, 70])
@pytest.mark.parametrize(
    ("model", "output"),
    [(RandomForestClassifier(4), None), (GradientBoostingClassifier(n_estimators=3), "margin")],
)
def test_scattered_targets_equal_enumeration(model, output, size):
    rows = np.random.default_rng(0).normal(size=(90, 4))
    model.set_params(random_state=0).fit(rows, rows.argmax(1) + (rows[:, 0] > 0))
    options = {"background": rows[-size:], "target": np.arange(7) % 5, "output": output}
    found, exact = (
        bench.explain(model, rows[:7], method, **options)
        for method in ("treeshap", "shapley-exact")
    )
    assert exact.abs().max() > 0.05
    torch.testing.assert_close(found, exact)
