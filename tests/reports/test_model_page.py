"""The page about a model names what is planted in the model, and nothing that is not."""

import itertools
import re
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

from bench.cli import main
from bench.explaining import summary
from bench.reports import segments
from bench.reports.cells import Column
from bench.reports.features import Features

PLANTED = """
def model(rows):
    return 2 * rows.age + 3 * rows.debt * rows.rate + (rows.town == "south") * rows.pay * 2
"""
# Whatever sticks out of the page, or has text that sticks out of itself.
CUT = """() => [...document.querySelectorAll("td, th, li, .mark > span, [role=row] span")].filter(
    (part) => part.getBoundingClientRect().right > document.documentElement.clientWidth + 1
    || part.getBoundingClientRect().left < 0).map((part) => part.textContent)"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def people():
    draw = np.random.default_rng(0)
    frame = pd.DataFrame(draw.normal(size=(900, 5)), columns=["age", "debt", "rate", "pay", "shoe"])
    return frame.assign(town=draw.choice(["north", "south", "west"], 900))


def page(visit, model, frame, *words, width=1280, **options):
    frame.to_csv("rows.csv", index=False)
    words = ["--data", "rows.csv", "--out", "model.html", "--jobs", "1", "--quiet", *words]
    assert main(["explain", "--model", model, *words]) == 0
    return visit(Path("model.html").resolve(), width, **options)


def saved(model):
    joblib.dump(model, "model.joblib")
    return "model.joblib"


def named(shown, selector):
    return shown.locator(f"{selector} b").all_inner_texts()


def test_columns_without_names_are_not_taken_for_groups(visit, people):
    rows = people[["age", "debt"]].to_numpy()[:60]
    np.save("rows.npy", rows)
    model = saved(LinearRegression().fit(rows, rows.sum(1)))
    assert main(f"explain --model {model} --data rows.npy --out model.html --quiet".split()) == 0
    assert "No columns are strongly" in visit(Path("model.html").resolve()).inner_text("#related")


def test_a_black_box(visit, people):
    Path("model.py").write_text(PLANTED)
    shown = page(visit, "model.py:model", people, "--segment", "town", "--rows", "300")
    assert set(named(shown, "#opening .pair")) == {"debt", "rate"}
    assert named(shown, "#opening .unused") == ["shoe"]
    assert "Where town is south, pay matters more" in shown.inner_text("#opening .segment")
    assert named(shown, "#segments li") == ["pay"]
    assert [
        set(one.locator("b").all_inner_texts()) for one in shown.locator("#pairs h3").all()
    ] == [
        {"debt", "rate"},
        {"pay", "town"},
    ]
    # Both low or both high raise the output, by 3 × 1.09 × 1.09 in the outer thirds.
    squares = np.array(shown.locator("#pairs table").first.locator("td").all_inner_texts(), float)
    assert squares[[0, 2, 6, 8]] == pytest.approx([3.6, -3.6, -3.6, 3.6], abs=1.2)
    assert "300 random rows of the 900" in shown.inner_text("#basis")
    assert "shows data" in shown.inner_text(".card")


def test_boosted_trees_and_a_segment_that_is_no_feature(visit, people, monkeypatch):
    monkeypatch.setattr(summary, "MOST_PAIRED", 4)
    rows = people.drop(columns="town").assign(twin=people.age + 0.05 * people.shoe[::-1].values)
    rows["pay"] += 2 * (people.town == "west")
    labels = rows.age + 3 * rows.debt * rows.rate + rows.pay
    model = HistGradientBoostingRegressor(max_iter=40).fit(rows.assign(shoe=0.0).values, labels)
    words = "--drop", "town", "--segment", "Town"
    shown = page(visit, saved(model), rows.assign(town=people.town), *words)
    assert set(named(shown, "#opening .pair")) == {"debt", "rate"}
    assert named(shown, "#opening .unused") == ["shoe"]
    assert named(shown, "#opening .related") == ["age", "twin"]
    assert "Where town is west, pay adds +1." in shown.inner_text("#opening .segment")
    west = model.predict(rows.values)[people.town == "west"].mean()
    assert f"averages {west:.3g} where town is west" in shown.inner_text("#opening .outputs")


def test_a_linear_model_has_its_importances_and_nothing_else(visit, people):
    rows = people.drop(columns="town").assign(one=1.0)
    weights = np.array([4.0, -3.0, 2.0, 1.0, 0.01, 0.0])
    model = LinearRegression().fit(rows, rows @ weights)
    shown = page(visit, saved(model), rows.assign(town=people.town), "--segment", "town")
    found = np.array(
        shown.locator("#importance figure").first.locator(".mark").all_inner_texts(), float
    )
    assert found == pytest.approx((abs(rows - rows.mean()) * abs(weights)).mean(), abs=0.006)
    assert "No pair" in shown.inner_text("#opening .pair")
    assert "No feature is shown to act differently" in shown.inner_text("#opening .segment")
    assert shown.locator("#opening .related").count() == 0
    lines = [line.split(": ")[1] for line in shown.locator("#unused p").all_inner_texts()]
    assert lines == ["town.", "one.", "shoe."]  # left out, constant and hardly used
    assert named(shown, "#effects") == ["age", "debt", "rate", "pay"]


def test_the_rows_follow_from_the_methods_price_less_its_set_up(people, monkeypatch):
    """A row costs 100 model rows, and the set-up 3,000."""
    monkeypatch.setattr(summary, "MODEL_ROWS", 4500)
    monkeypatch.setattr(summary, "LEAST_ROWS", 30)
    monkeypatch.setattr(summary, "MOST_PAIR_ROWS", 10)
    Path("model.py").write_text(PLANTED)
    people.to_csv("rows.csv", index=False)
    words = "explain --model model.py:model --data rows.csv --method shapley-surrogate[budget=100]"
    assert main([*words.split(), "--out", "model.html", "--jobs", "1", "--quiet"]) == 0
    assert "on 43 random rows" in Path("model.html").read_text("utf-8")


def differences(values, cells, groups):
    many = Features("m", [f"x{at}" for at in range(cells.shape[1])], values, 0 * values, cells)
    return segments.compare(many, Column("group", groups), values.sum(1)).differences


def test_an_effect_that_turns_round_in_a_group_is_found():
    draw = np.random.default_rng(0)
    cells, groups = draw.normal(size=(600, 2)), draw.choice(["a", "b", "c"], 600)
    values = cells * np.c_[np.ones(600), np.where(groups == "b", -1, 1)]
    (found,) = differences(values, cells, groups)
    assert (found.group, found.feature, found.kind) == ("b", 1, "direction")
    assert found.inside < 0 < found.outside


def test_chance_seldom_makes_a_difference():
    draw, pages = np.random.default_rng(0), []
    for _ in range(100):
        cells = draw.lognormal(size=(200, 10))
        pages.append(differences(cells - cells.mean(0), cells, draw.integers(5, size=200)))
    assert sum(map(bool, pages)) <= 4


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        ([0] * 6 + [1, 2, 3, 40], ["0", "1", "2 to 40"]),
        ([1.5, None, 1.5, 2.0], ["1.5", "2", "missing"]),
        (["b", "a", "a", "b", "c", 7, None], ["a", "b", "any of 2 others", "missing"]),
        ([True, False, True], ["False", "True"]),
        ([None, None], ["missing"]),
    ],
)
def test_a_columns_levels(cells, names):
    levels = Column("", np.array(cells, dtype=object)).levels(3)
    assert levels.names == names and len(levels.counts) == len(names) and levels.counts.all()


def test_long_names_and_300_features_on_a_phone_and_in_print(visit, hostile):
    names = [*hostile, "年収", "הכנסה", *(f"{'a_very_long_name' * 4}{at}" for at in range(295))]
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(320, 300)), columns=names)
    model = LinearRegression().fit(rows, rows @ (1e5 / np.arange(1, 301)))
    rows["<i>kind</i>"] = [f"{hostile[0]} {at % 7}" for at in range(320)]
    shown = page(
        visit, saved(model), rows, "--segment", "<i>kind</i>", width=380, color_scheme="dark"
    )
    assert shown.locator("#importance [role=rowheader]").all_inner_texts()[:5] == names[:5]
    assert shown.locator("script, h2 i").count() == 0
    for width, media in ((380, "screen"), (688, "print")):
        shown.set_viewport_size({"width": width, "height": 800})
        shown.emulate_media(media=media)
        assert shown.evaluate(CUT) == []
        assert shown.evaluate("document.documentElement.scrollWidth") <= width
        for axis in shown.locator("#importance [role=row]:last-child").all():
            ticks = axis.get_by_text(re.compile(r"^-?[\d,]+$")).all()
            boxes = [tick.bounding_box() for tick in ticks]
            assert len(boxes) > 1
            assert all(a["x"] + a["width"] < b["x"] for a, b in itertools.pairwise(boxes))
    assert shown.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--out out.html", "choose it with --target, from 'north', 'south', 'west'"),
        ("--out out.html --target west --segment twon", "did you mean 'town'"),
        ("--out out.html --target west --method gradient", "needs contributions"),
        ("--out out.html --target west --data few.csv", "at least 30 rows"),
        ("--out out.html --rows 5", "--rows must be"),
        ("--out out.html --top 3", "--top does not apply"),
        ("--out out.html --row 3", "either --out"),
        ("--out out.csv --segment town", "--segment is for the page"),
        ("--out out.png", "--row N"),
        ("--out out.png --row 1 --errors", "--errors does not apply"),
    ],
)
def test_bad_usage_gets_one_line(people, words, message, capsys):
    model = saved(LogisticRegression().fit(people.drop(columns="town"), people.town))
    people.to_csv("rows.csv", index=False)
    people[:25].to_csv("few.csv", index=False)
    data = "" if "--data" in words else "--data rows.csv"
    assert main(f"explain --model {model} {data} --drop town {words}".split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(Path().glob("*out*"))
