"""Attributions together with what they explain."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from bench.core.case import Shown, row_title, unlike
from bench.core.declarations import Returns
from bench.errors import UsageError
from bench.registry.plugins import by_name
from bench.subjects.features import maps_of
from bench.subjects.files.source import MAX_COLUMNS
from bench.subjects.rows import Label, as_array, is_pandas, take

from .engine import Explained
from .reasons import Sign, cells_of, largest, texts

if TYPE_CHECKING:
    import pandas as pd

SHOWN = 10  # features, where one row is printed
_UNCITED: tuple[Any, ...] = None, None, None, 0.0  # a rank, position, source and attribution


@dataclass(frozen=True)
class _Rows:
    """The rows of one call. Each array has an entry for each of them.

    errors: None where all are unknown.
    names: of the features, or their positions. None if each row has its own, as texts do.
    labels: the columns that tell rows apart. index: of the user's DataFrame.
    shape, groups: of one row's numbers, as in `Problem`. detail: as in `Attribution`.
    cells, show: positions -> a table's cells, and a position -> the row as a person sees it. They
        work on demand, and until `own_copy` hold the whole call, with its model. So does `parts`,
        which is as in `Explained`.
    """

    values: np.ndarray
    errors: np.ndarray | None
    base_value: np.ndarray
    output: np.ndarray
    target: np.ndarray | None
    names: Sequence[str] | range | None
    labels: dict[str, np.ndarray]
    id_name: str | None
    index: Any
    shape: tuple[int, ...]
    groups: Tensor | None
    detail: Tensor | None
    cells: Callable[[np.ndarray], Any]
    show: Callable[[int], Shown]
    parts: Callable[[int], tuple[list[str], Tensor]]

    def own_copy(self, positions: np.ndarray) -> "_Rows":
        """These rows, with nothing of the other rows, the background or the model."""
        cells = _own_cells(self.cells(positions))
        shown = [] if cells is not None else [self.show(row) for row in positions.tolist()]
        are_answers = any(one.answer is not None for one in shown)
        parts = list(map(self.parts, positions.tolist())) if are_answers else []
        values, chosen = self.values[positions], torch.from_numpy(positions)
        if self.names is None:  # the padding would tell the other texts' lengths
            values = values[:, : max((len(one.names) for one in shown), default=0)]
        return replace(
            self,
            values=values,
            errors=None if self.errors is None else self.errors[positions, : values.shape[1]],
            base_value=self.base_value[positions],
            output=self.output[positions],
            target=None if self.target is None else self.target[positions],
            labels={name: column[positions] for name, column in self.labels.items()},
            index=None if self.index is None else _own_index(self.index[positions]),
            groups=None if self.groups is None else self.groups.cpu().clone(),
            detail=None if self.detail is None else self.detail.cpu()[chosen],
            cells=partial(_part, cells),
            show=shown.__getitem__,
            parts=[(names, _own_values(own, values.shape[1])) for names, own in parts].__getitem__,
        )


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """Some rows' attributions. Indexed by an integer, it is one row's, without the first axis.

    kind: one of "table", "text", "image" and "array".
    returns: what the method's values are.
    explains, reference: the output and the reference, in words.
    notes: what the reference is, and what was left out or assumed.
    """

    method: str
    kind: str
    returns: Returns
    explains: str
    reference: str
    notes: list[str]
    _rows: _Rows
    _positions: np.ndarray
    _notes_of_rows: tuple[str, ...]  # those that may quote the call's other rows

    @classmethod
    def of(cls, whole: Explained) -> Self:
        case, subject, answer = whole.case, whole.subject, whole.answer
        problem, rows = case.problem, whole.rows
        assert case.show is not None and isinstance(answer.base_value, Tensor)
        names = case.feature_names or ()
        is_text = problem.kind == "text"
        found = _Rows(
            values=_array(answer.values),
            errors=None if answer.errors is None else _array(answer.errors),
            base_value=_array(answer.base_value),
            output=_array(whole.outputs),
            target=subject.targets(case),
            names=None if is_text else names or range(problem.features),
            labels=case.labels(() if is_text else names),
            id_name=None if case.row_names is None else case.id_name,
            index=rows.index if is_pandas(rows) and not is_text else None,
            shape=tuple(problem.inputs.shape[1:]),
            groups=None if is_text else problem.groups,
            detail=None if is_text else answer.detail,
            cells=lambda positions: subject.cells(take(rows, positions)),
            show=case.show,
            parts=whole.parts,
        )
        notes = [*filter(None, [whole.caveat]), f"the reference is {whole.reference}"]
        notes += dict.fromkeys([*subject.notes, *case.notes, *answer.notes])
        about = whole.method, problem.kind, whole.returns, subject.outputs.about, whole.reference
        return cls(*about, notes, found, np.arange(len(found.output)), case.notes)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds its own rows alone."""
        positions = self._positions
        own = np.arange(positions.size).reshape(positions.shape)
        rows = self._rows.own_copy(positions.reshape(-1))
        notes = [note for note in self.notes if note not in self._notes_of_rows]
        about = self.method, self.kind, self.returns, self.explains, self.reference
        return type(self), (*about, notes, rows, own, ())

    def __len__(self) -> int:
        if self._is_one:
            raise TypeError("one row's explanation has no length; its .values do")
        return len(self._positions)

    def __bool__(self) -> bool:
        return self._positions.size > 0

    def __getitem__(self, rows: Any) -> Self:
        if isinstance(rows, tuple) or self._is_one:
            raise IndexError("an explanation is indexed by rows; for features, index its .values")
        return replace(self, _positions=np.asarray(self._positions[rows]))

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    @property
    def values(self) -> np.ndarray:
        """(rows, features). Texts are padded with zeros to the longest; one text alone is not."""
        return self._own_part(self._rows.values)

    @property
    def errors(self) -> np.ndarray:
        """The standard errors of `values`, in their shape: 0 where exact, NaN where unknown."""
        errors = self._rows.errors
        return np.full_like(self.values, np.nan) if errors is None else self._own_part(errors)

    def _own_part(self, every: np.ndarray) -> np.ndarray:
        part = every[self._positions]
        is_one_text = self._is_one and self._rows.names is None
        return part[: len(self.feature_names)] if is_one_text else part

    @property
    def feature_names(self) -> list[Any]:
        """For several texts, a list of words for each."""
        if isinstance(self._rows.names, range):
            return list(map(str, self._rows.names))
        if self._rows.names is not None:
            return list(self._rows.names)
        names = [list(shown.names) for shown in self.shown()]
        return names[0] if self._is_one else names

    @property
    def base_value(self) -> Any:
        """The output that the attributions start from."""
        return self._rows.base_value[self._positions]

    @property
    def output(self) -> Any:
        """The model's own output for the target."""
        return self._rows.output[self._positions]

    @property
    def target(self) -> Any:
        """The class's label, the output's position or the answer; None where there is none."""
        if self._rows.target is None:
            return None
        target = self._rows.target[self._positions]
        return target.item() if isinstance(target, np.generic) else target

    def as_rows(self) -> Self:
        """With the first axis, also where it is one row's."""
        return replace(self, _positions=self._positions.reshape(-1))

    def titles(self) -> list[str]:
        """What each row is called."""
        rows = self._rows
        numbers = next(iter(rows.labels.values()))
        names = None if rows.id_name is None else rows.labels[rows.id_name]
        return [row_title(at, numbers, names, rows.id_name) for at in self._positions.reshape(-1)]

    def cells(self) -> np.ndarray | None:
        """For a table, (rows, features): each feature's value as the user gave it."""
        cells = self._rows.cells(self._positions.reshape(-1))
        return None if cells is None else as_array(cells)

    def shown(self) -> list[Shown]:
        """Each row as a person sees it."""
        if (cells := self.cells()) is not None:
            return [Shown.of_cells(self.feature_names, row) for row in cells]
        return [self._rows.show(row) for row in self._positions.reshape(-1).tolist()]

    def maps(self, *, finest: bool = False) -> np.ndarray | None:
        """(rows, height, width): each feature's value, spread evenly over its pixels.

        It is for images, and for rows of two axes, whose numbers count as pixels.
        finest: the method's own values by pixel instead, where it has them.
        """
        rows, positions = self._rows, self._positions.reshape(-1)
        if rows.names is None:
            return None
        values, groups = torch.from_numpy(rows.values[positions]), rows.groups
        if finest and rows.detail is not None:
            values, groups = rows.detail.cpu()[positions], None
        if len(rows.shape) == 2:  # as an image of one channel
            return maps_of(values[:, None] if groups is None else values, (1, *rows.shape), groups)
        return maps_of(values, rows.shape, groups)

    def reasons(
        self,
        top: int = 4,
        sign: Sign | None = None,
        *,
        errors: bool = False,
        as_text: bool = False,
    ) -> "pd.DataFrame":
        """Each row's `top` largest attributions, a line for each. A zero is never a reason.

        The columns are row (or the id), rank, feature, value, attribution and sure. A reason is
        sure if the errors could not push it out of the top, and never where they are unknown.

        sign: "positive" or "negative", for only those that raise or lower the output.
        errors: add each attribution's `error`.
        as_text: give the values as text, as the command's files do.
        """
        import pandas as pd

        every, rows = self.as_rows(), self._rows
        values, all_errors = _flat(every.values), _flat(every.errors)
        found = largest(values, all_errors, top, sign)
        lines, names = (found.rows, found.features), every.feature_names
        if rows.names is None:
            starts = np.cumsum([0, *map(len, names)])
            words = np.array([word for text in names for word in text], dtype=object)
            features = cells = words[starts[found.rows] + found.features]
        else:
            features = np.array(names, dtype=object)[found.features]
            cells = np.full(len(features), None)
            if (table := rows.cells(every._positions)) is not None:
                cells = cells_of(table, found, as_text=as_text)
        if as_text:
            features, cells = texts(features), texts(cells)
        ours = {"rank": found.ranks, "feature": features, "value": cells}
        ours["attribution"] = values[lines]
        ours |= {"error": all_errors[lines]} if errors else {}
        ours["sure"] = found.sure
        label = rows.id_name or "row"
        keys = rows.labels[rows.id_name or next(iter(rows.labels))][every._positions[found.rows]]
        return pd.DataFrame({label: keys} | {unlike(name, [label]): ours[name] for name in ours})

    def citations(self, top: int = 3) -> "pd.DataFrame":
        """Each sentence of a language model's answer, with the `top` sources that raise it most.

        The columns are row (or the id), sentence, rank, position, source and attribution. A
        sentence that no source raises has one line, without a source. For an answer of several
        sentences, the first call runs the method on each.
        """
        import pandas as pd

        rows, lines = self._rows, []
        keys = rows.labels[rows.id_name or next(iter(rows.labels))]
        for row, shown in zip(self._positions.reshape(-1).tolist(), self.shown(), strict=True):
            if shown.answer is None:
                raise UsageError("only a language model's answers have citations; try reasons()")
            sentences, found = rows.parts(row)
            values = _array(found)
            best = largest(values, np.zeros_like(values), top, "positive")
            for at, sentence in enumerate(sentences):
                cited = enumerate(best.features[best.rows == at].tolist(), 1)
                own = [(rank, one, shown.names[one], values[at, one]) for rank, one in cited]
                lines += [(keys[row], sentence, *line) for line in own or [_UNCITED]]
        label = rows.id_name or "row"
        ours = "sentence", "rank", "position", "source", "attribution"
        columns = [label, *(unlike(name, [label]) for name in ours)]
        frame = pd.DataFrame(lines, columns=columns)
        return frame.astype(dict.fromkeys(columns[2:4], "Int64"))

    def to_frame(self, *, errors: bool = False) -> "pd.DataFrame":
        """A line for each row or, for texts and very wide rows, for each feature.

        errors: add a column NAME_error for each feature, or `error` to each feature's line.
        """
        import pandas as pd

        every, rows, positions = self.as_rows(), self._rows, self._positions.reshape(-1)
        names, values = every.feature_names, _flat(every.values)
        is_long = rows.names is None or len(names) > MAX_COLUMNS
        about: dict[str, Any] = {name: column[positions] for name, column in rows.labels.items()}
        taken = [*about, *([] if is_long else names)]
        ours = {"target": every.target, "output": every.output, "base_value": every.base_value}
        frame = pd.DataFrame(about | {unlike(name, taken): ours[name] for name in ours})
        if not is_long:
            parts = [frame, pd.DataFrame(values, columns=names)]
            if errors:
                used = set(taken)
                columns = [unlike(f"{name}_error", used) for name in names]
                parts.append(pd.DataFrame(_flat(every.errors), columns=columns))
            frame = pd.concat(parts, axis=1)
            return frame if rows.index is None else frame.set_axis(_users(rows.index[positions]))
        if rows.names is None:
            kept = np.arange(values.shape[1]) < np.array([len(words) for words in names])[:, None]
            features: Any = [word for words in names for word in words]
        else:
            kept = values != 0
            kept[:, 0] |= ~kept.any(1)  # so that every row has a line
            features = np.array(names, dtype=object)[kept.nonzero()[1]]
        owners, places = kept.nonzero()
        ours = {"position": places, "feature": features, "attribution": values[kept]}
        ours |= {"error": _flat(every.errors)[kept]} if errors else {}
        frame = frame.iloc[owners].reset_index(drop=True)
        return frame.assign(**{unlike(name, taken): ours[name] for name in ours})

    def plot(self, feature: str | int | None = None, *, top: int | None = None) -> Any:
        """A matplotlib figure that suits the data, such as a waterfall or a heat map.

        feature: for rows of a table, plot this feature's values against its cells.
        top: how many features or channels to show; by default 14.
        """
        return by_name("bench.reports.plots:plot")(self, feature, top)

    def to_shap(self, *, flat: bool = False) -> Any:
        """A `shap.Explanation`, for SHAP's own plots.

        flat: a column for each patch or each distinct word, as `beeswarm` needs. Otherwise images
            and texts are in the forms of `shap.plots.image` and `shap.plots.text`.
        """
        from .for_shap import converted

        every = converted(self.as_rows(), flat)
        return every[0] if self._is_one else every

    def __repr__(self) -> str:
        if not self._is_one:
            return f"Explanation by {self.method}\n{self.to_frame()}"
        values, names = self.values.reshape(-1), self.feature_names
        top = np.argsort(-np.abs(values), kind="stable")[:SHOWN]
        target = "" if self.target is None else f" for {self.target}"
        return "\n".join(
            [
                f"Explanation by {self.method}: from {self.base_value:.4g} to "
                f"{self.output:.4g}{target}",
                *(f"{values[at]:+#12.4g}  {names[at]}" for at in top),
            ]
        )

    def _repr_html_(self) -> str:
        return str(by_name("bench.reports.notebook:explanation")(self))

    @property
    def _is_one(self) -> bool:
        return self._positions.ndim == 0


