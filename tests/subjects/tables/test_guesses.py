"""Where a model does not say what it wants, a guess must be right or refused."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

import bench
from bench.running.study import Study
from bench.subjects.options import Options
from bench.subjects.tables.adapting import adapt

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=list("abc"))
TOTAL = FRAME @ [1, 2, 3]
SHUFFLED = FRAME[list("cab")]


def outputs(model, data, **options):
    """What a run takes for the model's outputs on all the rows."""
    return Study.of(model, data, Options(**options)).case(60)[1].numpy()


class Selecting:
    def predict(self, rows):
        return pd.DataFrame(rows, columns=list("abc")) @ [1, 2, 3]


class Clipping(TransformerMixin, BaseEstimator):
    def fit(self, rows, target=None):
        return self

    def transform(self, rows):
        return rows.clip(-9, 9)


def test_an_estimator_that_tells_nothing_gets_the_names_of_the_columns():
    np.testing.assert_allclose(outputs(Selecting(), SHUFFLED), TOTAL)
    model = make_pipeline(Clipping(), LinearRegression()).fit(FRAME, TOTAL)
    np.testing.assert_allclose(outputs(model, FRAME), TOTAL)
    with pytest.raises(bench.UsageError, match="same order"):
        outputs(model, SHUFFLED)


def test_a_function_is_not_given_arrays_because_two_rows_agree():
    def rare(rows):
        return 1.0 * (Selecting().predict(rows) > TOTAL.quantile(0.8))

    ends_alike = SHUFFLED.copy()
    ends_alike.iloc[[0, -1]] = 0.0
    np.testing.assert_array_equal(outputs(rare, ends_alike), rare(ends_alike))


@pytest.mark.parametrize("model", [LinearRegression().fit(FRAME.values, TOTAL), nn.Linear(3, 1)])
def test_a_model_without_names_is_not_given_one_of_two_orders(model):
    assert "matched by position" in Study.of(model, FRAME, Options()).first.notes[0]
    with pytest.raises(bench.UsageError, match="differ in their order"):
        outputs(model, SHUFFLED, background=FRAME)


def test_a_model_that_was_fitted_on_pandas_index_keeps_it(tmp_path):
    file = tmp_path / "rows.csv"
    FRAME.to_csv(file)
    rows = pd.read_csv(file)
    model = LinearRegression().fit(rows, TOTAL + rows.index)
    for data in (file, rows):
        found = outputs(model, data, background=data)
        np.testing.assert_allclose(found, model.predict(rows), atol=1e-9)


def test_an_unfitted_model_is_called_so():
    with pytest.raises(bench.UsageError, match=r"not fitted; call its fit first$"):
        outputs(LogisticRegression(), FRAME)


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize("labels", [2, 3])
@pytest.mark.parametrize(
    "model", [OneVsRestClassifier(LogisticRegression()), MLPClassifier(4, max_iter=5)]
)
def test_each_of_several_labels_has_its_own_log_odds(model, labels):
    model.fit(FRAME, (FRAME.to_numpy()[:, :labels] > 0).astype(int))
    chance = model.predict_proba(FRAME)[:, 1]
    found = outputs(model, FRAME, output="margin", target=1)
    np.testing.assert_allclose(found, np.log(chance / (1 - chance)), atol=1e-6)


def test_a_network_that_ends_in_sigmoids_gives_probabilities():
    logits, rows = nn.Linear(3, 3), torch.tensor(FRAME.to_numpy()).float()
    net = nn.Sequential(logits, nn.Sigmoid())
    for output, own in (("probability", net), ("margin", logits)):
        found = outputs(net, rows, output=output, target=1)
        np.testing.assert_allclose(found, own(rows)[:, 1].detach(), atol=1e-5)


def test_a_logit_between_0_and_1_is_no_probability():
    found = bench.explain(lambda x: x.sum(1), torch.tensor([[0.2, 0.3]]), output="probability")
    assert float(found.sum()) == pytest.approx(1 / (1 + np.exp(-0.5)) - 0.5, abs=1e-6)


