import itertools
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import bench
from bench.registry import plugins
from bench.registry.entries import METHODS, TASKS

FORMAT_1 = Path(__file__).parents[1] / "data" / "run-format-1"
LONG = "a-method-with-a-very-long-name_and_no_end_in_sight_at_all"
# Whatever sticks out of the page, or has text that sticks out of itself.
CUT = """() => [...document.querySelectorAll("th, td, svg, pre, dd, li")].filter((part) =>
    part.getBoundingClientRect().right > document.documentElement.clientWidth + 1
    || part.scrollWidth > part.clientWidth + 1 && part.tagName !== "svg"
).map((part) => part.textContent)"""
BOXES = "all => all.map((part) => part.getBoundingClientRect().toJSON())"


def report(results):
    return results.folders[0] / "report.html"


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """The page of 25 methods with long names, a failure, every kind of column and a sweep."""
    folder = tmp_path_factory.mktemp("crowded")
    (folder / "plugin.py").write_text(f'''
import torch, bench

@bench.task("wide", metrics=("deletion", "insertion", "local_accuracy", "local_accuracy_max",
    "sparseness", "complexity"), extra_metrics=("faithfulness_correlation[subsets=10]",), seeds=1)
def wide(seed):
    names = ["a_feature_with_a_very_long_name_" * 2 + str(at) for at in range(8)]
    problem = bench.Problem(lambda x: x.sum(1), torch.randn(24, 8))
    yield bench.Case("rows", problem, blocks=torch.arange(24) % 6, feature_names=names)

@bench.method("{LONG}")
def blurred(problem, *, noise: int = 0):
    """The inputs, with noise."""
    return problem.inputs + (noise / 16) ** 3 * torch.randn_like(problem.inputs)

@bench.method("broken")
def broken(problem):
    return 1 / 0
''')
    methods = f"{LONG}[noise={list(range(24))}],broken".replace(" ", "")
    with pytest.MonkeyPatch.context() as patch:
        for registry in (METHODS, TASKS):
            patch.setattr(registry, "entries", dict(registry.all()))
        patch.setattr(plugins, "_loaded", {})
        patch.setattr(plugins, "_sources", {})
        plugin, out = folder / "plugin.py", folder / "run"
        return bench.run("wide", methods, plugins=plugin, out=out, jobs=0, quiet=True)


@pytest.fixture
def linear():
    """A model and rows on which the gradient's top features are the last of ig's."""
    weights = 1.2 ** torch.arange(30.0)
    rows = torch.randn(40, 30, generator=torch.Generator().manual_seed(0)) / weights**1.5
    frame = pd.DataFrame(rows.numpy(), columns=[f"x{at}" for at in range(30)])
    model = torch.nn.Linear(30, 1)
    model.weight.data = weights[None]
    return model, frame


def test_names_stay_text_and_tables_sort(visit, hostile_run, hostile):
    page = visit(report(hostile_run))
    assert "ZeroDivisionError" in page.inner_text("#gaps")
    assert page.text_content("#repeat code") == hostile_run.manifests[0].command
    table = page.locator("#task-1 table.metrics").first
    assert set(hostile) <= set(table.locator("tbody bdi").all_inner_texts())
    names = page.locator("#task-1 .importances tbody th").all_text_contents()
    assert set(hostile) == set(names)
    assert (page.locator("script").count(), page.locator("b").count()) == (1, 0)
    drawn = {text.removesuffix(" (pick)") for text in page.locator("text").all_text_contents()}
    assert {hostile[0], hostile[1], "rows", "tag"} <= drawn
    assert "Summary of 2 tasks" in page.inner_text("#summary")

    means = hostile_run.leaderboard().query("task == '@task<b>'").set_index("method").local_accuracy
    for sign in (1, -1):
        table.get_by_role("button", name=re.compile("local_ ?accuracy")).press("Enter")
        *scored, last = table.locator("tbody bdi").all_inner_texts()
        assert (sign * means[scored]).is_monotonic_increasing
        assert last == "bad"


