"""XGBoost, LightGBM and CatBoost, against each library's own predict."""

import json
import pickle
import sys
import warnings

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from bench.errors import UsageError
from bench.subjects.models import saved
from bench.subjects.rows import Unfit
from bench.subjects.tables.adapting import adapt

pytestmark = pytest.mark.filterwarnings("error")
LIBRARIES = ["xgboost", "lightgbm", "catboost"]
RAW = {
    "xgboost": {"output_margin": True},
    "lightgbm": {"raw_score": True},
    "catboost": {"prediction_type": "RawFormulaVal"},
}


def make(library, classifier=True, categories=("town", "plan", "size"), **options):
    if library == "xgboost":
        kind = xgboost.XGBClassifier if classifier else xgboost.XGBRegressor
        return kind(**{"n_estimators": 12, "enable_categorical": True, "n_jobs": 1, **options})
    if library == "lightgbm":
        kind = lightgbm.LGBMClassifier if classifier else lightgbm.LGBMRegressor
        small = {"min_child_samples": 5, "min_data_per_group": 5}
        return kind(**{"n_estimators": 12, "verbose": -1, "n_jobs": 1, **small, **options})
    kind = catboost.CatBoostClassifier if classifier else catboost.CatBoostRegressor
    quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    return kind(iterations=20, depth=4, cat_features=tuple(categories) or None, **quiet, **options)


def forms(library, model, folder):
    """The estimator, its native booster, and each file that it can be saved as."""
    joblib.dump(model, folder / "model.joblib")
    (folder / "model.pkl").write_bytes(pickle.dumps(model))
    if library == "xgboost":
        native = model.get_booster()
        native.save_model(folder / "model.ubj")
        model.save_model(folder / "model.json")
    elif library == "lightgbm":
        native = model.booster_
        native.save_model(folder / "model.txt")
    else:
        model.save_model(folder / "model.cbm")
        model.save_model(str(folder / "model.json"), format="json")
        native = catboost.CatBoost().load_model(str(folder / "model.cbm"))
    return [model, native, *map(saved.load, sorted(folder.iterdir()))]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_every_form_on_a_frame_and_on_its_csv_in_another_order(
    library, classes, people, score, through_csv, agrees, tmp_path, capfd
):
    people.loc[::7, "age in years"] = np.nan
    labels = np.digitize(score, [0, 1.5][: classes - 1]) if classes else score
    model = make(library, bool(classes)).fit(people, labels)
    expected = model.predict_proba(people) if classes else model.predict(people)
    margin = model.predict(people, **RAW[library])
    if classes:
        margin = np.c_[-margin, margin] if classes == 2 else margin - margin.mean(1, keepdims=True)
    lost = through_csv(people).iloc[:, ::-1].assign(label=labels)
    for form in forms(library, model, tmp_path):
        agrees(form, people, expected)
        adapted = agrees(form, lost, expected)
        assert adapted.names == tuple(lost.columns[:-1])
        assert adapted.codes == ("size", "plan", "town")
        assert adapted.classes == (list(range(classes)) or None)
        assert adapted.notes == ("left out, as the model does not use them: 'label'",)
        if classes:
            agrees(form, lost, margin, "margin")
        else:
            with pytest.raises(UsageError, match="output 'probability' does not apply"):
                adapt(form, lost, "probability")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("library", LIBRARIES)
def test_codes_do_not_shift_in_a_sample_that_lacks_a_category(library, people, score, through_csv):
    model = make(library, False).fit(people, score)
    few = through_csv(people[(people.town == "Bath") & (people.plan == 20)])
    adapted = adapt(model, few.astype({"town": "category"}))
    copy = pickle.loads(pickle.dumps(adapted))
    for one in (adapted, copy):
        found = one(one.encode(through_csv(people)))[:, 0]
        np.testing.assert_allclose(found, model.predict(people), rtol=1e-5)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_file_without_a_header(library, people, score, through_csv, agrees):
    numbered = people.set_axis(range(1, 7), axis=1)  # the label was column 0
    model = make(library, False, categories=(3, 4, 5)).fit(numbered, score)
    rows = through_csv(people).set_axis(range(1, 7), axis=1)
    assert agrees(model, rows, model.predict(numbered)).codes == ("4", "5", "6")
    agrees(model, rows.to_numpy(), model.predict(numbered))


