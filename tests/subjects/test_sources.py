"""Parquet, Excel, arrays and objects give what their own libraries give, and the same sample."""

from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pandas.testing import assert_frame_equal
from scipy import sparse

import bench
from bench.subjects.files.opening import open_file
from bench.subjects.files.sample import draw
from bench.subjects.files.source import Reading, from_object
from bench.subjects.rows import LINE, Label, labels_of, take

FRAME = pd.DataFrame(
    {
        "town": ["Oslo", None, "Rome", "?"],
        "age": [31, 45, 27, 60],
        "dose": [1.234, np.nan, 2.5, 4],
        "paid": [True, False, True, True],
        "day": pd.to_datetime(["2024-01-31 00:00", None, "2024-02-01 10:30", "2023-05-06 00:00"]),
    }
)


def table(path, drop=(), **options):
    with open_file(path, Reading(drop, **options)) as source:
        chunks = list(source.chunks())
    assert all(chunk.dtypes.equals(chunks[0].dtypes) for chunk in chunks)
    return pd.concat(chunks), source


def sample_of(data, size=50, drop=()):
    if not hasattr(data, "suffix"):
        return draw(from_object(data, Reading(drop), "the data"), lambda features: size)
    with open_file(data, Reading(drop)) as source:
        return draw(source, lambda features: size)


def test_parquet_reads_as_in_pandas(tmp_path):
    frame = FRAME.assign(
        AGE=np.arange(4, dtype=np.int8),
        month=["2023_01", "2023_02", "007", "1"],
        size=pd.Categorical(["s", "l", None, "s"], ["s", "m", "l"], ordered=True),
        count=pd.array([1, 2, None, 4], "Int32"),
        single=np.float32(0.1),
        zoned=FRAME["day"].dt.tz_localize("Europe/Oslo"),
    ).set_index(pd.Index([7, 3, 9, 1], name="id"))
    path = tmp_path / "rows.PARQUET"
    frame.to_parquet(path, row_group_size=2)
    for drop in ((), ["id"]):
        found, source = table(path, drop)
        assert_frame_equal(found, pd.read_parquet(path).reset_index(drop=True), check_exact=True)
        assert source.names == tuple(frame.columns)
        assert source.notes == ["pandas' index ('id') is not a feature"]


def test_parquet_has_one_type_for_a_column_whatever_its_groups_of_rows_hold(tmp_path):
    path = tmp_path / "rows.parquet"
    groups = [
        pa.table(
            {
                "n": n,
                "paid": paid,
                "kind": pa.array(kind).dictionary_encode(),
                "id": ids,
                "price": [Decimal("1.25")] * 2,
            }
        )
        for n, paid, kind, ids in [
            ([1, 2], [True, False], ["b", "a"], [2**53 + 1, 1]),
            ([None, 4], [None, True], ["c", "b"], [None, 2]),
        ]
    ]
    with pq.ParquetWriter(path, groups[0].schema) as writer:
        for group in groups:
            writer.write_table(group)
    found, _ = table(path)
    assert_frame_equal(found.iloc[:, :3], pd.read_parquet(path).iloc[:, :3])
    assert found["id"].tolist() == [2**53 + 1, 1, pd.NA, 2]
    assert found["price"].to_numpy().tolist() == [1.25] * 4 and found["price"].dtype == float


def test_parquet_without_names_keeps_pandas_labels(tmp_path):
    frame = pd.DataFrame(np.eye(3))
    frame.to_parquet(tmp_path / "rows.parquet")
    found, source = table(tmp_path / "rows.parquet", ["0"])
    assert_frame_equal(found, frame.drop(columns=0))
    assert source.names is None


def test_a_sheet_reads_as_in_pandas(tmp_path):
    clean, dressed = tmp_path / "clean.xlsx", tmp_path / "dressed.xlsx"
    FRAME.to_excel(clean, index=False)
    right = pd.read_excel(clean).astype({"day": "datetime64[us]"})  # pandas 2 counts nanoseconds
    assert_frame_equal(table(clean)[0], right, check_exact=True)
    assert_frame_equal(table(clean, decimal=",")[0], right, check_exact=True)

    with pd.ExcelWriter(dressed) as writer:
        pd.DataFrame({"Read me": ["From the clinic"]}).to_excel(writer, sheet_name="A", index=False)
        FRAME.to_excel(writer, sheet_name="Rows", index=False, startrow=2, startcol=1)
    book = openpyxl.load_workbook(dressed)
    book["Rows"]["B1"] = "Trial 7"
    book.save(dressed)
    found, source = table(dressed)
    assert_frame_equal(found, right, check_exact=True)
    for note in ("title 'Trial 7'", "sheet 'Rows', not 'A'"):
        assert note in "\n".join(source.notes)

    book["Rows"].append([None, "Total", 163, 7.734])
    book.save(dressed)
    with pytest.raises(bench.UsageError, match=r"line 8 \('Total 163 7.734'\) holds totals"):
        table(dressed)