def test_a_missing_cell_is_named_whichever_rows_are_explained():
    rows = FRAME.copy()
    rows.loc[41, "b"] = np.nan
    with pytest.raises(bench.UsageError, match="row 41, column 'b'"):
        Study.of(nn.Linear(3, 1), rows, Options(rows=2))
    found = outputs(lambda x: torch.as_tensor(x).nansum(1), rows.to_numpy())
    np.testing.assert_allclose(found, rows.sum(axis=1))


@pytest.mark.parametrize("word", ["mean", "median"])
def test_a_one_hot_group_takes_its_commonest_category(word):
    rows = pd.get_dummies(FRAME[["a"]].assign(home=np.resize(list("xyzyw"), 60)))
    model = LinearRegression().fit(rows, TOTAL)
    case, _ = Study.of(model, rows, Options(baseline=word, group="home=home_*")).case(2)
    assert case.problem.baseline[0, 1:].tolist() == (rows.columns[1:] == "home_y").tolist()


def test_catboosts_filler_is_not_guessed():
    catboost = pytest.importorskip("catboost")
    rows = pd.DataFrame({"kind": np.resize(["a", "missing", "unknown"], 60), "x": FRAME.a})
    model = catboost.CatBoostRegressor(
        30, one_hot_max_size=5, verbose=0, allow_writing_files=False, thread_count=1
    )
    model.fit(rows, np.resize([0, 5, -5], 60), cat_features=["kind"])
    holed = rows.assign(kind=rows.kind.mask(rows.kind == "missing"))
    with pytest.raises(bench.UsageError, match=r"row 1 .* 'kind'.* fill the cell as in training"):
        adapt(model, holed)


PEOPLE = pd.DataFrame({"sex": np.resize(["male", "female"], 60), "plan": np.resize([1, 2, 4], 60)})


def forgiving(library):
    """A fitted model that takes an unseen category without complaint."""
    target = 3 * (PEOPLE.sex == "male") + PEOPLE.plan
    if library == "lightgbm":
        model = pytest.importorskip(library).LGBMRegressor(
            n_estimators=5, min_child_samples=2, min_data_per_group=2, n_jobs=1, verbose=-1
        )
        return model.fit(PEOPLE.astype("category"), target)
    if library == "catboost":
        model = pytest.importorskip(library).CatBoostRegressor(
            20, verbose=0, allow_writing_files=False, thread_count=1
        )
        return model.fit(PEOPLE, target, cat_features=["sex", "plan"])
    encode = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["sex", "plan"]))
    return make_pipeline(encode, LinearRegression()).fit(PEOPLE, target)


@pytest.mark.parametrize("library", ["sklearn", "lightgbm", "catboost"])
def test_a_column_of_unseen_categories_is_refused_and_one_new_value_is_not(library):
    model = forgiving(library)
    with pytest.raises(bench.UsageError, match=r"every value in column 'sex' \('M', 'F'\)"):
        adapt(model, PEOPLE.assign(sex=PEOPLE.sex.str[0].str.upper()))
    rows = PEOPLE.assign(sex=PEOPLE.sex.mask(PEOPLE.index == 7, "other"))
    given = rows.astype("category") if library == "lightgbm" else rows
    np.testing.assert_allclose(outputs(model, rows), model.predict(given))


@pytest.mark.parametrize("library", ["sklearn", "lightgbm", "catboost"])
def test_the_mean_of_numbered_categories_is_no_baseline(library):
    with pytest.raises(bench.UsageError, match=r"2\.33.* in column 'plan', which is no category"):
        outputs(forgiving(library), PEOPLE, baseline={"sex": "male", "plan": PEOPLE.plan.mean()})


def test_zero_is_no_baseline_where_it_is_no_category():
    plans = PEOPLE[["plan"]]
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LinearRegression())
    model.fit(plans, plans.plan)
    with pytest.raises(bench.UsageError, match="no category"):
        bench.explain(model, plans, baseline=0)
    np.testing.assert_allclose(bench.explain(model, plans, baseline=2), plans - 2, atol=1e-9)
