"""Related columns: which are found, the note on them, and the group `auto`."""

import shlex

import numpy as np
import pandas as pd
import pytest

import bench
from bench.subjects import related

ROWS = 1500


def nothing(rows):
    return np.zeros(len(rows))


def explained(rows, **options):
    return bench.Explainer(nothing, rows, "perturbation", **options)(rows[:1])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def table(rng):
    size = rng.normal(size=ROWS)
    frame = pd.DataFrame(
        {
            "rooms, all": np.exp(size + 0.3 * rng.normal(size=ROWS)),
            "people": np.where(rng.random(ROWS) < 0.05, np.nan, -size),
            "income": rng.lognormal(10, 0.5, ROWS).round(),
            "debt": rng.lognormal(9, 0.5, ROWS).round(),
            "school": rng.choice(list("abcde"), ROWS),
            "home": rng.choice(["own", "rent", "free", "secret"], ROWS, p=[0.5, 0.3, 0.1, 0.1]),
            "job": rng.choice(list("xyz"), ROWS),
            "weak": size + 2 * rng.normal(size=ROWS),
            "flag": rng.integers(0, 2, ROWS),
        }
    )
    frame["ratio"] = (frame.debt / frame.income).round(2)
    frame["years"] = frame.school.map({"a": 12, "b": 8, "c": 16, "d": 9, "e": 11})
    return pd.get_dummies(frame, columns=["home"], drop_first=True)


JOINED = ["rooms, all+people", "income+debt+ratio", "school+years", "job", "weak", "flag", "home"]


def test_auto_joins_correlated_derived_associated_and_one_hot_columns(table):
    assert explained(table, group="auto").feature_names == JOINED
    assert explained(table, group="auto", baseline="median").feature_names == JOINED
    names = explained(table, group=["auto", "mine=debt,weak"]).feature_names
    assert {"mine", "home", "income", "ratio"} <= set(names)


def test_the_note_holds_the_options_that_give_the_same_groups(table):
    (note,) = [note for note in explained(table).notes if note.startswith("related")]
    words = shlex.split(note.partition(", add ")[2].partition(" (or --group auto")[0])
    assert set(words[::2]) == {"--group"}
    pasted = explained(table, group=words[1::2])
    assert pasted.feature_names == JOINED
    assert not any(note.startswith("related") for note in pasted.notes)


def test_columns_without_names_and_sums(rng):
    parts = rng.integers(0, 9, (ROWS, 4))
    hot = [np.eye(size)[rng.integers(0, size, ROWS)] for size in (3, 4)]
    rows = np.column_stack([parts, *hot, parts[:, :3].sum(1)])
    scaled = (rows - rows.mean(0)) / rows.std(0)
    found = related.sets(scaled, np.zeros(12, bool), list(map(str, range(12))))
    assert found == [[0, 1, 2, 11], [4, 5, 6], [7, 8, 9, 10]]


@pytest.mark.parametrize("count", [30, 400])
def test_chance_relates_none_of_many_columns(rng, count):
    rows = np.column_stack([rng.normal(size=(count, 500)), rng.random((count, 500)) < 0.01])
    rows[:, :20] = rng.integers(0, count, (count, 20))  # categories that are nearly ids
    assert related.sets(rows, np.arange(1000) < 20, [f"x_{at}" for at in range(1000)]) == []


def test_a_chain_of_neighbours_is_not_one_set(rng):
    rows = rng.normal(size=(ROWS, 60))
    for at in range(1, 60):
        rows[:, at] = 0.9 * rows[:, at - 1] + 0.436 * rows[:, at]
    found = related.sets(rows, np.zeros(60, bool), list(map(str, range(60))))
    assert 2 <= max(map(len, found)) <= 8


def test_auto_needs_enough_rows_of_a_table(table):
    with pytest.raises(bench.UsageError, match="at least 30 rows"):
        explained(table[:10], group="auto")
    with pytest.raises(bench.UsageError, match="in the background"):
        bench.Explainer(nothing, baseline=table[:1], group="auto")(table)
    with pytest.raises(bench.UsageError, match="for tables"):
        explained(np.ones((40, 2, 3)), group="auto")


def test_a_run_names_them_and_its_report_holds_no_cell(table, tmp_path):
    table["school"] = table.school + "-secret"
    own = {"model": nothing, "data": table, "rows": 4, "out": tmp_path / "run", "quiet": True}
    bench.run(None, "perturbation", "local_accuracy", jobs=0, **own)
    page = (tmp_path / "run" / "report.html").read_text("utf-8")
    assert "school+years=school,years" in page and "-secret" not in page
