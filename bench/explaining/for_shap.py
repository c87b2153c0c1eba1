"""An explanation in the forms that SHAP's plots take."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import shap
import torch

from bench.subjects import features

if TYPE_CHECKING:
    from .explanation import Explanation


def converted(rows: "Explanation", flat: bool) -> shap.Explanation:
    if rows.kind == "text":
        return _by_word(rows) if flat else _of_texts(rows)
    axes = features.image_axes(tuple(rows.whole.case.problem.inputs.shape[1:]))
    if axes is not None and not flat:
        return _of_images(rows, axes)
    cells = rows.whole.subject.cells(rows.whole.rows)
    return shap.Explanation(
        rows.values.reshape(len(rows), -1),
        rows.base_value,
        None if cells is None else _sortable(cells[rows.index]),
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


def _of_images(rows: "Explanation", axes: tuple[int, int]) -> shap.Explanation:
    """(rows, height, width, 3), with each feature's value spread evenly over its pixels."""
    index = torch.from_numpy(rows.index).to(rows.whole.outputs.device)
    problem, values = rows.whole.case.problem.take(index), rows.whole.answer.values[index].float()
    sizes = problem.by_feature(torch.ones_like(problem.inputs, dtype=values.dtype))
    maps = problem.by_number(values / sizes).sum(3 if axes == (0, 1) else 1).numpy(force=True)
    pixels = np.stack([np.asarray(shown.pixels) for shown in rows.shown()])
    return shap.Explanation(np.repeat(maps[..., None] / 3, 3, -1), rows.base_value, pixels / 255)
