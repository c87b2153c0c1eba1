"""Cells reach the model as they are written, unless its own types or categories show otherwise."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import bench
from bench.subjects.setup import subject_of
from bench.subjects.tables.adapting import adapt
from bench.subjects.tables.columns import Quantity
from bench.subjects.tables.doubts import text_columns

pytestmark = pytest.mark.filterwarnings("ignore:random")
X = np.arange(30) / 8
POSTCODES = ["02134", "07030", "10001"]


def table(values, dtype=None):
    cells = [values[row % len(values)] for row in range(len(X))]
    return pd.DataFrame({"kind": pd.Series(cells, dtype=dtype), "x": X})


def fitted(rows, *before):
    encode = make_pipeline(*before, OneHotEncoder(handle_unknown="ignore"))
    both = make_column_transformer((encode, ["kind"]), remainder="passthrough")
    return make_pipeline(both, Ridge()).fit(rows, X + 9 * pd.factorize(rows.kind)[0])


@pytest.fixture
def base_value(tmp_path):
    """The model's mean output on a CSV of the rows, as an explainer reads it."""

    def of(model, rows, **options):
        rows.to_csv(path := tmp_path / "rows.csv", index=False)
        return bench.Explainer(model, path, "random", **options)(rows[:1])[0].base_value

    return of


@pytest.mark.parametrize(
    "values",
    [["WD ", "WD", "New"], ["None", "Stone", np.nan], ["1", "2", "-"], ["1.1", "1.10"], POSTCODES],
    ids=str,
)
def test_a_file_gives_the_categories_that_the_model_was_fitted_on(values, base_value):
    rows = table(values)
    model = fitted(rows, SimpleImputer(strategy="constant"))
    assert base_value(model, rows) == pytest.approx(model.predict(rows).mean())


def test_a_space_is_removed_from_a_files_cell_and_not_from_a_frames(base_value):
    clean = table(["male", "female", "male"])
    model, spaced = fitted(clean), table(["male", "female", " male"])
    assert base_value(model, spaced) == pytest.approx(model.predict(clean).mean())
    with pytest.warns(UserWarning, match="column 'kind' has values .* ' male'"):
        found = bench.Explainer(model, spaced, "random")(spaced)
    np.testing.assert_allclose(found.output, model.predict(spaced))


def test_none_and_nan_stay_apart(agrees):
    rows = table(["a", None, np.nan], object)
    model = fitted(rows, SimpleImputer(strategy="constant")).fit(rows, np.arange(30) % 3)
    agrees(model, rows, model.predict(rows))


def district(rows):
    return rows.kind.astype(str).str[:3].to_frame()


def test_postcodes_behind_a_step_of_the_users_are_text_if_its_encoder_knows_them_so(base_value):
    rows = table(POSTCODES)
    model = fitted(rows, FunctionTransformer(district))
    assert base_value(model, rows) == pytest.approx(model.predict(rows).mean())


def test_two_spellings_of_a_number_behind_a_step_of_the_users_are_a_doubt(base_value):
    rows = table(["1.1", "1.10"])
    model = fitted(rows, FunctionTransformer(lambda part: part.astype(str)))
    with pytest.raises(bench.UsageError, match=r"column 'kind' has cells such as '1\.10'"):
        base_value(model, rows)


def test_a_function_that_takes_both_readings_needs_the_option(base_value):
    def function(rows):
        return rows.x + 9 * (district(rows).kind == "021")

    rows = table(POSTCODES)
    with pytest.raises(bench.UsageError, match="--as-text 'kind'"):
        base_value(function, rows)
    expected = function(rows).mean()
    assert base_value(function, rows, as_text="kind") == pytest.approx(expected)
    only_text = base_value(lambda rows: rows.x + 9 * rows.kind.str.startswith("021"), rows)
    assert only_text == pytest.approx(expected)


def test_na_alone_is_missing_and_beside_empty_cells_is_a_doubt(base_value):
    def function(rows):
        return rows.x + 9 * rows.kind.isna()

    assert base_value(function, table(["a", "NA"])) == pytest.approx(X.mean() + 4.5)
    with pytest.raises(bench.UsageError, match="column 'kind' has cells such as 'NA'"):
        base_value(function, table(["a", "NA", np.nan]))


def test_a_doubtful_cell_outside_the_sample_counts():
    rows = table([10001, 60601])

    def function(rows):
        return rows.kind.astype(str).str.len()

    with pytest.raises(bench.UsageError, match="'02134'"):
        text_columns(function, rows, {"kind": "02134"}, lambda _: rows.astype({"kind": str}))


def test_a_clean_file_is_not_read_again():
    rows = table(["a", "b"])
    assert text_columns(fitted(rows), rows, {}, reread=None) == []


def weekday(rows):
    return rows.assign(day=rows.day.dt.day_of_week)


def test_dates_as_numbers_are_read_and_short_years_are_ambiguous(agrees):
    rows = pd.DataFrame({"day": pd.date_range("2024-03-04", periods=len(X)), "x": X})
    model = make_pipeline(FunctionTransformer(weekday), Ridge()).fit(rows, rows.day.dt.day_of_week)
    agrees(model, rows.assign(day=rows.day.dt.strftime("%Y%m%d").astype(int)), model.predict(rows))
    with pytest.raises(bench.UsageError, match="'24-03-04' in column 'day', which may be"):
        adapt(model, rows.assign(day=rows.day.dt.strftime("%y-%m-%d")))


def test_a_function_that_was_given_polars_gets_polars_in_the_same_types():
    days = [datetime.date(2024, 1, day) for day in range(1, 31)]
    rows = pl.DataFrame({"code": [1, None, 3] * 10, "day": days, "kind": ["a", "b"] * 15, "x": X})

    def function(frame):
        assert frame.schema == rows.schema
        is_one = pl.col("code").cast(pl.String).eq_missing("1")
        return frame.select(pl.col("x") + is_one + pl.col("day").dt.weekday()).to_numpy()[:, 0]

    found = bench.Explainer(function, rows, "random")(rows[:6])
    np.testing.assert_allclose(found.output, function(rows[:6]))


def test_an_unseen_category_in_a_later_call_is_noted_for_that_call_only():
    rows = table(["a", "b"])
    explainer = bench.Explainer(fitted(rows), rows, "random")
    with pytest.warns(UserWarning, match="column 'kind' has values .* 'c'"):
        explainer(table(["c"]))
    assert not any("not fitted on" in note for note in explainer(rows).notes)


def test_a_wrong_encoding_is_caught_by_the_models_own_call(monkeypatch):
    rows = table(["a", "b"])
    monkeypatch.setattr(Quantity, "given", lambda self, numbers: numbers + 1)
    with pytest.raises(bench.UsageError, match="the model's own call gives"):
        subject_of(fitted(rows), rows)


def test_the_models_own_categories_have_the_first_codes():
    adapted = adapt(fitted(table(["b", "a", "c"])), table(["c", "new", "a"]))
    assert torch.equal(
        adapted.encode(table(["c", "new", "a"]))[:3, 0], torch.tensor([2, 3, 0]).double()
    )