def test_a_last_column_without_a_name_does_not_shift_a_sheets_names(tmp_path):
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1, 2, 3], [4, 5, 6]):
        book.active.append(row)
    book.save(tmp_path / "rows.xlsx")
    assert_frame_equal(table(tmp_path / "rows.xlsx")[0], pd.read_excel(tmp_path / "rows.xlsx"))


def test_every_format_gives_the_same_sample_and_the_mean_of_all_rows(tmp_path, monkeypatch):
    for module in ("source", "parquet"):
        monkeypatch.setattr(f"bench.subjects.files.{module}.CHUNK_VALUES", 3000)
    monkeypatch.setattr("bench.subjects.files.cells.BLOCK_CHARACTERS", 20_000)
    values = np.random.default_rng(0).normal(size=(10_000, 3)).round(3)
    values[:, 0], values[:, 2] = np.arange(len(values)), 0.1
    values[:1500, 2] = values[::7, 1] = np.nan
    frame = pd.DataFrame(values, columns=["a", "b", "c"])
    np.save(tmp_path / "r.npy", np.asfortranarray(values).astype(">f8"))
    frame.to_csv(tmp_path / "r.csv", index=False)
    frame.to_parquet(tmp_path / "r.parquet")
    sparse.save_npz(tmp_path / "r.npz", sparse.coo_matrix(values))
    forms = [
        (frame, pd.DataFrame),
        (values, np.ndarray),
        (torch.tensor(values, requires_grad=True), torch.Tensor),
        (pa.table(frame), pd.DataFrame),
        (sparse.csc_array(values), sparse.csr_array),
        (tmp_path / "r.npy", np.ndarray),
        (tmp_path / "r.csv", pd.DataFrame),
        (tmp_path / "r.parquet", pd.DataFrame),
        (tmp_path / "r.npz", (sparse.csr_matrix, sparse.csr_array)),
    ]
    positions = sample_of(values, 200).positions
    assert np.histogram(positions, 4, (0, 10_000))[0].min() > 30
    assert sample_of(values, 20).positions.equal(positions[:20])
    for form, kind in forms:
        found = sample_of(form, 200)
        assert isinstance(found.rows, kind) and found.total == 10_000
        assert found.positions.equal(positions)
        some = take(found.rows, torch.tensor([5, 0, 199]))
        dense = some.toarray() if sparse.issparse(some) else np.asarray(some)
        np.testing.assert_array_equal(dense, values[positions[[5, 0, 199]]])
        np.testing.assert_allclose(found.mean, np.nanmean(values, 0), rtol=1e-9)
        assert sparse.issparse(some) or found.mean[2] == 0.1, "a constant column stays exact"


def test_objects_keep_their_types():
    frame = FRAME.assign(kind=pd.Categorical([1, 2, 1, 1]), n=pd.array([1, None, 2, 6], "Int8"))
    found = sample_of(frame)
    assert_frame_equal(found.rows.sort_index(), frame)
    np.testing.assert_allclose(found.mean, [np.nan, 40.75, 2.578, 0.75, np.nan, np.nan, 3])

    ids = torch.tensor([[2**53 + 1], [2**53 + 1]])
    for data in (ids, ids.numpy(), ids.bfloat16(), np.ones((2, 3, 4), np.uint8)):
        found = sample_of(data)
        assert found.rows.dtype == data.dtype and (found.rows == data).all()
        assert found.mean.shape == data.shape[1:] and found.mean.dtype == torch.float64

    rows = [["a", 1], ["b", 2]]
    assert sample_of(rows).rows.sort_index().to_numpy().tolist() == rows
    np.testing.assert_array_equal(sample_of(np.array(rows, object)).mean, [np.nan, 1.5])
    np.testing.assert_array_equal(sample_of(np.ma.masked_equal([[1], [9], [2]], 9)).mean, [1.5])


def test_columns_without_names_are_dropped_by_position():
    values = np.arange(6.0).reshape(2, 3)
    for data in (values, pd.DataFrame(values), sparse.csr_matrix(values)):
        assert from_object(data, Reading(["0"]), "the data").names is None
        assert sample_of(data, drop=["0"]).mean.tolist() == [2.5, 3.5]


def test_one_row_needs_no_axis_for_rows(tmp_path):
    np.save(tmp_path / "row.npy", [1, 2, 3])
    with open_file(tmp_path / "row.npy", Reading(one_row=True)) as source:
        assert next(source.chunks()).tolist() == [[1, 2, 3]]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a data file was unpickled",)


