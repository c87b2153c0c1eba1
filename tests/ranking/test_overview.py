"""The summary of several tasks, and the agreement tables."""

import pytest
import torch

import bench
from bench.ranking.agreement import between_methods, between_references

WEIGHTS = torch.arange(1.0, 13)


def shared_top(one, other, top=3):
    tops = (values.abs().topk(top).indices.tolist() for values in (one, other))
    return sum(len(set(a) & set(b)) for a, b in zip(*tops, strict=True)) / top / len(one)


@pytest.fixture
def rows():
    return torch.randn(80, 12, generator=bench.generator("agreement"))


def test_agreement_between_methods_is_the_share_of_top_features_in_common(run_model, rows):
    results = run_model(lambda x: x @ WEIGHTS, rows, "ig,perturbation,gradient")
    shares = between_methods(results.boards[0]).shares
    assert shares["ig"]["perturbation"] == 1
    expected = shared_top(rows * WEIGHTS, WEIGHTS.expand_as(rows))
    assert shares["ig"]["gradient"] == shares["gradient"]["ig"] == pytest.approx(expected)
    assert shares["random"]["ig"] == pytest.approx(3 / 12, abs=0.08)
    assert "top 3 features that both methods name" in " ".join(results.text().split())


def test_agreement_between_references_has_a_column_for_each_pair(run_model, rows):
    results = run_model(lambda x: x @ WEIGHTS, rows, "ig,gradient", "model[baseline=[0,1,2]]")
    (found,) = between_references(results.boards)
    assert (found.task, found.columns) == ("model", ["0.0 and 1.0", "0.0 and 2.0", "1.0 and 2.0"])
    expected = shared_top(rows * WEIGHTS, (rows - 2) * WEIGHTS)
    assert found.shares["ig"]["0.0 and 2.0"] == pytest.approx(expected)
    assert set(found.shares["gradient"].values()) == {1}
    for format in ("table", "markdown", "latex"):
        assert "agreement between references" in results.text(format)


def test_references_are_not_compared_across_models(run_model, rows):
    one = run_model(lambda x: x @ WEIGHTS, rows, "ig")
    other = run_model(lambda x: x @ WEIGHTS.flip(0), rows, "ig", "model[baseline=1]")
    assert between_references(bench.load(*one.folders, *other.folders).boards) == []


@pytest.mark.parametrize("rows", ["[20,30]", "[20,21,22,23,24]"])
def test_the_terminal_gives_a_summary_and_a_brief_one_holds_nothing_else(run_toy, rows):
    results = run_toy("exact,noisy,peek", f"toy[rows={rows}]", seeds=2)
    brief, tasks = results.text(brief=True), len(results.boards)
    assert brief.startswith(f"Summary of {tasks} tasks")
    assert results.text().count("higher is better") == 1
    assert brief in results.text()
    assert max(map(len, brief.splitlines())) <= 100
    assert brief.count("○") == tasks + 1  # with the key: `noisy` is not shown to be worse
    summary = results.summary().set_index("method")
    assert list(summary.index) == ["exact", "noisy", "random", "peek"]
    assert summary.loc["exact", ["tasks", "firsts", "picks"]].tolist() == [tasks] * 3
    for board in results.boards:
        assert summary.at["random", board.task] == board.rank("random")
    assert results.text("latex").isascii()
