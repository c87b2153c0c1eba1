"""`treeshap` against SHAP, XGBoost and Woodelf, on 200 trees of depth 6 and 30 features.

Every call starts from the fitted model, so reading its trees is included. Compiling is not.
Woodelf needs Python 3.12 or later. If it has an environment of its own, set WOODELF_PYTHON.
XGBoost's interactions are timed there too, since its newest version needs the same Python.
"""

import os
import subprocess
import sys
import time
from dataclasses import replace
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
PEERS = """
import sys, time, numpy as np, pandas as pd, xgboost
from woodelf.explainer import WoodelfExplainer

model = xgboost.XGBClassifier(n_jobs=1)
model.load_model("model.json")
given = {name: pd.DataFrame(rows).add_prefix("f") for name, rows in np.load("given.npz").items()}


def xgboost_interactions():
    matrix = xgboost.DMatrix(given["rows"].to_numpy())
    return model.get_booster().predict(matrix, pred_interactions=True)


def woodelf(method=sys.argv[1]):
    explainer = WoodelfExplainer(model, given.get("background"))
    return getattr(explainer, method)(given["rows"], verbose=False)


seconds = []
for _ in range(2):
    start = time.process_time()
    values = xgboost_interactions() if sys.argv[1] == "pred_interactions" else woodelf()
    seconds.append(time.process_time() - start)
np.savez("found.npz", seconds=min(seconds), values=values)
"""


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


@pytest.fixture
def peer(model, tmp_path):
    """A peer's CPU seconds and values, from Woodelf's environment; None if there is none."""
    python = os.environ.get("WOODELF_PYTHON") or (find_spec("woodelf") and sys.executable)

    def run(rows, background, method="shap_values"):
        model.save_model(tmp_path / "model.json")
        given = {"rows": rows} | ({} if background is None else {"background": background})
        np.savez(tmp_path / "given.npz", **given)
        subprocess.run([python, "-c", PEERS, method], cwd=tmp_path, check=True, capture_output=True)
        found = np.load(tmp_path / "found.npz")
        return float(found["seconds"]), found["values"]

    return run if python else None


@pytest.mark.parametrize(
    ("others", "output", "faster"),
    [(100, "margin", 10), (None, "margin", 3), (100, "probability", 2), (1, "margin", 1)],
    ids=["100 background rows", "by path", "probability", "one background row"],
)
def test_against_the_fastest_peer(others, output, faster, model, peer, benchmark, ratio):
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
    if output == "margin" and peer:
        seconds["Woodelf"] = peer(rows, given)[0]

    arguments = spec, model, rows, background, output
    found = benchmark.pedantic(ours, arguments, rounds=1)
    mine = min(timed(lambda: ours(*arguments))[0] for _ in range(2))
    np.testing.assert_allclose(found[::step], theirs, rtol=0, atol=1e-5)
    peers = ", ".join(f"{name} {taken:.3g} s" for name, taken in seconds.items())
    ratio(f"({mine:.3g} s; {peers}) times faster", min(seconds.values()) / mine, at_least=faster)


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame], ids=["array", "frame"])
def test_against_woodelf_on_100_000_background_rows(form, model, peer, benchmark, ratio):
    """As a user calls it, so the explainer's set-up and its checks are included."""
    if peer is None:
        pytest.skip("needs Woodelf")
    rows, background = draw(ROWS, 2), draw(100_000, 3)
    seconds, theirs = peer(rows, background)
    rows, background = form(rows), form(background)

    def explain():
        return bench.Explainer(model, background)(rows).values

    found = benchmark.pedantic(explain, rounds=1)
    np.testing.assert_allclose(found, theirs, rtol=0, atol=1e-4)  # Woodelf sums in float32
    mine = min(timed(explain)[0] for _ in range(3))
    ratio(f"({mine:.3g} s against {seconds:.3g} s) times faster", seconds / mine, at_least=10)


def test_interactions_against_woodelf_and_xgboost(model, peer, benchmark, ratio):
    """With the explainer's set-up. XGBoost's are by path, and so take no background."""
    if peer is None:
        pytest.skip("needs Woodelf")
    rows, background = draw(ROWS, 2), draw(10_000, 3)
    by_woodelf, theirs = peer(rows, background, "shap_interaction_values")
    by_xgboost = peer(rows, None, "pred_interactions")[0]

    def interactions():
        return bench.Explainer(model, background).interactions(rows)

    np.testing.assert_allclose(benchmark.pedantic(interactions), theirs, rtol=0, atol=1e-4)
    mine = min(timed(interactions)[0] for _ in range(3))
    for name, seconds, target in ("Woodelf", by_woodelf, 10), ("XGBoost", by_xgboost, 5):
        what = f"({mine:.3g} s against {seconds:.3g} s) times faster than {name}"
        ratio(what, seconds / mine, at_least=target)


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
    """In chunks on one adapter, as a file is explained: on the whole background, and on 16 rows."""
    background, method = draw(100_000, 3), resolve_one(METHODS, "treeshap")
    first = problem_of(model, background[:16], background[:16])
    whole = {"population": first.adapter.encode(background), "population_total": 1_000_000}

    def explain(**options):
        for seed in range(20):
            rows = torch.from_numpy(draw(50_000, seed)).double()
            problem = bench.Problem(first.model, rows, None, first.background, averaged=True)
            attribute(method, replace(problem, **options))

    seconds = timed(lambda: benchmark.pedantic(explain, kwargs=whole, rounds=1))[0]
    rows = draw(50_000, 0)
    predicting = 20 * timed(lambda: model.predict(rows, output_margin=True))[0]
    ratio(f"({seconds:.1f} s) times the model's own pass", seconds / predicting, at_most=30)
    ratio("times the time on 16 rows", seconds / timed(explain)[0], at_most=2)


@pytest.mark.parametrize("others", [100, 100_000])
def test_memory_stays_flat_as_rows_grow_tenfold(others, training, flat_memory):
    small = xgboost.XGBClassifier(n_estimators=10, max_depth=6, n_jobs=1).fit(*training)
    population = torch.from_numpy(draw(others, 3))
    problems = (problem_of(small, draw(rows, 2), draw(100, 3)) for rows in (10_000, 100_000))
    flat_memory("treeshap", *(replace(problem, population=population) for problem in problems))
