"""What is explained equals the library's own call, over models, objectives, files and scales."""

import zlib
from functools import partial

import catboost
import joblib
import lightgbm
import numpy as np
import pytest
import xgboost
from scipy.special import logit
from sklearn import cluster, ensemble, linear_model, mixture, naive_bayes, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bench
from bench.errors import UsageError
from bench.subjects.models.estimators import own_margin, predictor_of

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = 6


def xgb(kind=xgboost.XGBClassifier, **options):
    return kind(**{"n_estimators": 5, "max_depth": 3, "n_jobs": 1} | options)


def lgb(kind=lightgbm.LGBMClassifier, **options):
    return kind(**{"n_estimators": 5, "n_jobs": 1, "verbose": -1} | options)


def cat(kind=catboost.CatBoostClassifier, **options):
    quiet = {"silent": True, "allow_writing_files": False, "thread_count": 1}
    return kind(**{"iterations": 5, "depth": 3, "learning_rate": 0.5} | quiet | options)


def drawn(name):
    """Rows and a noisy score, seeded by the name of the case."""
    draw = np.random.default_rng(zlib.crc32(name.encode()))
    rows = draw.normal(size=(200, 3))
    return rows, rows[:, 0] * rows[:, 1] + rows[:, 2] + draw.normal(size=200) / 2


def classes_of(score, count):
    return np.digitize(score, np.quantile(score, [0.4, 0.7, 0.85][: count - 1]))


def forms(model, folder):
    """The model, a pickle of it and, for a booster, its native form and its own files."""
    joblib.dump(model, folder / "model.joblib")
    found = [model]
    if isinstance(model, xgboost.XGBModel):
        model.save_model(folder / "model.json")
        model.save_model(folder / "model.ubj")
        found += [] if model.early_stopping_rounds else [model.get_booster()]
    elif isinstance(model, lightgbm.LGBMModel):
        model.booster_.save_model(folder / "model.txt")
        found.append(model.booster_)
    elif isinstance(model, catboost.CatBoost):
        model.save_model(folder / "model.cbm")
        model.save_model(str(folder / "model.json"), format="json")
    return [*found, *map(str, sorted(folder.iterdir()))]


def assert_explains(model, rows, expected, output=None, method="perturbation"):
    """`expected` is (rows, outputs), and each output is some row's target."""
    expected = np.reshape(expected, (len(rows), -1))
    targets = np.arange(ROWS) % expected.shape[1]
    options = {"background": rows[-8:], "output": output}
    options |= {"target": targets} if expected.shape[1] > 1 else {}
    found = bench.Explainer(model, method=method, **options)(rows[:ROWS])
    np.testing.assert_allclose(found.output, expected[np.arange(ROWS), targets], 1e-4, 1e-5)
    if method == "treeshap":
        exact = bench.Explainer(model, method="shapley-exact", **options)(rows[:ROWS])
        np.testing.assert_allclose(found.values, exact.values, rtol=0, atol=1e-5)
    return found


def margins_of(probabilities):
    """The documented margin."""
    if not np.allclose(probabilities.sum(1), 1):
        return logit(probabilities)
    logs = np.log(np.where(probabilities > 0, probabilities, 1e-9).astype(float))
    return logs - (logs[:, ::-1] if logs.shape[1] == 2 else logs.mean(1, keepdims=True))


