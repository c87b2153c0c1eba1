import copy
import json

import numpy as np
import pytest
import scipy.stats
import torch

import bench
from bench.ranking import stats
from bench.ranking.comparing import compare
from bench.registry.entries import METHODS
from bench.reports.comparison import compare as command

PLUGIN = """
import torch
import bench
from bench.core import coalitions

@bench.method("mine")
def mine(problem):
    values = coalitions.drops(problem)
    {}
    return values
"""


@pytest.fixture
def run_mine(tmp_path):
    """Run `mine` on diabetes, with a line of code added to it."""

    def run(line="", **options):
        number = len(list(tmp_path.glob("mine*.py")))
        (plugin := tmp_path / f"mine{number}.py").write_text(PLUGIN.format(line))
        METHODS.entries.pop("mine", None)
        place = {"plugins": plugin, "out": tmp_path / f"mine{number}", "jobs": 0, "quiet": True}
        metrics = "deletion,insertion,faithfulness_correlation,local_accuracy"
        return bench.run("diabetes", **{"methods": "mine", "metrics": metrics} | place | options)

    return run


def worse(found):
    return {change.metric for change in found.worse}


def test_the_unpaired_interval_is_welchs():
    rng = np.random.default_rng(0)
    old, new = rng.normal(size=9), 3 * rng.normal(size=5)
    change, half = stats.unpaired(old, new)
    expected = scipy.stats.ttest_ind(new, old, equal_var=False).confidence_interval()
    assert (change - half, change + half) == pytest.approx(tuple(expected))


def test_rows_against_blocks_raise_few_false_alarms_on_a_score_of_0_or_1():
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(1000):
        rows, blocks = rng.random(20) < 0.9, (rng.random((20, 10)) < 0.9).mean(1)
        change, half = stats.unpaired(rows, blocks, rows=[20, 200])
        alarms += abs(change) > half
    assert alarms <= 50


def test_a_run_in_rounds_is_not_paired_with_blocks_of_named_rows(tmp_path):
    rows = torch.randn(300, 6, generator=bench.generator("rounds against blocks"))

    def run(out, **how):
        given = {"model": lambda x: x[:, 0] * x[:, 1] * x[:, 2] + x[:, 3], "data": rows}
        return bench.run(methods="perturbation", out=tmp_path / out, jobs=0, **given, **how)

    old, new = run("rounds", passes=10**6, quiet=True), run("named", rows=200, quiet=True)
    found = compare(old, new)
    (change,) = (change for change in found.changes if change.metric == "faithfulness")
    was, now = (
        one.frame.query("method == 'perturbation' and metric == 'faithfulness'").value
        for one in (old, new)
    )
    tests = sum(c.judged for c in found.changes)
    expected = stats.unpaired(was, now, tests, [len(was), 200])
    assert (change.new - change.old, change.half) == pytest.approx(expected)
    assert not found.failed

    for record in new.prepared.values():
        record.cases = {}  # as in format 1, which did not count the rows
    (change,) = (change for change in compare(old, new).changes if change.metric == "faithfulness")
    assert change.half == pytest.approx(stats.unpaired(was, now, tests)[1])


def test_a_slower_method_with_the_same_answers_passes(run_mine, capsys):
    old, new = run_mine(), run_mine("[coalitions.drops(problem) for _ in range(20)]")
    assert command(*old.folders, *new.folders) == 0
    assert "Passed. No score is significantly worse by more than 2%" in capsys.readouterr().out
    assert compare(old, new).moved == {"diabetes": {"mine": 0}}


@pytest.mark.parametrize("seed", [0, 1])
def test_a_method_made_a_tenth_worse_is_caught_whatever_the_seed(run_mine, capsys, seed):
    spoilt = "values = values + 0.42 * values.std(1, keepdim=True) * torch.randn_like(values)"
    old, new = run_mine(), run_mine(spoilt, seed=seed)
    found = compare(old, new)
    change = found.changes[0]
    assert (change.metric, change.worse) == ("faithfulness", True)
    assert 0.88 < change.new / change.old < 0.94
    assert 0.1 < found.moved["diabetes"]["mine"] < 0.5
    assert command(*old.folders, *new.folders, format="json") == 1
    assert json.loads(capsys.readouterr().out)["failed"]
    assert not compare(new, old).failed
    assert "faithfulness" not in worse(compare(old, new, tolerance=0.15))


