import csv
import io
import json
import re

import pytest
from markdown_it import MarkdownIt

import bench
from bench.cli import main
from bench.reports import wording


@pytest.mark.parametrize(
    ("mean", "half", "text"),
    [
        (0.714, 0.081, "0.71±0.08"),
        (-0.0001, 0.24, "0.00±0.24"),
        (3.2049, 0.04, "3.20±0.04"),
        (181.4, 12.2, "181±12"),
        (2.14e-8, 1.2e-9, "2.1e-8±1e-9"),
        (0.5, float("nan"), "0.5"),
        (0, 0, "0±0"),
    ],
)
def test_scores_are_rounded_with_their_intervals(mean, half, text):
    assert wording.with_interval(mean, half) == text


def test_the_table_fits_100_columns_whatever_it_holds(run_toy):
    results = run_toy("exact,noisy[pause=0.000000001,tag=1234567890123456789012345]", metrics="all")
    text = results.text()
    assert max(map(len, text.splitlines())) <= 100
    for column in results.boards[0].columns:
        assert wording.score(column, column.entries["exact"]) in text
    assert "ordering ↑" in text
    assert "accuracy ↓" in text


def test_all_tasks_take_at_most_110_lines_with_one_legend(tmp_path, capsys):
    asked = "run --tasks all --methods deeplift,ig --seeds 1 --jobs 0 --quiet --out"
    assert main([*asked.split(), str(tmp_path / "run")]) == 0
    text = capsys.readouterr().out
    assert len(text.splitlines()) <= 110
    assert text.count("higher is better") == 1
    parts = {part.partition(". ")[0]: part for part in text.split("\n\n")}
    assert parts["credit"].startswith("credit. Neither method runs here (needs gradients")
    for board in (board for board in bench.load(tmp_path / "run").boards if board.decider.ranked):
        *table, verdict = parts[board.task].splitlines()
        assert verdict == board.verdict.headline
        (line,) = (line for line in table if " deeplift " in line)
        wanted = ("cpu_seconds", "local_accuracy", "total_ordering", "top_k_recall")
        for column in (column for column in board.columns if column.label in wanted):
            assert wording.score(column, column.entries["deeplift"]) in line.split()


def test_a_failure_stays_in_sight_among_several_tasks(run_toy):
    text = run_toy("exact,bad", "toy[rows=[20,30]]").text()
    assert len(re.findall(r"^– +bad +failed", text, re.MULTILINE)) == 2
    assert text.count("bad: failed: ") == 2


def test_every_format_gives_the_same_figures(run_toy):
    results = run_toy("noisy")
    row = results.leaderboard().iloc[0]
    mean, half = row.local_accuracy, row.local_accuracy_ci95
    shown = wording.with_interval(mean, half)
    assert shown in results.text("table")
    assert shown in results.text("markdown")
    assert shown.replace("±", r"$\pm$") in results.text("latex")
    first = next(csv.DictReader(io.StringIO(results.text("csv"))))
    assert float(first["local_accuracy"]) == mean
    entry = json.loads(results.text("json"))[0]["methods"][0]["scores"]["local_accuracy"]
    assert (entry["mean"], entry["ci95"], entry["units"]) == (mean, half, 6)


def test_names_stay_text_in_markdown(hostile_run, hostile):
    tokens = MarkdownIt("commonmark").enable("table").parse(hostile_run.text("markdown"))
    inline = [token.children for token in tokens if token.type == "inline"]
    kinds = {child.type for children in inline for child in children}
    assert kinds == {"text", "strong_open", "strong_close"}
    assert set(hostile) <= {"".join(child.content for child in children) for children in inline}


def test_names_stay_text_in_latex(hostile_run):
    text = hostile_run.text("latex")
    assert r"\textless{}script\textgreater{}" in text
    assert r"a\textbar{}b\_\$\textbackslash{}alpha\$ \& {*}c{*} \textbackslash{}input\{x\}" in text
    assert r"\input" not in text
    assert text.isascii()


def test_no_csv_cell_is_a_formula(hostile_run):
    (folder,) = hostile_run.folders
    files = [(folder / name).read_text() for name in ("results.csv", "cells.csv")]
    for text in (hostile_run.text("csv"), *files):
        cells = {cell for row in csv.reader(io.StringIO(text)) for cell in row}
        assert "'=1+1" in cells
        assert not [cell for cell in cells if cell.startswith(("=", "@", "+"))]
