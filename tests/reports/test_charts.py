import re

import pytest

import bench
from bench.reports import charts, series, sweeps, tradeoff
from bench.reports.scales import Scale
from bench.storage import figures


def test_the_pareto_front_keeps_what_nothing_cheaper_matches():
    found = {"a": (1, 0.2), "b": (2, 0.9), "c": (3, 0.9), "d": (4, 1.0), "e": (1, 0.1)}
    assert tradeoff.front(found, 1) == ["a", "b", "d"]
    assert tradeoff.front(found, -1) == ["e"]


def test_each_swept_option_is_plotted_with_the_leaderboards_figures(run_toy):
    results = run_toy("noisy[tag=[1,2]]", "toy[rows=[20,30,40]]")
    by_rows, by_tag = sweeps.figures(results.boards)
    assert (by_rows.title, by_tag.title) == ("toy by rows", "noisy by tag")
    board = results.leaderboard().query("method == 'noisy[tag=2]'")
    line = [
        (record["x"], record["y"], record["high"])
        for record in by_rows.records
        if (record["panel"], record["series"]) == ("local_accuracy ↓", "noisy[tag=2]")
    ]
    highs = board.local_accuracy + board.local_accuracy_ci95
    assert line == list(zip([20, 30, 40], board.local_accuracy, highs, strict=True))


@pytest.mark.parametrize("kind", ["lines", "bars"])
def test_a_commands_figure_is_saved_and_joins_a_report(run_toy, tmp_path, kind):
    records = [{"series": "s", "x": x, "y": x**2, "low": 0, "high": 9} for x in range(3)]
    picture = figures.write(bench.Figure("f", "Squares", kind, records), tmp_path / "own")
    assert picture.read_bytes().startswith(b"\x89PNG")
    bench.load(*run_toy("exact").folders, tmp_path / "own").write(tmp_path / "merged")
    assert "<h3>Squares</h3>" in (tmp_path / "merged" / "report.html").read_text()


def test_a_heat_map_is_saved_and_joins_a_report_as_a_table(tmp_path):
    records = [{"row": "a", "column": "b", "value": value} for value in (0.2, 0.3, None)]
    records.append({"row": "b", "column": "a", "value": 0.75})
    figures.write(bench.Figure("f", "Wins", "heatmap", records), tmp_path)
    bench.load(tmp_path).write(tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert re.findall(r">([^<]+)</td>", page) == ["0.25", "–", "–", "0.75"]


def test_a_sweeps_lines_and_tasks_name_the_default_value_too(run_toy):
    results = run_toy("exact", "toy[rows=[20,400],features=[3,6]]", seeds=1)
    by_rows = next(f for f in sweeps.figures(results.boards) if f.title == "toy by rows")
    assert set(series.by(by_rows.records, "series")) == {"exact features=3", "exact features=6"}
    assert sweeps.titles(results.tasks)["toy"] == "toy (features=6, rows=400)"


def chart_of(lines, **interval):
    records = [
        {"series": name, "x": x, "y": y, **interval}
        for name, heights in lines.items()
        for x, y in zip((5, 20, 80), heights, strict=True)
    ]
    figure = bench.Figure("f", "f", "lines", records)
    return charts.panels(figure, series.styles(lines), ["random"])[0]


def test_the_control_does_not_flatten_the_other_lines():
    chart = chart_of({"ig": (0.1, 0.2, 0.4), "random": (30, 40, 50)})
    (ig,) = chart.drawn
    assert ig.line[0][1] - ig.line[-1][1] > 0.8 * (chart.frame.bottom - chart.frame.top)
    assert chart.note == "random is off the scale, at 30 to 50."
    assert [label for _, label in chart.frame.x_ticks] == ["5", "20", "80"]
    assert len(chart_of({"ig": (0.1, 0.2, 0.4), "random": (0.5, 0.5, 0.5)}).drawn) == 2


def test_wide_intervals_do_not_flatten_a_line_either():
    chart = chart_of({"ig": (0.1, 0.2, 0.4)}, low=-50, high=50)
    (ig,) = chart.drawn
    assert ig.line[0][1] - ig.line[-1][1] > 0.35 * (chart.frame.bottom - chart.frame.top)


def test_lines_that_coincide_differ_in_their_dashes_and_marks():
    one, other = chart_of({"a": (1, 2, 3), "b": (1, 2, 3)}).drawn
    assert one.style.dashes != other.style.dashes
    assert not set(one.marks) & set(other.marks)


@pytest.mark.parametrize(
    "values", [[0.0], [1.0, 1.0 + 1e-12], [-3, 7e8], [1e-30, 0.1], [0.011, 0.097], [2e-9, 3e-9]]
)
def test_an_axis_holds_its_values_and_has_a_few_ticks(values):
    scale = Scale.around(values, spread=8)
    assert all(0 < scale.share(value) < 1 for value in values)
    assert 2 <= len(scale.ticks()) <= 7