FOREST = {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}
boosting = partial(ensemble.GradientBoostingClassifier, n_estimators=5)
# By name: what makes the model, and the numbers of classes to try.
BOOSTED = {
    "xgboost": (xgb, 2, 3),
    "xgboost, softmax": (partial(xgb, objective="multi:softmax"), 3),
    "xgboost, softmax of two": (partial(xgb, objective="multi:softprob", num_class=2), 2),
    "xgboost, forest": (partial(xgb, xgboost.XGBRFClassifier), 4),
    "xgboost, vector leaves": (partial(xgb, multi_strategy="multi_output_tree"), 3),
    "lightgbm": (lgb, 2, 3),
    "lightgbm, forest": (partial(lgb, **FOREST), 2, 3),
    "lightgbm, sigmoid": (partial(lgb, sigmoid=2.5), 2),
    "lightgbm, softmax of two": (partial(lgb, objective="multiclass", num_class=2), 2),
    "lightgbm, one against all": (partial(lgb, objective="ova", sigmoid=0.5, **FOREST), 3),
    "catboost": (cat, 2, 3),
    "catboost, softmax of two": (partial(cat, loss_function="MultiClass"), 2),
    "catboost, one against all": (partial(cat, loss_function="MultiClassOneVsAll"), 2, 3),
    "boosting": (boosting, 2, 3),
    "boosting, exponential": (partial(boosting, loss="exponential"), 2),
    "histogram": (partial(ensemble.HistGradientBoostingClassifier, max_iter=5), 3),
    "adaboost": (partial(ensemble.AdaBoostClassifier, n_estimators=5), 2, 4),
    "pipeline": (lambda: make_pipeline(StandardScaler(), lgb(**FOREST)), 3),
    "search in a pipeline": (lambda: make_pipeline(GridSearchCV(lgb(), {"sigmoid": [2]}, cv=2)), 2),
}
OTHERS = {
    "logistic": (linear_model.LogisticRegression, 2, 3),
    "huber": (partial(linear_model.SGDClassifier, "modified_huber", random_state=0), 2, 3),
    "one against the rest": (lambda: OneVsRestClassifier(linear_model.LogisticRegression()), 3),
    "calibrated": (lambda: CalibratedClassifierCV(svm.LinearSVC(), cv=2), 2),
    "discriminant": (LinearDiscriminantAnalysis, 3),
    "naive bayes": (naive_bayes.GaussianNB, 2, 3),
    "forest": (partial(ensemble.RandomForestClassifier, 4, random_state=0), 2, 3),
}
CLASSIFIERS = BOOSTED | OTHERS


@pytest.mark.parametrize(
    ("name", "count"), [(name, count) for name, case in CLASSIFIERS.items() for count in case[1:]]
)
def test_probabilities_and_margins(name, count, tmp_path):
    rows, score = drawn(name)
    model = CLASSIFIERS[name][0]().fit(rows, classes_of(score, count))
    probabilities = model.predict_proba(rows)
    for form in forms(model, tmp_path):
        assert_explains(form, rows, probabilities, "probability")
        method = "treeshap" if name in BOOSTED and form is model else "perturbation"
        assert_explains(form, rows, margins_of(probabilities), "margin", method)


@pytest.mark.parametrize("method", ["treeshap[paths=true]", "treeshap[stock=true]"])
def test_other_ways_through_the_trees_are_centred_too(method):
    rows, score = drawn(method)
    model = (xgb if "paths" in method else lgb)().fit(rows, classes_of(score, 3))
    margins = margins_of(model.predict_proba(rows))
    found = assert_explains(model, rows, margins, "margin", method)
    expected = assert_explains(model, rows, margins, "margin", "shapley-exact").values
    if "paths" in method:
        shares = model.get_booster().predict(xgboost.DMatrix(rows), pred_contribs=True)[..., :-1]
        expected = (shares - shares.mean(1, keepdims=True))[range(ROWS), np.arange(ROWS) % 3]
    np.testing.assert_allclose(found.values, expected, atol=1e-5)


def raw_margin(model, rows):
    return model.predict(rows, output_margin=True)


@pytest.mark.parametrize(
    ("model", "scores"),
    [
        (
            xgb(learning_rate=12),
            raw_margin,
        ),
        (xgb(objective="binary:logitraw"), raw_margin),
        (xgb(objective="binary:hinge"), raw_margin),
        (
            boosting(loss="exponential", learning_rate=9),
            lambda model, rows: 2 * model.decision_function(rows),
        ),
        (
            naive_bayes.GaussianNB(),
            lambda model, rows: np.diff(model.predict_joint_log_proba(rows))[:, 0],
        ),
    ],
    ids=["xgboost", "raw objective", "hinge", "exponential loss", "naive bayes"],
)
def test_a_margin_goes_on_where_probabilities_end(model, scores):
    rows, score = drawn("far apart")
    rows[:, 0] += 50 * (score > 0)
    expected = scores(model.fit(rows, score > 0), rows)
    assert not np.allclose(margins_of(model.predict_proba(rows))[:ROWS, 1], expected[:ROWS], 1e-3)
    found = bench.Explainer(model, background=rows[-8:], output="margin")(rows[:ROWS])
    np.testing.assert_allclose(found.output, expected[:ROWS], rtol=1e-6)


