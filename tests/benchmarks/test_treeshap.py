"""`treeshap` against SHAP, XGBoost and Woodelf, on 200 trees of depth 6 and 30 features.

Every call starts from the fitted model, so reading its trees is included. Compiling is not.
"""

import time
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
import torch

import bench
from bench.core.calling import attribute
from bench.core.models import Output
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.subjects.tables.adapting import adapt

xgboost = pytest.importorskip("xgboost")
shap = pytest.importorskip("shap")

ROWS = 2000


def draw(rows, seed):
    return np.random.default_rng(seed).standard_normal((rows, 30), np.float32)


@pytest.fixture(scope="module")
def training():
    table, noise = draw(20_000, 0), draw(20_000, 1)[:, 0]
    score = np.sin(table[:, :10].sum(1)) + table[:, 10:20].sum(1) / 3 + table[:, 20] * table[:, 21]
    return table, score + noise / 2 > 0


@pytest.fixture(scope="module")
def model(training):
    return xgboost.XGBClassifier(n_estimators=200, max_depth=6, n_jobs=1).fit(*training)


def problem_of(model, rows, background, output="margin"):
    adapter = adapt(model, background, output)
    inputs, reference = adapter.encode(rows), adapter.encode(background)
    return bench.Problem(Output(adapter, 1), inputs, background=reference, averaged=True)


def ours(spec, *arguments):
    return attribute(resolve_one(METHODS, spec), problem_of(*arguments)).values.numpy()


def timed(call):
    start = time.process_time()
    result = call()
    return time.process_time() - start, result


def woodelf(model, rows, background):
    from woodelf.explainer import WoodelfExplainer

    def frame(table):
        return None if table is None else pd.DataFrame(table).add_prefix("f")

    return WoodelfExplainer(model, frame(background)).shap_values(frame(rows), verbose=False)


@pytest.mark.parametrize(
    ("others", "output", "faster"),
    [(100, "margin", 10), (None, "margin", 3), (100, "probability", 2), (1, "margin", 1)],
    ids=["100 background rows", "by path", "probability", "one background row"],
)
def test_against_the_fastest_peer(others, output, faster, model, benchmark, ratio):
    rows, background = draw(ROWS, 2), draw(others or 1, 3)
    spec, given = ("treeshap", background) if others else ("treeshap[paths=true]", None)
    scale = "raw" if output == "margin" else output
    # SHAP takes a row at a time. On 100 background rows, a tenth of the rows give its rate.
    step = 10 if others == 100 else 1

    def by_shap():
        setup, explainer = timed(lambda: shap.TreeExplainer(model, given, model_output=scale))
        seconds, values = timed(lambda: explainer.shap_values(rows[::step], check_additivity=False))
        return setup + step * seconds, values

    seconds = {}
    seconds["SHAP"], theirs = min((by_shap() for _ in range(2)), key=lambda run: run[0])
    if not others:
        booster, matrix = model.get_booster(), xgboost.DMatrix(rows)
        seconds["XGBoost"] = timed(lambda: booster.predict(matrix, pred_contribs=True))[0]
    if output == "margin" and find_spec("woodelf"):
        seconds["Woodelf"] = timed(lambda: woodelf(model, rows, given))[0]

    arguments = spec, model, rows, background, output
    found = benchmark.pedantic(ours, arguments, rounds=1)
    mine = min(timed(lambda: ours(*arguments))[0] for _ in range(2))
    np.testing.assert_allclose(found[::step], theirs, rtol=0, atol=1e-5)
    peers = ", ".join(f"{name} {taken:.3g} s" for name, taken in seconds.items())
    ratio(f"({mine:.3g} s; {peers}) times faster", min(seconds.values()) / mine, at_least=faster)


def test_a_deep_forest_against_shap(training, race):
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(20, random_state=0).fit(*(part[:5000] for part in training))
    rows, background = draw(500, 2), draw(100, 3)
    race(
        lambda: ours("treeshap", forest, rows, background, None),
        lambda: shap.TreeExplainer(forest, background).shap_values(rows, check_additivity=False),
        faster=2,
        rounds=1,
    )


def test_a_million_rows(model, benchmark, ratio):
    """In chunks on one adapter, as a file is explained."""
    background, method = draw(100, 3), resolve_one(METHODS, "treeshap")
    first = problem_of(model, background, background)

    def explain():
        for seed in range(20):
            rows = torch.from_numpy(draw(50_000, seed)).double()
            attribute(
                method, bench.Problem(first.model, rows, None, first.background, averaged=True)
            )

    seconds = timed(lambda: benchmark.pedantic(explain, rounds=1))[0]
    ratio("seconds of CPU", seconds, at_most=60)


def test_memory_stays_flat_as_rows_grow_tenfold(training, flat_memory):
    small = xgboost.XGBClassifier(n_estimators=10, max_depth=6, n_jobs=1).fit(*training)
    problems = (problem_of(small, draw(rows, 2), draw(100, 3)) for rows in (10_000, 100_000))
    flat_memory("treeshap", *problems)
