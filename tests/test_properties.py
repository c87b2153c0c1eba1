"""Every method, on generated models and tables, gives checked values or names why it cannot.

The checks use only the user's own model on the user's own rows, never the package's wrappers.
"""

import itertools
import math
import warnings
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from torch import nn

import bench
from bench.registry.entries import METHODS

ROWS = 4
# On so few features, these enumerate or are exact.
EXACT = {"shapley-exact", "shapley-gp", "kernelshap", "treeshap"}
ADD_UP = {"deeplift-complete", "shapley-sampling", "shapley-gradient", "partitionshap"}
# Noise that is drawn for each batch: a row's values may depend on its place.
PLACED = {"random", "smoothgrad", "gradientshap"}
REMOVE_FEATURES = {*EXACT, "shapley-sampling", "perturbation", "lime", "random"} - {"treeshap"}


@dataclass
class Drawn:
    """`predict` gives (rows, outputs) for a DataFrame, and `features` lists each one's columns."""

    model: object
    predict: object
    rows: pd.DataFrame
    reference: pd.DataFrame
    targets: np.ndarray
    features: list
    options: dict = field(default_factory=dict)
    numeric: bool = False

    def worth(self, row, present):
        mixed = self.reference.copy()
        for column in itertools.chain.from_iterable(self.features[at] for at in present):
            mixed[column] = self.rows[column].iloc[[row] * len(mixed)].array
        return self.predict(mixed)[:, self.targets[row]].mean()


def pipeline(rng):
    count = 120
    table = pd.DataFrame(
        {
            "size": np.where(rng.random(count) < 0.2, np.nan, rng.normal(size=count)),
            "count": rng.integers(0, 6, count),
            "colour": rng.choice(["red", "=green", "blue"], count),
            "grade": pd.Categorical(rng.choice([10, 20, 30], count)),
            "flag": rng.random(count) < 0.5,
        }
    )
    score = table["size"].fillna(1) * (table.colour == "red") + table["count"] * table.flag / 2
    score += table.grade == 20
    encode = make_column_transformer(
        (OneHotEncoder(sparse_output=False), ["colour", "grade"]),
        (SimpleImputer(), ["size"]),
        remainder="passthrough",
    )
    last = [
        GradientBoostingRegressor(n_estimators=8, random_state=0),
        RandomForestClassifier(5, max_depth=4, random_state=0),
        LogisticRegression(),
    ][rng.integers(3)]
    if isinstance(last, GradientBoostingRegressor):
        model = make_pipeline(encode, last).fit(table, score)
        return model, lambda rows: model.predict(rows[table.columns])[:, None], table, 1
    model = make_pipeline(encode, last).fit(table, pd.qcut(score.rank(method="first"), 3, False))
    return model, lambda rows: model.predict_proba(rows[table.columns]), table, 3


class Masked(nn.Module):
    """Attends over its columns, but for those below a threshold, which it masks."""

    def __init__(self, fill):
        super().__init__()
        self.fill, self.scores, self.head = fill, nn.Linear(5, 5), nn.Linear(5, 3)

    def forward(self, x):
        hidden = (x < -0.8) & (torch.arange(5) > 0)
        return self.head((self.scores(x) + torch.where(hidden, self.fill, 0.0)).softmax(1) * x)


def network(rng):
    torch.manual_seed(int(rng.integers(1000)))
    activation = [nn.ReLU, nn.Tanh, nn.GELU][rng.integers(3)]
    model = [
        nn.Sequential(nn.Linear(5, 8), activation(), nn.Linear(8, 3)),
        nn.Sequential(nn.Linear(5, 8), nn.LayerNorm(8), activation(), nn.Linear(8, 3)),
        Masked([-1e4, -math.inf][rng.integers(2)]),
    ][rng.integers(3)].double()
    table = pd.DataFrame(rng.normal(size=(40, 5)), columns=list("abcde"))
    return model, lambda rows: model(torch.tensor(rows.to_numpy())).detach().numpy(), table, 3


