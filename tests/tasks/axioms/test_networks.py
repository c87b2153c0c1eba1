from typing import get_args

import pytest
import torch

import bench
from bench.registry.entries import METRICS
from bench.tasks.axioms import Network, axioms
from bench.tasks.axioms.networks import GATES


def score(metric, case, attributions):
    blank = torch.zeros(len(attributions))
    arguments = case, case.problem, attributions, blank, blank, blank, "contributions", None
    return METRICS[metric].function(bench.Evaluation(*arguments))


def test_the_option_lists_every_network():
    assert get_args(Network) == ("all", *GATES)
    assert [case.name for case in axioms(0, sets=1)] == [f"{name}, set 0" for name in GATES]


@pytest.mark.parametrize("network", GATES)
@pytest.mark.parametrize("seed", [0, 1])
def test_the_closed_forms_equal_enumeration(network, seed):
    (case,) = axioms(seed, network=network, sets=1)
    exact = bench.explain(case.problem.model, case.problem.inputs, "shapley-exact")
    torch.testing.assert_close(case.references["shapley"].values, exact)
    assert case.references["dummies"].values.equal(exact.abs().amax(0) < 1e-5)


def test_shapley_error_is_the_relative_squared_error():
    (case,) = axioms(0, network="min", sets=1)
    right = case.references["shapley"].values
    assert [score("shapley_error", case, right * times) for times in (1, 0, 3)] == pytest.approx(
        [0, 1, 4]
    )


def test_shapley_error_has_no_value_where_nothing_matters():
    zeros = torch.zeros(2, 3)
    case = bench.Case("a", bench.Problem(torch.sum, zeros), {"shapley": bench.Reference(zeros[0])})
    with pytest.raises(bench.Skip, match="all 0"):
        score("shapley_error", case, zeros + 1)


def test_dummy_mass_is_the_mean_share_on_dummies():
    dummies = bench.Reference(torch.tensor([False, True, True]))
    case = bench.Case("a", bench.Problem(torch.sum, torch.ones(3, 3)), {"dummies": dummies})
    attributions = torch.tensor([[2.0, -1, 1], [0, 0, 0], [0, 10, 0]])
    assert score("dummy_mass", case, attributions) == pytest.approx((0.5 + 0 + 1) / 3)


def test_a_run_tells_right_answers_from_wrong_ones(tmp_path):
    methods = "shapley-exact,perturbation"
    results = bench.run(
        "axioms[sets=2]", methods, seeds=1, jobs=0, quiet=True, out=tmp_path / "run"
    )
    scores = results.frame.groupby(["metric", "method"]).value.mean()
    assert set(results.cells.status) == {"ok"}
    assert scores["shapley_error", "shapley-exact"] < 1e-10
    assert 0.1 < scores["shapley_error", "perturbation"] < scores["shapley_error", "random"]
    assert scores["dummy_mass", "perturbation"] < 1e-5
    assert scores["dummy_mass", "random"] == pytest.approx(0.5, abs=0.05)
