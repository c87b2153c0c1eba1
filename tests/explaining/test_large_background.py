"""What an explainer's set-up saves on a large background, and what it must still do."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import bench
from bench.subjects.tables.model import TableModel

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(30_000, 4)), columns=list("abcd"))
AMOUNT = TABLE.a * TABLE.b + TABLE.c


def fitted(model, table=TABLE):
    return model.fit(table[:500], AMOUNT[:500])


def test_trees_pass_only_some_of_it_through_the_model(monkeypatch):
    asked, call = [], TableModel.__call__
    monkeypatch.setattr(
        TableModel, "__call__", lambda *both: asked.append(len(both[1])) or call(*both)
    )
    explainer = bench.Explainer(fitted(xgboost.XGBRegressor(n_estimators=5, n_jobs=1)), TABLE)
    explainer(TABLE[:3])
    assert len(explainer.reference_rows) == len(TABLE)
    assert 2000 < sum(asked) < 6000


@pytest.mark.parametrize("cell", [np.nan, np.inf, -1e300])
def test_a_cell_that_trees_reject_is_named_wherever_it_lies(cell):
    model, table = fitted(GradientBoostingRegressor(n_estimators=2)), TABLE.copy()
    table.loc[23_456, "c"] = cell
    with pytest.raises(bench.UsageError, match=r"row 23456 .* in column 'c'"):
        bench.Explainer(model, table)


def test_a_category_that_trees_reject_is_named_wherever_it_lies():
    table = TABLE.assign(d=pd.Categorical(np.where(TABLE.d > 0, "up", "down")))
    model = fitted(xgboost.XGBRegressor(n_estimators=2, n_jobs=1, enable_categorical=True), table)
    table["d"] = table.d.cat.add_categories("flat")
    table.loc[23_456, "d"] = "flat"
    with pytest.raises(bench.UsageError, match=r"row 23456 .* in column 'd'"):
        bench.Explainer(model, table)


def test_a_pipeline_gets_every_row():
    """Its own code may reject a cell that is no extreme."""
    steps = FunctionTransformer(np.reciprocal), GradientBoostingRegressor(n_estimators=2)
    table = TABLE.copy()
    table.loc[23_456, "b"] = 0
    with pytest.raises(bench.UsageError, match=r"row 23456 .* in column 'b'"):
        bench.Explainer(fitted(make_pipeline(*steps)), table)


@pytest.mark.filterwarnings("ignore:the reference is")
@pytest.mark.parametrize("method", ["shapley-gp", "perturbation"])
def test_rows_that_are_chosen_late_are_those_chosen_at_once(method):
    model, rows = fitted(GradientBoostingRegressor(n_estimators=5)), TABLE[:3]
    expected = bench.explain(model, rows, method, background=TABLE[:900]).numpy()
    explainer = bench.Explainer(model, TABLE[:900], method)
    before = pickle.dumps(explainer)
    first = explainer(rows)
    chosen = TABLE.iloc[explainer.reference_rows]
    assert len(chosen) == 16
    np.testing.assert_allclose(first.base_value, model.predict(chosen).mean())
    for one in explainer, pickle.loads(before), pickle.loads(pickle.dumps(explainer)):
        np.testing.assert_array_equal(one(rows).values, expected)
