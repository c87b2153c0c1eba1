import json
import os
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import bench
from bench.cli import main

FORMAT_1 = Path(__file__).parents[1] / "data" / "run-format-1"
FORMAT_2 = FORMAT_1.with_name("run-format-2")  # with the model and the rows that it was run on
FORMAT_3 = FORMAT_1.with_name("run-format-3")
FORMAT_4 = FORMAT_1.with_name("run-format-4")  # in four rounds


def test_a_run_of_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    assert main(["report", str(folder)]) == 0
    for name in ("results.csv", "cells.csv", "facts.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(folder / name), pd.read_csv(FORMAT_1 / name))
    results = bench.load(folder)
    assert set(results.cells.status) == {"ok", "skipped", "failed"}
    cell = results.records["diabetes", "ig", 0]
    assert cell.curves["deletion"] and cell.importance


def tables_in(folder):
    """With one mark for a pick and a leader, which formats 2 and 3 did not tell apart."""
    text = (folder / "leaderboard.md").read_text("utf-8").replace("○", "•")
    return [line for line in text.splitlines() if "|" in line]


@pytest.mark.parametrize(("stored", "rows"), [(FORMAT_2, 24), (FORMAT_3, 24), (FORMAT_4, 28)])
def test_a_run_of_a_later_format_opens_whole_with_its_scores_and_scale(tmp_path, stored, rows):
    folder = shutil.copytree(stored, tmp_path / "run")
    assert main(["report", str(folder)]) == 0
    for name in ("results.csv", "cells.csv", "facts.csv"):
        assert (folder / name).read_text("utf-8") == (stored / name).read_text("utf-8")
    assert tables_in(folder) == tables_in(stored)
    assert "rent" in (folder / "examples.html").read_text("utf-8")
    report = (folder / "report.html").read_text("utf-8")
    is_old_scale = "the yardstick 1: the scale that this run was stored on" in report
    assert is_old_scale == (stored != FORMAT_4)
    assert "the reference is" in report and "dropped the columns" not in report
    floor = bench.load(folder).leaderboard().query("method == 'random'")
    assert floor["rows"].tolist() == [20, rows]


@pytest.mark.parametrize("stored", [FORMAT_3, FORMAT_4])
def test_a_run_of_format_3_or_4_gives_its_explainer(tmp_path, monkeypatch, stored):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "run"))
    explanation = bench.load(".").explainer()(pd.read_csv("rows.csv")[:3])
    assert explanation.method == "shapley-surrogate"
    assert explanation.base_value[0] == pytest.approx(18.225)


def test_an_old_run_on_objects_is_advised_to_pass_them_again(tmp_path):
    folder = shutil.copytree(FORMAT_2, tmp_path / "run")
    old = json.loads((folder / "run.json").read_bytes())
    old["command"] = "bench.run(model=model, data=data, drop='a, target=target, b')"
    (folder / "run.json").write_text(json.dumps(old))
    assert bench.load(folder).manifests[0].objects == ["model", "data"]
    assert bench.load(FORMAT_2).manifests[0].objects == []


def test_a_run_of_format_2_gives_its_explainer(tmp_path, monkeypatch):
    folder = shutil.copytree(FORMAT_2, tmp_path / "run")
    monkeypatch.chdir(folder)
    rows = pd.read_csv("rows.csv")
    explanation = bench.load(folder).explainer()(rows)
    assert explanation.method == "perturbation"
    assert explanation.base_value[0] == pytest.approx(15.58, abs=0.005)
    assert explanation.output.tolist() == runpy.run_path("model.py")["model"](rows).tolist()


def test_a_booster_of_format_2_keeps_its_probability_and_its_16_rows(tmp_path, monkeypatch):
    """reasons.csv is what the release that made the run gave for the same rows."""
    pytest.importorskip("lightgbm")
    monkeypatch.chdir(shutil.copytree(FORMAT_2.with_name("run-format-2-booster"), tmp_path / "run"))
    found = bench.load(".").explainer()(pd.read_csv("rows.csv")[:5]).to_frame()
    pd.testing.assert_frame_equal(found, pd.read_csv("reasons.csv"), atol=1e-7)


