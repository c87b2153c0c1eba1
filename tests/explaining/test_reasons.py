"""Errors and reason codes, in Python and in the command's files."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import bench
from bench.cli import main
from bench.explaining import pieces

COLUMNS = ["row", "rank", "feature", "value", "attribution", "sure"]
MODEL = """
def model(rows):
    return -2.0 * rows["age"] + rows["rate"] + 100.0 * (rows["job"] == "=none")
"""
PLUGIN = """
import bench, torch
from bench.core import coalitions

@bench.method("drops", takes="features")
def drops(problem):
    values = coalitions.drops(problem)
    return bench.Attribution(values, errors=torch.full_like(values, 0.25))
"""


def explained(values, errors):
    """An explanation with these attributions and errors."""

    @bench.method("given", takes="features")
    def given(problem):
        return bench.Attribution(values, errors=errors)

    rows = np.arange(np.size(values), dtype=float).reshape(np.shape(values))
    return bench.Explainer(lambda x: x.sum(1), method="given", baseline=0)(rows)


def test_reasons_go_by_size_or_by_sign_and_are_never_zero():
    explanation = explained([[1, -3, 0, 2], [0, 0, 0, 0], [-1, 0, 0, 0]], np.zeros((3, 4)))

    def lines(*arguments):
        frame = explanation.reasons(*arguments)
        assert list(frame) == COLUMNS and frame.sure.all()
        return frame.iloc[:, :5].to_numpy().tolist()

    assert lines(2) == [[0, 1, "1", 1, -3], [0, 2, "3", 3, 2], [2, 1, "0", 8, -1]]
    assert lines(9, "positive") == [[0, 1, "3", 3, 2], [0, 2, "0", 0, 1]]
    assert lines(1, "negative") == [[0, 1, "1", 1, -3], [2, 1, "0", 8, -1]]
    assert explanation[2].reasons().row.tolist() == [2]
    assert list(explanation[1].reasons()) == COLUMNS and explanation[1].reasons().empty


@pytest.mark.parametrize(
    ("values", "errors", "top", "expected"),
    [
        ([10, 9.9, 1], [0.5] * 3, 1, [False]),
        ([10, 9.9, 1], [0.5] * 3, 2, [True, True]),  # whichever of the two is first
        ([10, 9.9, 0.9], [0.5] * 3, 3, [True, True, False]),  # the last may be 0
        ([10, 5, 1], [0, 0, 9], 1, [False]),  # a smaller one may be larger
        ([10, 5, 1], [0, 0, 9], 2, [True, False]),
        ([3, 2, 2], [0, 0, 0], 2, [True, False]),  # a tie
        ([10, 5, 1], [np.nan, 0, 0], 3, [False, True, True]),
        ([10, 5, 1], None, 3, [False] * 3),
    ],
)
def test_a_reason_is_sure_if_no_error_could_push_it_out(values, errors, top, expected):
    explanation = explained([values], None if errors is None else [errors])
    assert explanation.reasons(top).sure.tolist() == expected
    known = np.full(3, np.nan) if errors is None else errors
    np.testing.assert_array_equal(explanation[0].errors, known)


def test_bad_requests_and_bad_errors_are_refused():
    explanation = explained([[1.0, 2.0]], None)
    for arguments, message in [((0,), "at least 1"), ((2.5,), "whole"), ((2, "up"), "positive")]:
        with pytest.raises(bench.UsageError, match=message):
            explanation.reasons(*arguments)


@pytest.mark.parametrize(("errors", "message"), [([1.0], "shape"), ([[1.0, -1.0]], "negative")])
def test_a_method_must_return_real_errors(errors, message):
    with pytest.raises(bench.UsageError, match=message):
        explained([[1.0, 2.0]], errors)


@pytest.mark.parametrize(
    ("method", "groups", "batch"),
    [("ig", None, None), ("ig", [0, 0, 1], None), (None, None, None), (None, None, 8)],
)
def test_a_method_on_16_rows_reports_the_error_of_that_sample(method, groups, batch):
    rows = torch.randn(160, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    weights = torch.tensor([1.0, -2.0, 0.0], dtype=torch.float64)
    explainer = bench.Explainer(
        lambda x: (x @ weights).relu() - (-x @ weights).relu(),
        rows,
        method,
        groups=groups,
        batch=batch,
    )
    errors = explainer(rows[:2]).errors
    terms = (rows[explainer.reference_rows] * weights).numpy()
    terms = terms if groups is None else np.stack([terms[:, :2].sum(1), terms[:, 2]], 1)
    expected = terms.std(0, ddof=1) / 4 * np.sqrt(1 - 16 / 160)
    np.testing.assert_allclose(errors, [expected] * 2, atol=1e-7)


def test_a_rare_value_that_the_16_rows_lack_is_not_called_exact():
    rows = torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
    rows[:, 1] = (torch.arange(1000) % 200 == 7).float()
    found = bench.Explainer(lambda x: x.sum(1), rows, "ig")(rows[:5])
    assert not found.values[:, 1].any()
    assert (found.errors[:, 1] > 0.0005).all()  # the true value is -0.005


@pytest.fixture
def people():
    return pd.DataFrame(
        {
            "key": [f"-{number:03}" for number in range(40)],
            "age": np.arange(-20, 20),
            "rate": np.linspace(0.1, 4, 40, dtype=np.float32),
            "job": pd.Categorical(["=none", "paid", "paid", "secret"] * 10),
        }
    )


def test_values_are_the_users_own_and_a_pickled_row_keeps_only_its_own(people):
    encoder = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    features = people.drop(columns="key")
    model = make_pipeline(encoder, LinearRegression()).fit(features, np.arange(40) ** 2)

    @bench.method("ones", takes="features")
    def ones(problem):
        return bench.Attribution(torch.ones_like(problem.inputs), errors=problem.inputs.abs())

    explanation = bench.Explainer(model, people, "ones", id="key")(people.iloc[:4, ::-1])
    frame = explanation.reasons(3)
    assert list(frame) == ["key", *COLUMNS[1:]]
    cells = people.set_index("key").astype(object)
    assert frame.value.tolist() == [
        cells.at[*at] for at in zip(frame.key, frame.feature, strict=True)
    ]
    assert type(frame.value[0]) is int
    content = pickle.dumps(explanation[1])
    assert b"secret" not in content and b"-003" not in content
    np.testing.assert_array_equal(pickle.loads(content).errors, explanation.errors[1])
    assert pickle.loads(content).reasons(3).equals(explanation[1].reasons(3))


def test_a_network_in_float32_does_not_round_the_values(mlp):
    rows = np.array([[0.1, 0.7]])
    frame = bench.Explainer(mlp(2), baseline=0, target=0)(rows).reasons()
    assert sorted(frame.value) == [0.1, 0.7]


def test_texts_and_images_have_reasons(photos, cnn):
    def model(texts):
        return [text.count("good") - 2.0 * text.count("dull") for text in texts]

    explanation = bench.Explainer(model, method="perturbation")(["so good", "a", "good but dull"])
    lines = explanation.reasons(3)[["row", "feature", "attribution"]].to_numpy().tolist()
    assert lines == [[0, "good", 1], [2, "dull", -2], [2, "good", 1]]
    assert explanation[0].errors.shape == (2,)
    explanation = bench.Explainer(cnn[0], processor=cnn[1], target=0)(photos)
    frame = explanation.reasons(1, "positive")
    names = np.array(explanation.feature_names)
    assert frame.feature.tolist() == names[explanation.values.argmax(1)].tolist()


@pytest.fixture
def command(people, tmp_path, monkeypatch):
    """(further words) -> the exit status, on a file that is explained in many pieces."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pieces, "PIECE_NUMBERS", 9)
    Path("model.py").write_text(MODEL)
    Path("drops.py").write_text(PLUGIN)
    people.to_parquet("data.parquet")
    pd.DataFrame({"age": [-14], "rate": [9.0], "job": ["paid"]}).to_csv("base.csv", index=False)
    words = "explain --model model.py:model --data data.parquet --id key --baseline base.csv"
    return lambda more: main(f"{words} --plugin drops.py --method drops {more}".split())


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_command_writes_reasons_with_cells_as_they_were_given(command, suffix):
    assert command(f"--top 2 --sign positive --errors --out out.{suffix}") == 0
    is_csv = suffix == "csv"
    frame = pd.read_csv("out.csv", dtype=str) if is_csv else pd.read_parquet("out.parquet")
    assert list(frame) == ["key", *COLUMNS[1:5], "error", "sure"]
    guard = "'" if is_csv else ""
    assert frame[["key", "feature", "value"]][:3].to_numpy().tolist() == [
        [f"{guard}-000", "job", f"{guard}=none"],
        [f"{guard}-000", "age", "-20"],
        [f"{guard}-001", "age", "-19"],
    ]
    assert len(frame) == 6 + 10 and set(frame.error.astype(float)) == {0.25}
    assert command(f"--top 3 --sign negative --out down.{suffix}") == 0
    frame = pd.read_csv("down.csv", dtype=str) if is_csv else pd.read_parquet("down.parquet")
    assert frame.value[0] == "0.1"  # as float32 holds it


def test_a_file_without_reasons_has_its_header(command):
    Path("model.py").write_text("def model(rows):\n    return rows['rate'] + 0.0\n")
    assert command("--top 2 --sign positive --out out.parquet") == 0
    frame = pd.read_parquet("out.parquet")
    assert frame.empty and list(frame) == ["key", *COLUMNS[1:]]


def test_the_file_of_every_attribution_can_carry_errors(command):
    assert command("--errors --out out.csv") == 0
    errors = pd.read_csv("out.csv").iloc[:, -3:]
    assert list(errors) == ["age_error", "rate_error", "job_error"] and (errors == 0.25).all().all()


def test_the_command_prints_one_rows_reasons_and_refuses_a_sign_alone(command, capsys):
    assert command("--row 0 --top 1") == 0
    assert ["1", "job", "=none", "100.0", "True"] in map(
        str.split, capsys.readouterr().out.split("\n")
    )
    assert command("--sign positive --out out.csv") == command("--top 0 --out out.csv") == 2
