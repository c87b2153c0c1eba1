"""Results of statsmodels, against their own `predict` on the design matrix."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.miscmodels.ordinal_model import OrderedModel

import bench
from bench.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore")
DRAW = np.random.default_rng(0)
FRAME = pd.DataFrame(DRAW.normal(size=(120, 3)), columns=["age", "net pay", "debt"])
SCORE = FRAME @ [1.0, -0.5, 0.2] + DRAW.normal(size=120)
BINARY, COUNTS = (SCORE > 0) * 1, pd.Series(DRAW.poisson(np.exp(SCORE / 2)))
DESIGN = sm.add_constant(FRAME)


def explained(model, rows, **options):
    return bench.Explainer(model, background=rows[-8:], **options)(rows[:5])


@pytest.mark.parametrize(
    "make",
    [
        lambda design: sm.OLS(SCORE, design),
        lambda design: sm.Logit(BINARY, design),
        lambda design: sm.Probit(BINARY, design),
        lambda design: sm.NegativeBinomial(COUNTS, design),
        lambda design: sm.GLM(COUNTS, design, sm.families.Poisson()),
        lambda design: sm.GLM(BINARY, design, sm.families.Binomial(sm.families.links.CLogLog())),
    ],
    ids=["ols", "logit", "probit", "negative binomial", "poisson", "cloglog"],
)
def test_columns_go_by_name_and_the_constant_is_supplied(make, tmp_path):
    design = sm.add_constant(FRAME, prepend=False)
    results = make(design).fit()
    expected, weights = results.predict(design)[:5], results.params[design.columns]
    results.save(tmp_path / "model.pkl")
    for model in (results, results.predict, tmp_path / "model.pkl"):
        for rows in (design.iloc[:, ::-1], FRAME.iloc[:, ::-1].assign(label=BINARY)):
            np.testing.assert_allclose(explained(model, rows).output, expected)
    if not isinstance(results.model, sm.OLS):
        found = explained(results, FRAME, output="margin")
        np.testing.assert_allclose(found.output, design[:5] @ weights)
        np.testing.assert_allclose(
            found.values, (FRAME[:5] - FRAME[-8:].mean()) * weights[:3], 1e-6
        )


def test_without_names_the_rows_may_hold_the_constant_or_not():
    results, emptied = sm.OLS(SCORE, DESIGN.to_numpy()).fit(), sm.OLS(SCORE, DESIGN).fit()
    emptied.remove_data()  # with the names
    for model in (results, emptied):
        for rows in (DESIGN.to_numpy(), FRAME.to_numpy(), FRAME):
            np.testing.assert_allclose(explained(model, rows).output, results.fittedvalues[:5])


def test_a_missing_column_is_named():
    with pytest.raises(UsageError, match="lacks the column 'debt'"):
        explained(sm.OLS(SCORE, DESIGN).fit(), DESIGN.drop(columns="debt"))


def test_a_formula_takes_the_columns_that_it_names(tmp_path):
    rows = FRAME.assign(
        town=DRAW.choice(["Ely", "York"], 120), exp=1, floor=COUNTS % 3, paid=BINARY
    )
    results = smf.logit("paid ~ np.exp(age) + Q('net pay') * town + C(floor)", rows).fit()
    found = explained(results, rows.iloc[:, ::-1])
    assert list(found.feature_names) == ["floor", "town", "net pay", "age"]
    assert list(found.target) == [1] * 5
    np.testing.assert_allclose(found.output, results.predict(rows)[:5])
    margin = explained(results, rows, output="margin").output
    np.testing.assert_allclose(margin, results.fittedvalues[:5])


@pytest.mark.parametrize(("kind", "design"), [(sm.MNLogit, DESIGN), (OrderedModel, FRAME)])
def test_several_classes(kind, design):
    labels = pd.Series(10 * np.digitize(SCORE, [-0.5, 0.5]))
    results = kind(labels, design).fit()
    logs = np.log(results.predict(design).to_numpy()[:5])
    np.testing.assert_allclose(explained(results, FRAME).output, np.exp(logs.max(1)))
    margin = explained(results, FRAME, output="margin", target=20).output
    np.testing.assert_allclose(margin, logs[:, 2] - logs.mean(1))


@pytest.mark.parametrize(
    "make",
    [
        lambda: sm.MixedLM(SCORE, DESIGN, np.arange(120) % 5),
        lambda: sm.ZeroInflatedPoisson(COUNTS, DESIGN),
        lambda: sm.OLS(SCORE, FRAME.debt),
    ],
    ids=["mixed", "zero-inflated", "a series"],
)
def test_parameters_that_are_not_the_columns(make):
    results = make().fit()
    found = explained(results, FRAME.iloc[:, ::-1]).output
    np.testing.assert_allclose(found, results.predict(results.model.exog)[:5])


def test_a_note_says_that_columns_without_names_go_by_position():
    found = explained(sm.OLS(SCORE, DESIGN.to_numpy()).fit(), FRAME)
    assert any("by position" in note for note in found.notes)