def test_the_boards_of_format_1_open_as_tiles(tmp_path):
    path = next((FORMAT_1 / "cells").glob("connect-four*_ig_*"))
    (old,) = json.loads(path.read_bytes())["figures"]
    (tmp_path / "boards.figure.json").write_text(json.dumps(old))  # as a tournament left it
    in_a_cell = bench.load(FORMAT_1).records["connect-four[games=4]", "ig", 0].figures
    assert in_a_cell == bench.load(tmp_path).figures
    assert (old["kind"], in_a_cell[0].kind) == ("boards", "tiles")
    tile, board = in_a_cell[0].records[0], old["records"][0]
    found = [tile[key] for key in ("dots", "values", "rings", "arrow")]
    assert found == [board[key] for key in ("stones", "saliency", "marked", "move")]


def test_a_run_of_format_1_keeps_the_old_scale_and_says_so():
    results = bench.load(FORMAT_1)
    board = next(board for board in results.boards if board.task == "diabetes")
    means = results.frame.query("task == 'diabetes'").pivot_table("value", "method", "metric")
    gains = (means - means.loc["random"])[["faithfulness_correlation", "deletion", "insertion"]]
    gains["deletion"] *= -1
    expected = (gains / gains.max()).mean(axis=1).dropna()
    found = {name: entry.mean for name, entry in board.decider.entries.items()}
    assert found == pytest.approx(expected.to_dict())
    assert "old scale" in " ".join(results.text().split())
    assert "for one model's rows" in board.verdict.text
    assert (board.verdict.use, board.bad_rows, results.manifests[0].chosen) == ("ig", {}, {})


def test_a_run_of_format_1_is_told_which_question_it_answers(run_toy):
    (folder,) = run_toy("exact").folders
    for path in [folder / "run.json", *folder.glob("tasks/*.json")]:
        old = json.loads(path.read_text())
        old = {k: v for k, v in old.items() if k not in ("chosen", "overall", "cases")}
        path.write_text(json.dumps(old | ({"format": 1} if "format" in old else {})))
    assert bench.load(folder).boards[0].verdict.question == "a ranking of features overall"


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format": 5}', "format 5.*upgrade"), ('{"format": 1}', "damaged"), ("[1", "damaged")],
)
def test_a_newer_or_damaged_run_is_refused(tmp_path, content, message):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(bench.UsageError, match=message):
        bench.load(tmp_path)


def test_merged_runs_equal_one_run_of_it_all(run_toy, scores):
    parts = run_toy("exact").folders + run_toy("noisy,exact").folders
    assert scores(bench.load(*parts)) == scores(run_toy("exact,noisy"))


def test_metrics_of_both_runs_are_kept(run_toy):
    parts = run_toy("exact").folders + run_toy("exact", metrics="spearman").folders
    assert {"total_ordering", "spearman"} <= set(bench.load(*parts).leaderboard())


def test_one_name_with_other_defaults_is_another_method(run_toy, toy):
    first = run_toy("exact").folders
    toy.write_text(toy.read_text().replace("tag: int = 0", "tag: int = 1"))
    merged = bench.load(*first, *run_toy("exact").folders)
    assert set(merged.cells.method) == {"exact", "exact (run 2)", "random"}
    assert merged.methods["exact (run 2)"].spec == "exact"


def test_cells_scored_on_other_models_are_never_mixed(run_toy, monkeypatch):
    monkeypatch.setenv("WEIGHT", "1")

    @bench.task("retrained", metrics="local_accuracy", seeds=1)
    def retrained(seed):
        weight = float(os.environ["WEIGHT"])
        yield bench.Case("f", bench.Problem(lambda x: weight * x.sum(1), torch.ones(4, 2)))

    (first,) = run_toy("exact,bad", "retrained").folders
    monkeypatch.setenv("WEIGHT", "1.01")
    merged = bench.load(first, *run_toy("noisy", "retrained").folders)
    assert list(merged.verdicts) == ["retrained", "retrained (run 2)"]
    cells = bench.resume(first, jobs=0, quiet=True).cells.set_index("method")
    assert "differ from those of the run's other cells" in cells.reason["bad"]
    assert cells.status["exact"] == "ok"


@pytest.mark.parametrize("change", [{"processor": "Another"}, {"threads": 8}])
def test_times_of_different_machines_are_not_compared(run_toy, change):
    (here,), (there,) = run_toy("exact").folders, run_toy("exact[tag=1]").folders
    for path in there.glob("cells/*.json"):
        cell = json.loads(path.read_text())
        path.write_text(json.dumps(cell | {"machine": cell["machine"] | change}))
    merged = bench.load(here, there)
    assert merged.boards[0].cost.label == "model_rows"
    assert bench.load(here).boards[0].cost.label == "cpu_seconds"
    assert "Times come from different machines" in merged.text()
