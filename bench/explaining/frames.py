"""An explanation as a DataFrame."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bench.subjects.files.source import MAX_COLUMNS
from bench.subjects.rows import is_pandas

if TYPE_CHECKING:
    from .explanation import Explanation


def frame_of(rows: "Explanation") -> pd.DataFrame:
    about, values, names = _about(rows), rows.values, rows.feature_names
    values = values.reshape(len(rows), rows.whole.case.problem.features)
    if rows.kind == "text":
        lengths = np.array([len(words) for words in names])
        words = [word for text in names for word in text]
        return _long(about, values, np.arange(values.shape[1]) < lengths[:, None], words)
    if len(names) > MAX_COLUMNS:
        kept = values != 0
        kept[:, 0] |= ~kept.any(1)  # so that every row has a line
        return _long(about, values, kept, np.array(names, dtype=object)[kept.nonzero()[1]])
    ours = pd.DataFrame({_unlike(name, names): column for name, column in about.items()})
    frame = pd.concat([ours, pd.DataFrame(values, columns=names)], axis=1)
    if is_pandas(rows.whole.rows):
        frame.index = rows.whole.rows.index[rows.index]
    return frame


def _about(rows: "Explanation") -> dict[str, Any]:
    case = rows.whole.case
    about = {"row": rows.part_of(case.row_numbers)}
    if case.row_names is not None:
        about["name"] = [case.row_names[row] for row in rows.index]
    return about | {"target": rows.target, "output": rows.output, "base_value": rows.base_value}


def _long(about: dict[str, Any], values: np.ndarray, kept: np.ndarray, names: Any) -> pd.DataFrame:
    """A line for each of the `kept` values, whose features have these `names`."""
    owners, positions = kept.nonzero()
    frame = pd.DataFrame(about).iloc[owners].reset_index(drop=True)
    return frame.assign(position=positions, feature=names, attribution=values[kept])


def _unlike(name: str, taken: list[str]) -> str:
    """Our column's name, with underscores before it where a feature has the same one."""
    while name in taken:
        name = f"_{name}"
    return name