def test_only_true_zeros_are_floored():
    class Tiny:
        classes_ = (0, 1)

        def predict_proba(self, rows):
            return np.c_[1 - rows[:, 0], rows[:, 0]]

    rows = np.array([[1e-30], [0.0], [0.5]])
    found = bench.Explainer(Tiny(), baseline=rows[2], output="margin")(rows)
    np.testing.assert_allclose(found.output, np.log([1e-30, 1e-9, 1]))


def test_the_words_of_a_sure_text_keep_their_weights():
    texts = ["win a big cash prize today", "lunch with mum on sunday"]
    model = make_pipeline(
        CountVectorizer(token_pattern=r"\w+"), naive_bayes.MultinomialNB(alpha=1e-4)
    )
    model.fit(texts, ["junk", "fine"])
    found = bench.Explainer(model, method="perturbation")(texts)[0]
    fine, junk = model[1].feature_log_prob_
    assert found.output > 40
    columns = [model[0].vocabulary_[word] for word in found.feature_names]
    np.testing.assert_allclose(found.values, (junk - fine)[columns])


regress = {
    "xgboost": lambda objective: xgb(xgboost.XGBRegressor, objective=objective),
    "lightgbm": lambda objective, **more: lgb(lightgbm.LGBMRegressor, objective=objective, **more),
    "catboost": lambda loss: cat(catboost.CatBoostRegressor, loss_function=loss),
    "histogram": lambda loss: ensemble.HistGradientBoostingRegressor(loss=loss, max_iter=5),
}
LOG_LINKS = [
    *map(regress["xgboost"], ["count:poisson", "reg:tweedie", "reg:gamma", "survival:cox"]),
    *map(regress["lightgbm"], ["poisson", "tweedie", "gamma"]),
    regress["lightgbm"]("poisson", **FOREST),
    *map(regress["catboost"], ["Poisson", "Tweedie:variance_power=1.5"]),
    *map(regress["histogram"], ["poisson", "gamma"]),
    make_pipeline(StandardScaler(), regress["xgboost"]("count:poisson")),
    make_pipeline(GridSearchCV(regress["lightgbm"]("poisson"), {"num_leaves": [4]}, cv=2)),
]
GLMS = [
    linear_model.PoissonRegressor(),
    make_pipeline(StandardScaler(), linear_model.GammaRegressor()),
    linear_model.TweedieRegressor(power=1.5),
    linear_model.TweedieRegressor(power=0, link="log"),
]


@pytest.mark.parametrize(
    ("model", "link", "method"),
    [
        *((model, np.log, "treeshap") for model in LOG_LINKS),
        *((model, np.log, "perturbation") for model in GLMS),
        (regress["xgboost"]("reg:logistic"), logit, "treeshap"),
        (regress["lightgbm"]("regression", **FOREST), np.asarray, "treeshap"),
        (linear_model.TweedieRegressor(power=0), np.asarray, "perturbation"),
    ],
)
def test_a_regressors_margin_is_its_links_scale(model, link, method, tmp_path):
    rows, score = drawn("amounts")
    predictions = model.fit(rows, 1 / (1 + np.exp(score / 2))).predict(rows)
    for form in forms(model, tmp_path):
        assert_explains(form, rows, predictions, "prediction")
        is_boosted = method == "treeshap"
        assert_explains(form, rows, link(predictions) if is_boosted else predictions)
        assert_explains(
            form, rows, link(predictions), "margin", method if form is model else "perturbation"
        )


EARLY = {"n_estimators": 40, "learning_rate": 1, "early_stopping_rounds": 4}


