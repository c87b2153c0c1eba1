"""Data files as people save them: each gives the clean file's rows, or a message with the cause."""

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch

import bench
from bench.subjects.reading import files
from bench.subjects.task import make_task

CLEAN = "age,dose,rate\n31,0.5,-1.25\n45,1.5,2e-3\n27,2.25,4\n"
VALUES = [[31, 0.5, -1.25], [45, 1.5, 0.002], [27, 2.25, 4]]
FRAME = pd.DataFrame(VALUES, columns=["age", "dose", "rate"])
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def total(rows):
    return rows.flatten(1).sum(1)


def case(data, **options):
    (only,) = make_task(total, data, **options).function(0)
    return only


@pytest.fixture
def save(tmp_path):
    def write(content, name="rows.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def parquet(frame, path):
    with duckdb.connect() as database:
        database.from_df(frame).write_parquet(str(path))
    return path


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (CLEAN, None),
        (CLEAN.rstrip(), None),
        (GERMAN, None),
        (GERMAN.replace(";", "\t"), None),
        (CLEAN.replace(",", "\t"), None),
        (CLEAN.replace(",", "|"), None),
        (CLEAN.replace(",", " , "), None),
        ("\ufeff" + CLEAN, None),
        (CLEAN.replace("\n", "\r\n"), None),
        (CLEAN.replace("\n", "\r\n", 2), None),
        (CLEAN.replace("\n", ",\n"), None),
        ("\n" + CLEAN.replace("\n", "\n\n"), None),
        (CLEAN.replace("\n45", "\n,,\n45") + " , ,\n", "skipped 2 empty rows"),
        ("Trial 7\n\n" + CLEAN, "skipped the title 'Trial 7'"),
        ("Trial 7,,\n,,\n" + CLEAN, "skipped the title 'Trial 7'"),
        ("Trial 7, March\n" + CLEAN, "skipped the title"),
        ("Trial, by site, in March, final\n" + CLEAN, "skipped the title"),
        ("Trial 7, March\nsep=;\n" + GERMAN, "skipped the title"),
        (FRAME.to_csv(), "column 1 is taken for a row index"),
        (FRAME.to_csv(index_label="Unnamed: 0"), "column 1 is taken for a row index"),
        (FRAME.set_axis(list("xyz")).to_csv(sep=";", decimal=","), "row index"),
        (FRAME.to_csv(index=False, decimal=",", quoting=1), None),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(save, content, note):
    found = case(save(content))
    assert found.problem.inputs.tolist() == VALUES
    assert found.feature_names == ("age", "dose", "rate")
    assert note is None or note in "\n".join(found.notes)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.partition("\n")[2],
        GERMAN.partition("\n")[2],
        pd.DataFrame(VALUES).to_csv(index=False),
        pd.DataFrame(VALUES).to_csv(),
    ],
)
def test_a_table_without_names_keeps_every_row(save, content):
    found = case(save(content))
    assert found.problem.inputs.tolist() == VALUES
    assert found.feature_names is None


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("x\n1.5\n2\n", [[1.5], [2]]),
        ("x,y\n1,5\n2,5\n", [[1, 5], [2, 5]]),
        ("x;y\n1,5;2,5\n3,5;4,5\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("x,y\nTrue,1\nFALSE,2\n", [[1, 1], [0, 2]]),
        ("x,2023,2024\n1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
    ],
)
def test_small_and_odd_tables(save, content, values):
    assert case(save(content)).problem.inputs.tolist() == values