@pytest.mark.parametrize("width", [1280, 380])
def test_the_first_screen_gives_the_pick_why_its_cost_and_code(visit, run_own, linear, width):
    results = run_own(*linear, "gradient,ig[steps=4]")
    page = visit(report(results), width, java_script_enabled=False)
    assert page.inner_text(".headline") == "Use ig[steps=4] for each row's reasons."
    assert "what the model really does" in page.inner_text(".why")
    assert f"{results.boards[0].costs.of('ig[steps=4]')} for 1,000 rows" in page.inner_text(".cost")
    box = page.locator("code.python").bounding_box()
    assert box["y"] + box["height"] < 800
    assert page.locator("button").count() == 0  # none that would do nothing
    standings = page.locator(".standings tbody tr").first.locator("td").all_inner_texts()
    assert (standings[0], standings[2], standings[3]) == ("1", "best", "0%")


@pytest.mark.parametrize("given", ["files", "objects", "baselines"])
def test_the_code_on_the_page_explains_as_the_run_did(visit, run_own, linear, tmp_path, given):
    model, data = linear
    rows, options = data, {"groups": {"Early": ["x1*"]}, "baseline": data.iloc[0].tolist()}
    if given != "objects":
        (tmp_path / "my model.py").write_text("def f(x):\n    return x[:, 0] * x[:, 1] + x[:, 2]\n")
        model, data, rows = f"{tmp_path}/my model.py:f", tmp_path / "rows.csv", rows.assign(y=1)
        rows.to_csv(data, index=False)
        options = {"drop": "y"} | ({"baseline": "mean,zero"} if given == "baselines" else {})
    results = run_own(model, data, "ig[steps=4]", **options)
    page = visit(report(results))
    names = {"bench": bench, "model": model, "data": data, "rows": rows, **options}
    exec(page.locator("code.python").first.text_content(), names)
    expected = results.explainer()(rows).values
    close = 0.05 if given == "files" else 1e-6  # there, the reference is another sample of the rows
    np.testing.assert_allclose(names["explanation"].values, expected, atol=close)
    assert page.locator("#references table").count() == (given == "baselines")
    assert page.locator("#verdict code.command").count() == (given != "objects")


@pytest.mark.parametrize(
    ("shape", "baseline"), [((4,), "zero"), ((2, 3), None), ((2, 3), "median"), ((4,), "sample:5")]
)
def test_the_code_on_the_page_has_the_runs_reference(visit, run_own, shape, baseline):
    rows = torch.randn(30, *shape, generator=bench.generator("reference"))
    model = lambda x: x.flatten(1).square().sum(1)  # noqa: E731
    results = run_own(model, rows, "ig[steps=4]", baseline=baseline)
    names = {"bench": bench, "model": model, "data": rows, "rows": rows}
    exec(visit(report(results)).text_content("code.python"), names)
    expected = results.explainer()(rows)
    np.testing.assert_allclose(names["explanation"].values, expected.values, atol=1e-5)


def test_the_command_on_the_page_runs_a_plugins_pick(visit, run_own, toy, start, tmp_path):
    (tmp_path / "my model.py").write_text("def f(x):\n    return 3 * x[:, 0] - x[:, 1]\n")
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=["a", "b", "y"])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    model, data = f"{tmp_path}/my model.py:f", tmp_path / "rows.csv"
    results = run_own(model, data, "exact", plugins=toy, drop="y", baseline="zero")
    _, *arguments = shlex.split(visit(report(results)).text_content("code.command"))
    process = start(*arguments)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 0, errors
    reasons = pd.read_csv(tmp_path / "reasons.csv")
    np.testing.assert_allclose(reasons[["a", "b"]], rows[["a", "b"]] * [3, -1], atol=1e-5)


def test_sorting_the_features_by_any_method_gives_its_own_top_five(visit, run_own, linear):
    page = visit(report(run_own(*linear, "gradient,ig[steps=4]")))
    table = page.locator(".importances")
    table.get_by_role("button", name="gradient").click()
    assert table.locator("tbody th").all_inner_texts()[:5] == ["x29", "x28", "x27", "x26", "x25"]
    assert "agreement between methods" in page.inner_text(".agreement")


