"""What must hold of a verdict, on real runs. test_verdict.py has the rule on made-up scores."""

import copy
import shlex

import pytest
import torch

import bench
from bench.cli import main
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one

METHODS_RUN = "deeplift,deeplift-complete,ig,gradient-x-input,perturbation,shapley-sampling"


def scorecard(x):
    """Either of the first two features knocks a row out."""
    return torch.sigmoid(x @ torch.linspace(0.1, 0.8, 8)) * (x[:, :2] < 0.3).all(1)


def test_a_score_and_an_order_are_the_same_whoever_else_runs(run_model, mlp):
    (few,) = run_model(*mlp, "perturbation,gradient-x-input").boards
    (many,) = run_model(*mlp, f"{METHODS_RUN},gradient").boards
    for name in few.rows:
        mine, theirs = few.decider.entries[name], many.decider.entries[name]
        assert (mine.mean, mine.half) == pytest.approx((theirs.mean, theirs.half), abs=1e-12)
    assert few.rows == [name for name in many.rows if name in few.rows]


@pytest.mark.parametrize("metrics", [None, "shapley_error,local_accuracy", "infidelity"])
def test_the_outputs_units_change_no_rank_and_no_verdict(run_model, mlp, metrics):
    def outcome(factor):
        model = copy.deepcopy(mlp[0])
        for parameter in model[-1].parameters():
            parameter.data *= factor
        (board,) = run_model(model, mlp[1], METHODS_RUN, metrics=metrics).boards
        ranks = [(name, board.rank(name)) for name in board.rows]
        return ranks, board.verdict.use, board.verdict.tied, board.verdict.good, board.bad_rows

    plain = outcome(1)
    assert outcome(1000) == plain == outcome(0.001)
    assert dict(plain[0])["random"] == 7


def test_the_same_command_gives_the_same_pick_and_it_can_be_run_again(run_model):
    torch.manual_seed(0)
    linear, rows = torch.nn.Linear(8, 1), torch.randn(60, 8)
    methods = "shapley-gp,ig[steps=4],perturbation,deeplift"  # all exact here
    picks = {run_model(linear, rows, methods).boards[0].verdict.use for _ in range(3)}
    assert picks == {"deeplift"}
    (board,) = run_model(linear, rows, "shapley-gp,ig[steps=4]").boards
    assert resolve_one(METHODS, board.verdict.use).given == {"steps": 4}


def test_the_exact_method_is_picked_on_the_axioms_however_cheap_the_rest(run_toy):
    (board,) = run_toy("lime,shapley-exact,shapley-gp", "axioms[sets=3,rows=4]", seeds=1).boards
    assert (board.verdict.use, board.verdict.cheaper) == ("shapley-exact", None)


def test_rows_that_two_rules_knock_out_count_against_perturbation(run_model):
    rows = torch.randn(200, 8, generator=bench.generator("scorecard"))
    (board,) = run_model(scorecard, rows, "perturbation,shapley-gp").boards
    twice = (rows[:, :2] >= 0.3).all(1)
    assert board.source.cells["perturbation"][0].zero_rows == {
        "rows": twice.nonzero()[:, 0].tolist()
    }
    assert board.bad_rows["perturbation"] == pytest.approx(int(twice.sum()) / 200, abs=0.02)
    assert board.bad_rows["shapley-gp"] == 0
    assert board.bad_rows["random"] == pytest.approx(0.5, abs=0.1)
    assert (board.verdict.use, board.verdict.cheaper) == ("shapley-gp", None)
    (alone,) = run_model(scorecard, rows, "perturbation").boards
    assert not alone.verdict.good
    assert f"It fails on {alone.bad_rows['perturbation']:.0%} of the rows" in alone.verdict.text


def test_a_row_with_nothing_to_explain_is_not_a_bad_row(run_model, mlp):
    model, rows = mlp
    rows[::2] = 0
    assert run_model(model, rows, "shapley-gp").boards[0].bad_rows["shapley-gp"] == 0


def test_the_only_entrant_on_wide_trees_does_not_score_1(run_model):
    from sklearn.ensemble import HistGradientBoostingClassifier

    rows = torch.randn(600, 300, generator=bench.generator("wide"))
    labels = rows[:, :12].sum(1) + 2 * rows[:, 0] * rows[:, 1] > 0
    trees = HistGradientBoostingClassifier(max_iter=20, learning_rate=0.5, max_bins=16)
    trees.fit(rows, labels)

    def model(x):
        return torch.from_numpy(trees.predict_proba(x.numpy())[:, 1]).float()

    (board,) = run_model(model, rows[:40], "perturbation").boards
    assert board.decider.entries["perturbation"].mean < 0.95
    assert not board.verdict.good


def test_a_verdict_names_its_question_and_its_cost_for_1000_rows(run_toy, run_model, mlp):
    (ranking,) = run_toy("exact").boards
    assert ranking.verdict.headline == "Use exact for a ranking of features overall."
    seconds = ranking.cost.entries["exact"].mean
    assert ranking.costs.amounts["exact"] == pytest.approx(seconds * 1000 / 400)
    assert f"takes {ranking.costs.of('exact')} for 1,000 rows" in ranking.verdict.text
    (rows,) = run_model(*mlp, "shapley-gp").boards
    assert rows.verdict.headline == "Use shapley-gp for each row's reasons."


def test_the_command_of_an_open_task_runs_those_in_doubt_on_more_seeds(run_toy, tmp_path):
    (first,) = run_toy("exact,noisy,peek", "toy[rows=20]").boards
    verdict = first.verdict
    assert (verdict.state, verdict.in_doubt) == ("open", ("noisy",))
    assert "in roughly" in verdict.reasons[-1]
    how = ["--jobs", "0", "--quiet", "--out", str(tmp_path / "more")]
    assert main([*shlex.split(verdict.command)[3:], *how]) == 0
    (later,) = bench.load(tmp_path / "more").boards
    assert (later.task, later.methods) == (first.task, ["exact", "noisy"])
    assert later.difference("noisy")[1] < abs(first.difference("noisy")[0])