@pytest.mark.parametrize("library", LIBRARIES)
def test_arrays_and_sparse_matrices(library, agrees):
    rows = np.random.default_rng(0).normal(size=(200, 4)).clip(0)
    for given in (rows, scipy.sparse.csr_matrix(rows)):
        model = make(library, False, categories=()).fit(given, rows @ [1, 2, 3, 4])
        assert agrees(model, given, model.predict(given)).names is None
        with pytest.raises(Unfit, match="takes 4 columns, but the data has 3"):
            adapt(model, given[:, :3])
    model = make(library, False, categories=()).fit(rows, rows[:, 0])
    named = agrees(model, pd.DataFrame(rows, columns=list("abcd")), model.predict(rows))
    assert "matched by position" in named.notes[0]


def test_xgboost_tells_stored_zeros_from_absent_cells():
    rows = scipy.sparse.random(200, 3, density=0.6, format="csr", random_state=0)
    rows.data[::2] = 0
    model = make("xgboost", False).fit(rows, np.diff(rows.indptr))
    with pytest.raises(UsageError, match="stores zeros"):
        adapt(model, rows)


@pytest.mark.parametrize("library", LIBRARIES)
def test_boosters_inside_other_estimators(library, people, score, through_csv, agrees):
    scale = make_column_transformer(
        (StandardScaler(), ["visits"]), remainder="passthrough", verbose_feature_names_out=False
    ).set_output(transform="pandas")
    pipeline = make_pipeline(scale, make(library)).fit(people, score > 0)
    margin = pipeline.predict(people, **RAW[library])
    adapted = agrees(pipeline, through_csv(people), np.c_[-margin, margin], "margin")
    assert adapted.codes == ("town", "plan", "size")
    doubled = FunctionTransformer(lambda rows: rows.assign(twice=2 * rows.visits))
    pipeline = make_pipeline(doubled, make(library)).fit(people, score > 0)
    agrees(pipeline, through_csv(people), pipeline.predict_proba(people))
    search = GridSearchCV(make(library), {"learning_rate": [0.3]}, cv=2)
    for model in (search, CalibratedClassifierCV(make(library), cv=2)):
        model.fit(people, score > 0)
        agrees(model, through_csv(people).iloc[:, ::-1], model.predict_proba(people))


def test_the_best_iteration_counts_where_the_librarys_own_predict_stops_there(
    people, score, agrees, tmp_path
):
    noise = np.random.default_rng(1).permutation(score)
    model = make("xgboost", False, early_stopping_rounds=5)
    model.fit(people, score, eval_set=[(people, noise)], verbose=False)
    whole = model.get_booster().predict(xgboost.DMatrix(people, enable_categorical=True))
    assert not np.allclose(whole, model.predict(people))
    model.save_model(tmp_path / "model.json")
    agrees(model, people, model.predict(people))
    agrees(saved.load(tmp_path / "model.json"), people, model.predict(people))
    agrees(model.get_booster(), people, whole)
    booster = make("lightgbm", False).fit(people, score).booster_
    booster.best_iteration = 3
    agrees(booster, people, booster.predict(people, num_iteration=3))


@pytest.mark.parametrize(
    "options",
    [{"objective": "multi:softmax"}, {"booster": "dart"}, {"booster": "gblinear"}],
    ids=str,
)
def test_xgboosts_other_boosters_and_objectives(options, people, score, agrees):
    rows = people.iloc[:, :3] if options.get("booster") == "gblinear" else people
    with warnings.catch_warnings(action="ignore"):  # newer releases deprecate the two boosters
        model = make("xgboost", **options).fit(rows, np.digitize(score, [0, 1.5]))
        expected = model.predict_proba(rows)
    warnings.filterwarnings("ignore", ".*gblinear. is deprecated")  # each copy says it again
    for form in (model, model.get_booster(), model.get_booster().predict):
        assert agrees(form, rows, expected).precision == torch.float32


