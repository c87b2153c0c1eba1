from dataclasses import replace

import pytest
import torch
from torch import nn

import bench
from bench.core.case import ShapleyPlan
from bench.shapley import enumeration
from bench.shapley.reference import reference
from bench.storage import cache


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path))


def rows(count, features):
    return torch.randn(count, features, generator=torch.Generator().manual_seed(0))


def bent(x):
    return (x @ torch.linspace(-1, 1.5, x.shape[1]) - 0.5).relu()


def entries():
    return cache.usage()["shapley"][0]


def test_it_is_exact_for_each_rows_target_on_the_noiseless_model():
    weights, inputs, targets = rows(5, 3), rows(30, 5), torch.arange(30) % 3
    problem = bench.Problem(lambda x: torch.rand(len(x), 3), inputs, inputs.flip(0))
    known = reference(bench.Case("a", problem, targets=targets, noiseless=lambda x: x @ weights))
    expected = (inputs - inputs.flip(0)) * weights.T[targets]
    assert len(known.rows) == 8
    torch.testing.assert_close(known.values, expected[known.rows])
    assert (known.note, known.yardstick, known.procedure) == ("", None, enumeration.ENUMERATION)


@pytest.mark.parametrize(("plan", "each"), [(2, 1), (10, 2), (1000, 6), (torch.tensor([7]), 1)])
def test_every_block_is_covered(plan, each):
    blocks = torch.arange(30) // 6
    case = bench.Case("a", bench.Problem(bent, rows(30, 4)), blocks=blocks)
    known = reference(replace(case, shapley=ShapleyPlan(plan)))
    assert blocks[known.rows].bincount().tolist() == [each] * 5
    assert isinstance(plan, int) or 7 in known.rows


def test_rows_that_equal_the_baseline_are_the_last_choice():
    inputs = rows(50, 4) * (torch.arange(50) % 7 == 0)[:, None]
    assert reference(bench.Case("a", bench.Problem(bent, inputs))).rows.tolist() == [
        *range(0, 50, 7)
    ]


def test_an_estimate_is_labelled_and_its_yardstick_is_its_real_error():
    inputs = rows(60, 14)
    inputs[0, 10:] = 0
    problem = bench.Problem(bent, inputs)
    known = reference(bench.Case("a", problem, shapley=ShapleyPlan(60, 1024)))
    exact = enumeration.exact(problem)
    assert "estimated from 1,024 model rows" in known.note
    assert known.values[0].equal(exact[0])
    shown, real = ((other - known.values).square().sum() for other in (known.yardstick, exact))
    assert 0.5 < shown / real < 2


def test_a_hit_costs_only_the_probes():
    seen = []
    problem = bench.Problem(lambda x: seen.append(len(x)) or bent(x), rows(20, 12))
    first = reference(bench.Case("a", problem))
    seen.clear()
    assert reference(bench.Case("renamed", problem)).values.equal(first.values)
    assert sum(seen) == 256


def test_any_change_of_content_makes_a_new_entry():
    inputs, layer, other = rows(8, 5), nn.Linear(5, 2), nn.Linear(5, 2)
    other.load_state_dict(layer.state_dict())
    other.weight.data[1, 0] += 1  # no output of target 0 shows it
    targets = torch.zeros(8, dtype=torch.long)
    plain = bench.Case("a", bench.Problem(bent, inputs))
    cases = [
        plain,
        replace(plain, shapley=ShapleyPlan(budget=24)),
        replace(plain, shapley=ShapleyPlan(rows=4)),
        bench.Case("a", bench.Problem(lambda x: bent(x) * 1.001, inputs)),
        bench.Case("a", bench.Problem(bent, inputs + 1e-3)),
        bench.Case("a", bench.Problem(bent, inputs, 0.1)),
        bench.Case("a", bench.Problem(layer, inputs), targets=targets),
        bench.Case("a", bench.Problem(layer, inputs), targets=targets + 1),
        bench.Case("a", bench.Problem(other, inputs), targets=targets),
    ]
    for count, case in enumerate(cases, 1):
        reference(case)
        assert entries() == count


def test_it_draws_nothing_from_the_problems_generator():
    case = bench.Case("a", bench.Problem(bent, rows(9, 12)), shapley=ShapleyPlan(budget=128))
    before = case.problem.generator.get_state()
    first = reference(case)
    cache.clear()
    assert reference(case).values.equal(first.values)
    assert case.problem.generator.get_state().equal(before)


@pytest.mark.parametrize("budget", [2**11, 2**13])
def test_on_a_background_it_keeps_its_budget_and_shows_its_real_error(budget):
    seen, table = [], rows(36, 11)
    problem = bench.Problem(
        lambda x: seen.append(len(x)) or bent(x), table[:20], background=table[20:], averaged=True
    )
    known = reference(bench.Case("a", problem, shapley=ShapleyPlan(20, budget)))
    assert sum(seen) <= 20 * (budget + 8 * 16)
    exact = enumeration.exact(problem)
    shown, real = ((other - known.values).square().sum() for other in (known.yardstick, exact))
    assert 0.5 < shown / real < 2


def test_the_reference_and_the_groups_are_part_of_the_content():
    inputs, table = rows(4, 4), rows(9, 4)
    for count, options in enumerate(
        [
            {"background": table[4:], "averaged": True},
            {"background": table[4:8], "averaged": True},
            {"groups": [0, 0, 1, 2]},
            {"groups": [0, 1, 1, 2]},
        ],
        1,
    ):
        reference(bench.Case("a", bench.Problem(bent, inputs, **options)))
        assert entries() == count


def test_a_tree_models_reference_is_exact_on_every_row_and_names_treeshap(tmp_path):
    from sklearn.ensemble import RandomForestRegressor

    table = rows(40, 5)
    forest = RandomForestRegressor(5, random_state=0).fit(table, bent(table))
    methods = "treeshap,shapley-exact"
    options = {"metrics": "shapley_error", "jobs": 0, "quiet": True, "out": tmp_path / "run"}
    options["baseline"] = "sample:16"  # the same rows for both methods
    results = bench.run(model=forest, data=table.numpy(), methods=methods, **options)
    errors = results.frame[results.frame.metric == "shapley_error"]
    assert errors[errors.method == "shapley-exact"].value.max() < 1e-10
    lines = {line.split()[1]: line for line in results.text().splitlines() if "±" in line}
    assert "*" in lines["treeshap"] and "*" not in lines["shapley-exact"]


@pytest.mark.parametrize(("budget", "estimated"), [(2**13, False), (2**10, True)])
def test_it_is_against_the_population(budget, estimated):
    table = rows(230, 5)
    given = {"background": table[30:46], "averaged": True, "population": table[30:]}
    problem = bench.Problem(bent, table[:30], **given)
    known = reference(bench.Case("a", problem, shapley=ShapleyPlan(30, budget)))
    exact = enumeration.exact(replace(problem, background=table[30:]))
    real = (known.values - exact).square().sum()
    assert real < (enumeration.exact(problem) - exact).square().sum() / 20
    if estimated:
        assert 0.5 < (known.yardstick - known.values).square().sum() / real < 2
    else:
        assert known.values.equal(exact)
