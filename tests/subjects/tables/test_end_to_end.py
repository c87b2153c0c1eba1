"""`bench.explain` and `bench.run` on raw tables, against brute force over the user's columns."""

import math
from itertools import product

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import bench

pytestmark = pytest.mark.filterwarnings("error")
KINDS = ["pipeline", "xgboost", "lightgbm", "catboost"]


def fit(kind, rows, labels):
    if kind == "pipeline":
        encode = make_column_transformer(
            (OneHotEncoder(), make_column_selector(dtype_include="category")),
            remainder=make_pipeline(SimpleImputer(), StandardScaler()),
        )
        model = make_pipeline(encode, LogisticRegression())
    elif kind == "xgboost":
        model = xgboost.XGBClassifier(n_estimators=15, enable_categorical=True, n_jobs=1)
    elif kind == "lightgbm":
        model = lightgbm.LGBMClassifier(n_estimators=25, min_data_per_group=5, verbose=-1, n_jobs=1)
    else:
        model = catboost.CatBoostClassifier(
            iterations=30,
            depth=4,
            cat_features=list(rows.select_dtypes("category")),
            verbose=0,
            thread_count=1,
            allow_writing_files=False,
        )
    return model.fit(rows, labels)


def brute_force(predict, rows, reference, players):
    """Shapley's formula. A player is a list of columns, and the frames keep their own types."""
    coalitions = np.array(list(product([False, True], repeat=len(players))))
    shape = len(rows), len(coalitions), len(reference)
    row, coalition, other = np.indices(shape).reshape(3, -1)
    both, mixed = pd.concat([rows, reference]), {}
    for player, columns in enumerate(players):
        source = np.where(coalitions[coalition, player], row, len(rows) + other)
        mixed |= {name: both[name].array[source] for name in columns}
    worth = predict(pd.DataFrame(mixed)[rows.columns]).reshape(shape).mean(2)
    values, count = np.zeros((len(rows), len(players))), len(players)
    for at, present in enumerate(coalitions):
        for player in np.flatnonzero(~present):
            joined = at + 2 ** (count - 1 - player)
            weight = 1 / (count * math.comb(count - 1, int(present.sum())))
            values[:, player] += weight * (worth[:, joined] - worth[:, at])
    return values


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("grouped", [False, True])
def test_exact_values_on_a_csv_equal_brute_force_on_the_training_frame(
    kind, grouped, people, score, through_csv
):
    people.loc[::3, "age in years"] = np.nan
    model, raw = fit(kind, people, score > 0), through_csv(people)
    players, options = [[name] for name in people], {"output": "probability"}
    if grouped:
        players[3:5] = [["town", "plan"]]
        options["groups"] = {"contract": ["town", "plan"]}
    for name, part in (("baseline", slice(9, 10)), ("background", slice(9, 16))):
        found = bench.explain(model, raw[:4], "shapley-exact", **{name: raw[part]}, **options)
        expected = brute_force(
            lambda rows: model.predict_proba(rows)[:, 1], people[:4], people[part], players
        )
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("columns", ["as they are", "one-hot", "one-hot in a group"])
def test_a_rare_category_that_dominates_the_risk_is_the_top_reason(kind, columns):
    rng, count = np.random.default_rng(0), 1200
    rows = pd.DataFrame(rng.normal(size=(count, 3)), columns=["income", "debt", "age"])
    rows["record"] = pd.Categorical(
        rng.choice(["clean", "late", "arrears"], count, p=[0.8, 0.17, 0.03])
    )
    rare = (rows.record == "arrears").to_numpy()
    risk = rows.debt - rows.income / 2 + (rows.record == "late") + 8 * rare - 2.5
    labels, top, options = risk + rng.logistic(size=count) > 0, 3, {}
    if columns != "as they are":
        rows = pd.get_dummies(rows)  # the first of the new columns is record_arrears
    if columns == "one-hot in a group":
        options = {"groups": {"record": ["record_*"]}}
    values = bench.explain(fit(kind, rows, labels), rows[rare], background=rows, **options)
    assert (values.argmax(1) == top).double().mean() > 0.9


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_model_and_a_raw_file_give_a_verdict(kind, people, score, tmp_path):
    people.loc[::9, "age in years"] = np.nan
    joblib.dump(fit(kind, people, score > 0), tmp_path / "model.joblib")
    people.assign(label=score > 0).to_csv(tmp_path / "raw.csv", index=False)
    results = bench.run(
        model=tmp_path / "model.joblib",
        data=tmp_path / "raw.csv",
        drop="label",
        methods="shapley-exact,random",
        rows=20,
        jobs=0,
        quiet=True,
        out=tmp_path / "run",
    )
    assert results.failed == 0
    assert results.leaderboard().method[0] == "shapley-exact"


def test_the_mean_of_a_column_of_numbered_categories_is_one_of_them(people, score):
    rows = people[["plan"]].astype(int)
    encode = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["plan"]))
    model = make_pipeline(encode, Ridge()).fit(rows, score)
    values = bench.explain(model, rows, "shapley-exact", baseline="mean").sum(1)
    commonest = rows.assign(plan=rows.plan.mode()[0])
    np.testing.assert_allclose(values, model.predict(rows) - model.predict(commonest), atol=1e-9)


def test_a_sparse_matrix_is_explained_from_zeros():
    counts = CountVectorizer().fit_transform(["big cat", "big big dog", "wet dog", "cat dog"])
    model = Ridge().fit(counts, [2.0, 5.0, -1.0, 0.5])
    values = bench.explain(model, counts, "shapley-exact")
    np.testing.assert_allclose(values, counts.toarray() * model.coef_, atol=1e-9)


def test_a_rejected_cell_is_named_by_its_row_in_the_file(people, score, through_csv, tmp_path):
    raw = through_csv(people)
    raw.loc[150, "town"] = "Hull"
    raw.to_csv(tmp_path / "raw.csv", index=False)
    model = fit("pipeline", people, score > 0)
    with pytest.raises(bench.UsageError, match=r"row 150 .* 'Hull' in column 'town'"):
        bench.run(model=model, data=tmp_path / "raw.csv", jobs=0, quiet=True, out=tmp_path / "run")
