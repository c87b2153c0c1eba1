"""scikit-learn's estimators and plain functions, against their own answers."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from scipy.special import logit
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.cluster import KMeans
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import (
    HistGradientBoostingRegressor,
    IsolationForest,
    RandomForestClassifier,
    VotingRegressor,
)
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import (
    LinearRegression,
    LogisticRegression,
    Ridge,
    RidgeClassifier,
    SGDClassifier,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.svm import SVC

from bench.errors import UsageError
from bench.subjects.models.estimators import is_estimator
from bench.subjects.tables.adapting import adapt

pytestmark = pytest.mark.filterwarnings("error")
X = np.random.default_rng(0).normal(size=(60, 3))
Y = X @ [1.0, -2.0, 0.5]
FRAME = pd.DataFrame(X, columns=list("abc"))
THREE = np.digitize(Y, [-1, 1])


def one_hot(columns, *before, remainder="passthrough", **options):
    encode = make_pipeline(*before, OneHotEncoder(**options))
    return make_pipeline(make_column_transformer((encode, columns), remainder=remainder), Ridge())


def test_what_is_an_estimator():
    model = Ridge().fit(X, Y)
    assert all(map(is_estimator, (model, model.predict, make_pipeline(model))))
    assert not any(map(is_estimator, (Ridge, len, torch.nn.Linear(1, 1), StandardScaler(), "a")))


def test_a_pipeline_on_its_frame_its_csv_and_later_rows(people, score, through_csv, agrees):
    model = one_hot(make_column_selector(dtype_include="category")).fit(people, score)
    before, expected = pickle.dumps(model), model.predict(people)
    agrees(model, people, expected)
    adapted = agrees(model, through_csv(people).iloc[:, ::-1], expected)
    assert adapted.codes == ("size", "plan", "town")
    assert (adapted.output, adapted.about, adapted.classes) == (
        "prediction",
        "the prediction",
        None,
    )
    assert adapted.original is model
    whole = adapted.encode(people)
    later = people.rename(columns=str.upper).assign(more=1)
    for rows in (later, through_csv(people, dtype=str), people.iloc[:, ::-1].to_numpy()):
        assert torch.equal(adapted.encode(rows), whole)
        assert torch.equal(adapted.encode(rows[3:4]), whole[3:4])
    assert torch.equal(adapted.encode(people.iloc[3]), whole[3:4])
    assert list(adapted.given(whole).columns) == list(people.columns)
    assert pickle.dumps(model) == before
    with pytest.raises(UsageError, match="the background lacks the column 'town'"):
        adapted.encode(people.drop(columns="town"), "the background")


DAYS = pd.to_datetime(["2024-02-01", "2024-02-13", "2024-03-02"])


@pytest.mark.parametrize(
    ("fitted", "data"),
    [
        (["1", "2", "3"], [1, 2, 3]),
        (["01", "02", "10"], [1.0, 2.0, 10.0]),
        (["1.0", "2.0", "?"], ["1", "2", "?"]),
        (["1.0", "2.0", "3.0"], ["1", "2", "3"]),
        ([1, 2, 3], ["1", " 2", "3.0"]),
        ([1, 2, 3], [1.0, 2.0, 3.0]),
        ([1.0, 2.0, np.nan], ["1", "2", "?"]),
        (np.float32([0.1, 0.2, 0.3]), [0.1, 0.2, 0.3]),
        ([2**60, 2**60 + 1, 5], [str(2**60), str(2**60 + 1), "5"]),
        ([" a", " b", " ?"], ["a", "b", "?"]),
        (["a", "b", ""], ["a ", " b", None]),
        (["a", "b", np.nan], ["a", "b", ""]),
        (pd.Series(["a", "b", None], dtype=object), ["a", "b", np.nan]),
        ([True, False, True], ["TRUE", "false", "True"]),
        (["True", "False", "True"], [True, False, True]),
        (DAYS, ["2024-02-01", "2024-02-13", "2024-03-02"]),
        (DAYS, ["01/02/2024", "13/02/2024", "02/03/2024"]),
        (DAYS, ["Feb 1, 2024", "13 February 2024", "2024/03/02"]),
        (DAYS.date, ["2/1/24", "2/13/24", "3/2/24"]),
        (["2024-02-01", "2024-02-13", "2024-03-02"], DAYS),
        (pd.cut([1, 5, 9], [0, 3, 6, 9]), ["(0, 3]", "(3, 6]", "(6, 9]"]),
    ],
    ids=lambda values: "|".join(map(str, values)),
)
@pytest.mark.parametrize("unknown", ["error", "ignore"])
def test_a_files_categories_in_another_type_or_spelling(fitted, data, unknown, agrees):
    train, rows = (
        pd.DataFrame({"kind": pd.Series(values).iloc[THREE].reset_index(drop=True), "x": Y})
        for values in (fitted, data)
    )
    model = one_hot(["kind"], handle_unknown=unknown).fit(train, np.array([5, -3, 9])[THREE])
    assert agrees(model, train, model.predict(train)).codes == ("kind",)
    adapted = agrees(model, rows, model.predict(train), from_file=True)
    torch.testing.assert_close(
        adapted.encode(rows[:9]), adapted.encode(rows)[:9], rtol=0, atol=0, equal_nan=True
    )


def test_spellings_that_are_different_categories_stay_apart(agrees):
    rows = pd.DataFrame({"kind": np.array(["1", "01", "1.1"])[THREE]})
    model = one_hot(["kind"], handle_unknown="ignore").fit(rows, Y)
    rows.loc[0, "kind"] = "1.10"
    agrees(model, rows, model.predict(rows))
    with pytest.raises(UsageError, match="may be the model's '01' or its '1'"):
        adapt(model, pd.DataFrame({"kind": [1]}), from_file=True)
    both = pd.DataFrame({"kind": np.array(["a", "?", None])[THREE]})
    model = one_hot(["kind"], SimpleImputer(strategy="most_frequent")).fit(both, Y)
    agrees(model, both, model.predict(both))


def test_imputers(through_csv, agrees):
    rows = pd.DataFrame({"kind": np.array(["a", "b", "?"])[THREE], "x": np.where(Y > 2, np.nan, Y)})
    fill = SimpleImputer(missing_values="?", strategy="constant", fill_value="other")
    model = one_hot(["kind"], fill, remainder=SimpleImputer()).fit(rows, X[:, 0])
    agrees(model, rows, model.predict(rows))
    agrees(model, through_csv(rows, na_values="?"), model.predict(rows))
    assert agrees(model, through_csv(rows, dtype=str).fillna("?"), model.predict(rows)).codes == (
        "kind",
    )


def test_categories_are_found_in_ensembles_and_in_native_boosting(
    people, score, through_csv, agrees
):
    boosting = HistGradientBoostingRegressor(max_iter=5, categorical_features="from_dtype")
    ordinal = make_pipeline(
        make_column_transformer((OrdinalEncoder(), slice("town", "size"))), LinearRegression()
    )
    voting = VotingRegressor([("a", ordinal), ("b", one_hot([3, 4, 5]))])
    for model in (boosting, make_pipeline(voting)):
        model.fit(people, score)
        adapted = agrees(model, through_csv(people, dtype=str), model.predict(people))
        assert {"town", "plan", "size"} <= set(adapted.codes)
    as_text = FunctionTransformer(lambda rows: rows.astype(str))
    model = one_hot(["plan"], as_text, remainder="drop").fit(people, score)
    assert agrees(model, through_csv(people), model.predict(people)).codes == ("plan",)
    model = one_hot(["a"], FunctionTransformer(np.sign)).fit(FRAME, Y)
    assert agrees(model, FRAME, model.predict(FRAME)).codes == ()


def test_columns_that_a_pipeline_drops_are_left_out_and_not_needed(people, score, agrees):
    model = one_hot(["plan", "town"], remainder="drop").fit(people, score)
    adapted = agrees(model, people, model.predict(people))
    assert (adapted.names, adapted.positions) == (("town", "plan"), (3, 4))
    assert "'visits', 'member', 'size'" in adapted.notes[0]
    assert agrees(model, people[["plan", "town"]], model.predict(people)).notes == ()
    agrees(model, people.to_numpy(), model.predict(people))


def test_a_pipeline_fitted_without_a_header(people, score, through_csv, agrees):
    numbered = through_csv(people).set_axis(range(6), axis=1)
    for train in (numbered, numbered.to_numpy()):
        model = one_hot([3, 4, 5]).fit(train, score)
        for rows in (numbered, numbered.to_numpy(), numbered.to_numpy().tolist()):
            adapted = agrees(model, rows, model.predict(train))
            assert (adapted.names, adapted.codes, adapted.notes) == (None, ("3", "4", "5"), ())
        assert "by position" in agrees(model, people, model.predict(train)).notes[0]


def test_a_function_gets_each_column_in_its_own_type(people):
    rows = people.assign(
        name=[f"n{row % 5}" if row % 9 else np.nan for row in range(len(people))],
        seen=pd.date_range("2024-01-01", periods=len(people), tz="Europe/Paris"),
        key=2**60 + np.arange(len(people)),
    )
    adapted = adapt(lambda frame: frame.key % 7 + frame.visits.where(~frame.member, 0), rows)
    assert adapted.codes == ("member", "town", "plan", "size", "name", "seen", "key")
    encoded = adapted.encode(rows)
    pd.testing.assert_frame_equal(adapted.given(encoded), rows)
    assert adapted(encoded)[:, 0].tolist() == list(rows.key % 7 + rows.visits * ~rows.member)
    grown = adapted.encode(rows.assign(name="new", town="Hull"))
    assert set(adapted.given(grown).name) == {"new"}
    assert list(adapted.given(encoded).town) == list(rows.town)
    encoded[0, 1] = 2.5
    assert adapted.given(encoded).visits[0] == 2.5
    encoded[0, 3] = 0.5
    with pytest.raises(UsageError, match="column 'town' is no category's code"):
        adapted(encoded)
    with pytest.raises(UsageError, match=r"row 0 .* column 'visits', which would be rounded"):
        adapted.encode(rows.assign(visits=2**60 + 1))


def test_booleans_are_quantities_for_a_model_that_takes_them_so(people, score, agrees):
    rows = people.iloc[:, :3]
    model = make_pipeline(StandardScaler(), Ridge()).fit(rows, score)
    adapted = agrees(model, rows, model.predict(rows))
    assert adapted.codes == ()
    assert list(adapted.given(adapted.encode(rows)).dtypes) == list(rows.dtypes)


def weekday(frame):
    return frame.assign(day=frame.day.dt.day_of_week)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y %H:%M", "%d %b %Y"])
def test_dates_that_a_file_has_made_text(spelling, agrees):
    rows = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=60), "x": Y})
    model = make_pipeline(FunctionTransformer(weekday), Ridge()).fit(rows, rows.day.dt.day_of_week)
    text = rows.assign(day=rows.day.dt.strftime(spelling))
    adapted = agrees(model, text, model.predict(rows))
    assert torch.equal(adapted.encode(text[1:2]), adapted.encode(rows[1:2]))
    with pytest.raises(UsageError, match="column 'day', which may be 2024-01-02 or 2024-02-01"):
        adapt(model, rows[:9].assign(day=rows.day[:9].dt.strftime("%d/%m/%Y")))


def engineered(frame):
    first = frame.deck == 1
    return weekday(frame).assign(first=first, deck=frame.deck.astype(str))


def test_types_are_restored_only_in_columns_that_the_users_own_step_leaves_alone(
    through_csv, agrees
):
    rows = pd.DataFrame(
        {
            "day": pd.date_range("2024-01-01", periods=60),
            "zip": np.array(["02134", "10001", "00501"])[THREE],
            "deck": np.arange(60) % 3 + 1,
        }
    )
    encode = one_hot(["zip", "deck"], handle_unknown="ignore")
    model = make_pipeline(FunctionTransformer(engineered), encode).fit(rows, Y + rows.deck)
    assert agrees(model, through_csv(rows), model.predict(rows)).codes == ("day", "zip", "deck")


class Doubling(TransformerMixin, BaseEstimator):
    """A step that keeps no record of its columns."""

    def fit(self, rows, labels):
        return self

    def transform(self, rows):
        return rows.assign(visits=2 * rows.visits)


def test_columns_in_another_order_behind_a_step_without_names(people, score, through_csv, agrees):
    people["plan"] = people.plan.astype(str)
    encode = one_hot(["town", "plan", "size"], handle_unknown="ignore")
    model = make_pipeline(Doubling(), encode).fit(people, score)
    adapted = agrees(model, through_csv(people).iloc[:, ::-1], model.predict(people))
    assert (adapted.codes, adapted.notes) == (("size", "plan", "town"), ())


def test_sparse_matrices_stay_sparse(agrees):
    rows = CountVectorizer().fit_transform(["red fox", "red hen", "old hen", "old red fox"])
    model = Ridge().fit(rows, [1.0, 2.0, 0.0, 3.0])
    for given in (rows, rows.tocoo(), scipy.sparse.csc_array(rows)):
        adapted = agrees(model, given, model.predict(rows))
        assert adapted.sparse
        assert adapted.given(adapted.encode(given)).nnz == rows.nnz
    agrees(lambda matrix: matrix.getnnz(axis=1), rows, [2, 2, 2, 3])
    with pytest.raises(UsageError, match="give fewer rows"):
        adapted.encode(scipy.sparse.coo_matrix((2 * 10**8, 4)))


@pytest.mark.parametrize(
    "rows",
    [X, X.astype(">f8"), X.tolist(), torch.tensor(X), FRAME, FRAME.convert_dtypes()],
    ids=["array", "big-endian", "list", "tensor", "frame", "nullable"],
)
def test_plain_numbers(rows, agrees):
    for train in (X, FRAME):
        assert agrees(LinearRegression().fit(train, Y), rows, Y).codes == ()
    clusters = KMeans(3, random_state=0).fit(X.astype(np.float32))
    agrees(clusters.transform, rows, clusters.transform(X.astype(np.float32)))


def test_a_function_may_write_into_its_rows(agrees):
    def doubled(rows):
        rows *= 2
        return rows @ [1.0, -2.0, 0.5]

    for rows in (X.copy(), FRAME.copy()):
        agrees(doubled, rows, 2 * Y)
        assert np.array_equal(rows, X)


def test_outputs_of_classifiers(agrees):
    labels = np.where(Y > 0, "yes", "no")
    model = LogisticRegression().fit(X, labels)
    model.coef_ *= 10
    adapted = agrees(model, X, model.predict_proba(X))
    assert (adapted.output, adapted.classes) == ("probability", ["no", "yes"])
    scores = model.decision_function(X)
    assert scores.max() > 40  # where the probability is 1
    assert agrees(model, X, np.c_[-scores, scores], "margin").about == "the log-odds"
    assert agrees(model.decision_function, X, np.c_[-scores, scores]).output == "margin"
    ridge = RidgeClassifier().fit(X, THREE)
    assert agrees(ridge, X, ridge.decision_function(X)).classes == [0, 1, 2]
    assert agrees(ridge.predict, X, np.eye(3)[ridge.predict(X)]).classes == [0, 1, 2]
    outliers = IsolationForest(n_estimators=5).fit(X)
    assert agrees(outliers, X, outliers.decision_function(X)).output == "prediction"


def test_a_margin_is_the_log_odds_whatever_the_decision_function_is(agrees):
    huber = SGDClassifier(loss="modified_huber", alpha=30, random_state=0).fit(X, Y > 0)
    odds = logit(huber.predict_proba(X)[:, 1])
    agrees(huber, X, np.c_[-odds, odds], "margin")
    forest = RandomForestClassifier(5, random_state=0).fit(X, THREE)
    logs = np.log(forest.predict_proba(X).clip(1e-9))
    agrees(forest, X, logs - logs.mean(1, keepdims=True), "margin")


def test_jobs_follow_torch(monkeypatch):
    forest, seen = RandomForestClassifier(3, n_jobs=-1).fit(X, THREE), []
    real = RandomForestClassifier.predict_proba
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(
        RandomForestClassifier,
        "predict_proba",
        lambda self, rows: seen.append(self.n_jobs) or real(self, rows),
    )
    adapt(make_pipeline(forest), X)
    assert (set(seen), forest.n_jobs) == ({1}, -1)


NAMED = Ridge().fit(FRAME, Y)


@pytest.mark.parametrize(
    ("model", "rows", "output", "message"),
    [
        (NAMED, FRAME, "margin", "'margin' does not apply to Ridge"),
        (np.sin, X, "probability", "does not apply to a function"),
        (RidgeClassifier().fit(X, THREE), X, "probability", "gives no probabilities"),
        (SVC(decision_function_shape="ovo").fit(X, THREE), X, None, "pairs of classes"),
        (lambda rows: np.full(len(rows), "a"), X, None, "output must be"),
        (Ridge(), X, None, "not fitted"),
        (one_hot(["a"]), FRAME, None, "not fitted"),
        (NAMED, X[:, :2], None, "takes 3 columns, but the data has 2"),
        (
            NAMED,
            FRAME.rename(columns={"a": "z"}),
            None,
            "lacks the column 'a'.* has the column 'z'",
        ),
        (NAMED, FRAME[list("abca")], None, "more than one column named 'a'"),
        (NAMED, FRAME.mask(X[7, 2] == FRAME), None, "row 7 .* no value in column 'c'"),
        (NAMED, FRAME.assign(b=np.nan), None, "row 0 .* no value in column 'b'"),
        (NAMED, FRAME.assign(b=np.inf), None, "row 0 .* inf in column 'b'"),
        (NAMED, FRAME.assign(b="2023_01"), None, "'2023_01' in column 'b', which is not a number"),
        (NAMED, FRAME.assign(b=[[1]] * 60), None, r"\[1\] in column 'b'"),
        (NAMED, X[0], None, r"shape \(rows, features"),
        (NAMED, [[1, 2], [3]], None, "differ in length"),
        (lambda frame: frame.z, FRAME, None, "fails on the data's 3 columns"),
        (lambda frame: np.log(frame.b + 1), FRAME, None, "column 'b'.* NaN or infinity"),
    ],
)
def test_bad_input_gets_one_line_with_its_cause(model, rows, output, message):
    with pytest.raises(UsageError, match=message) as caught:
        adapt(model, rows, output)
    assert "\n" not in str(caught.value)


def test_check_names_the_first_rejected_cell_and_takes_one_pass(people, score, through_csv):
    model, passes = one_hot(["town", "plan", "size"]).fit(people, score), []
    rows = through_csv(people)
    counted = adapt(lambda frame: passes.append(len(frame)) or model.predict(frame), rows)
    passes.clear()
    counted.check(counted.encode(rows))
    assert passes == [len(rows)]
    rows.loc[[17, 40], ["town", "size"]] = "Hull"
    for adapted in (counted, adapt(model, people)):
        with pytest.raises(UsageError, match=r"row 1017 of the data .* 'Hull' in column 'town'"):
            adapted.check(adapted.encode(rows), range(1000, 2000))
    with pytest.raises(UsageError, match=r"row 0 .* 'Hull' in column 'town'.* 'Bath', 'Ely'"):
        adapt(model, rows.assign(town="Hull"))
