"""`linearshap` against brute force on the model's own answers."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import torch
from scipy import sparse
from sklearn import linear_model as linear
from sklearn import preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

import bench
from bench.core.models import Output
from bench.registry.entries import METHODS
from bench.shapley import linear as closed_form
from bench.subjects.tables.adapting import adapt

COUNT = 200
DRAW = np.random.default_rng(0)
PLAIN = DRAW.normal(size=(COUNT, 4))
TOWNS = DRAW.choice(["age", "b", "c"], COUNT)  # one is spelt like a column
FRAME = pd.DataFrame({"age": PLAIN[:, 0], "town": TOWNS, "debt": PLAIN[:, 1], "id": range(COUNT)})
HOLED = FRAME.assign(debt=FRAME.debt.where(PLAIN[:, 2] < 1))
AMOUNT = PLAIN @ [1, -2, 0.5, 0] + (TOWNS == "b") + DRAW.normal(size=COUNT)
TWO, THREE = (AMOUNT > 0).astype(int), np.digitize(AMOUNT, [-1, 1])
COUNTS, BOTH = DRAW.poisson(np.exp(AMOUNT / 4)), np.column_stack([AMOUNT, PLAIN[:, 3]])
WITH_AIMS = FRAME.assign(amount=AMOUNT, two=TWO, counts=COUNTS)
NAMED = pd.DataFrame(PLAIN, columns=[*"abcd"])


def behind_steps(estimator):
    columns = make_column_transformer(
        (preprocessing.OneHotEncoder(), ["town"]),
        (
            make_pipeline(SimpleImputer(add_indicator=True), preprocessing.StandardScaler()),
            ["debt"],
        ),
        (preprocessing.SplineTransformer(), ["age"]),
    )
    return make_pipeline(columns, estimator)


def fitted(estimator, aim, table=PLAIN, output=None):
    return lambda: (estimator.fit(table, aim), table, output)


def formula(make, text, output=None, **options):
    return lambda: (make(text, WITH_AIMS, **options).fit(), FRAME, output)


def by_matrix(make, aim, table, output=None):
    return lambda: (make(aim, sm.add_constant(table)).fit(), table, output)


LINEAR = {
    "ridge": fitted(linear.Ridge(), AMOUNT),
    "float32": fitted(linear.Ridge(), AMOUNT.astype("f4"), PLAIN.astype("f4")),
    "two outputs": fitted(linear.LinearRegression(), BOTH),
    "search": fitted(GridSearchCV(linear.Lasso(), {"alpha": [0.1, 1]}), AMOUNT),
    "pls": fitted(PLSRegression(2), BOTH),
    "logistic": fitted(linear.LogisticRegression(), TWO, output="margin"),
    "multinomial": fitted(linear.LogisticRegression(), THREE, output="margin"),
    "discriminant": fitted(LinearDiscriminantAnalysis(), THREE, output="margin"),
    "poisson": fitted(linear.PoissonRegressor(), COUNTS, output="margin"),
    "linear svc": fitted(svm.LinearSVC(), THREE),
    "svc": fitted(svm.SVC(kernel="linear"), TWO),
    "one against the rest": fitted(OneVsRestClassifier(svm.LinearSVC()), THREE),
    "sparse": fitted(svm.SVR(kernel="linear"), AMOUNT, sparse.csr_matrix(PLAIN.clip(0))),
    "pipeline": fitted(behind_steps(linear.LogisticRegression()), THREE, HOLED, "margin"),
    "ols": by_matrix(sm.OLS, AMOUNT, PLAIN),
    "named logit": by_matrix(sm.Logit, TWO, NAMED, "margin"),
    "mnlogit": by_matrix(sm.MNLogit, THREE, NAMED, "margin"),
    "formula": formula(smf.ols, "amount ~ debt + C(town) + age + I(age ** 2)"),
    "glm": formula(smf.glm, "counts ~ town + np.abs(debt)", "margin", family=sm.families.Poisson()),
}


class Clipped(linear.Ridge):
    """Linear on every real row."""

    def predict(self, rows):
        real = super().predict(PLAIN)
        return super().predict(rows).clip(real.min(), real.max())


class WithRule(linear.Ridge):
    """Linear on all rows but the last."""

    def predict(self, rows):
        return super().predict(rows) + 1e-3 * (rows[:, :2] == PLAIN[-1, :2]).all(1)


OTHER = {
    "a probability is not linear": fitted(linear.LogisticRegression(), TWO, output="probability"),
    "PoissonRegressor is not linear": fitted(linear.PoissonRegressor(), COUNTS),
    "SVC is not linear": fitted(svm.SVC(kernel="linear"), THREE),
    "Clipped is not linear": fitted(Clipped(), AMOUNT),
    "WithRule is not linear": fitted(WithRule(), AMOUNT),
    "needs a linear model": fitted(svm.SVR(), AMOUNT),
    "needs a linear": fitted(DecisionTreeRegressor(), AMOUNT),
    "step PCA": fitted(make_pipeline(PCA(), linear.Ridge()), AMOUNT),
    "joins the columns": formula(smf.ols, "amount ~ age * town"),
}


def problem_of(model, table, output, **options):
    adapter = adapt(model, table, output)
    cells = adapter.encode(table)
    targets = torch.arange(6) % adapter(cells[:1]).shape[1]
    options = {"background": cells[6:11], "averaged": True, "population": cells} | options
    return bench.Problem(Output(adapter, targets), cells[:6], **options)


def brute_force(problem, reference):
    """The values and the base values, over every order of the features."""
    groups = torch.arange(problem.width) if problem.groups is None else problem.groups[0]

    def worth(present):
        kept = torch.isin(groups, torch.tensor(present))
        mixed = torch.where(kept, problem.inputs[:, None], reference)
        outputs = problem.adapter(mixed.flatten(0, 1)).unflatten(0, (6, -1)).mean(1)
        return outputs[torch.arange(6), problem.targets]

    features = range(problem.features)
    sets = (
        own for size in range(len(features) + 1) for own in itertools.combinations(features, size)
    )
    worths = {frozenset(own): worth(own) for own in sets}
    values = torch.zeros(6, problem.features, dtype=torch.float64)
    for order in itertools.permutations(features):
        for place, feature in enumerate(order):
            gain = worths[frozenset(order[: place + 1])] - worths[frozenset(order[:place])]
            values[:, feature] += gain / math.factorial(len(features))
    return values, worths[frozenset()]


def assert_exact(problem, reference, tolerance=1e-10):
    answer = closed_form.explain(problem)
    values, bases = brute_force(problem, reference)
    assert values.abs().max() > 0.1
    torch.testing.assert_close(answer.values, values, rtol=0, atol=tolerance)
    torch.testing.assert_close(answer.base_value, bases, rtol=0, atol=tolerance)
    assert not answer.errors.any()
    assert answer.on_population == (problem.population is not None)


@pytest.mark.parametrize("name", LINEAR)
def test_equal_to_brute_force(name, monkeypatch):
    monkeypatch.setattr(closed_form, "CHUNK_CELLS", 600)
    problem = problem_of(*LINEAR[name]())
    assert METHODS["linearshap"].suits(problem)
    assert_exact(problem, problem.population, 1e-5 if name == "float32" else 1e-10)


def test_groups_and_every_kind_of_reference():
    problem = problem_of(*LINEAR["pipeline"](), groups=[1, 0, 1])
    rows = problem.population
    assert_exact(problem, rows)
    for other in (
        replace(problem, population=None),
        replace(problem, population=None, background=rows[20:38].view(6, 3, -1)),
        replace(problem, averaged=False, baseline=rows[30]),
    ):
        assert_exact(other, other.reference)


@pytest.mark.parametrize("reason", OTHER)
def test_anything_else_is_skipped(reason):
    problem = problem_of(*OTHER[reason]())
    assert not METHODS["linearshap"].suits(problem)
    with pytest.raises(bench.Skip, match=reason):
        closed_form.explain(problem)


def test_a_later_row_that_shows_a_bend_is_refused():
    class Floored(linear.LinearRegression):
        def predict(self, rows):
            return super().predict(rows).clip(min=-50)

    explainer = bench.Explainer(Floored().fit(PLAIN, PLAIN.sum(1)), PLAIN)
    assert explainer(PLAIN[:2]).method == "linearshap"
    with pytest.raises(bench.Skip, match="not linear"):
        explainer(np.array([[100.0, -100, 0, 0]]))  # its own output is not floored


def test_a_population_that_is_a_sample_adds_its_error():
    problem = problem_of(*LINEAR["pipeline"](), groups=[1, 0, 1])
    truth, draw = closed_form.explain(problem).values, torch.Generator().manual_seed(0)
    gaps, errors = [], []
    for _ in range(40):
        some = problem.population[torch.randperm(COUNT, generator=draw)[:100]]
        one = replace(problem, population=some, population_total=COUNT).take(slice(1))
        answer = closed_form.explain(one)
        gaps.append(answer.values[0] - truth[0])
        errors.append(answer.errors[0])
    ratios = torch.stack(gaps).square().mean(0) / torch.stack(errors).square().mean(0)
    assert (ratios.sqrt() - 1).abs().max() < 0.25


def test_it_is_the_default_and_passes_the_background_once(monkeypatch):
    table = np.column_stack([PLAIN, np.full(COUNT, 0.1)])
    model = linear.Lasso(0.2).fit(table, AMOUNT)
    model.coef_[4] = 3.3
    explainer = bench.Explainer(model, table)
    every = explainer(table)
    assert every.method == "linearshap"
    np.testing.assert_allclose(every.values, model.coef_ * (table - table.mean(0)), atol=1e-12)
    assert not every.values[:, 3:].any()  # one is never read, and one never varies
    monkeypatch.setattr(closed_form, "Background", None)
    assert np.array_equal(explainer(table[7:8]).values, every.values[7:8])