def test_an_unseen_category_is_refused_for_xgboost_and_missing_for_lightgbm(
    people, score, through_csv, agrees
):
    rows = through_csv(people)
    rows.loc[5, "town"] = "Hull"
    with pytest.raises(UsageError, match=r"row 5 .* 'Hull' in column 'town'.* 'York', 'Ely'"):
        adapt(make("xgboost", False).fit(people, score), rows)
    model = make("lightgbm", False).fit(people, score)
    adapted = agrees(model, rows, model.predict(people.assign(town=rows.town.astype("category"))))
    assert adapted.unseen() == {"town": ["Hull"]}


def test_lightgbm_with_an_objective_of_ones_own_has_a_margin_only(people, score, agrees):
    def squared(labels, scores):
        return scores - labels, np.ones_like(scores)

    model = make("lightgbm", objective=squared).fit(people, score > 0)
    margin = model.predict(people, raw_score=True)
    assert agrees(model, people, np.c_[-margin, margin]).output == "margin"


def test_xgboost_categories_that_are_not_ascii(people, score, through_csv, agrees):
    towns = people.town.cat.rename_categories(["Zürich", "Genève", "北京"])
    people["town"] = towns.astype(str).astype("category")
    model = make("xgboost", False).fit(people, score)
    agrees(model, people, model.predict(people))
    agrees(model, through_csv(people), model.predict(people))


def test_xgboost_from_before_it_stored_categories(people, score, through_csv, agrees):
    model = make("xgboost", False).fit(people, score)
    content = json.loads(model.get_booster().save_raw("json"))
    del content["learner"]["gradient_booster"]["model"]["cats"]
    old = xgboost.Booster(model_file=bytearray(json.dumps(content).encode()))
    adapted = agrees(old, people, model.predict(people))
    assert "does not store the categories of 'town'" in adapted.notes[0]
    assert torch.equal(adapted.encode(through_csv(people)), adapted.encode(people))
    one_town = people.assign(town=pd.Categorical(["Ely"] * len(people)))
    for rows in (through_csv(people), people.astype({"plan": int}), one_town):
        with pytest.raises(UsageError, match="has not stored the categories of column"):
            adapt(old, rows)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_integers_that_were_declared_categories(library, people, score, agrees):
    rows = np.c_[people["age in years"], people.plan.astype(int)]
    if library == "xgboost":
        model = make(library, False, feature_types=["q", "c"]).fit(rows, score)
    else:
        model = make(library, False).fit(rows, score, categorical_feature=[1])
    assert agrees(model, rows, model.predict(rows)).codes == ("1",)


def test_lightgbm_finds_the_column_of_an_ordered_category_of_numbers(through_csv, agrees):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(1, 4, (200, 3)), columns=list("abc"))
    target = rows @ [1, 2, 4]
    rows["b"] = pd.Categorical(rows.b, [3, 1, 2], ordered=True)
    model = make("lightgbm", False).fit(rows, target)
    assert agrees(model, through_csv(rows), model.predict(rows)).codes == ("b",)
    rows["a"] -= 1  # now it has the range of b's codes, and a sample can suit both
    model = make("lightgbm", False).fit(rows, target)
    with pytest.raises(UsageError, match="whether 'a' or 'b' was a pandas category"):
        adapt(model, through_csv(rows[rows.a > 0]))