def test_every_method_column_and_curve_is_explained_in_text(visit, crowded):
    page = visit(report(crowded), java_script_enabled=False)
    text = page.text_content("main")
    described = [*crowded.metrics.values(), crowded.methods[LONG], crowded.methods["random"]]
    assert all(info.summary and info.summary in text for info in described)
    for words in ("Rank: 1 +", "From best:", "Bad rows:", "sooner a curve falls", "is ringed"):
        assert words in text
    assert page.locator("[title]").count() == 0  # nothing is left to a mouse's hover


@pytest.mark.parametrize("width", [1280, 720, 380])
def test_nothing_is_cut_and_every_point_has_a_label_of_its_own(visit, crowded, width):
    page = visit(report(crowded), width)
    page.evaluate("document.querySelectorAll('details').forEach((part) => part.open = true)")
    assert page.evaluate(CUT) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    plot = page.locator(".tradeoff svg:visible")
    assert plot.locator(".label").count() == 24
    assert plot.locator(".ring").count() == 1
    assert plot.locator(".picked").text_content().endswith("(leads)")
    for chart in (plot, *page.locator(".panel svg").all()[:3]):
        whole, boxes = (
            chart.evaluate_all(BOXES)[0],
            chart.locator("text:not(:empty)").evaluate_all(BOXES),
        )
        for box in boxes:
            assert whole["left"] - 1 <= box["left"] < box["right"] <= whole["right"] + 1
            assert whole["top"] - 1 <= box["top"] < box["bottom"] <= whole["bottom"] + 1
        for one, other in itertools.combinations(boxes, 2):
            across = min(one["right"], other["right"]) - max(one["left"], other["left"])
            down = min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])
            assert min(across, down) < 2


def test_the_keyboards_focus_is_always_in_sight(visit, crowded):
    page, seen = visit(report(crowded), 380), set()
    for _ in range(page.locator("a:visible, button:visible, summary").count()):
        page.keyboard.press("Tab")
        text, in_sight = page.evaluate("""() => {
            const part = document.activeElement, box = part.getClientRects()[0];
            const top = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
            const ringed = getComputedStyle(part).outlineStyle !== "none";
            return [part.textContent, ringed && part.contains(top)];
        }""")
        assert in_sight, text
        seen.add(text)
    assert {"rank", "model_rows\u00a0↓"} <= seen


