"""The default for black boxes against the whole background: its error, error bars and reasons.

The method was tuned on other data (Adult, German credit, California, wine quality, breast cancer).
The true values come from enumeration on every background row, or from the trees of a model that
the methods see only as a function. With -s, the table prints.
"""

import functools
import statistics
import time
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from sklearn import datasets, ensemble, linear_model, neural_network, svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bench
from bench.explaining.reasons import largest
from bench.shapley import enumeration
from bench.tasks.credit.applicants import applicants

ROWS = 24
PEER_ROWS = 8
BUDGET = 2048
pytestmark = pytest.mark.filterwarnings("ignore")


def loans(count, columns):
    """Skewed amounts, counts and categories."""
    table, defaults = applicants(count, 5)
    for name in table.select_dtypes("category"):
        table[name] = table[name].cat.codes
    table = table[columns.split()].astype(float)
    return table.fillna(table.median()).to_numpy(), defaults


def clusters(count, features, seed):
    shape = {"n_informative": features - 4, "n_redundant": 2, "n_clusters_per_class": 3}
    return datasets.make_classification(count, features, random_state=seed, **shape)


def scaled(model):
    return make_pipeline(StandardScaler(), model)


def models():
    """By name: an unfitted model, its data and its labels."""
    import catboost
    import lightgbm
    import xgboost

    nine = "age income savings employment instalment bureau_score card_use enquiries record"
    more = f"{nine} housing amount months open_loans guarantor"
    diabetes, progress = datasets.load_diabetes(return_X_y=True)
    friedman = functools.partial(datasets.make_friedman1, noise=0.5, random_state=11)
    mlp = {"hidden_layer_sizes": (32, 16), "random_state": 1, "learning_rate_init": 0.01}
    stack = [
        ("trees", ensemble.GradientBoostingClassifier(n_estimators=40, random_state=1)),
        ("mlp", scaled(neural_network.MLPClassifier(max_iter=40, **mlp))),
        ("linear", scaled(linear_model.LogisticRegression())),
    ]
    quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    return {
        "XGBoost, margin": (xgboost.XGBRegressor(n_estimators=80, n_jobs=1), *friedman(3000, 12)),
        "LightGBM, margin": (lightgbm.LGBMRegressor(n_jobs=1, verbose=-1), *loans(4000, more)),
        "XGBoost, probability": (
            xgboost.XGBClassifier(n_estimators=60, max_depth=4, n_jobs=1),
            *loans(800, nine),
        ),
        "CatBoost, probability": (catboost.CatBoostClassifier(100, **quiet), *clusters(700, 9, 12)),
        "MLP, diabetes": (
            scaled(neural_network.MLPRegressor(max_iter=60, **mlp)),
            diabetes,
            progress / 100,
        ),
        "MLP, loans": (scaled(neural_network.MLPClassifier(max_iter=40, **mlp)), *loans(900, nine)),
        "MLP, clusters": (
            scaled(neural_network.MLPClassifier(max_iter=40, **mlp)),
            *clusters(600, 10, 13),
        ),
        "SVM": (scaled(svm.SVR(C=10, epsilon=2)), *friedman(400, 8)),
        "Stacked": (ensemble.StackingClassifier(stack, cv=3), *clusters(600, 8, 14)),
    }


@dataclass(frozen=True)
class Trial:
    predict: object
    background: np.ndarray
    rows: np.ndarray
    truth: np.ndarray = None

    def error(self, values):
        truth = self.truth[: len(values)]
        return float(np.square(np.asarray(values) - truth).sum() / np.square(truth).sum())

    def explainer(self, method=None):
        return bench.Explainer(self.predict, background=self.background, method=method)


def enumerated(trial):
    def model(rows):
        return torch.from_numpy(trial.predict(rows.numpy())).double()

    problem = bench.Problem(model, trial.rows, background=trial.background, averaged=True)
    return enumeration.exact(problem).numpy()


