"""An estimator as a function of a float64 tensor."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.errors import UsageError, describe
from bench.subjects.models.estimators import Predictor, is_bare_trees
from bench.subjects.models.wrappers import as_outputs

from ..rows import Names, is_sparse, listing
from .cells import BadCell, as_number
from .converter import Converter, Form, as_rows, bad_cell, in_form

# Cells in one pass of `check`.
PASS_CELLS = 2**21
TREE_ROWS = 1000  # of each pass, that trees get beside the extreme rows


@dataclass(eq=False)
class TableModel:
    """Maps rows (rows, columns), as `encode` makes them, to (rows, outputs).

    original: the user's own object.
    accepted: one row (1, columns) that the model is known to take.
    own_form: how the model's library takes rows, where `given` has a quicker way.
    verbatim: whether the model takes the user's rows as they are, so that no cell is retyped.
    precision: of the model's own answer. XGBoost's is float32, whatever type the outputs have.
    by_position: whether it is seen to know the data's named columns only by their order.
    """

    original: Any
    converter: Converter
    predictor: Predictor
    accepted: Tensor
    own_form: Form
    verbatim: bool
    notes: tuple[str, ...] = ()
    precision: torch.dtype = torch.float64
    by_position: bool = False

    def __call__(self, rows: Tensor) -> Tensor:
        answer = as_outputs(self.predictor(self.converter.given(rows)), rows)
        return self.predictor.finished(answer)

    def own_answer(self, rows: Any, what: str = "the data") -> Tensor:
        """(rows, outputs): the untouched model on the user's own rows, without our encoding."""
        converter, rows = self.converter, as_rows(rows, what)
        if self.sparse:
            matrix = rows if is_sparse(rows) else self.given(self.encode(rows, what))
            return self.predictor.own(matrix.astype(np.float32 if converter.single else float))
        frame = converter.layout.in_model_order(rows.toarray() if is_sparse(rows) else rows, what)
        if self.verbatim:
            # Later rows may lack the types that the first had.
            with suppress(Exception):
                return self.predictor.own(in_form(frame.copy(), self.own_form, converter.schema))
        self.encode(rows, what)  # names a cell that cannot be retyped
        given = in_form(converter.retyped(frame), self.own_form, converter.schema)
        return self.predictor.own(given)

    def unseen(self, rows: Tensor | None = None) -> dict[Any, list[Any]]:
        """Each column's values that the model was not fitted on: in `rows`, or all so far."""
        found = {}
        for at, column in self.converter.coded.items():
            values = column.values[len(column.fitted.values) :] if column.fitted else []
            if values and rows is not None:
                codes = rows[:, at].numpy(force=True)
                values = [column.cell(code) for code in np.unique(codes[column.unseen(codes)])]
            if values:
                found[self.converter.name(at)] = values
        return found

    def unseen_notes(self, rows: Tensor | None = None, most: int | None = None) -> list[str]:
        """A note for each column of `unseen`, which quotes its first `most` values."""
        return [
            f"column {name!r} has values that the model was not fitted on, such as "
            + listing(values[:most])
            for name, values in self.unseen(rows).items()
        ]

    @property
    def takes_cells(self) -> bool:
        """Whether `on_cells` applies."""
        return self.sparse and not self.converter.coded

    def on_cells(self, cells: Tensor, columns: Tensor) -> Tensor:
        """The model on sparse rows, given as some cells (rows, k) and their columns."""
        answer = as_outputs(self.predictor(self.converter.given_cells(cells, columns)), cells)
        return self.predictor.finished(answer)

    @property
    def output(self) -> str:
        """One of "probability", "margin" and "prediction"."""
        return self.predictor.output

    @property
    def about(self) -> str:
        return self.predictor.about

    @property
    def classes(self) -> list[Any] | None:
        """The label of each output, where the outputs are classes."""
        return self.predictor.classes

    @property
    def names(self) -> Names | None:
        """The columns in use, in the data's order and spelling."""
        return self.converter.layout.names

    @property
    def positions(self) -> tuple[int, ...]:
        """Where the columns in use lie among all those of the sample."""
        return self.converter.layout.positions

    @property
    def order(self) -> tuple[int, ...]:
        """Column i of `given(rows)` is column order[i] of `rows`."""
        return self.converter.layout.order

    @property
    def codes(self) -> Names:
        """The columns whose numbers are codes and not quantities; by number if without names."""
        return tuple(str(self.converter.name(column)) for column in self.converter.coded)

    @property
    def sparse(self) -> bool:
        return self.converter.form in ("csr_matrix", "csr_array")

    def encode(
        self, rows: Any, what: str = "the data", positions: Sequence[int] | None = None
    ) -> Tensor:
        """The user's rows as (rows, columns). `what` and `positions` name them in an error."""
        return self.converter.encode(rows, what, positions)

    def require_categories(self, baseline: Any, *, made_up: bool) -> None:
        """Refuse a baseline with a number that is no category, which a model may quietly ignore.

        That is a new fraction, such as a mean, or any unknown value of a row that is `made_up`
        from one number. An unknown category in a real row is the user's choice.
        """
        coded = self.converter.coded
        met = {at: len(column.values) for at, column in coded.items()}
        codes = self.encode(baseline, "the baseline")[0].numpy()
        for at, column in coded.items():
            cell = column.cell(codes[at])
            new_fraction = codes[at] >= met[at] and _is_fraction(cell)
            if new_fraction or (made_up and column.unseen(codes[at])):
                why = "is no category of the model's; use sample, median or a real row"
                raise bad_cell("the baseline", 0, self.converter.name(at), cell, why)

    def given(self, rows: Tensor) -> Any:
        """The DataFrame, array or CSR matrix that the estimator is passed for these rows.

        XGBoost and LightGBM, outside a pipeline, get an array that holds their own category codes.
        """
        return self.converter.given(rows)

    def check(
        self, rows: Tensor, positions: Sequence[int] | None = None, what: str = "the data"
    ) -> None:
        """Refuse the first cell that the model rejects. `positions` are the rows' own numbers."""
        step = max(1, PASS_CELLS // rows.shape[1])
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            if (fault := self._fault(self._telling(part))) is None:
                continue
            while len(part) > 1:
                half = len(part) // 2
                if self._fault(part[:half]) is None:
                    start, part = start + half, part[half:]
                else:
                    part = part[:half]
            if self._fault(part) is None:
                raise UsageError(f"the model fails on {len(rows)} rows of {what}: {fault}")
            raise self._refusal(part, start if positions is None else int(positions[start]), what)

    def _telling(self, rows: Tensor) -> Tensor:
        """Those of the rows that show whether the model takes them all.

        Trees answer any row whose cells they take. So beside the first rows they get one with each
        column's least cell, its greatest, a missing one, and each of its categories.
        """
        if len(rows) <= 2 * TREE_ROWS or not is_bare_trees(self.original):
            return rows
        cells = rows.numpy(force=True)
        marks = cells == np.fmin.reduce(cells), cells == np.fmax.reduce(cells), np.isnan(cells)
        places = [np.arange(TREE_ROWS), *(marked.argmax(0) for marked in marks)]
        places += [np.unique(cells[:, at], return_index=True)[1] for at in self.converter.coded]
        return rows[np.unique(np.concatenate(places))]

    def _fault(self, rows: Tensor) -> str | None:
        try:
            finite = self(rows).isfinite().all()
        except MemoryError:
            raise
        except Exception as error:
            return describe(error)
        return None if finite else "it returns NaN or infinity"

    def _refusal(self, row: Tensor, position: int, what: str) -> UsageError:
        """Bisect to the rejected cell, with an accepted row's cells in place of the later ones."""
        accepted = self.accepted.to(row)

        def keeping(count: int) -> Tensor:
            return torch.cat([row[:, :count], accepted[:, count:]], dim=1)

        good, bad = 0, row.shape[1]
        while bad - good > 1:
            middle = (good + bad) // 2
            if self._fault(keeping(middle)) is None:
                good = middle
            else:
                bad = middle
        number, column = float(row[0, good]), self.converter.columns[good]
        coded = self.converter.coded.get(good)
        if np.isnan(number):
            why = "the model rejects; fill the cell as in training, or remove the row"
            if coded:
                why += " (--as-text keeps a file's category such as NA)"
        elif coded and coded.fitted and coded.unseen(np.array(number)):
            why = f"is not among the model's categories: {listing(coded.fitted.values)}"
        else:
            why = f"the model rejects ({self._fault(keeping(bad))})"
        return bad_cell(what, position, self.converter.name(good), column.cell(number), why)


def _is_fraction(cell: Any) -> bool:
    try:
        return as_number(cell) % 1 > 0
    except BadCell:
        return False
