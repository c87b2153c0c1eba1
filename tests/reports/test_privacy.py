"""Markers are planted in the data. They must reach examples.html, and never report.html."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import bench
from bench.errors import UsageError, describe
from bench.running.request import split_own


def pages(results):
    folder = results.folders[0]
    return [
        (folder / name).read_text(encoding="utf-8") for name in ("report.html", "examples.html")
    ]


def test_no_cell_of_a_table_is_in_the_report_whoever_quotes_it(run_own, tmp_path):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"town": ["MARKERa", "MARKERb"] * 15, "age": draw.normal(size=30)})
    frame["pay"] = 7654321
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["town"]), remainder="passthrough"
    )
    model = make_pipeline(columns, LinearRegression()).fit(frame, frame.age + frame.index % 2)
    frame.loc[3, "town"] = "MARKERunseen"
    (tmp_path / "rows.csv").write_text("MARKERtitle\n" + frame.to_csv(index=False))

    @bench.method("quotes", takes="features")
    def quotes(problem, *, how: str = "note"):
        cell = f"{how} {problem.inputs[0, 2]:.0f}"
        errors = {"raise": ValueError, "refuse": UsageError, "skip": bench.Skip}
        if how in errors:
            raise errors[how](cell)
        return bench.Attribution(problem.inputs * 0, notes=(cell,))

    bench.method("slopes", needs=("gradients",))(lambda problem: problem.inputs)
    methods = "perturbation,slopes,quotes[how=[note,raise,refuse,skip]]"
    report, examples = pages(run_own(model, tmp_path / "rows.csv", methods))
    assert "MARKER" not in report
    assert "7654321" not in report.replace(",", "")
    for kept in ("failed: ValueError", "needs gradients", "the reference is", "used 20 of 30"):
        assert kept in report
    for quoted in ("MARKERunseen", "MARKERtitle", "raise 7654321", "skip 7654321", "note 7654321"):
        assert quoted in examples


def test_the_report_says_that_columns_are_matched_by_position(run_own):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["age", "pay"])
    model = LinearRegression().fit(frame.to_numpy(), frame.age)
    assert "matched by position" in pages(run_own(model, frame, "perturbation"))[0]


def test_no_word_of_a_text_is_in_the_report_or_its_command(run_own, reviews):
    report, examples = pages(run_own(*reviews, "perturbation"))
    assert "MARKER" not in report
    assert "feature 0" not in report  # the first word of every text is not one feature
    assert "MARKER" in examples


def test_texts_given_as_a_list_are_not_in_run_json(run_own, reviews):
    model, texts = reviews
    (folder,) = run_own(model, texts, "perturbation").folders
    assert "MARKER" not in (folder / "run.json").read_text(encoding="utf-8")
    with pytest.raises(UsageError, match="objects in memory"):
        bench.resume(folder, model=model)
    assert not bench.resume(folder, model=model, data=texts, jobs=0, quiet=True).failed


@pytest.mark.parametrize("rows", [["a text", "another"], ("a text",), [0.5, 2.0]])
def test_only_a_path_stands_for_the_data_or_the_background(rows):
    paths = {"model": "net.pt", "data": "rows.csv", "background": "train.csv"}
    assert split_own(paths) == (paths, {})
    listed = {"data": rows, "background": rows}
    assert split_own(paths | listed) == ({"model": "net.pt"}, listed)


def test_no_pixel_or_file_name_is_in_the_report(run_own, photos):
    model, folder, processor = photos
    report, examples = pages(run_own(model, folder, "perturbation", processor=processor))
    assert "MARKER" not in report
    assert "data:image" not in report
    assert "MARKER5.png" in examples
    assert "data:image" in examples


def test_a_baseline_row_given_as_a_list_is_not_in_the_report(run_own):
    rows = np.random.default_rng(0).normal(size=(20, 2))
    results = run_own(lambda x: x.sum(1), rows, "perturbation", baseline=[0.5, 1.234567])
    assert "1.234567" in results.manifests[0].command
    assert "1.234567" not in pages(results)[0]


def test_a_plugins_metric_cannot_quote_the_data_either(run_own):
    @bench.metric("picky", better="higher")
    def picky(evaluation):
        raise bench.Skip("MARKER")

    rows = np.random.default_rng(0).normal(size=(20, 2))
    report, examples = pages(run_own(lambda x: x.sum(1), rows, "ig", metrics="deletion,picky"))
    assert ("MARKER" in report, "MARKER" in examples) == (False, True)


def test_a_plugin_cannot_quote_the_data_after_the_cores_words_or_through_a_metric(run_own):
    rows = np.random.default_rng(0).normal(size=(20, 2)).round()

    @bench.method("echo")
    def echo(problem):
        raise bench.Skip("needs gradients, which this model does not give on MARKERa")

    @bench.method("whole")
    def whole(problem):
        if (problem.inputs % 1).any():
            raise bench.Skip("MARKERb")
        return problem.inputs

    results = run_own(lambda x: x.sum(1), rows, "echo,whole", metrics="deletion,max_sensitivity")
    report, examples = pages(results)
    assert "MARKER" not in report
    assert "MARKERa" in examples and "MARKERb" in examples


@pytest.mark.parametrize("error", [Exception, StopIteration, UsageError])
def test_a_message_that_a_built_in_method_passes_on_is_withheld(run_own, error):
    rows = np.random.default_rng(0).normal(size=(20, 2))
    results = run_own(lambda x: x.sum(1), rows, "treeshap")
    (cell,) = results.boards[0].source.finished("treeshap")
    cell.reason = f"SHAP cannot explain this model: {describe(error('MARKER'))}"
    results.write(results.folders[0])
    report = pages(results)[0]
    assert "SHAP cannot explain this model" in report
    assert "MARKER" not in report


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["MARKERa", "MARKERb"], "needs real numbers, and there are categories"),
        ([1.0, np.nan], "needs real numbers, and some cells are missing or infinite"),
    ],
)
def test_the_report_says_why_the_core_skipped_a_plugin(run_own, cells, reason):
    frame = pd.DataFrame({"town": cells * 15, "age": np.arange(30.0), "pay": np.arange(30.0) % 7})
    bench.method("numbers")(lambda problem: problem.inputs)
    bench.method("slopes", needs="gradients")(lambda problem: problem.inputs)
    bench.method("layers", needs="module")(lambda problem: problem.inputs)
    bench.method("mask", takes="features", returns="mask")(lambda p: p.inputs.isfinite() * 1.0)
    methods, metrics = "numbers,slopes,layers,mask", "deletion,local_accuracy"
    report = pages(run_own(lambda rows: rows.age * rows.pay, frame, methods, metrics=metrics))[0]
    for shown in (reason, "needs gradients", "needs a torch module", "applies only to methods"):
        assert shown in report
    assert "MARKER" not in report
