import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image

import bench
from bench.running import examples as keeping
from bench.storage import examples

WORST = 17


@pytest.fixture
def flawed(hostile):
    """A task that sums its features, and a method that is right on all rows but one."""
    inputs = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    inputs[WORST] = torch.tensor([4.0, -2.0, 1.0])

    @bench.task("sums", metrics=("faithfulness_correlation[subsets=20]",), seeds=1)
    def sums(seed, *, showing: bool = True):
        def show(row):
            return bench.Shown(hostile, [f"<u>{row}</u>"] * 3) if showing else 1 / 0

        problem = bench.Problem(lambda x: x.sum(1), inputs)
        yield bench.Case("rows", problem, blocks=torch.arange(40) % 5, show=show)

    bench.method("flawed")(lambda p: torch.where(p.inputs[:, :1] == 4, -p.inputs, p.inputs))
    bench.method("cubes")(lambda problem: problem.inputs.sign() * 1000)


def test_merged_runs_set_all_methods_on_the_picks_worst_row(
    visit, run_toy, flawed, hostile, tmp_path
):
    runs = [run_toy(method, "sums").folders[0] for method in ("cubes", "flawed")]
    bench.load(*runs).write(tmp_path / "merged")
    page = visit(tmp_path / "merged" / "examples.html", 380)
    worst = page.locator("article").first
    assert worst.locator("h3").inner_text() == f"Row {WORST}: worst"
    assert worst.locator(".method").all_inner_texts() == ["flawed", "cubes"]
    names = worst.get_by_role("rowheader").all_inner_texts()[1:]
    assert names == [f"{name} = <u>{WORST}</u>" for name in hostile]
    assert page.locator("script, u").count() == 0
    numbers = [text.strip() for text in worst.locator(".mark").all_inner_texts()]
    assert numbers == ["-4.00", "+1,000", "+2.00", "-1,000", "-1.00", "+1,000"]

    four, _, two, *_ = (bar.bounding_box() for bar in worst.locator(".bar").all())
    assert four["width"] == pytest.approx(2 * two["width"], abs=1)
    assert four["x"] + four["width"] <= two["x"]  # on either side of the axis
    assert "raises the output" in worst.locator(".key").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_words_are_coloured_by_sign_and_stay_text(visit, run_own, reviews):
    page = visit(run_own(*reviews, "perturbation").folders[0] / "examples.html")
    marks = page.locator("article").first.locator(".mark")
    colours = dict(
        marks.evaluate_all("all => all.map((m) => [m.textContent, m.style.backgroundColor])")
    )
    assert colours["good"] == "rgba(226, 74, 51, 0.7)"
    assert colours["bad"] == "rgba(42, 125, 225, 0.35)"
    assert colours["was"].endswith(", 0)")
    assert page.locator("i").count() == 0


@pytest.mark.filterwarnings("ignore:.* will ask the function")
def test_an_answer_stands_above_its_coloured_sources(visit, run_own):
    sources = ["It is red.", "It is <i>round</i>.", "It is old."]
    rows = [{"context": sources, "question": f"Shape {n}?", "answer": "Round."} for n in range(6)]
    model = lambda rows: [2.0 * (sources[1] in row["context"]) for row in rows]  # noqa: E731
    page = visit(run_own(model, rows, "perturbation").folders[0] / "examples.html")
    first = page.locator("article").first
    question, answer = first.locator(".quote").all_inner_texts()
    assert question.startswith("Question: Shape") and answer == "Answer: Round."
    marks = first.locator(".mark")
    assert marks.all_inner_texts() == sources
    assert marks.evaluate_all("all => all.map((mark) => mark.title)") == ["0", "+2.00", "0"]