LONG = "a,b\n" + "1.5,2\n" * 5000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1.5,", ","), "data row 2, column 'dose': the value is missing"),
        (CLEAN.replace(",4\n", "\n"), "data row 3, column 'rate': the value is missing"),
        (CLEAN.replace("31,0.5,-1.25", "NA,NA,NA"), "data row 1, column 'age'.*missing"),
        (CLEAN.replace("31,0.5,-1.25", "31,,"), "data row 1, column 'dose'.*missing"),
        (CLEAN.replace("31,0.5,-1.25", "yr,mg,Hz"), "data row 1, column 'age': 'yr'"),
        (CLEAN.replace("45", "#N/A"), "data row 2, column 'age'.*missing"),
        (CLEAN.replace("45", "nan"), "data row 2, column 'age'.*missing"),
        (CLEAN.replace("45", "inf"), "data row 2, column 'age': 'inf' is not a finite number"),
        (CLEAN.replace("0.5", "low"), "data row 1, column 'dose': 'low' is not"),
        (CLEAN.replace("2e-3", "2e-3,9"), "data row 2 has more cells than the 3"),
        (CLEAN + "Total,4.25,2\n", "data row 4, column 'age': 'Total'"),
        (CLEAN.replace("dose", "age"), "more than one column is named 'age'"),
        (CLEAN.replace("dose", ""), "column 2 has no name"),
        ("1,NA,3\n4,5,6\n7,8,9\n", r"data row 1, column 1 \(counting from 0\).*missing"),
        (LONG + "3,x\n", "data row 5,001, column 'b': 'x'"),
        (LONG + "3,4,5\n", "data row 5,001 has more cells"),
        (LONG + "3,4,,5\n", "5002"),
        (LONG + '3,"4\n5,6\n', "line 5,002 opens a quote"),
        ("a;b\n1,234;5\n2,500;6\n", "decimal mark or a thousands separator"),
        ("a;b\n1.234;5\n980;6\n", "decimal mark or a thousands separator"),
        (LONG + "3,4,,5\r\n", "line 5,002 has more cells"),
        ((LONG * 3).encode() + b"\xff", "save it as UTF-8"),
        ("a;b\n0,5;1.234\n2,5;6\n", "one decimal mark"),
        ("a;b\n" + "0,5;1\n" * 200 + "0,5;1.234\n", "data row 201, column 'b'.*one decimal mark"),
        ('a,b\n"1,234.5",2\n3,4\n', "data row 1, column 'a'.*no thousands separators"),
        ("", "the file is empty"),
        ("a,b\n", "a header, but no rows"),
        ("a,b\n1,2\n", "at least 2"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (CLEAN.replace("age", "âge").encode("cp1252"), "save it as UTF-8"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_faulty_table_is_refused_with_the_place_named(save, content, message):
    with pytest.raises(bench.UsageError, match=message):
        case(save(content))


def test_every_format_gives_the_same_sample_and_the_mean_of_all_rows(tmp_path, save, monkeypatch):
    for module in ("source", "text"):
        monkeypatch.setattr(f"bench.subjects.reading.{module}.CHUNK_VALUES", 3000)
    values = np.random.default_rng(0).normal(size=(25_000, 3)).round(3)
    values[:, 0], values[:, 2] = np.arange(len(values)), 0.1
    frame = pd.DataFrame(values, columns=FRAME.columns)
    np.save(tmp_path / "rows.npy", np.asfortranarray(values))
    text = frame.to_csv(index=False)
    forms = [frame, values, torch.tensor(values), tmp_path / "rows.npy", save(text)]
    forms += [
        parquet(frame, tmp_path / "r.PARQUET"),
    ]
    cases = [case(form) for form in forms]
    for found in cases:
        assert found.row_numbers.equal(cases[0].row_numbers)
        assert found.problem.inputs.tolist() == values[found.row_numbers].tolist()
        np.testing.assert_allclose(found.problem.baseline[0], values.mean(0), rtol=1e-9)
        assert found.problem.baseline[0, 2] == 0.1, "a constant column is not a player"
        assert "explains 200 of 25,000 rows" in found.notes[0]
    assert cases[0].blocks.bincount().tolist() == [10] * 20
    assert np.histogram(cases[0].row_numbers, 4, (0, 25_000))[0].min() > 30
    assert cases[-1].feature_names == ("age", "dose", "rate")


def test_dropping_columns(save, tmp_path):
    frame = FRAME.assign(who=["Ann, B.", "two\nlines", None], label=[0, 1, 0])
    for data in (frame, save(frame.to_csv(index=False)), parquet(frame, tmp_path / "r.parquet")):
        for drop in (["who", "label"], "who, LABEL"):
            found = case(data, drop=drop)
            assert found.problem.inputs.tolist() == VALUES
            assert "dropped the columns 'who', 'label'" in found.notes
        with pytest.raises(bench.UsageError, match="column 'who'"):
            case(data)
        with pytest.raises(bench.UsageError, match="did you mean 'label'"):
            case(data, drop=["who", "lable"])
    assert case(np.array(VALUES), drop=[0]).problem.inputs.tolist() == [row[1:] for row in VALUES]


@pytest.mark.parametrize("name", ["rows[1].csv", "site=north/rows.csv", "it's ü.TSV"])
def test_a_path_is_only_a_path(save, name):
    save("x\n1\n2\n", "rows1.csv")
    assert case(save(CLEAN, name)).problem.inputs.tolist() == VALUES


def test_the_database_can_read_no_other_file_and_loads_no_extension(save):
    other = save(CLEAN, "other.csv")
    with files._database(save(CLEAN)) as (database, _):
        for name in ("autoinstall_known_extensions", "autoload_known_extensions"):
            assert database.execute("SELECT current_setting(?)", [name]).fetchone() == (False,)
        with pytest.raises(duckdb.PermissionException):
            database.execute("FROM read_csv(?)", [str(other)])


def test_faulty_files_of_other_kinds(save, tmp_path):
    holed = FRAME.mask(FRAME == 1.5)
    np.save(tmp_path / "objects.npy", np.array([[{}], [{}]]), allow_pickle=True)
    np.save(tmp_path / "holed.npy", holed.to_numpy())
    np.save(tmp_path / "flat.npy", np.ones(4))
    for data, message in [
        (tmp_path / "objects.npy", "not an NPY array of numbers"),
        (tmp_path / "holed.npy", "row 1, column 1"),
        (tmp_path / "flat.npy", r"shape \(rows, features"),
        (save((tmp_path / "holed.npy").read_bytes()[:-8], "cut.npy"), "not an NPY array"),
        (parquet(holed, tmp_path / "holed.parquet"), "row 1, column 'dose'"),
        (save(CLEAN, "text.parquet"), "text.parquet: .*magic bytes"),
        (save(CLEAN, "rows.xlsx"), "must be a .csv"),
        (tmp_path / "absent.csv", "no such file"),
    ]:
        with pytest.raises(bench.UsageError, match=message):
            case(data)


def test_baselines(save, tmp_path):
    np.save(tmp_path / "row.npy", [1, 2, 3])
    for baseline, expected in [
        ("Median", [31, 1.5, 0.002]),
        ("zero", [0, 0, 0]),
        ("-0.5", [-0.5] * 3),
        (2, [2] * 3),
        ([1, 2, 3], [1, 2, 3]),
        (pd.Series({"rate": 3, "label": "x", "age": 1, "dose": 2}), [1, 2, 3]),
        (str(save("rate,age,dose\n3,1,2\n", "row.csv")), [1, 2, 3]),
        (tmp_path / "row.npy", [1, 2, 3]),
    ]:
        found = case(FRAME.assign(label=0), drop=["label"], baseline=baseline)
        assert found.problem.baseline.tolist() == [expected]
    for baseline, message in [
        ("men", "must be mean, median"),
        ("nan", "missing or infinite"),
        ([1, 2], "give one row"),
        (save(CLEAN), "one row, not 3"),
        (save("age,dose\n1,2\n", "short.csv"), "lacks the column 'rate'"),
    ]:
        with pytest.raises(bench.UsageError, match=message):
            case(FRAME, baseline=baseline)


def test_images_from_an_array_or_a_table(tmp_path):
    images = np.arange(5 * 12, dtype=np.uint8).reshape(5, 3, 2, 2)
    np.save(tmp_path / "images.npy", images)
    table = pd.DataFrame(images.reshape(5, -1)).add_prefix("pixel ")
    for found in (case(tmp_path / "images.npy"), case(table, shape="3x2x2")):
        assert found.problem.inputs.tolist() == images.tolist()
        assert found.problem.baseline.tolist() == [images.mean(0).tolist()]
    with pytest.raises(bench.UsageError, match="holds 9 numbers, but a row has 12"):
        case(table, shape="1,3,3")


def test_limits(monkeypatch):
    monkeypatch.setattr("bench.subjects.task.MAX_VALUES", 300)
    assert len(case(FRAME, rows=10**9).problem.inputs) == 3
    for data, rows, message in [
        (np.ones((500, 3)), 101, "at most 100 rows"),
        (np.ones((2, 1_000_001), bool), None, "limit is 1,000,000"),
        (FRAME, 0, "at least 2"),
    ]:
        with pytest.raises(bench.UsageError, match=message):
            case(data, rows=rows)
