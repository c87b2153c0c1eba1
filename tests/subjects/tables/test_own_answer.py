"""Generated models and awkward cells: what is explained is the model's own answer, or is refused.

Each seed makes a table, fits a model on it, and hands the table over in one form. The expected
output is the model's own call on the rows that it was fitted on.
"""

import io
import os
from contextlib import redirect_stderr, redirect_stdout

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor, VotingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler

import bench
import bench.cli
from tests.optional import imported

ROWS = 60
SEEDS = range(int(os.environ.get("BENCH_TEST_TABLES", "80")))
CATEGORIES = {
    "deal": ["WD ", "New", "COD"],
    "job": [" clerk", " cook", " ?"],
    "grade": ["a", "a ", "A"],
    "veneer": ["None", "Stone", np.nan],
    "region": ["NA", "EU", "SA", np.nan],
    "surname": ["null", "Smith", "N/A"],
    "postcode": ["02134", "07030", "10001"],
    "branch": ["1", "2", "3"],
    "version": ["1.1", "1.10", "2.0"],
    "product": ["1e3", "12", "+12"],
    "floor": ["1", "2", "-"],
    "plan": [30, 10, 20],
    "rooms": [1.0, 2.0, np.nan],
    "rate": [0.1, 0.25, 1.5],
    "owner": [True, False],
    "consent": ["true", "false"],
    "asked": [True, False, np.nan],
    "account": [2**60, 2**60 + 1, 5],
    "city": ["Zürich", "Genève", "北京"],
    "month": ["2024-01-01", "2024-02-01", "2024-03-01"],
    "remark": ['say "hi"', "a,b", "x;y"],
    "colour": ["red", "green", np.nan],
}
NUMBERS = {
    "age in years": lambda rng: rng.normal(40, 10, ROWS).round(1),
    "visits": lambda rng: rng.integers(0, 9, ROWS),
    "debt": lambda rng: np.where(rng.random(ROWS) < 0.2, np.nan, rng.integers(0, 50, ROWS)),
    "member": lambda rng: rng.random(ROWS) < 0.5,
    "share": lambda rng: (rng.integers(0, 64, ROWS) / 64).astype(np.float32),
}


def pick(rng, options):
    return options[rng.integers(len(options))]


def table_of(rng):
    """The rows, the names of the categories among them, and a target to which all matter."""
    names = [str(name) for name in rng.choice(list(CATEGORIES), 3, replace=False)]
    columns, target = {}, np.zeros(ROWS)
    for name in names:
        values = CATEGORIES[name]
        which = rng.permutation(np.arange(ROWS) % len(values))
        columns[name] = pd.Series([values[at] for at in which])
        target += 2 * rng.permutation(len(values))[which]
    for name in rng.choice(list(NUMBERS), 2, replace=False):
        columns[str(name)] = numbers = NUMBERS[name](rng)
        target += np.nan_to_num(numbers / np.nanstd(numbers))
    rows = pd.DataFrame(columns)
    return rows[list(rng.permutation(list(rows)))], names, target


def encoded(rng, names, *before):
    encoder = pick(
        rng,
        [
            OneHotEncoder(sparse_output=False),
            OneHotEncoder(sparse_output=False, handle_unknown="ignore"),
            OrdinalEncoder(
                handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
            ),
        ],
    )
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    return make_column_transformer((make_pipeline(*before, encoder), names), remainder=numbers)


def as_objects(rows):
    return rows.astype(object)


def with_count(rows):
    return rows.assign(gaps=rows.isna().sum(axis=1))


def filled(rows, names):
    texts = {name: rows[name].astype(object).fillna("absent").astype(str) for name in names}
    return rows.assign(**texts)


def as_categories(rows, names):
    return rows.astype(dict.fromkeys(names, "category"))


def with_weekday(rows):
    return rows.assign(day=rows.day.dt.day_of_week)


