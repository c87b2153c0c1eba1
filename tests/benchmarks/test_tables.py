"""What the way from a tensor to an estimator costs, and a whole run on boosted trees."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from bench.subjects.tables.adapting import adapt

BATCH = 8192


def table(rows):
    """30 columns: 10 of text, 10 of integers and 10 of fractions. And a label."""
    rng = np.random.default_rng(0)
    codes, counts = rng.integers(0, 6, (2, 10, rows))
    fractions = rng.normal(size=(10, rows))
    frame = pd.DataFrame(
        {f"text{at}": np.array(list("abcdef"))[column] for at, column in enumerate(codes)}
        | {f"count{at}": column for at, column in enumerate(counts)}
        | {f"size{at}": column for at, column in enumerate(fractions)}
    )
    risk = (codes == 2).sum(0) + counts[0] * fractions[0] / 3 + fractions.sum(0) / 2
    return frame, risk + rng.normal(size=rows) > 2


def one_hot(final):
    text = make_column_selector(dtype_exclude="number")
    encode = make_column_transformer((OneHotEncoder(), text), remainder=StandardScaler())
    return make_pipeline(encode, final)


def repeated(call, rows, times):
    return lambda: [call(rows) for _ in range(times)]


@pytest.mark.parametrize("rows", [256, BATCH])
@pytest.mark.parametrize("final", [LogisticRegression, HistGradientBoostingClassifier])
def test_frames_add_little_to_a_pipeline(final, rows, race):
    frame, labels = table(rows)
    model = one_hot(final()).fit(frame, labels)
    adapted = adapt(model, frame)
    # Text as objects is what scikit-learn takes fastest.
    own = frame.astype(dict.fromkeys(adapted.codes, object))
    ours = repeated(adapted, adapted.encode(frame), 3)
    race(ours, repeated(model.predict_proba, own, 3), within=1.3, rounds=7)


@pytest.mark.parametrize("named", [False, True])
def test_plain_numbers_cost_one_copy(named, race):
    frame, labels = table(BATCH)
    frame = frame.select_dtypes("number")
    rows = frame if named else frame.to_numpy()
    model = LogisticRegression().fit(rows, labels)
    adapted = adapt(model, rows)

    def by_hand(tensor):
        copy = tensor.numpy().copy()
        given = pd.DataFrame(copy, columns=frame.columns, copy=False) if named else copy
        return torch.from_numpy(model.predict_proba(given))

    encoded = adapted.encode(rows)
    race(repeated(adapted, encoded, 50), repeated(by_hand, encoded, 50), within=1.2, rounds=7)


def test_one_row_is_encoded_in_a_fraction_of_a_pass(race):
    frame, labels = table(1000)
    model = one_hot(LogisticRegression()).fit(frame, labels)
    adapted, row = adapt(model, frame), frame[5:6]
    race(repeated(adapted.encode, row, 30), repeated(model.predict_proba, row, 30), within=0.15)


def test_the_default_run_on_200_trees_and_30_columns(tmp_path, benchmark, ratio, torch_import):
    """The whole command on two workers and an empty cache, in the CPU time of all of them."""
    frame, labels = table(5000)
    frame.assign(label=labels).to_csv(tmp_path / "raw.csv", index=False)
    native = frame.astype({name: "category" for name in frame if name.startswith("text")})
    model = xgboost.XGBClassifier(n_estimators=200, enable_categorical=True, n_jobs=1)
    model.fit(native, labels).save_model(tmp_path / "model.json")
    command = [sys.executable, "-m", "bench", "run", "--drop", "label", "--jobs", "2"]
    for option, name in (("--model", "model.json"), ("--data", "raw.csv"), ("--out", "run")):
        command += [option, str(tmp_path / name)]
    options = {
        "cwd": Path(__file__).parents[2],
        "env": os.environ | {"BENCH_CACHE_DIR": str(tmp_path / "cache")},
        "check": True,
    }
    start, before = time.perf_counter(), os.times()
    benchmark.pedantic(subprocess.run, (command,), options, rounds=1)
    seconds, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])
    ratio(f"({seconds:.1f} s, {cpu:.1f} CPU s) imports of torch", cpu / torch_import, at_most=40)