def contrast(one, other):
    def luminance(colour):
        parts = np.array(re.findall(r"\d+", colour)[:3], dtype=float) / 255
        return ((parts + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05

    darker, lighter = sorted([luminance(one), luminance(other)])
    return lighter / darker


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_lines_match_their_legend_and_stand_out(visit, crowded, scheme):
    page = visit(report(crowded), color_scheme=scheme)
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (contrast(background, "0 0 0") > 10) == (scheme == "light")
    curves = page.locator("figure", has_text="as features go or come")
    strokes = """all => Object.fromEntries(all.map((part) => [
        part.dataset.series ?? part.textContent.trim(),
        getComputedStyle(part.querySelector(".line")).stroke]))"""
    legend = curves.locator(".legend li").evaluate_all(strokes)
    assert curves.locator("[data-series]").evaluate_all(strokes) == legend
    colours = "all => all.map((part) => getComputedStyle(part).color)"
    inks = page.locator("text, td, a, figcaption").evaluate_all(colours)
    assert min(contrast(ink, background) for ink in {*inks, *legend.values()}) >= 3


def test_a4_holds_every_column_at_full_size_and_in_light_colours(visit, crowded, tmp_path):
    page = visit(report(crowded), 688, color_scheme="dark")  # 210 mm, less the margins
    page.emulate_media(media="print")
    assert page.evaluate(CUT) == []
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not on PATH")
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    printed = subprocess.check_output(
        ["pdftotext", "-raw", tmp_path / "report.pdf", "-"], encoding="utf-8"
    )
    cells = page.locator(".standings td, .metrics td").all_text_contents()  # also the folded ones
    printed = "".join(printed.split())
    assert len(cells) > 26 * 14
    assert [cell for cell in cells if cell not in printed] == []


def test_a_run_without_a_verdict_says_why_and_offers_no_code(visit, run_own, linear, toy):
    page = visit(report(run_own(*linear, "bad", plugins=toy)))
    assert page.inner_text(".card.open .headline").startswith("No verdict")
    assert page.locator("code.python").count() == 0
    assert "bad failed" in page.inner_text(".standings")


def test_a_run_of_format_1_has_both_pages(visit, tmp_path):
    bench.load(FORMAT_1).write(tmp_path)
    page = visit(tmp_path / "report.html", 380)
    assert page.locator(".standings").count() == 2
    assert page.locator(".tiles svg").count() > 2
    assert "seconds for one model's rows" in page.inner_text("#task-1 .standings")
    assert page.evaluate(CUT) == []
    assert "No rows are stored for diabetes" in visit(tmp_path / "examples.html").inner_text("main")


def test_the_pages_are_written_without_matplotlib_which_is_slow_to_load(start, tmp_path):
    write = f"bench.load({str(FORMAT_1)!r}).write(pathlib.Path())"
    process = start(
        "-c", f"import bench, pathlib, sys; {write}; print('matplotlib' in sys.modules)"
    )
    assert process.communicate(timeout=120)[0] == "False\n"
    assert "<svg" in (tmp_path / "report.html").read_text("utf-8")


def colour(page, selector):
    return page.locator(selector).first.evaluate("part => getComputedStyle(part).backgroundColor")


def test_an_open_verdict_is_never_green_and_gives_its_command(visit, run_own, linear):
    @bench.method("rough")
    def rough(problem, *, stream: int = 0):
        values = problem.inputs * linear[0].weight.detach()
        return values * (1 + torch.randn(stream + 1, *values.shape)[-1] / 2)

    firm = visit(report(run_own(*linear, "ig[steps=4]", baseline="zero")))
    results = run_own(*linear, "rough[stream=[1,2]]", baseline="zero")
    page, verdict = visit(report(results)), results.boards[0].verdict
    assert page.inner_text(".headline").startswith("Not settled")
    assert page.text_content(".settle") == verdict.command != ""
    for part in (".card", ".standings .pick"):
        assert colour(page, part) == colour(page, ".card") != colour(firm, part)


@pytest.mark.parametrize(
    ("methods", "card", "headline"),
    [
        ("exact", "decided", "exact wins on 2 of the 2 tasks."),
        ("exact,noisy", "open", "exact leads on 2 of the 2 tasks, but is not shown to win any."),
    ],
)
def test_several_tasks_open_on_the_winner(visit, run_toy, methods, card, headline):
    page = visit(report(run_toy(methods, "toy[rows=[20,30]]")))
    assert page.inner_text(f"#verdict > .card.{card}") == headline


def test_headings_show_how_they_sort_and_keep_their_words_whole(visit, crowded):
    page = visit(report(crowded), 380)
    button = page.locator(".standings").get_by_role("button", name="faithfulness")
    mark = "part => getComputedStyle(part, '::after').content"
    for word in ("sort", "falling", "rising"):
        assert word in button.evaluate(mark)
        button.click()
    lines = page.locator("thead th").evaluate_all("""all => all.flatMap((heading) => {
        const texts = document.createTreeWalker(heading, NodeFilter.SHOW_TEXT), counts = [];
        while (texts.nextNode()) for (const word of texts.currentNode.data.matchAll(/[a-z]+/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            counts.push(range.getClientRects().length);
        }
        return counts;
    })""")
    assert max(lines) == 1


@pytest.mark.parametrize(("width", "media"), [(380, "screen"), (1280, "print")])
def test_each_plot_of_a_sweep_has_its_legend_with_the_default_value(visit, run_toy, width, media):
    page = visit(report(run_toy("noisy[tag=[0,1]]", "toy[rows=[20,30]]")), width)
    page.emulate_media(media=media)
    panels = page.locator("#sweeps figure").first.locator(".panel")
    assert panels.locator(".legend:visible").count() == panels.count() > 1
    assert {"noisy (tag=0)", "noisy[tag=1]"} <= set(
        map(str.strip, panels.locator("li").all_inner_texts())
    )
    bars = panels.first.locator(".whisker").evaluate_all(BOXES)
    assert len({round(bar["x"]) for bar in bars}) == len(bars) > 3


def test_patches_are_not_averaged_over_photos(visit, run_own, photos):
    model, folder, processor = photos
    page = visit(report(run_own(model, folder, "perturbation", processor=processor, by="patch:16")))
    assert (page.locator(".standings").count(), page.locator(".importances").count()) == (1, 0)
