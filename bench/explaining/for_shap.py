"""An explanation in the forms that SHAP's plots take."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import shap

if TYPE_CHECKING:
    from .explanation import Explanation


def converted(rows: "Explanation", flat: bool) -> shap.Explanation:
    if rows.kind == "text":
        return _by_word(rows) if flat else _of_texts(rows)
    if not flat and (maps := rows.maps()) is not None and rows[0].shown()[0].pixels is not None:
        pixels = np.stack([np.asarray(shown.pixels) for shown in rows.shown()])
        by_colour = np.repeat(maps[..., None] / 3, 3, -1)
        return shap.Explanation(by_colour, rows.base_value, pixels / 255)
    cells = rows.cells()
    return shap.Explanation(
        rows.values.reshape(len(rows), -1),
        rows.base_value,
        None if cells is None else _sortable(cells.copy()),
        feature_names=rows.feature_names,
    )


def _sortable(cells: np.ndarray) -> np.ndarray:
    """SHAP sorts a column's cells, so a missing one is text among texts, and otherwise NaN."""
    for column in cells.T if cells.dtype == object else ():
        missing = pd.isna(column)
        is_text = any(isinstance(cell, str) for cell in column[~missing][:1])
        column[missing] = "missing" if is_text else np.nan
    return cells


def _by_word(rows: "Explanation") -> shap.Explanation:
    """A column for each distinct word, with how often a text has it and the sum of its values."""
    names = rows.feature_names
    columns, words = pd.factorize(np.array([word for text in names for word in text], dtype=object))
    lengths = np.array([len(text) for text in names])
    owners, positions = (np.arange(lengths.max()) < lengths[:, None]).nonzero()
    values, counts = np.zeros((2, len(names), len(words)))
    np.add.at(values, (owners, columns), rows.values[owners, positions])
    np.add.at(counts, (owners, columns), 1)
    return shap.Explanation(values, rows.base_value, counts, feature_names=list(words))


def _of_texts(rows: "Explanation") -> shap.Explanation:
    """SHAP joins a text's pieces as they are, so each word carries the space after it."""
    names = rows.feature_names
    values = [own[: len(words)] for own, words in zip(rows.values, names, strict=True)]
    pieces = [np.array([f"{word} " for word in words], dtype=object) for words in names]
    return shap.Explanation(_ragged(values), rows.base_value, tuple(pieces), feature_names=names)


def _ragged(arrays: list[np.ndarray]) -> Any:
    alike = len({len(array) for array in arrays}) == 1
    return np.stack(arrays) if alike else np.array(arrays, dtype=object)
