"""What a figure shows is read back from its artists, and compared with the model's closed form."""

import io
import itertools
import pickle
import warnings

import matplotlib as mpl
import matplotlib.style
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.text import Text
from PIL import Image
from sklearn.ensemble import HistGradientBoostingRegressor

import bench
from bench.cli import main
from bench.reports.drawing import HIGH, LOW, UNSIGNED
from bench.reports.explanations import basis

WEIGHTS = np.array([1.0, -2.0, 3.0])


def linear(rows):
    return 10 + np.asarray(rows) @ WEIGHTS


@pytest.fixture
def table(hostile):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=hostile)


def explained(model, rows, method="shapley-exact", **options):
    return bench.Explainer(model, method=method, **{"baseline": 0} | options)(rows)


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text) if text.get_text()]


def lanes(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


def bars(axes):
    return np.array([(bar.get_x(), bar.get_x() + bar.get_width()) for bar in axes.patches])


def test_a_waterfall_steps_from_the_base_value_to_the_output(hostile):
    figure = explained(linear, pd.DataFrame([[1.0, 2.0, 3.0]], columns=hostile))[0].plot()
    (axes,) = figure.axes
    assert np.allclose(bars(axes), [(10, 19), (19, 15), (15, 16)])
    assert lanes(axes)[1:-1] == [f"{hostile[at]} = {at + 1}" for at in (2, 1, 0)]
    assert "shapley-exact" in texts(figure) and "SHAP" not in " ".join(texts(figure))
    assert not any(text.get_parse_math() for text in figure.findobj(Text) if "$" in text.get_text())
    assert Image.open(io.BytesIO(figure._repr_png_())).width > 800


def test_a_waterfall_shows_errors_and_what_the_values_miss():
    @bench.method("half", takes="features")
    def half(problem):
        values = problem.inputs * torch.tensor(WEIGHTS) / 2
        return bench.Attribution(values, errors=torch.full_like(values, 0.5))

    (axes,) = explained(linear, np.array([[1.0, 2.0, 3.0]]), "half").plot(top=1).axes
    assert lanes(axes)[1:-1] == ["column 2 = 3", "the other 2, summed", "not accounted for"]
    assert np.allclose(bars(axes), [(10, 14.5), (14.5, 13), (13, 16)])
    (whisker,) = (line.get_xdata() for line in axes.lines if len(line.get_xdata()) > 2)
    assert np.allclose([np.nanmin(whisker), np.nanmax(whisker)], [14.5 - 0.98, 14.5 + 0.98])


def test_values_that_are_no_contributions_do_not_stack():
    weights = torch.tensor(WEIGHTS).float()
    (axes,) = explained(lambda x: x @ weights, torch.ones(1, 3), "gradient").plot().axes
    assert np.allclose(bars(axes), [(0, 3), (0, -2), (0, 1)])
    assert axes.get_xlabel() == "sensitivities by gradient"


def test_a_beeswarm_has_each_value_in_the_colour_of_its_cell(table, hostile):
    (axes, _) = explained(linear, table).plot().axes
    assert lanes(axes) == hostile[::-1]
    for swarm, at in zip(axes.collections, (2, 1, 0), strict=False):
        values, colours = swarm.get_offsets()[:, 0], 255 * swarm.get_facecolors()[:, :3]
        assert np.allclose(np.sort(values), np.sort(table.iloc[:, at] * WEIGHTS[at]))
        cells = values / WEIGHTS[at]
        assert np.allclose(colours[[cells.argmin(), cells.argmax()]], [LOW, HIGH])


def test_a_features_effect_is_drawn_against_its_numbers_or_categories(table, hostile):
    (axes,) = explained(linear, table).plot(hostile[1]).axes
    cells, values = axes.collections[0].get_offsets().T
    assert len(cells) == 60 and np.allclose(values, -2 * cells)

    jobs = pd.DataFrame({"job": ["clerk", "none", "none", None] * 5, "age": range(20)})
    model = lambda rows: 3.0 * (rows.job == "none") - rows.job.isna()  # noqa: E731
    (axes,) = explained(model, jobs, baseline=jobs[:1]).plot("job").axes
    assert lanes(axes) == ["none (10)", "clerk (5)", "missing (5)"]
    assert [set(swarm.get_offsets()[:, 0]) for swarm in axes.collections[:3]] == [{3}, {0}, {-1}]


@pytest.mark.parametrize("rows", [0, slice(None)])
def test_long_names_and_300_features_fit_without_meeting(rows):
    names = [f"the_average_balance_over_the_last_{at}_months_of_all_accounts" for at in range(300)]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 300)), columns=names)
    model = lambda x: 1e5 + np.asarray(x) @ (1e4 / np.arange(1, 301))  # noqa: E731
    figure = explained(model, frame, "perturbation")[rows].plot()
    axes = figure.axes[0]
    whole = [lane.replace("\n", "").split("=")[0].strip() for lane in lanes(axes)]
    assert len(set(whole) & set(names)) == 14 and "the other 286, summed" in whole
    figure.draw_without_rendering()
    written = [*figure.texts, *axes.texts, *axes.get_yticklabels(), axes.xaxis.label]
    low, high = axes.get_xlim()
    written += [tick for tick in axes.get_xticklabels() if low <= tick.get_position()[0] <= high]
    boxes = [text.get_window_extent() for text in written]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(
        one.padded(-1).overlaps(other) for one, other in itertools.combinations(boxes, 2)
    )


