"""The planted questions, and the two metrics on the tiny model."""

import pytest
import torch
from scipy import stats

import bench
from bench.subjects.text import words
from bench.tasks.pretrained import facts


@pytest.mark.parametrize("size", [6, 16, facts.MOST_SENTENCES])
def test_only_the_evidence_holds_the_answer(size):
    for one in facts.planted(0, 30, size):
        assert words.Split.of(one.row["context"], "sentence").words == one.sentences
        assert len(set(one.sentences)) == size
        assert len(one.evidence) == (1 if one.kind == "one fact" else 2)
        holding = {
            at for at, text in enumerate(one.sentences) if one.value in words.Split.of(text).words
        }
        assert holding <= set(one.evidence)
        assert len(holding) == (2 if one.kind == "repeated fact" else 1)


def test_on_the_tiny_model_the_methods_find_what_it_copies(tmp_path):
    results = bench.run(
        "citations[model=tiny,rows=3,sentences=8]", jobs=0, quiet=True, out=tmp_path
    )
    assert results.failed == 0, results.cells.reason.tolist()
    means = results.frame.groupby(["metric", "method"]).value.mean()
    for method in ("attention-gates", "perturbation", "contextcite"):
        assert means["relevance_rank", method] >= 5 / 6  # it never reads the first of two hops
        assert means["top_k_drop", method] > means["top_k_drop", "random"]
        assert means["rank_correlation", method] > means["rank_correlation", "random"] + 0.2


def test_the_metrics_equal_their_definitions():
    from bench.metrics.sources import rank_correlation, top_k_drop

    asked, values = [], torch.tensor([[0.5, -9, 2, 0.25, 1.125, 0.0625]])
    weights = torch.tensor([1.0, 2, 4, 8, 16, 32])

    def model(rows):
        asked.append(rows)
        return (rows @ weights).square()

    problem = bench.Problem(model, torch.ones(1, 6))
    ends = torch.tensor([63.0**2]), torch.zeros(1), torch.zeros(1)
    scored = bench.Evaluation(
        bench.Case("", problem), problem, values, *ends, "contributions", None
    )
    found = rank_correlation(scored, subsets=40)
    kept = torch.cat(asked)
    assert len(kept) == 40 and 0.4 < kept.mean() < 0.6
    assert found.item() == pytest.approx(stats.spearmanr(kept @ values[0], kept @ weights)[0])
    assert top_k_drop(scored, k=2).item() == 63**2 - (63 - 4 - 16) ** 2
