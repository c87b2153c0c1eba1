import json
import random
import time

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import bench
from bench.core.seeding import seeded
from bench.registry import plugins


def means(results, metric):
    return results.leaderboard().set_index("method")[metric]


def test_a_run_scores_against_the_known_answer_and_adds_the_controls(run_toy):
    results = run_toy("exact,peek")
    board = results.leaderboard().set_index("method")
    assert list(board.index) == ["exact", "random", "peek", "yardstick"]
    assert board.total_ordering["exact"] == 1
    assert board.local_accuracy["exact"] < 1e-4 < board.local_accuracy["random"]
    assert board.model_rows[["exact", "random"]].tolist() == [400, 401]
    assert board["rank"].tolist() == [1, 2, pd.NA, pd.NA]
    assert board.notes["peek"] == "circular on total_ordering"
    assert results.boards[0].units == 6
    assert results.verdicts["toy"].startswith("Use exact")


def test_the_folder_holds_the_tidy_table_and_its_provenance(run_toy):
    results = run_toy("exact[tag=3]", "toy[rows=50]")
    (folder,) = results.folders
    frame = pd.read_csv(folder / "results.csv")
    assert list(frame)[:6] == ["task", "method", "seed", "unit", "metric", "value"]
    assert frame.value.tolist() == pytest.approx(results.frame.value.tolist())
    assert set(pd.read_csv(folder / "cells.csv").status) == {"ok"}
    manifest = json.loads((folder / "run.json").read_text())
    assert manifest["tasks"]["toy[rows=50]"]["options"] == {"features": 6, "rows": 50}
    assert manifest["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert "--tasks 'toy[rows=50]' --methods 'exact[tag=3]'" in manifest["command"]


def test_scores_do_not_depend_on_what_else_runs_or_on_the_order(run_toy, scores):
    def of_noisy(methods):
        return [row for row in scores(run_toy(methods)) if row[1] == "noisy"]

    alone = of_noisy("noisy")
    assert alone == of_noisy("vandal,bad,random,noisy") == of_noisy("noisy,exact")
    assert len({row[-1] for row in alone if row[4] == "local_accuracy"}) == 6


def test_options_of_one_method_share_its_random_draws(run_toy):
    violations = means(run_toy("noisy[tag=[1,2]]"), "local_accuracy")
    assert violations["noisy[tag=1]"] == violations["noisy[tag=2]"]


def test_a_run_leaves_the_callers_state_alone(run_toy):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    expected = draws()
    seed()
    run_toy("noisy,vandal")
    assert draws() == expected
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("raise", "ZeroDivisionError: division by zero"),
        ("nan", "returned attributions with 2,400 NaN or infinite values"),
        ("shape", "returned shape (400,) for inputs of shape (400, 6)"),
        ("none", "returned NoneType in place of attributions"),
        ("quit", "SystemExit: 4"),
    ],
)
def test_a_bad_method_fails_its_own_cells_with_the_reason(run_toy, how, reason):
    results = run_toy(f"bad[how={how}],exact")
    failed = results.cells[results.cells.status != "ok"]
    assert (results.failed, set(failed.reason)) == (2, {reason})
    assert means(results, "total_ordering")["exact"] == 1
    assert f"failed: {reason}" in results.text()


def test_declarations_decide_what_is_skipped(run_toy):
    @bench.task("opaque", metrics=("local_accuracy", "total_ordering"))
    def opaque(seed):
        yield bench.Skip("the second model is not trained")
        yield bench.Case("f", bench.Problem(lambda x: x.detach().sum(1), torch.randn(5, 3)))

    bench.method("slope", returns="sensitivities")(lambda problem: problem.inputs)
    results = run_toy("exact,slope", "opaque")
    notes = means(results, "notes")
    assert results.failed == 0
    assert notes["exact"].startswith("skipped: needs gradients")
    assert "no local_accuracy: applies only to methods that return contributions" in notes["slope"]
    assert "no total_ordering: this task has no 'importance' reference" in notes["random"]
    assert "Left out: the second model is not trained" in results.text()


def test_a_unit_that_lacks_a_case_has_no_score(run_toy):
    @bench.task("pairs", metrics="local_accuracy", seeds=1)
    def pairs(seed, *, units: str = "aabb"):
        for width, unit in enumerate(units, 1):
            problem = bench.Problem(lambda x: x.sum(1), torch.randn(5, width))
            yield bench.Case(f"width {width}", problem, unit=unit)

    @bench.method("narrow")
    def narrow(problem):
        if problem.features > 3:
            raise bench.Skip("too wide")
        return problem.inputs

    results = run_toy("narrow", "pairs[units=[aabb,aaaa]]")
    assert set(results.frame.query("method == 'narrow'").unit) == {"a"}
    assert "narrow: skipped on width 4: too wide" in results.text()
    assert results.cells.query("method == 'narrow'").status.tolist() == ["ok", "skipped"]


def test_a_broken_metric_is_reported_and_the_others_are_kept(run_toy):
    bench.metric("void", better="higher")(lambda evaluation: float("nan"))
    results = run_toy("exact", seeds=1)
    assert set(results.cells.reason) == {"metric void: gave nan on model 2"}
    assert means(results, "total_ordering")["exact"] == 1
    assert results.frame.value.notna().all()