@pytest.mark.parametrize(
    ("fitted", "in_file"),
    [
        ([1, 2, 3], [1.0, 2.0, 3.0]),
        (["1.0", "2.0", "3.0"], [1.0, 2.0, 3.0]),
        (["a", "b", "c"], [" a", " b", " c"]),
        (["a ", "b", " c"], ["a ", "b", " c"]),
        ([True, False, True], [True, False, True]),
        (["True", "False", "True"], [True, False, True]),
        (["1.0", "2.0", "nan"], [1.0, 2.0, np.nan]),
        (["a", "b", ""], ["a", "b", np.nan]),
    ],
    ids=str,
)
def test_catboost_gets_the_reading_of_a_file_that_it_knows(fitted, in_file, people, agrees):
    which = people.town.cat.codes.to_numpy()
    rows, read = (
        pd.DataFrame({"kind": pd.Series(values).to_numpy()[which], "visits": people.visits})
        for values in (fitted, in_file)
    )
    model = make("catboost", False, ["kind"]).fit(rows, np.array([3, -2, 7])[which] + rows.visits)
    agrees(model, rows, model.predict(rows))
    adapted = agrees(model, read, model.predict(rows), from_file=True)
    assert bool(adapted.notes) == read.kind.hasnans


def test_a_cell_rejected_on_the_way_to_catboost_is_named(people, score, through_csv):
    encode = make_column_transformer(
        (OneHotEncoder(sparse_output=False), ["town"]),
        ("passthrough", ["plan"]),
        verbose_feature_names_out=False,
    ).set_output(transform="pandas")
    model = make_pipeline(encode, make("catboost", False, ["plan"])).fit(people, score)
    rows = through_csv(people)
    rows.loc[3, "town"] = "Hull"
    with pytest.raises(UsageError, match=r"row 3 .* 'Hull' in column 'town'"):
        adapt(model, rows)


@pytest.mark.parametrize("library", LIBRARIES)
def test_threads_follow_torch_and_the_model_is_untouched(library, people, score, monkeypatch):
    model, seen = make(library, False).fit(people, score), []
    if library == "xgboost":
        owner, name = xgboost.Booster, "inplace_predict"
    else:
        owner = lightgbm.Booster if library == "lightgbm" else catboost.CatBoostRegressor
        name = "predict"
    real = getattr(owner, name)

    def spy(self, *args, **options):
        if library == "xgboost":
            seen.append(int(json.loads(self.save_config())["learner"]["generic_param"]["nthread"]))
        else:
            seen.append(options["num_threads" if library == "lightgbm" else "thread_count"])
        return real(self, *args, **options)

    monkeypatch.setattr(owner, name, spy)
    before = pickle.dumps(model)
    adapted = adapt(make_pipeline(model), people)
    for threads in (2, 1):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        adapted(adapted.accepted)
        assert seen[-1] == threads
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("library", LIBRARIES)
def test_refusals(library, people, score):
    with pytest.raises(UsageError, match="not fitted"):
        adapt(make(library), people)
    model = make(library).fit(people, score > 0)
    with pytest.raises(UsageError, match="lacks the column 'plan'"):
        adapt(model, people.drop(columns="plan"))
    with pytest.raises(UsageError, match=r"'many' in column 'visits', which is not a number"):
        adapt(model, people.assign(visits="many"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.pkl", pickle.dumps({"model": 1}), "holds a dict, not a model"),
        ("m.pkl", b"cnowhere_at_all\nModel\n.", "needs the module nowhere_at_all"),
        ("m.pkl", b"c__main__\nMyOwnStep\n.", "code from the script that saved it"),
        ("m.joblib", b"a,b\n1,2\n", "cannot load"),
        ("m.json", b"[1, 2]", "not a model that XGBoost's or CatBoost's"),
        ("m.json", b"{", "is not JSON"),
        ("m.json", b'{"learner": {}}', "xgboost cannot load"),
        ("m.ubj", b"", "not a model that XGBoost's"),
        ("m.txt", b"tree\nversion=v4\n", "not a whole model"),
        ("m.cbm", b"nothing", "catboost cannot load"),
    ],
)
def test_a_file_that_holds_no_model(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message) as caught:
        saved.load(tmp_path / name)
    assert "\n" not in str(caught.value)


def test_a_missing_file_or_library(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="there is no file"):
        saved.load(tmp_path / "m.cbm")
    (tmp_path / "m.cbm").write_bytes(b"CBM1")
    monkeypatch.setitem(sys.modules, "catboost", None)
    with pytest.raises(UsageError, match="pip install catboost"):
        saved.load(tmp_path / "m.cbm")