def test_a_heat_map_is_red_where_the_model_looks(visit, run_own, photos):
    model, folder, processor = photos
    results = run_own(model, folder, "perturbation,ig[steps=2]", processor=processor, by="patch:8")
    page = visit(results.folders[0] / "examples.html")
    maps = page.locator("article").first.get_by_alt_text("Heat map").all()
    assert len(maps) == 2  # one by patch, and one by pixel
    for one in maps:
        file = base64.b64decode(one.get_attribute("src").partition(",")[2])
        pixels = np.array(Image.open(io.BytesIO(file)), dtype=float)
        redness = pixels[..., 0] - pixels[..., 2]
        assert redness[:16, :16].mean() > 80
        assert max(np.abs(redness[20:]).max(), np.abs(redness[:, 20:]).max()) < 15


def test_a_map_without_a_sign_is_not_red_and_can_be_enlarged(visit, run_own, photos):
    bench.method("sizes", returns="sensitivities")(lambda problem: problem.inputs.abs())
    model, folder, processor = photos
    page = visit(run_own(model, folder, "sizes", processor=processor).folders[0] / "examples.html")
    first = page.locator("article").first
    one = first.get_by_alt_text("Heat map by sizes")
    file = base64.b64decode(one.get_attribute("src").partition(",")[2])
    red, green, _ = np.array(Image.open(io.BytesIO(file)), dtype=float).mean((0, 1))
    assert green > red and "without a sign" in first.locator(".key").inner_text()
    widths = [one.bounding_box()["width"]]
    for _ in range(2):
        one.click()
        widths.append(one.bounding_box()["width"])
    assert widths[0] == widths[2] < 400 and widths[1] > 1200


def test_each_method_has_its_own_base_value(visit, run_own):
    for name, base in (("low", -7.0), ("high", 9.0)):
        bench.method(name)(lambda problem, base=base: bench.Attribution(problem.inputs, base))
    rows = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
    results = run_own(lambda x: x.sum(1), rows, "low,high", baseline=0)
    for article in visit(results.folders[0] / "examples.html").locator("article").all():
        headings = article.get_by_role("columnheader").all_inner_texts()
        bases = {text.split()[0]: text.rpartition("base value ")[2].strip() for text in headings}
        assert bases == {"low": "-7", "high": "9"}
        assert "on the reference" not in article.inner_text()


def test_a_series_shows_its_channels(visit, run_own):
    rows = torch.randn(8, 2, 20, generator=torch.Generator().manual_seed(0))
    results = run_own(lambda x: x[:, 1].sum(1), rows, "ig[steps=2]", baseline=0, by="axis:1")
    first = visit(results.folders[0] / "examples.html").locator("article").first
    row = int(first.locator("h3").inner_text().split()[1].strip(":"))
    quiet, read = first.locator(".tile").first.get_by_role("rowheader").all_inner_texts()[:2]
    assert quiet == "channel 0 (sum 0)"
    assert float(read.split()[-1].strip(")")) == pytest.approx(float(rows[row, 1].sum()), rel=0.01)


def test_the_store_is_bounded_and_the_page_says_that_it_sampled(run_toy, flawed, monkeypatch):
    monkeypatch.setattr(keeping, "MOST_VALUES", 30)
    results = run_toy("flawed", "sums")
    kept = examples.read(results.example_files["sums", "flawed", 0])
    assert (kept.values.shape, len(kept.about.rows)) == ((10, 3), 3)
    assert "of 10 sampled rows" in (results.folders[0] / "examples.html").read_text("utf-8")


def test_a_task_without_names_keeps_nothing(run_toy):
    assert not list(run_toy("exact").folders[0].rglob("*.npz"))


def test_a_damaged_file_or_a_broken_show_costs_only_the_examples(run_toy, flawed):
    assert run_toy("flawed", "sums[showing=false]").failed == 0
    results = run_toy("flawed", "sums")
    file = results.example_files["sums", "flawed", 0]
    file.write_bytes(file.read_bytes()[:200])
    results.write(results.folders[0])
    assert "No rows are stored for sums" in (results.folders[0] / "examples.html").read_text(
        "utf-8"
    )
