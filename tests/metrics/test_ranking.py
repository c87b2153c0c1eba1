import itertools

import numpy as np
import pytest
import scipy.stats
import torch

import bench
from bench.core import ties
from bench.core.evaluation import global_importance
from bench.metrics import ranking


def evaluation(attributions, reference, inputs=None, **options):
    attributions = torch.tensor(attributions, dtype=torch.float64)
    problem = bench.Problem(None, torch.ones_like(attributions) if inputs is None else inputs)
    if not isinstance(reference, bench.Reference):
        reference = bench.Reference(torch.tensor(reference))
    case = bench.Case("case", problem, {"importance": reference}, **options)
    return bench.Evaluation(case, problem, attributions, None, None, None, "contributions", None)


def orders(values):
    """Every order, largest first, that some way of breaking the ties gives."""
    every = itertools.permutations(range(len(values)))
    return [o for o in every if all(values[a] >= values[b] for a, b in itertools.pairwise(o))]


@pytest.mark.parametrize("seed", range(12))
def test_ties_score_their_expectation_under_random_tie_breaking(seed):
    found, expected = np.random.default_rng(seed).integers(1, 4, (2, 5)).tolist()
    pairs = list(itertools.product(orders(found), orders(expected)))
    given = evaluation([found], expected)
    assert ranking.total_ordering(given) == pytest.approx(
        np.mean([np.equal(a, b).mean() for a, b in pairs])
    )
    assert ranking.top_k_recall(given, k=2) == pytest.approx(
        np.mean([len({*a[:2]} & {*b[:2]}) / 2 for a, b in pairs])
    )


def test_zeros_score_chance_and_not_the_order_of_the_index():
    given = evaluation([[0.0] * 8], list(range(8, 0, -1)))
    assert ranking.total_ordering(given) == pytest.approx(1 / 8)
    assert ranking.top_k_recall(given) == pytest.approx(1 / 4)
    assert (ranking.spearman(given), ranking.cosine(given)) == (0, 0)


def test_correlations_agree_with_scipy():
    a, b = np.random.default_rng(0).integers(0, 6, (2, 30)).astype(float)
    pair = torch.tensor(a), torch.tensor(b)
    assert ties.spearman(*pair) == pytest.approx(scipy.stats.spearmanr(a, b).statistic)
    assert ties.pearson(*pair) == pytest.approx(scipy.stats.pearsonr(a, b).statistic)
    assert ties.cosine(*pair) == pytest.approx(1 - scipy.spatial.distance.cosine(a, b))


def test_each_row_counts_alike_in_the_global_importance():
    rows = torch.tensor([[-300.0, 100.0], [0.0, 2.0], [0.0, 0.0]])
    assert global_importance(rows).tolist() == pytest.approx([0.75 / 3, 1.25 / 3])


def test_the_default_k_is_a_quarter_rounded_up():
    given = evaluation([[5.0, 1, 4, 3, 2]], [5, 4, 3, 2, 1])
    assert ranking.top_k_recall(given) == 0.5
    with pytest.raises(bench.Skip, match="only 5 features"):
        ranking.top_k_recall(given, k=6)


def test_only_players_take_places_where_the_case_says_so():
    inputs = torch.tensor([[1.0, 1, 0, 0], [1, 1, 1, 0]])
    known = bench.Reference.per_row(torch.tensor([[2.0, 1, 0, 0], [3, 2, 1, 0]]))
    given = evaluation([[1.0, 2, 0, 0], [3, -2, 1, 0]], known, inputs, players_only=True)
    assert ranking.spearman(given) == pytest.approx((-1 + 1) / 2)