def pipeline(rng, rows, names, target):
    final = pick(rng, [Ridge(), RandomForestRegressor(3, random_state=0)])
    return make_pipeline(encoded(rng, names), final).fit(rows, target), rows


def imputing(rng, rows, names, target):
    texts = [name for name in names if isinstance(rows[name].dropna().iloc[0], str)] or names[:1]
    fill = SimpleImputer(strategy="most_frequent")
    rows = rows.drop(columns=[name for name in names if name not in texts])
    rows = rows.astype({name: object for name in texts if rows[name].dtype == bool})
    model = make_pipeline(encoded(rng, texts, fill), LogisticRegression())
    return model.fit(rows, target > np.median(target)), rows


def own_step(rng, rows, names, target):
    steps = [FunctionTransformer(with_count), FunctionTransformer(filled, kw_args={"names": names})]
    return make_pipeline(pick(rng, steps), encoded(rng, names), Ridge()).fit(rows, target), rows


def dated(rng, rows, names, target):
    rows = rows.assign(day=pd.date_range("2024-01-01", periods=ROWS))
    model = make_pipeline(FunctionTransformer(with_weekday), encoded(rng, names), Ridge())
    return model.fit(rows, target + rows.day.dt.day_of_week), rows


def ensemble(rng, rows, names, target):
    first, second = (make_pipeline(encoded(rng, names), Ridge(alpha)) for alpha in (1, 9))
    classifier = make_pipeline(encoded(rng, names), LogisticRegression())
    imblearn = imported("imblearn")
    sampler = imblearn.over_sampling.RandomOverSampler(random_state=0)
    sampled = imblearn.pipeline.make_pipeline(encoded(rng, names), sampler, LogisticRegression())
    high = target > np.median(target)
    model, labels = pick(
        rng,
        [
            (VotingRegressor([("a", first), ("b", second)]), target),
            (GridSearchCV(first, {}, cv=2), target),
            (CalibratedClassifierCV(classifier, cv=2), high),
            (sampled, high),
        ],
    )
    return model.fit(rows, labels), rows


def histogram(rng, rows, names, target):
    rows = as_categories(rows, names)
    model = HistGradientBoostingRegressor(max_iter=8, min_samples_leaf=3)
    return model.fit(rows, target), rows


def xgboost_trees(rng, rows, names, target):
    # It takes only text and integers for categories.
    others = [name for name in names if rows[name].dtype.kind in "bf" or name == "asked"]
    rows = as_categories(filled(rows, others), names)
    model = xgboost.XGBRegressor(n_estimators=8, enable_categorical=True, n_jobs=1)
    return model.fit(rows, target), rows


def lightgbm_trees(rng, rows, names, target):
    small = {"min_child_samples": 2, "min_data_per_group": 2, "min_data_in_bin": 1}
    model = lightgbm.LGBMRegressor(n_estimators=10, verbose=-1, n_jobs=1, **small)
    if rng.random() < 0.3:
        step = FunctionTransformer(as_categories, kw_args={"names": names})
        return make_pipeline(step, model).fit(rows, target), rows
    rows = as_categories(rows, names)
    return model.fit(rows, target), rows


def catboost_trees(rng, rows, names, target):
    quiet = {"verbose": 0, "thread_count": 1, "allow_writing_files": False}
    model = catboost.CatBoostRegressor(25, depth=3, cat_features=names, **quiet)
    # It takes neither floats nor missing cells for categories.
    others = [name for name in names if rows[name].dtype.kind == "f" or rows[name].hasnans]
    if rng.random() < 0.3:
        step = FunctionTransformer(filled, kw_args={"names": others})
        return make_pipeline(step, model).fit(rows, target), rows
    rows = filled(rows, others)
    return model.fit(rows, target), rows


class Calling:
    """A function, which tells nothing of its columns."""

    def __init__(self, model):
        self.inner = model

    def __call__(self, rows):
        return self.inner.predict(rows)


