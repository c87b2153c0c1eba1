"""`--time`: which rows and methods fit, by the price of a pass."""

import json

import pytest
import torch
from torch import nn

import bench
from bench.core.models import ALL_ROWS
from bench.running import budget, pricing

ROWS = torch.randn(300, 6, generator=bench.generator("budget"))
METHODS = {"always": 1.0, "random": 0.0, "a": 0.1, "b": 0.1, "dear": 30.0, "c": 0.1, "d": 0.1}


def choice(limit, rows=(200, 100, 20, 10, 5), shapley=0.0, keep=False):
    costs = budget.Costs(0, shapley, 0, 0, 0, METHODS, warm_up=0, workers=1)
    required, optional = list(METHODS)[:2], list(METHODS)[2:]
    return budget.choose(costs, limit, rows, required, optional, shapley=True, keep_shapley=keep)


def test_rows_give_way_first_then_dear_methods_then_rows_again():
    cheap = ["always", "random", "a", "b", "c", "d"]
    assert (choice(10_000).rows, choice(10_000).left_out) == (200, {})
    assert (choice(4000).rows, choice(4000).left_out) == (100, {})
    assert (choice(400).rows, choice(400).methods) == (20, cheap)
    assert choice(400).left_out == {"dear": pytest.approx(600)}
    assert (choice(20).rows, choice(20).methods) == (10, cheap)
    assert choice(20).seconds == pytest.approx(14)


def test_what_is_required_runs_whatever_the_limit():
    found = choice(1)
    assert (found.rows, found.methods) == (5, ["always", "random"])
    assert "does not fit --time 1" in budget.estimate(found)


def test_a_dear_shapley_reference_goes_unless_it_was_asked_for():
    assert choice(10_000, shapley=3000).left_out == {"shapley_error": 3000}
    assert choice(10_000, shapley=3000, keep=True).shapley


def test_cells_share_the_workers_after_one_has_prepared_the_task():
    costs = budget.Costs(5, 7, 1, 0.4, 0.5, {"a": 3, "b": 1, "c": 1}, warm_up=0, workers=2)
    assert costs.seconds(10, ["a", "b", "c"], True) == 5 + 17 + 35


@pytest.fixture
def run(tmp_path, monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))

    def at_price(seconds, out="run", **options):
        monkeypatch.setattr(pricing, "price", lambda *_: seconds)
        return bench.run(model=model, data=ROWS, jobs=0, out=tmp_path / out, **options)

    at_price.model = model
    return at_price


def test_a_run_says_what_it_left_out_and_keeps_its_choice(run, capsys, monkeypatch):
    results = run(0.004)
    said = capsys.readouterr().err
    assert said.startswith("This will take about")
    assert "To fit --time 120, it leaves out shapley_error" in said
    chosen = json.loads((results.folders[0] / "run.json").read_text())["chosen"]
    assert chosen["rows"] < 20
    assert set(results.methods) == set(chosen["methods"]) >= {"deeplift-complete", "shapley-gp"}
    assert f"explains {chosen['rows']} of 300 rows" in results.text()
    monkeypatch.setattr(pricing, "price", lambda *_: 1e-9)
    next((results.folders[0] / "cells").iterdir()).unlink()
    again = bench.resume(results.folders[0], model=run.model, data=ROWS, jobs=0, quiet=True)
    assert again.verdicts.keys() == results.verdicts.keys()
    assert again.cells.equals(results.cells)


def test_given_rows_and_methods_the_clock_changes_no_score(run, scores):
    options = {"rows": 8, "methods": "ig[steps=4],perturbation", "quiet": True}
    assert scores(run(1e-9, "quick", **options)) == scores(run(10.0, "slow", **options))


def test_the_planned_passes_are_those_that_run(run):
    before = ALL_ROWS.rows
    options = {"rows": 100, "methods": "perturbation", "quiet": True}
    results = run(1.0, metrics="deletion,insertion,faithfulness_correlation,infidelity", **options)
    planned = (results.manifests[0].chosen["seconds"] - 6) / pricing.OVERHEAD
    assert ALL_ROWS.rows - before == pytest.approx(planned, rel=0.25)


def test_a_price_is_measured_once():
    calls = []
    problem = bench.Problem(lambda rows: calls.append(len(rows)) or rows.sum(1), ROWS)
    first = pricing.price(problem, 1)
    assert max(calls) > 1000
    calls.clear()
    assert pricing.price(problem, 1) == first > 0
    assert calls == [1]
