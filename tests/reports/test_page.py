import base64
import os
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

import bench
from bench.reports import sweeps, tradeoff
from bench.storage import figures


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    if path is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def test_the_page_works_offline_and_names_stay_text(browser, hostile_run, hostile):
    page, events = browser.new_page(), []
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(event))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    address = (hostile_run.folders[0] / "report.html").as_uri()
    page.goto(address)

    assert page.locator("h2").all_inner_texts()[:2] == ["Verdict", "Set-up"]
    assert "ZeroDivisionError" in page.inner_text("#gaps")
    assert page.inner_text("#repeat code") == hostile_run.manifests[0].command
    table = page.locator("#task-1 table").first
    assert set(hostile) <= set(table.locator("tbody th").all_inner_texts())
    assert set(hostile) == set(page.locator("#task-1 .importances tbody th").all_inner_texts())
    assert (page.locator("script").count(), page.locator("b").count()) == (1, 0)

    sources = page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth && i.src)")
    drawn = [ElementTree.fromstring(base64.b64decode(src.partition(",")[2])) for src in sources]
    words = {text for svg in drawn for text in svg.itertext()}
    assert {hostile[0], hostile[2], "deletion", "rows", "tag"} <= words

    means = hostile_run.leaderboard().query("task == '@task<b>'").set_index("method").local_accuracy
    for sign in (1, -1):
        table.get_by_role("button", name="local_accuracy").click()
        *scored, last = table.locator("tbody th").all_inner_texts()
        assert (sign * means[scored]).is_monotonic_increasing
        assert last == "bad"

    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert events == []
    assert [url for url in requests if not url.startswith("data:")] == [address]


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
    assert "<h4>Squares</h4>" in (tmp_path / "merged" / "report.html").read_text()