def test_words_wrap_and_a_right_to_left_text_starts_on_the_right(reviews):
    rows = ["good $x$ bad " + "so " * 60, "אחת שתיים good one שלוש"]
    first, _, second, _ = bench.Explainer(reviews[0], method="perturbation")(rows).plot().axes
    opacities = dict(zip(texts(first), first.collections[0].get_facecolors()[:, 3], strict=False))
    assert (opacities["good"], opacities["bad"], opacities["so"]) == (0.7, 0.35, 0)
    assert len({text.get_position()[1] for text in first.texts}) == 2
    from_left = sorted(second.texts, key=lambda text: text.get_position()[0])
    assert [text.get_text() for text in from_left] == ["שלוש", "good", "one", "שתיים", "אחת"]


def test_an_answer_shows_its_question_and_of_a_long_context_the_top_sources():
    sources = [f"Source {at} is one of many in a rather long context." for at in range(60)]
    row = {"context": sources, "question": "Which <b>one</b>?", "answer": "The seventh."}
    model = lambda rows: [3.0 * (sources[7] in one["context"]) for one in rows]  # noqa: E731
    with pytest.warns(UserWarning, match="will ask"):
        explanation = bench.Explainer(model, method="perturbation")([row])
    figure = explanation.plot()
    assert {"Question: Which <b>one</b>?", "Answer: The seventh."} <= set(texts(figure))
    assert " ".join(texts(figure.axes[0])).startswith(f"[7 not shown] {sources[7]} [52 not shown]")
    assert "Which &lt;b&gt;one" in explanation._repr_html_()


def redness(axes):
    pixels = np.asarray(axes.images[0].get_array(), dtype=float)
    return pixels[..., 0] - pixels[..., 2]


def test_a_heat_map_has_the_methods_own_pixels_and_not_its_patches():
    image = torch.rand(1, 3, 40, 40, generator=torch.Generator().manual_seed(0)) + 1
    model = lambda x: x[:, :, 3:5, 30:33].sum((1, 2, 3))  # noqa: E731
    red = redness(explained(model, image, "ig[steps=2]", by="patch:20").plot().axes[1]) > 60
    assert red[3:5, 30:33].all() and red.sum() == 6


def test_specks_are_smoothed_and_one_bright_pixel_pales_nothing():
    weights = torch.randn(96, 96, generator=torch.Generator().manual_seed(0))
    weights[:48] += 0.4
    weights[48:] -= 0.4
    weights[90, 90] = 40
    model = lambda x: (x * weights).sum((1, 2, 3))  # noqa: E731
    figure = explained(model, torch.ones(1, 3, 96, 96), "gradient-x-input").plot()
    smooth, finest = redness(figure.axes[1]), redness(figure.axes[3])
    assert (smooth[:40] > 30).mean() > 0.9 and (smooth[56:] < -30).mean() > 0.9
    assert np.array_equal(finest[weights.abs() > 0.1] > 0, weights[weights.abs() > 0.1] > 0)
    assert np.abs(finest).mean() > 40


def test_infinite_cells_lie_off_the_axis_of_an_effect():
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["ratio", "age"])
    rows.loc[:14, "ratio"] = np.inf
    model = HistGradientBoostingRegressor(max_iter=3).fit(rows, rows.ratio.clip(upper=3))
    figure = bench.Explainer(model, rows)(rows).plot("ratio")
    assert "Rows that lie far off the axis: 15." in texts(figure)
    drawn = figure.axes[0].collections[0].get_offsets()[:, 0]
    assert sorted(drawn) == pytest.approx(sorted(rows.ratio[15:]))