def test_faulty_data_is_refused_with_the_cause(tmp_path):
    endless = np.array([[1, 2], [3, np.inf]])
    np.save(tmp_path / "objects.npy", np.array([[Trap()]]), allow_pickle=True)
    np.savez(tmp_path / "objects.npz", format=np.array(Trap()))
    np.savez(tmp_path / "dense.npz", rows=np.eye(2))
    np.savez(
        tmp_path / "beyond.npz", format="csr", shape=[1, 2], data=[1], indices=[9], indptr=[0, 1]
    )
    np.save(tmp_path / "flat.npy", np.ones(4))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "flat.npy").read_bytes()[:-8])
    pd.DataFrame({"tags": [[1], [2]]}).to_parquet(tmp_path / "lists.parquet")
    FRAME[:0].to_parquet(tmp_path / "empty.parquet")
    for name in ("text.parquet", "text.xlsx", "text.npz", "text.json"):
        (tmp_path / name).write_text("a,b\n1,2\n3,4\n")
    for data, message in [
        (tmp_path / "objects.npy", "not an NPY array of numbers"),
        (tmp_path / "cut.npy", "not an NPY array"),
        (tmp_path / "flat.npy", r"shape \(rows, features"),
        (tmp_path / "objects.npz", "not a matrix from scipy.sparse.save_npz"),
        (tmp_path / "dense.npz", "save a dense array as .npy"),
        (tmp_path / "beyond.npz", "not a matrix"),
        (tmp_path / "text.npz", "not a matrix"),
        (tmp_path / "lists.parquet", "column 'tags' holds list"),
        (tmp_path / "empty.parquet", "there are no rows"),
        (tmp_path / "text.parquet", "text.parquet: not a readable Parquet file"),
        (tmp_path / "text.xlsx", "not an Excel workbook"),
        (tmp_path / "text.json", "must be a .csv"),
        (tmp_path / "absent.csv", "no such file"),
        (endless, "infinite value in the data in row 1, column 1"),
        (torch.tensor(endless), "row 1, column 1"),
        (sparse.csr_matrix(endless), "row 1, column 1"),
        (FRAME.replace(2.5, -np.inf), "row 2, column 'dose'"),
        (FRAME[["age", "age"]], "more than one column is named 'age'"),
        (np.ones((2, 2), complex), "real numbers"),
        ([[1, 2], [3]], "cannot read the data as rows"),
        (np.ones((2, 1_000_001), bool), "limit is 1,000,000"),
    ]:
        with pytest.raises(bench.UsageError, match=message):
            sample_of(data)


def listed_labels(frame):
    return {label: cells.tolist() for label, cells in labels_of(frame).items()}


def test_a_sheet_has_ids_text_and_the_numbers_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    rows = [["007", 2134, "a\nb", "2024-01-31 10:00:00"], [], [8, 1.5, "NA", "2024-02-01 10:00:00"]]
    for row in (["Key", "zip", "note", "typed"], *rows):
        book.active.append(row)
    book.save(path := tmp_path / "rows.xlsx")
    found, source = table(path, id="key", as_text=["zip"])
    assert listed_labels(found) == {Label("Key"): ["007", "8"], LINE: [2, 4]}
    assert found["zip"].tolist() == ["2134", "1.5"] and source.doubts == {"note": "NA"}
    assert found["typed"].tolist() == [rows[0][3], rows[2][3]]


@pytest.mark.parametrize("ids", [["007", "08", "1"], [9, 4, 7], range(10, 16, 2)], ids=str)
@pytest.mark.parametrize("as_index", [False, True])
def test_ids_of_parquet_and_of_frames(tmp_path, ids, as_index):
    features = pd.DataFrame({"x": [0.5, 1, 2], "y": ["a", "b", "c"]})
    frame = features.set_axis(pd.Index(ids, name="Key"))
    frame = frame if as_index else frame.reset_index()
    before = frame.copy()
    frame.to_parquet(path := tmp_path / "rows.parquet", row_group_size=2)
    reading = Reading(id="key", as_text=["y"])
    for found in (
        table(path, id="key", as_text=["y"])[0],
        pd.concat(from_object(frame, reading, "the data").chunks()),
        reading.of_frame(frame),
    ):
        assert listed_labels(found) == {Label("Key"): list(ids)}
        assert_frame_equal(found.reset_index(drop=True), features)
    assert_frame_equal(frame, before)
    assert_frame_equal(Reading(id="key", optional=True).of_frame(features), features)


def test_numbers_that_were_never_text_cannot_be_kept_as_written(tmp_path):
    FRAME.to_parquet(path := tmp_path / "rows.parquet")
    reading = Reading(as_text=["age"])
    for read in (
        lambda: table(path, as_text=["age"]),
        lambda: reading.of_frame(FRAME),
        lambda: from_object(FRAME, reading, "the data"),
    ):
        with pytest.raises(bench.UsageError, match="column 'age' is to be kept as text"):
            read()
    with pytest.raises(bench.UsageError, match="column '0' is to be kept as text"):
        from_object(np.eye(2), Reading(as_text=["0"]), "the data")
    with pytest.raises(bench.UsageError, match="cannot carry a column of ids"):
        from_object(np.eye(2), Reading(id="0"), "the data")


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_file_without_rows_is_refused(name, tmp_path):
    FRAME[:0].to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").touch()
    with pytest.raises(bench.UsageError, match=f"{name}: there are no rows"):
        bench.explain(len, tmp_path / name)