def trial_of(name, model, table, labels):
    rows, background = table[:ROWS], table[ROWS:]
    model.fit(background, labels[ROWS:])

    def predict(some):
        return (
            model.predict_proba(some)[:, 1] if hasattr(model, "classes_") else model.predict(some)
        )

    trial = Trial(predict, background, rows)
    if name.endswith("margin"):
        exact = bench.Explainer(model, background=background, method="treeshap")(rows)
        assert not np.asarray(exact.errors).any()
        return replace(trial, truth=np.asarray(exact.values))
    return replace(trial, truth=enumerated(trial))


@functools.cache
def trials():
    return {name: trial_of(name, *parts) for name, parts in models().items()}


@functools.cache
def default(name):
    explanation = trials()[name].explainer()(trials()[name].rows)
    assert explanation.method == "shapley-surrogate"
    return np.asarray(explanation.values), np.asarray(explanation.errors)


def warm_seconds(explain, rows):
    """CPU time for the rows and their values, after a first call that pays for any set-up."""
    explain(rows[:1])
    start = time.process_time()
    values = explain(rows).values
    return time.process_time() - start, values


def test_against_the_16_rows_of_the_first_default(benchmark, ratio):
    benchmark.pedantic(trials, rounds=1)
    gains = []
    for name, trial in trials().items():
        ours = trial.error(default(name)[0])
        sixteen = trial.error(trial.explainer(f"shapley-gp[budget={BUDGET}]")(trial.rows).values)
        print(f"{name:22} {ours:.5f} against {sixteen:.5f}: {sixteen / ours:.1f}")
        gains.append(sixteen / ours)
    ratio("times less error, on the worst model", min(gains), at_least=1)
    ratio("times less error, geometric mean", statistics.geometric_mean(gains), at_least=5)


def test_against_shaps_explainer(benchmark, ratio):
    import shap

    benchmark.pedantic(trials, rounds=1)
    by_default, at_equal_time, speeds = [], [], []
    for name, trial in trials().items():
        rows = trial.rows[:PEER_ROWS]
        peer = shap.Explainer(trial.predict, trial.background, seed=0)
        allowed, values = warm_seconds(functools.partial(peer, silent=True), rows)
        theirs = trial.error(values)
        taken, values = warm_seconds(trial.explainer(), rows)
        by_default.append(theirs / trial.error(values))
        speeds.append(allowed / taken)
        budget = int(BUDGET * allowed / taken)
        taken, values = warm_seconds(trial.explainer(f"shapley-surrogate[budget={budget}]"), rows)
        # Time that it took beyond SHAP's counts against it, and time that it left does not count.
        at_equal_time.append(theirs / trial.error(values) * min(1, allowed / taken))
        print(f"{name:22} {theirs:.5f}: {by_default[-1]:.1f}, {at_equal_time[-1]:.1f} at {budget}")
    ratio("times less error by default", statistics.geometric_mean(by_default), at_least=1)
    ratio("times faster by default", statistics.geometric_mean(speeds))
    ratio("times less error at equal time", statistics.geometric_mean(at_equal_time), at_least=10)


def test_the_intervals_cover_the_true_values(benchmark, ratio):
    benchmark.pedantic(trials, rounds=1)
    covered = []
    for name, trial in trials().items():
        values, errors = default(name)
        # A value of exactly 0 with no error would count as covered, and says nothing.
        counted = (errors > 0) | (trial.truth != 0)
        covered.append((np.abs(values - trial.truth) <= 1.96 * errors)[counted])
        print(f"{name:22} {covered[-1].mean():.3f}")
    ratio("share covered", np.concatenate(covered).mean(), at_least=0.92, at_most=0.98)


@pytest.mark.parametrize("top", [1, 3])
def test_reasons_marked_sure_are_right(top, benchmark, ratio):
    benchmark.pedantic(trials, rounds=1)
    right, marked = [], []
    for name, trial in trials().items():
        reasons = largest(*default(name), top, None)
        true_ranks = (-np.abs(trial.truth)).argsort(1).argsort(1)
        right.append((true_ranks[reasons.rows, reasons.features] < top)[reasons.sure])
        marked.append(reasons.sure[reasons.ranks == 1])
    ratio("share of sure reasons that are right", np.concatenate(right).mean(), at_least=0.95)
    ratio("share of first reasons marked", np.concatenate(marked).mean(), at_least=0.7)