def test_a_plot_names_the_reference_only_for_the_methods_that_use_it():
    image = torch.rand(1, 3, 40, 40, generator=torch.Generator().manual_seed(0))
    layers = torch.nn.Conv2d(3, 2, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    model = torch.nn.Sequential(*layers)
    maps, ig = (explained(model, image, method, target=0) for method in ("gradcam", "ig"))
    assert "reference" not in " ".join(texts(maps.plot()))
    assert "the reference is 0 everywhere" in " ".join(texts(ig.plot()))
    assert basis([maps, ig]).endswith(". For ig, the reference is 0 everywhere.")


def test_values_without_a_sign_have_other_colours():
    bench.method("sizes", returns="sensitivities")(lambda problem: problem.inputs.abs())
    image = torch.linspace(0, 1, 40).expand(1, 3, 40, 40)
    figure = explained(lambda x: x.sum((1, 2, 3)), image, "sizes").plot()
    red, green, blue = np.moveaxis(np.asarray(figure.axes[1].images[0].get_array(), float), 2, 0)
    assert (blue > green)[:, 0].all() and (np.minimum(red, green) > blue + 80)[:, -1].all()
    assert "raises the output" not in texts(figure)
    strip = (
        explained(lambda x: x.sum((1, 2)), torch.ones(1, 1, 9), "sizes").plot().axes[0].images[0]
    )
    assert tuple(strip.get_array()[0, 0, :3]) == UNSIGNED


@pytest.mark.parametrize("steps", [30, 3000])
@pytest.mark.parametrize("time_first", [False, True])
def test_a_series_has_a_lane_for_each_channel(steps, time_first):
    series, weights = torch.ones(1, 2, steps), torch.zeros(2, steps)
    series[0, 0, 7], weights[1, steps // 3 : steps // 2] = 9.0, -1.0
    if time_first:
        series, weights = series.mT, weights.T
    explanation = explained(lambda x: (x * weights).sum((1, 2)), series, "ig[steps=2]", by="axis:1")
    axes = pickle.loads(pickle.dumps(explanation[0])).plot().axes[0]
    assert lanes(axes) == [
        "channel 0 (sum 0)",
        f"channel 1 (sum {-steps / 6:{'.0f' if steps > 99 else '.2f'}})",
    ]
    quiet, coloured = (np.asarray(strip.get_array())[0, :, 3] > 0 for strip in axes.images)
    assert not quiet.any()
    assert np.flatnonzero(coloured)[[0, -1]] / len(coloured) == pytest.approx(
        [1 / 3, 1 / 2], abs=0.04
    )
    x, y = axes.lines[0].get_data()
    assert abs(x[y.argmax()] - 7) < 4


def test_a_plot_follows_the_style_and_changes_no_setting(table):
    explanation, before = explained(linear, table), dict(mpl.rcParams)
    explanation.plot()
    assert dict(mpl.rcParams) == before
    with mpl.style.context("dark_background"), warnings.catch_warnings(action="error"):
        figure = explanation[0].plot()
        pixels = np.array(Image.open(io.BytesIO(figure.encoded("png"))).convert("L"))
    assert np.median(pixels) == 0 and {text.get_color() for text in figure.axes[0].texts} == {
        "white"
    }


def test_bad_requests_are_refused(table, reviews):
    explanation = explained(linear, table)
    words = bench.Explainer(reviews[0], method="perturbation")(reviews[1])
    for call, message in [
        (lambda: explanation.plot("=1+2"), "did you mean"),
        (lambda: explanation[0].plot("=1+1"), "several rows of a table"),
        (lambda: words.plot("good"), "several rows of a table"),
        (lambda: explanation.plot(top=0), "at least 1"),
        (lambda: explanation.plot(top=301), "up to 300"),
        (explanation[:0].plot, "no rows"),
    ]:
        with pytest.raises(bench.UsageError, match=message):
            call()


def test_the_command_saves_a_row_under_one_method_or_several(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text("def model(rows): return rows[:, 0] * 2 - rows[:, 1]")
    (tmp_path / "rows.csv").write_text("age,\U0010fffd\n1,2\n3,5\n", encoding="utf-8")
    words = ["explain", "--model", "model.py:model", "--data", "rows.csv", "--baseline", "0"]
    words += ["--row", "1", "--out"]
    assert main([*words, "one.PNG"]) == 0
    assert Image.open("one.PNG").format == "PNG"
    assert "no installed font" in capsys.readouterr().err
    assert main([*words, "two.svg", "--method", "perturbation,shapley-exact"]) == 0
    drawn = (tmp_path / "two.svg").read_text("utf-8")  # which has each text as a comment
    assert drawn.count("<!-- +6.00 -->") == 2 and "<!-- shapley-exact -->" in drawn
    assert main([*words, "one.PNG"]) == 2
    assert "never overwritten" in capsys.readouterr().err