def test_a_broken_task_fails_its_own_cells(run_toy):
    bench.task("broken", seeds=1)(lambda seed: {}["key"])
    cells = run_toy("exact", "broken,toy").cells.groupby("task")
    assert set(cells.get_group("broken").reason) == {"preparing the task: KeyError: 'key'"}
    assert set(cells.get_group("toy").status) == {"ok"}


def test_targets_and_blocks_reach_methods_and_metrics_row_by_row(run_toy):
    model = torch.nn.Linear(3, 2, bias=False)
    inputs, targets = torch.randn(6, 3), torch.tensor([1, 0, 0, 1, 1, 0])
    blocks = torch.tensor([0, 1, 2, 0, 1, 2])

    @bench.task("classes", metrics="local_accuracy", shared_units=True)
    def classes(seed):
        problem = bench.Problem(model, inputs)
        yield bench.Case("rows", problem, targets=targets, blocks=blocks, feature_names="a=c")

    bench.metric("total", better="higher", per_row=True)(lambda e: e.attributions.sum(1))
    results = run_toy("exact", "classes", save_attributions=True)
    expected = inputs * model.weight.detach()[targets]
    totals = results.frame.query("method == 'exact' and metric == 'total' and seed == 0").value
    assert totals.tolist() == pytest.approx(expected.sum(1).view(2, 3).mean(0).tolist(), abs=1e-6)
    assert results.boards[0].units == 3  # three seeds of the same rows are not nine units
    (saved,) = (results.folders[0] / "attributions").glob("classes_exact_0_*.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(saved)["rows/attributions"], expected)
    table = pd.read_csv(saved.with_suffix(".csv"))
    assert list(table) == ["case", "row", "target", "a", "'=", "c"]
    assert table.target.tolist() == targets.tolist()
    np.testing.assert_allclose(table.iloc[:, 3:], expected, rtol=1e-6)


def test_cost_is_the_methods_own_work(run_toy):
    calls = []

    @bench.method("costly")
    def costly(problem):
        if not calls:
            deadline = time.process_time() + 1  # stands for an import
            while time.process_time() < deadline:
                pass
        calls.append(torch.get_num_threads())
        held = torch.ones(25_000_000)
        for _ in range(3):
            problem.model(problem.inputs)
        return problem.inputs * held[0]

    costs = run_toy("costly", seeds=1, threads=2).leaderboard().set_index("method")
    assert set(calls) == {2}
    assert costs.model_rows["costly"] == 1200
    assert 0 < costs.cpu_seconds["costly"] < 1 / 3
    assert costs.peak_memory_mb["costly"] == pytest.approx(100, abs=10)
    assert costs.peak_memory_mb["random"] < 5


def test_noise_of_another_scale_does_not_make_a_rough_method_tie(run_toy):
    @bench.task("small", seeds=8)
    def small(seed):
        yield bench.Case("f", bench.Problem(lambda x: x.sum(1) / 1000, torch.randn(50, 4)))

    bench.method("rough")(lambda problem: problem.inputs / 2000)
    for metric in ("infidelity", "shapley_error"):
        assert run_toy("exact,rough", "small", metrics=metric).boards[0].verdict.tied == ("exact",)
    assert run_toy("exact", "small", metrics="local_accuracy").boards[0].verdict.use is None


def test_a_padded_transformer_is_one_function_with_and_without_gradients():
    class Padded(torch.nn.Module):
        def __init__(self):
            super().__init__()
            layer = torch.nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
            self.encoder = torch.nn.TransformerEncoder(layer, 1)

        def forward(self, x):
            padding = (torch.arange(3) == 2).expand(len(x), 3)
            return self.encoder(x, src_key_padding_mask=padding)[:, :, 0].sum(1)

    with seeded(0):
        model, inputs, baseline = Padded(), torch.randn(5, 3, 4), torch.randn(1, 3, 4)
    for method in ("deeplift-complete", "shapley-exact"):
        total = bench.explain(model, inputs, method, baseline).sum((1, 2))
        torch.testing.assert_close(total, model(inputs) - model(baseline), atol=1e-4, rtol=0)


def test_a_model_that_draws_noise_scores_alike_in_every_run(run_toy, scores):
    @bench.task("dice", metrics="local_accuracy", seeds=1)
    def dice(seed):
        problem = bench.Problem(lambda x: x.sum(1) + torch.randn(len(x)), torch.ones(9, 2))
        yield bench.Case("f", problem)

    first = scores(run_toy("exact", "dice"))
    torch.rand(1)  # as any other process would be in another state
    assert scores(run_toy("exact", "dice")) == first


def test_runs_never_share_a_folder(run_toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (run_toy("exact", out=None, seeds=1).folders[0] for _ in range(2))
    assert first != second
    assert first.parent.name == "runs"


def test_a_function_around_a_training_module_is_explained_in_eval_mode(toy):
    plugins.load([toy])
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(3, eps=1e-12), torch.nn.Dropout(0.5))
    inputs = torch.randn(8, 3)
    torch.testing.assert_close(bench.explain(lambda x: net(x).sum(1), inputs, "exact"), inputs)
    assert all(module.training for module in net.modules())
    assert net[0].num_batches_tracked == 0
