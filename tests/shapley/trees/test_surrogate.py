import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingRegressor

from bench.shapley.trees.surrogate import Surrogate


@pytest.mark.parametrize("categories", [None, [3]])
def test_equal_to_brute_force(categories, data, shapley_of):
    table, features = data.holed.copy(), np.array([0, 3, 1, 2, 0])
    table[:, 3] = np.abs(table[:, 3] * 3).round()
    model = HistGradientBoostingRegressor(max_iter=10, categorical_features=categories)
    model.fit(table, data.amount)
    surrogate = Surrogate(model, torch.from_numpy(table), torch.from_numpy(features), 5)

    present = np.arange(32)[:, None] >> features & 1 == 1
    mixed = np.where(present[:, None], table[:4, None, None], table)
    worths = model.predict(mixed.reshape(-1, 5)).reshape(4, 32, -1).mean(2)
    rows = torch.from_numpy(table[:4])
    np.testing.assert_allclose(surrogate.values(rows), shapley_of(worths), atol=1e-12)
    np.testing.assert_allclose(surrogate.outputs(rows), worths[:, -1], atol=1e-12)
    assert surrogate.mean == pytest.approx(worths[0, 0], abs=1e-12)


def test_trees_without_a_split(data):
    model = HistGradientBoostingRegressor(max_iter=2).fit(data.plain, np.full(600, 3.0))
    rows = torch.from_numpy(data.plain)
    surrogate = Surrogate(model, rows, torch.arange(5), 5)
    assert surrogate.mean == 3
    assert not surrogate.values(rows).any()
