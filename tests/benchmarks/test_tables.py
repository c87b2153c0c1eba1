"""What the way from a tensor to an estimator costs, beside the estimator's own work."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from bench.subjects.tables.estimators import adapt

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