def test_other_seeds_raise_no_alarm(run_mine, run_toy):
    runs = [run_mine(methods="mine,gradientshap,shapley-sampling", seed=seed) for seed in range(4)]
    assert not any(compare(old, new).failed for old in runs for new in runs)
    found = compare(run_toy("noisy", seeds=3), run_toy("noisy", seeds=3, seed=3))
    assert (found.failed, found.moved) == (False, {"toy": {}})  # other models, so other rows
    assert all(change.half > 0 for change in found.changes if change.metric == "local_accuracy")


@pytest.mark.parametrize(
    ("line", "message"), [("1 / 0", "failed: ZeroDivision"), ("raise bench.Skip('no')", "skipped")]
)
def test_a_method_that_no_longer_runs_fails_it(run_mine, capsys, line, message):
    old, new = run_mine(), run_mine(line, seed=5)
    assert command(*old.folders, *new.folders, format="markdown") == 1
    assert f"mine on diabetes no longer runs ({message}" in capsys.readouterr().out
    with pytest.raises(bench.UsageError, match="no score in common"):
        compare(new, old)


def test_a_method_may_be_left_out_only_on_purpose(run_toy):
    old, new = run_toy("exact,noisy"), run_toy("exact")
    found = compare(old, new)
    assert not found.failed
    assert found.notes == ["Only in the old run, so not compared: noisy on toy."]
    new.manifests[0].request = old.manifests[0].request
    assert compare(old, new).lost == ["noisy on toy: not in the new run"]
    new.manifests[0].chosen = {"left_out": {"noisy": 200.0}}
    assert not compare(old, new).failed


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_a_model_in_other_units_passes(run_model, mlp, factor):
    model, rows = mlp
    scaled = copy.deepcopy(model)
    scaled[-1].weight.data *= factor
    scaled[-1].bias.data *= factor
    methods = "ig,deeplift,perturbation"
    found = compare(run_model(model, rows, methods), run_model(scaled, rows, methods))
    assert not found.failed
    assert "the model or its rows have changed" in found.notes[0]


def test_a_model_that_is_easier_to_explain_passes(run_model):
    rows = torch.randn(100, 20, generator=bench.generator("easier"))
    old = run_model(lambda x: torch.tanh(x.sum(1)), rows, "shapley-gp")
    found = compare(old, run_model(lambda x: x.sum(1), rows, "shapley-gp"))
    assert found.changes[0].old < 0.95 < found.changes[0].new
    assert "faithfulness" not in worse(found)


def test_a_new_model_that_breaks_a_method_fails_under_any_name(tmp_path, mlp):
    class Before(torch.nn.Linear):
        pass

    class After(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * (x[:, :2] < 0.3).all(1, keepdim=True)

    def run(kind):
        torch.manual_seed(0)
        own = {"model": kind(8, 1), "data": mlp[1], "baseline": "zero"}
        place = {"out": tmp_path / kind.__name__, "jobs": 0, "quiet": True}
        return bench.run(methods="gradient-x-input", **own, **place)

    class Renamed(torch.nn.Linear):
        pass

    old = run(Before)
    found = compare(old, run(After))
    assert {"faithfulness", "local_accuracy"} <= worse(found)
    assert found.moved["After"]["gradient-x-input"] > 0.3
    same = compare(old, run(Renamed))
    assert max(change.half for change in same.changes if change.judged) < 1e-9  # so paired


def test_bad_use_is_refused(run_toy):
    old = run_toy("exact")
    with pytest.raises(bench.UsageError, match="one has exact on toy, and the other noisy on toy"):
        compare(old, run_toy("noisy"))
    with pytest.raises(bench.UsageError, match="--tolerance"):
        compare(old, old, -1)
