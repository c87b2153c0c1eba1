"""Baselines, backgrounds and groups of a user's table, and the rows that stand for their data."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LinearRegression

import bench
from bench.running.study import Study
from bench.subjects.options import Options

FRAME = pd.DataFrame(
    [[31, 0.5, -1.25], [45, 1.5, 0.002], [27, 2.25, 4]], columns=["age", "dose", "rate"]
)
MANY = pd.DataFrame(
    np.random.default_rng(0).normal(size=(300, 4)), columns=["h_a", "x", "h_b", "y"]
)


def total(rows):
    return rows.flatten(1).sum(1)


def case(data, model=total, **options):
    study = Study.of(model, data, Options.of(options))
    (only,) = study.tasks(study.checked_rows)[0](0)
    return only


@pytest.fixture
def save(tmp_path):
    def write(text, name="rows.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_baselines(save, tmp_path):
    np.save(tmp_path / "row.npy", [1, 2, 3])
    for baseline, expected in [
        ("Median", [31, 1.5, 0.002]),
        ("mean", FRAME.mean().tolist()),
        ("zero", [0, 0, 0]),
        ("-0.5", [-0.5] * 3),
        (2, [2] * 3),
        ([1, 2, 3], [1, 2, 3]),
        (pd.Series({"rate": 3, "label": "x", "age": 1, "dose": 2}), [1, 2, 3]),
        (str(save("rate,age,dose\n3,1,2\n", "row.csv")), [1, 2, 3]),
        (tmp_path / "row.npy", [1, 2, 3]),
    ]:
        found = case(FRAME.assign(label=0), drop=["label"], baseline=baseline)
        assert found.problem.baseline[0].tolist() == pytest.approx(expected)
        assert not found.problem.averaged
    for baseline, message in [
        ("men", "must be sample, mean, median"),
        ("nan", "missing or infinite"),
        ([1, 2], r"the baseline has rows of shape \(2,\)"),
        (save(FRAME.to_csv(index=False)), "one row, not 3"),
        (save("age,dose\n1,2\n", "short.csv"), "lacks the column 'rate'"),
    ]:
        with pytest.raises(bench.UsageError, match=message):
            case(FRAME, baseline=baseline)


def test_the_mean_is_of_all_a_files_rows(tmp_path):
    values = np.random.default_rng(0).normal(size=(5000, 3))
    values[:, 2] = 0.1
    np.save(tmp_path / "rows.npy", values)
    found = case(tmp_path / "rows.npy", baseline="mean", rows=200)
    np.testing.assert_allclose(found.problem.baseline[0], values.mean(0), rtol=1e-9)
    assert found.problem.baseline[0, 2] == 0.1, "a constant column is not a player"
    assert found.blocks.bincount().tolist() == [10] * 20


def test_a_background_is_used_whole_or_thinned_to_real_rows(save):
    training = (MANY + 10).round(3)
    by_name = LinearRegression().fit(MANY, MANY.sum(axis=1))
    for count, kept in ((100, 100), (300, 16)):
        file = save(training[:count][["y", "x", "h_a", "h_b"]].assign(label=1).to_csv(index=False))
        found = case(MANY.assign(label=0), by_name, drop="label", background=file)
        assert found.problem.averaged
        assert len(found.problem.background) == kept
        assert set(map(tuple, found.problem.background.tolist())) <= set(
            map(tuple, training.values)
        )
    assert found.notes[2] == "the reference is the background's 300 rows"
    assert f"averages {training.sum(axis=1).mean():.4g} on the reference" in found.notes[3]
    middle = case(MANY, background=training, baseline="mean").problem.baseline
    np.testing.assert_allclose(middle[0], training.mean())


def test_the_chosen_rows_beat_ten_times_as_many_random_ones():
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(256, 6))
    label = rows[:, 0] * rows[:, 1] + 2 * (rows[:, 2] > 1) + np.abs(rows[:, 3]) + rows[:, 4]
    model = GradientBoostingRegressor(n_estimators=40, random_state=0).fit(rows, label)

    def values(background):
        return bench.Explainer(model, background, "shapley-exact")(rows[:8]).values

    truth = np.mean([values(part) for part in np.split(rows, 4)], 0)
    chosen = np.square(values(rows) - truth).sum()
    lots = [np.square(values(rng.permutation(rows)[:16]) - truth).sum() for _ in range(5)]
    assert chosen < np.mean(lots) / 10


def test_the_sample_ignores_the_order_of_rows_and_columns():
    def model(frame):
        return frame["x"] * frame["y"] + frame["h_a"].abs()

    first = bench.explain(model, MANY, "perturbation")
    turned = bench.explain(model, MANY.iloc[::-1, ::-1], "perturbation")
    torch.testing.assert_close(turned.flip(0, 1), first)


@pytest.mark.parametrize(
    "options",
    [
        {"group": ["h=h_*"]},
        {"group": "h=H_A, h_b"},
        {"group": ["h=h_a", "h=h_b"]},
        {"groups": {"h": ["h_*"]}},
        {"groups": [3, 5, 3, 9]},
    ],
)
def test_a_group_is_one_player(options):
    rows = MANY.to_numpy()[:5]
    found = bench.explain(lambda x: x[:, :3].prod(1), MANY[:5], "shapley-exact", 0, **options)
    # Summing the columns' own values would give the group two thirds.
    np.testing.assert_allclose(found, rows[:, :3].prod(1)[:, None] * [0.5, 0.5, 0], atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "h"}, "NAME=PATTERN"),
        ({"group": "h=z*"}, "unknown column 'z"),
        ({"group": ["a=h_*", "b=h_a"]}, "'h_a' is in two groups"),
        ({"group": "x=h_*"}, "the name of a column outside it"),
        ({"groups": [0, 1]}, "a row's shape"),
        ({"by": "axis:2"}, "from 1 to 1"),
        ({"by": "axis:--1"}, "by must be axis:N"),
    ],
)
def test_faulty_groups_are_refused(options, message):
    with pytest.raises(bench.UsageError, match=message):
        case(MANY, **options)


@pytest.mark.parametrize("method", ["ig", "shapley-exact"])
def test_time_steps_channels_and_patches(method):
    series = torch.randn(3, 5, 2, generator=bench.generator("series"))
    for axis in (1, 2):
        found = bench.explain(total, series, method, by=f"axis:{axis}")
        torch.testing.assert_close(found, series.sum(3 - axis))
    images = torch.ones(2, 3, 4, 5)
    expected = torch.tensor([27.0, 18, 9, 6]).expand(2, -1)
    torch.testing.assert_close(bench.explain(total, images, method, by="patch:3"), expected)


def test_images_from_an_array_or_a_table(tmp_path):
    images = np.arange(5 * 12, dtype=np.uint8).reshape(5, 3, 2, 2)
    np.save(tmp_path / "images.npy", images)
    table = pd.DataFrame(images.reshape(5, -1)).add_prefix("pixel ")
    for found in (case(tmp_path / "images.npy"), case(table, shape="3x2x2")):
        assert found.problem.inputs.tolist() == images.tolist()
        assert found.problem.baseline.tolist() == [images.mean(0).tolist()]
        assert found.problem.features == 12
    assert case(torch.rand(2, 3, 70, 70)).problem.features == 49
    with pytest.raises(bench.UsageError, match="holds 9 numbers, but a row has 12"):
        case(table, shape="1,3,3")


def test_several_baselines_are_several_tasks_on_the_same_rows():
    study = Study.of(total, MANY, Options(baseline="sample, zero"))
    tasks = study.tasks(20)
    assert [task.label for task in tasks] == ["total[baseline=sample]", "total[baseline=zero]"]
    (sample,), (zero,) = (task(0) for task in tasks)
    assert sample.problem.inputs.equal(zero.problem.inputs)
    assert sample.problem.averaged
    assert not zero.problem.reference.any()


def test_limits(monkeypatch):
    monkeypatch.setattr("bench.running.study.MAX_VALUES", 300)
    assert len(case(FRAME, rows=10**9, baseline=0).problem.inputs) == 3
    for data, rows, message in [
        (np.ones((500, 3)), 101, "at most 100 rows"),
        (np.ones((2, 1_000_001), bool), None, "limit is 1,000,000"),
        (FRAME, 0, "at least 2"),
    ]:
        with pytest.raises(bench.UsageError, match=message):
            case(data, rows=rows)


def test_a_column_is_dropped_by_position_from_an_array_background_too():
    rows = MANY.to_numpy()
    assert (
        case(rows, drop=0, background=rows[:5]).problem.background.tolist() == rows[:5, 1:].tolist()
    )
    explained = bench.Explainer(total, rows[:1], drop=0)(rows[1:3])
    np.testing.assert_allclose(explained.values, (rows[1:3] - rows[0])[:, 1:])
