"""A model on a table or on an array of numbers."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core import batching
from bench.core.case import Case, Shown
from bench.core.problem import Kind, Problem
from bench.errors import UsageError
from bench.subjects import features
from bench.subjects.files.source import Reading, from_object
from bench.subjects.images import tensors
from bench.subjects.names import columns_in
from bench.subjects.options import Options
from bench.subjects.reference import Rows, reference_of
from bench.subjects.rows import is_pandas, is_sparse, joined, names_of, take
from bench.subjects.subject import Subject

from .encoding import encoding_of


class Table(Subject):
    """`data` sets the columns, and gives the reference unless the options do.

    default: the baseline where the options give neither one nor a background.
    positions: where the rows of `data` are in the user's file, for messages.
    """

    def __init__(
        self,
        model: Any,
        data: Rows,
        options: Options,
        default: str = "sample",
        positions: Tensor | None = None,
    ) -> None:
        options.refuse("tables and arrays", "tokenizer")
        if options.shape is None and features.image_axes(tuple(data.rows.shape[1:])) is None:
            options.refuse("tables and arrays", "processor")
        self.encoding = encoding = encoding_of(model, data.rows, options, positions)
        self.outputs = tensors.with_classes(encoding.outputs, model)
        self.features = features.choose(options, encoding.shape, encoding.names)
        self.sparse = is_sparse(data.rows)
        self.batch = options.batch or encoding.batch
        self.batch_fitted = self.batch is None
        if self.kind == "image":
            tensors.prefer_channels_last(encoding.model, encoding.encode(take(data.rows, [0, 0])))
        self.start = reference_of(encoding, data, options, default, self.features.groups)
        self.reference, self.picks = self.start.about, self.start.picks
        self.notes = [note for note in (self.features.note, *encoding.notes) if note]
        if options.processor is not None:
            self.notes.append("the rows are taken for the model's inputs, and are not processed")

    @property
    def kind(self) -> Kind:
        shape = self.encoding.shape
        if len(shape) == 1:
            return "table"
        return "image" if features.is_large_image(shape) else "array"

    def prepared(self, rows: Any, options: Options) -> Any:
        return plain_rows(rows, options)

    def case(self, rows: Any, positions: Tensor | None = None) -> Case:
        inputs = self.encoding.encode(rows, "the data", positions)
        problem = Problem(
            self.encoding.model,
            inputs,
            tensors.blurred(inputs) if self.start.blurs else self.start.baseline,
            self.start.background,
            averaged=self.start.averaged,
            groups=self.features.groups,
            codes=self.encoding.codes,
            batch=self.batch,
            batch_fitted=self.batch_fitted,
            kind=self.kind,
        )
        if self.batch is None:
            self.batch = batching.fitted(problem).batch_rows
            problem = replace(problem, batch=self.batch)
        return Case(
            "rows",
            problem,
            feature_names=self.features.names,
            players_only=self.sparse,
            show=partial(self._shown, rows, problem),
        )

    def explain_failure(self, inputs: Tensor, positions: Tensor) -> None:
        self.encoding.check(inputs, positions.tolist(), "the data")

    def cells(self, rows: Any) -> np.ndarray | None:
        """A group shows its one filled column, as when one-hot, or else how many it holds."""
        encoding = self.encoding
        if len(encoding.shape) > 1:
            return None
        if encoding.codes and is_pandas(rows):
            values = self._used_columns(rows).to_numpy(object)
        else:
            values = encoding.encode(rows).double().numpy(force=True)
        if (groups := self.features.groups) is None:
            return values
        names = np.array(encoding.names or range(values.shape[1]), dtype=object)
        shown = np.empty((len(values), len(self.features.names or ())), dtype=object)
        for group in range(shown.shape[1]):
            members = (groups[0] == group).expand(len(names)).numpy()
            some = values[:, members]
            if some.shape[1] == 1:
                shown[:, group] = some[:, 0]
                continue
            filled = ~np.isin(some.astype(str), ("0", "0.0", "False"))
            one = names[members][filled.argmax(1)]
            shown[:, group] = np.where(filled.sum(1) == 1, one, f"{some.shape[1]} columns")
        return shown

    def _used_columns(self, frame: Any) -> Any:
        encoding, own = self.encoding, names_of(frame)
        if encoding.names and own:
            return frame.iloc[:, columns_in(encoding.names, own, "the data")]
        if encoding.places and frame.shape[1] > encoding.shape[0]:
            return frame.iloc[:, list(encoding.places)]
        return frame

    def _shown(self, rows: Any, problem: Problem, row: int) -> Shown:
        names = self.features.names or tuple(map(str, range(problem.features)))
        if (cells := self.cells(take(rows, [row]))) is None:
            return Shown(names, pixels=pixels_of(problem.inputs[row]))
        return Shown(names, [_cell(value) for value in cells[0]])


def plain_rows(data: Any, options: Options) -> Any:
    """A DataFrame, array, tensor or CSR matrix of all the rows, less any dropped columns."""
    if isinstance(data, tuple) and any(np.ndim(part) > 1 for part in data):
        raise UsageError("give several inputs as tensors or arrays, not as lists or tables")
    usable = is_pandas(data) or isinstance(data, Tensor) or type(data) is np.ndarray
    if usable and not options.dropped and data.ndim >= 2 and 0 not in data.shape:
        return data
    drop = Reading(options.dropped, keeps_index=options.keeps_index)
    chunks = tuple(from_object(data, drop, "the inputs").chunks())
    return chunks[0] if len(chunks) == 1 else joined(chunks)


def _cell(value: Any) -> str:
    if value is None or str(value) in ("nan", "<NA>", "NaT"):
        return "missing"
    if not isinstance(value, float | np.floating):
        return str(value)
    return f"{value:.15g}" if value.is_integer() else f"{value:.6g}"


def pixels_of(values: Tensor) -> Tensor | None:
    """An image's numbers, stretched to bytes for display."""
    if (axes := features.image_axes(tuple(values.shape))) is None:
        return None
    pixels = (values if axes == (0, 1) else values.permute(1, 2, 0)).float().cpu()
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].expand(-1, -1, 3)
    low, high = pixels.aminmax()
    return ((pixels - low) / (high - low).clamp(min=1e-12) * 255).round().to(torch.uint8)
