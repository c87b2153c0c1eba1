"""Metrics on padding, on rows of different targets, and on a reference of several rows."""

import pytest
import torch
from torch import nn

import bench

WEIGHTS = torch.randn(4, 3, generator=bench.generator("weights"), dtype=torch.float64)
INPUTS = torch.randn(12, 4, generator=bench.generator("inputs"), dtype=torch.float64)
TARGETS = torch.arange(12) % 3


@pytest.fixture
def means(tmp_path):
    def run(case, metrics, out="run"):
        bench.task("one", seeds=1)(lambda seed: case)
        results = bench.run("one", "perturbation", metrics, jobs=0, quiet=True, out=tmp_path / out)
        assert results.failed == 0, results.cells.reason.tolist()
        mine = results.frame.query("method == 'perturbation'")
        return mine.groupby("metric").value.mean()

    return run


def test_padding_changes_no_score(means):
    names = ["deletion", "insertion", "sparseness", "complexity", "infidelity"]
    names += ["faithfulness_correlation", "faithfulness_estimate"]

    def padded(zeros):
        inputs = nn.functional.pad(INPUTS, (0, zeros))
        problem = bench.Problem(lambda x: (x[:, :4] @ WEIGHTS).tanh().sum(1), inputs)
        return means(bench.Case("c", problem, players_only=True), names, f"run{zeros}")[names]

    assert padded(29).tolist() == pytest.approx(padded(0).tolist())


def test_a_metric_of_a_whole_unit_may_hand_the_model_any_rows(means):
    @bench.metric("reversed", better="lower")
    def reversed_rows(evaluation):
        problem = evaluation.problem
        twice = problem.outputs(problem.inputs.flip(0).repeat_interleave(2, 0))
        return (twice[::2].flip(0) - evaluation.output).abs().max()

    bench.metric("rows", better="lower")(lambda evaluation: len(evaluation.output))
    case = bench.Case("c", bench.Problem(lambda x: x @ WEIGHTS, INPUTS), targets=TARGETS)
    found = means(case, ["reversed", "rows"])
    assert found["reversed"] < 1e-12
    assert found["rows"] == 4, "it sees one target's rows at a time"


def test_a_metric_of_numbers_sees_the_whole_reference_and_the_groups(means):
    @bench.metric("top_drop", better="higher", per_row=True)
    def top_drop(evaluation):
        problem, values = evaluation.problem, evaluation.attributions
        top = values == values.amax(1, keepdim=True)
        return evaluation.output - problem.outputs(problem.baseline.where(top, problem.inputs))

    problem = bench.Problem(
        lambda x: x @ WEIGHTS, INPUTS, background=INPUTS[:5], averaged=True, groups=[0, 1, 0, 1]
    )
    each = (INPUTS - INPUTS[:5].mean(0)) * WEIGHTS.T[TARGETS]
    expected = (each[:, :2] + each[:, 2:]).amax(1).mean()
    found = means(bench.Case("c", problem, targets=TARGETS), ["top_drop"])
    assert found["top_drop"] == pytest.approx(float(expected))
