"""What a cell keeps for examples.html: its attributions of many rows, and a few rows themselves.

No cell knows which method will be the pick. So each keeps the rows on which it did worst, middling
and best, and the page looks the pick's three up in the attributions of the others.
"""

import io
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from bench.core.declarations import Returns

from . import files
from .records import CellRecord
from .store import path_of

SUFFIX = ".npz"
MOST_JOINED = 2**19  # attributions, past which later rounds add none


class Row(BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    """One row as a person sees it.

    position: its place in the case. title: what the user calls it.
    target: the name of the explained output, where the model has several.
    output, start: that output on the row, and on the reference.
    names, cells, numbers, question, answer: as in `Shown`.
    picture: for an image, a PNG or JPEG file.
    """

    position: int
    title: str
    target: str
    output: float
    start: float
    names: list[str] = []
    cells: list[str] | None = None
    numbers: list[list[float | None]] | None = None
    picture: bytes | None = None
    question: str | None = None
    answer: str | None = None


class About(BaseModel):
    """What a file of examples holds beside the attributions.

    case, total: the case's name, and how many rows it has.
    positions: the rows whose attributions are kept, the same for every method that ran on them.
    metric, scores: what the rows were judged by, if anything, and its value on each kept row.
    rows: a few of the kept rows, the worst first.
    returns: what the method's values are. starts: its base value on each kept row. Older runs have
        neither.
    """

    case: str
    total: int
    is_text: bool
    positions: list[int]
    metric: str | None
    scores: list[float]
    rows: list[Row]
    returns: Returns = "contributions"
    starts: list[float] = []
    lower_is_better: bool = False


@dataclass(frozen=True)
class Examples:
    """One cell's file. `values` is (kept rows, features), or (kept rows, height, width)."""

    about: About
    values: np.ndarray


def path(folder: Path, cell: CellRecord) -> Path:
    return folder / "example-rows" / (path_of(folder, cell).stem + SUFFIX)


def encoded(examples: Examples) -> bytes:
    """Each row is kept to three digits of its largest value, which is all that a picture needs."""
    values = examples.values
    largest = np.abs(values).max(axis=tuple(range(1, values.ndim)), keepdims=True)
    shares = (values / np.where(largest > 0, largest, 1)).astype(np.float16)
    about = np.frombuffer(examples.about.model_dump_json().encode(), np.uint8)
    content = io.BytesIO()
    np.savez_compressed(content, about=about, largest=largest, shares=shares)
    return content.getvalue()


def _decoded(content: bytes) -> Examples:
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        about = About.model_validate_json(arrays["about"].tobytes())
        return Examples(about, arrays["shares"] * arrays["largest"])


def add(file: Path, content: bytes, start: int) -> None:
    """Write a round's examples, whose rows begin at `start`, together with the earlier rounds'."""
    earlier = read(file) if start else None
    if earlier is None:
        files.write(file, content)
    elif earlier.values.size < MOST_JOINED and earlier.about.total <= start:
        files.write(file, encoded(_joined(earlier, _decoded(content), start)))


def _joined(earlier: Examples, later: Examples, start: int) -> Examples:
    old, new = earlier.about, later.about
    about = old.model_copy(update={"total": start + new.total, "starts": old.starts + new.starts})
    about.positions = [*old.positions, *(start + position for position in new.positions)]
    if old.metric != new.metric:
        return earlier
    if old.scores:
        about.scores = old.scores + new.scores
        score = dict(zip(about.positions, about.scores, strict=True))
        rows = [row.model_copy(update={"position": start + row.position}) for row in new.rows]
        rows = sorted([*old.rows, *rows], key=lambda row: score[row.position])
        if old.lower_is_better:
            rows.reverse()
        middle = np.median(about.scores)
        middling = min(rows[1:-1], key=lambda row: abs(score[row.position] - middle))
        about.rows = [rows[0], middling, rows[-1]]
    # Texts are padded to the longest of their own round.
    width = max(earlier.values.shape[-1], later.values.shape[-1])
    padded = [
        np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, width - values.shape[-1])])
        for values in (earlier.values, later.values)
    ]
    return Examples(about, np.concatenate(padded))


def read(file: Path) -> Examples | None:
    """None if the file is missing or damaged, since a report needs no examples."""
    try:
        return _decoded(file.read_bytes())
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        return None
