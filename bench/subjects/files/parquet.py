"""A Parquet file as pandas reads it, a batch at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bench.errors import UsageError, describe
from bench.subjects.rows import EXACT, labels_of, listing

from .delimited import exact_integers
from .source import CHUNK_VALUES, Reading, Source, finite, labelled, require_narrow, require_text


@contextmanager
def open_parquet(path: Path, reading: Reading) -> Iterator[Source]:
    with path.open("rb") as opened:
        # Without these settings a whole group of rows is held, which may be the whole file.
        with _named_errors():
            source = _source(pq.ParquetFile(opened, pre_buffer=False, buffer_size=2**14), reading)
        yield source


@contextmanager
def _named_errors() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"not a readable Parquet file ({describe(error)})") from None


def _source(file: pq.ParquetFile, reading: Reading) -> Source:
    schema = file.schema_arrow
    require_narrow(len(schema))
    empty = schema.empty_table().to_pandas()
    stored = (schema.pandas_metadata or {}).get("index_columns", [])
    index = [name for name in stored if name in schema.names]
    # pandas stores a range as its ends, and any other index as a column.
    ranges = {part["name"]: part for part in stored if isinstance(part, dict) and part["name"]}
    fields = [field for field in schema if field.name not in index]
    asked = replace(reading, drop=[name for name in reading.drop if name not in [*index, *ranges]])
    levels = [None, *index, *ranges]
    empty.index = pd.MultiIndex.from_arrays([[]] * len(levels), names=levels)
    features, chosen = asked.select_frame(empty)
    label = next(iter(labels_of(features)), None)
    for at, name in chosen.as_text.items():
        kind = fields[at].type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        if kind not in (pa.string(), pa.large_string(), pa.string_view()):
            require_text(name, kind)
    ids = fields[chosen.id[0]].name if chosen.id else label.name if label else None
    notes = chosen.notes
    if others := [name for name in index if name != ids]:
        notes.append(f"pandas' index ({listing(others)}) is not a feature")
    fields = [fields[at] for at in chosen.kept]
    for field in fields:
        if pa.types.is_nested(field.type):
            raise UsageError(f"column {field.name!r} holds {field.type} values; drop it")
    wanted = [field.name for field in fields]
    dtypes = _dtypes(file, dict(zip(wanted, features.dtypes, strict=True)))

    def chunks() -> Iterator[pd.DataFrame]:
        start = 0
        with _named_errors():
            for batch in _batches(file, [*wanted, ids] if ids and ids in schema.names else wanted):
                frame = batch.select(wanted).to_pandas(use_threads=False)
                frame.columns = features.columns
                frame.index = pd.RangeIndex(start, start + len(batch))
                for name, dtype in dtypes.items():
                    at = batch.schema.get_field_index(name)
                    frame.isetitem(at, _as(frame.iloc[:, at], batch[at], dtype))
                start += len(batch)
                if label and ids in schema.names:  # as objects, or a gap would make 7 into 7.0
                    values = batch[ids].to_pandas(integer_object_nulls=True)
                    frame = labelled(frame, {label: values})
                elif label:
                    values = ranges[ids]["start"] + ranges[ids]["step"] * frame.index
                    frame = labelled(frame, {label: values})
                yield frame

    return Source(lambda: finite(chunks(), "the data", chosen.names), chosen.names, notes)


def _batches(file: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    rows = max(256, CHUNK_VALUES // len(names))
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(rows, [group], names, use_threads=False):
            yield batch.select(names)


def _dtypes(file: pq.ParquetFile, usual: dict[str, Any]) -> dict[str, Any]:
    """The whole file's type for each column in which a batch alone might get another.

    One missing cell makes floats of integers, and each group of rows has its own categories.
    """
    schema = file.schema_arrow
    found: dict[str, Any] = {
        name: np.float64 for name in usual if pa.types.is_decimal(schema.field(name).type)
    }
    levels: dict[str, list[pa.Array]] = {
        name: [] for name, dtype in usual.items() if isinstance(dtype, pd.CategoricalDtype)
    }
    plain = [n for n, dtype in usual.items() if isinstance(dtype, np.dtype) and dtype.kind in "biu"]
    large = set()
    for batch in _batches(file, [*levels, *plain]) if levels or plain else ():
        for name in levels:
            levels[name] = [pa.concat_arrays([*levels[name], batch[name].dictionary]).unique()]
        for name in plain:
            if batch[name].null_count:
                found[name] = object if usual[name].kind == "b" else np.float64
            if max(abs(end.as_py() or 0) for end in pc.min_max(batch[name]).values()) > EXACT:
                large.add(name)
    found.update(dict.fromkeys(large & set(found), int))
    for name, parts in levels.items():
        if parts:
            found[name] = pd.CategoricalDtype(pd.Index(parts[0].to_pandas()), usual[name].ordered)
    return found


def _as(cells: pd.Series, stored: pa.Array, dtype: Any) -> Any:
    if dtype is int:
        return exact_integers(stored)
    if isinstance(dtype, pd.CategoricalDtype):  # astype would keep the order of the batch's own
        return cells.cat.set_categories(dtype.categories)
    return cells.astype(dtype)