@pytest.mark.parametrize(
    "model",
    [
        *(xgb(kind, **EARLY) for kind in (xgboost.XGBClassifier, xgboost.XGBRegressor)),
        xgb(xgboost.XGBRanker, **EARLY),
        *(lgb(kind, **EARLY) for kind in (lightgbm.LGBMClassifier, lightgbm.LGBMRanker)),
        lgb(**EARLY, **FOREST),
        *(
            cat(kind, iterations=40, learning_rate=1, early_stopping_rounds=4)
            for kind in (catboost.CatBoostClassifier, catboost.CatBoostRanker)
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_model_that_stopped_early_is_the_same_from_its_file(model, tmp_path):
    rows, score = drawn("early")
    labels, queries = classes_of(score, 2), np.arange(200) // 10
    noise = np.random.default_rng(0).permutation(labels)
    options = {
        xgboost.XGBRanker: {"qid": queries, "eval_qid": [queries]},
        lightgbm.LGBMRanker: {"group": [10] * 20, "eval_group": [[10] * 20]},
        catboost.CatBoostRanker: {
            "group_id": queries,
            "eval_set": catboost.Pool(rows, noise, group_id=queries),
        },
    }
    model.fit(rows, labels, **{"eval_set": [(rows, noise)]} | options.get(type(model), {}))
    assert getattr(model, "best_iteration", None) != 39 != getattr(model, "best_iteration_", None)
    for form in forms(model, tmp_path):
        if hasattr(model, "predict_proba"):
            assert_explains(form, rows, margins_of(model.predict_proba(rows)), "margin", "treeshap")
        else:
            assert_explains(form, rows, model.predict(rows), None, "treeshap")


def voting():
    voters = [("a", linear_model.LogisticRegression()), ("b", naive_bayes.GaussianNB())]
    return ensemble.VotingClassifier(voters)


@pytest.mark.parametrize(
    ("make", "labels", "bound"),
    [
        (voting, [70, 10, 20], False),
        (voting, ["yes", "no"], False),
        (
            lambda: make_pipeline(StandardScaler(), cluster.KMeans(3, random_state=0)),
            [0, 1, 2],
            False,
        ),
        (lambda: cluster.Birch(n_clusters=3), [0, 1, 2], False),
        (lambda: mixture.GaussianMixture(3, random_state=0), [0, 1, 2], True),
        (linear_model.RidgeClassifier, ["b", "c", "a"], True),
        (xgb, [0, 1, 2], True),
        (lgb, [7, 3], True),
        (cat, ["b", "c", "a"], True),
        (cat, [False, True], True),
    ],
)
def test_labels_are_classes_and_not_quantities(make, labels, bound):
    rows, score = drawn("labels")
    model = make().fit(rows, np.array(labels)[classes_of(score, len(labels))])
    predicted = model.predict(rows).ravel()
    found = bench.Explainer(model.predict if bound else model, background=rows[-16:])(rows[:ROWS])
    targets = predicted[:ROWS] if len(labels) > 2 else np.full(ROWS, max(labels))
    assert list(found.target) == list(targets)
    np.testing.assert_array_equal(found.output, predicted[:ROWS] == targets)
    np.testing.assert_allclose(found.base_value, (predicted[-16:, None] == targets).mean(0))


def test_labels_that_cannot_be_explained_are_refused():
    rows, score = drawn("refused")
    with pytest.raises(UsageError, match=r"'margin' does not apply to VotingClassifier\.predict"):
        bench.Explainer(voting().fit(rows, score > 0), background=rows, output="margin")
    forest = ensemble.RandomForestClassifier(2).fit(rows, np.c_[classes_of(score, 3), score > 0])
    with pytest.raises(UsageError, match="several sets of classes"):
        bench.Explainer(forest.predict, background=rows, target=0)


@pytest.mark.parametrize("output", [None, "margin"])
def test_the_own_call_of_a_native_booster_goes_through_a_dmatrix(output, monkeypatch):
    rows, score = drawn("own")
    model = xgb().fit(rows, classes_of(score, 3))
    expected = model.predict_proba(rows)
    monkeypatch.delattr(xgboost.Booster, "inplace_predict")
    predictor = own_margin(predictor_of(model.get_booster(), output), lambda one: one.own(rows))
    assert (predictor.classes, predictor.default) == ([0, 1, 2], "largest")
    np.testing.assert_allclose(
        predictor.own(rows), margins_of(expected) if output else expected, atol=1e-6
    )