def function(rng, rows, names, target):
    """Fitted on what pandas reads: no one could tell that a function takes a file's 2 for "2"."""
    rows = pd.read_csv(io.StringIO(rows.to_csv(index=False)))
    return Calling(pipeline(rng, rows, names, target)[0]), rows


MODELS = [
    *(pipeline, imputing, own_step, dated, ensemble, histogram),
    *(xgboost_trees, lightgbm_trees, catboost_trees, function),
]


def saved(rng, model, folder):
    """The model's file, in any of the formats that its library has."""
    path = folder / "model.joblib"
    if isinstance(model, xgboost.XGBModel) and rng.random() < 0.7:
        path = folder / pick(rng, ["model.json", "model.ubj"])
        pick(rng, [model, model.get_booster()]).save_model(path)
    elif isinstance(model, lightgbm.LGBMModel) and rng.random() < 0.7:
        model.booster_.save_model(path := folder / "model.txt")
    elif isinstance(model, catboost.CatBoost) and rng.random() < 0.7:
        model.save_model(path := folder / "model.cbm")
    else:
        joblib.dump(model, path)
    return path


def written(rows, form, folder):
    path = folder / f"rows.{form}"
    getattr(rows, {"xlsx": "to_excel"}.get(form, f"to_{form}"))(path, index=False)
    return path


def from_command(model, data, out):
    arguments = ["--model", model, "--data", data, "--method", "random", "--out", out]
    with redirect_stderr(io.StringIO()) as errors, redirect_stdout(io.StringIO()):
        status = bench.cli.main(["explain", *map(str, arguments)])
    if status:
        raise bench.UsageError(errors.getvalue())
    return pd.read_csv(out)["output"].to_numpy()


def outcome(seed, folder):
    """None if the explained output is the model's own; the message if the input is refused."""
    rng = np.random.default_rng(seed)
    fit = MODELS[seed % len(MODELS)]
    form = pick(rng, ["frame", "csv", "csv", "xlsx", "parquet"])
    rows, names, target = table_of(rng)
    if form == "xlsx" and "account" in rows:  # a sheet holds 15 digits
        rows["account"] = rows["account"] % 1000
    file_rows = None
    if form == "csv" and rng.random() < 0.4:  # fitted on what pandas reads from the file
        file_rows, rows = rows, pd.read_csv(written(rows, form, folder))
    model, fitted_on = fit(rng, rows, names, target)
    if hasattr(model, "predict_proba"):
        expected = model.predict_proba(fitted_on)[:, 1]
    else:
        expected = getattr(model, "predict", model)(fitted_on)

    data = fitted_on
    if file_rows is not None and list(data) == list(rows) and data.isna().equals(rows.isna()):
        unfilled = all(data[n].astype(object).equals(rows[n].astype(object)) for n in names)
        data = file_rows if unfilled else data
    if fit is not function and rng.random() < 0.5:
        data = data.iloc[:, ::-1].rename(columns=pick(rng, [str, str.upper]))
    try:
        if form == "frame":
            given = pick(rng, [model, saved(rng, model, folder)])
            found = bench.Explainer(given, data, "random")(data).output
        else:
            path = written(data, form, folder)
            found = from_command(saved(rng, model, folder), path, folder / "out.csv")
    except bench.UsageError as error:
        assert any(repr(name) in str(error) for name in data), (seed, error)
        return f"seed {seed}, {fit.__name__}, {form}: {error}"
    np.testing.assert_allclose(
        found, expected, 1e-5, 1e-6, err_msg=f"seed {seed}, {fit.__name__}, {form}, {names}"
    )
    return None


@pytest.mark.filterwarnings("ignore")
def test_the_output_is_the_models_own_and_refusals_are_rare(tmp_path_factory):
    outcomes = [outcome(seed, tmp_path_factory.mktemp("case")) for seed in SEEDS]
    refusals = [message for message in outcomes if message]
    assert len(refusals) <= 0.05 * len(SEEDS), "\n".join(refusals)