def _array(values: Tensor) -> np.ndarray:
    return (values.float() if values.itemsize < 4 else values).numpy(force=True)


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), int(np.prod(values.shape[1:])))


def _part(cells: Any, positions: np.ndarray) -> Any:
    return None if cells is None else take(cells, positions)


def _own_values(values: Tensor, width: int) -> Tensor:
    return values[:, :width].cpu().clone()


def _own_cells(cells: Any) -> Any:
    """Without an index, or the categories of other rows."""
    if not is_pandas(cells):
        return cells
    cells = cells.set_axis(range(cells.shape[1]), axis=1).reset_index(drop=True)
    listed = (at for at, dtype in cells.dtypes.items() if dtype.kind == "O")
    return cells.astype(dict.fromkeys(listed, object))


def _users(index: Any) -> Any:
    """The index as the user gave it, without the levels that we have added."""
    ours = [at for at, name in enumerate(index.names) if isinstance(name, Label)]
    return index.droplevel(ours) if ours else index


def _own_index(index: Any) -> Any:
    """Without the other rows' labels, which a MultiIndex or a category would still list."""
    import pandas as pd

    index = _users(index)
    if isinstance(index, pd.MultiIndex):
        return pd.MultiIndex.from_tuples(index.tolist(), names=index.names)
    return pd.Index(index.tolist(), name=index.name)
