import pytest
import torch

import bench
from bench.registry.entries import TASKS
from bench.tasks.credit.applicants import applicants


def case(seed=0, **options):
    (only,) = TASKS["credit"].function(seed, **options)
    return only


@pytest.fixture(scope="module")
def credit():
    return case(rows=400)


def test_the_table_has_categories_gaps_correlations_and_a_knock_out():
    table, defaults = applicants(5000, 0)
    assert len(table.select_dtypes("category").columns) == 6
    assert list(table.columns[table.isna().any()]) == ["savings", "employment", "bureau_score"]
    assert table.amount.corr(table.instalment) > 0.6
    arrears = table.record == "arrears"
    assert 0.02 < arrears.mean() < 0.06
    assert defaults[arrears].mean() > 0.95 > 0.4 > defaults[~arrears].mean()


def test_the_model_has_learnt_and_is_explained_by_its_own_log_odds(credit):
    assert credit.facts["AUC"] > 0.83
    problem, rows = credit.scored_problem, applicants(5000, 0)[0][:400]
    expected = torch.from_numpy(problem.original.decision_function(rows))
    torch.testing.assert_close(problem.outputs(problem.inputs), expected)
    assert list(credit.feature_names) == list(rows.columns)
    assert problem.averaged
    assert len(problem.codes) == 6


def test_arrears_are_the_top_reason_of_those_who_have_them(credit):
    table = applicants(5000, 0)[0]
    rows = table[:400].query("record == 'arrears'")
    model = credit.problem.original
    values = bench.explain(model, rows, background=table[1000:1020], output="margin")
    assert len(rows) > 10
    assert set(table.columns[values.numpy().argmax(1)]) == {"record"}


def test_only_the_split_changes_the_case(credit):
    def outputs(one):
        return one.problem.outputs(torch.cat([one.problem.inputs[:20], one.problem.background]))

    assert torch.equal(outputs(case(seed=1, rows=20)), outputs(credit))
    assert not torch.equal(outputs(case(split=1, rows=20)), outputs(credit))


def test_single_removals_fall_well_short_of_shapley_values(tmp_path):
    results = bench.run(
        "credit[rows=40]", "treeshap,perturbation", jobs=0, quiet=True, out=tmp_path / "run"
    )
    scores = results.leaderboard().set_index("method").faithfulness
    assert scores["treeshap"] - scores["perturbation"] > 0.05