def draw(seed):
    rng = np.random.default_rng(seed)
    numeric = bool(seed % 2)
    model, predict, table, outputs = network(rng) if numeric else pipeline(rng)
    table = table.sample(frac=1, random_state=seed)
    if not numeric:  # only a model with names can take its columns in any order
        table = table[rng.permutation(table.columns)]
    reference = table[ROWS : ROWS + [1, 3][seed // 2 % 2]]
    options = {"baseline" if len(reference) == 1 else "background": reference}
    features = [[column] for column in table.columns]
    if seed // 4 % 2:
        pair = [table.columns[1], table.columns[3]]
        options["groups"] = {"pair": pair}
        features = [features[0], pair, features[2], features[4]]
    targets = rng.integers(outputs, size=ROWS)
    return Drawn(model, predict, table[:ROWS], reference, targets, features, options, numeric)


@pytest.fixture(scope="module", params=range(8))
def drawn(request):
    """With the worth of every coalition of each row."""
    found = draw(request.param)
    players = range(len(found.features))
    subsets = [s for size in range(len(players) + 1) for s in itertools.combinations(players, size)]
    found.worths = [{some: found.worth(row, some) for some in subsets} for row in range(ROWS)]
    return found


def shapley(worths, players):
    values = np.zeros(players)
    for some, worth in worths.items():
        for player in some:
            without = tuple(other for other in some if other != player)
            values[player] += (
                (worth - worths[without]) / players / math.comb(players - 1, len(without))
            )
    return values


def explain(drawn, method, order):
    several = drawn.predict(drawn.rows).shape[1] > 1
    with warnings.catch_warnings(action="ignore"):
        explainer = bench.Explainer(drawn.model, method=method, **drawn.options)
        return explainer(drawn.rows.iloc[order], drawn.targets[order] if several else None)


@pytest.mark.parametrize("method", sorted(METHODS.all()))
def test_values_pass_an_independent_check_or_the_refusal_names_its_cause(drawn, method):
    try:
        found = explain(drawn, method, np.arange(ROWS))
    except bench.Skip as refusal:
        assert method not in REMOVE_FEATURES
        assert not (drawn.numeric and method in ("deeplift-complete", "gradient"))
        name, _, cause = str(refusal).partition(": ")
        assert name == method
        assert len(cause.split()) >= 3
        return
    players = len(drawn.features)
    everyone, close = tuple(range(players)), {"rtol": 1e-5, "atol": 1e-6}
    assert found.values.shape == (ROWS, players)
    np.testing.assert_allclose(found.output, [w[everyone] for w in drawn.worths], **close)
    if method in EXACT:
        np.testing.assert_allclose(
            found.values, [shapley(w, players) for w in drawn.worths], **close
        )
    if method in EXACT | ADD_UP:
        changes = [w[everyone] - w[()] for w in drawn.worths]
        np.testing.assert_allclose(found.values.sum(1), changes, **close)
        np.testing.assert_allclose(found.base_value, [w[()] for w in drawn.worths], **close)
    if method == "perturbation":
        others = [everyone[:at] + everyone[at + 1 :] for at in everyone]
        drops = [[w[everyone] - w[some] for some in others] for w in drawn.worths]
        np.testing.assert_allclose(found.values, drops, **close)
    if method in ("gradient", "gradient-x-input"):
        x = torch.tensor(drawn.rows.to_numpy(), requires_grad=True)
        (slope,) = torch.autograd.grad(drawn.model(x)[range(ROWS), drawn.targets].sum(), x)
        each = pd.DataFrame(slope.numpy(), drawn.rows.index, drawn.rows.columns)
        if method == "gradient-x-input":
            each *= drawn.rows - drawn.reference.mean()
        summed = np.stack([each[columns].sum(axis=1) for columns in drawn.features], 1)
        np.testing.assert_allclose(found.values, summed, **close)
    if method not in PLACED:  # each row keeps its own target, among other rows and in any order
        order = np.array([2, 0, 2])
        np.testing.assert_allclose(
            explain(drawn, method, order).values, found.values[order], **close
        )
