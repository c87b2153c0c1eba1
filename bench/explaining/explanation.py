"""Attributions together with what they explain."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Tensor

from bench.core.case import Case, Shown
from bench.core.problem import Attribution
from bench.registry.plugins import by_name
from bench.subjects.subject import Subject

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Explained:
    """One call of an explainer. `rows` are the user's own; `answer` has a base value for each."""

    method: str
    subject: Subject
    rows: Any
    case: Case
    answer: Attribution
    outputs: Tensor


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """Some rows' attributions. Indexed by an integer, it is one row's, without the first axis."""

    whole: Explained
    index: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, index=np.asarray(self.index[rows]))

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    @property
    def method(self) -> str:
        return self.whole.method

    @property
    def notes(self) -> list[str]:
        """What the reference is, and what was left out or assumed."""
        subject = self.whole.subject
        return [f"the reference is {subject.reference}", *subject.notes, *self.whole.answer.notes]

    @property
    def values(self) -> np.ndarray:
        """(rows, features). Texts are padded with zeros to the longest; one text alone is not."""
        values = self._of(self.whole.answer.values)
        return values[: len(self.feature_names)] if self._is_one_text else values

    @property
    def feature_names(self) -> list[Any]:
        """For several texts, a list of words for each."""
        case = self.whole.case
        if case.problem.kind == "text":
            names = [list(shown.names) for shown in self.shown()]
            return names[0] if self._is_one_text else names
        return list(case.feature_names or map(str, range(case.problem.features)))

    @property
    def base_value(self) -> Any:
        """The output that the attributions start from."""
        return self._of(self.whole.answer.base_value)

    @property
    def output(self) -> Any:
        """The model's own output for the target."""
        return self._of(self.whole.outputs)

    @property
    def target(self) -> Any:
        """The class's label or the output's position; None where the model has one output."""
        targets, outputs = self.whole.case.targets, self.whole.subject.outputs
        if targets is None:
            return None
        columns = self._of(targets)
        labels = np.array(outputs.classes, dtype=object) if outputs.names else None
        return columns if labels is None else labels[columns]

    def shown(self) -> list[Shown]:
        """Each row as a person sees it."""
        show = self.whole.case.show
        assert show is not None
        return [show(row) for row in self.index.reshape(-1).tolist()]

    def to_frame(self) -> "pd.DataFrame":
        """A line for each row or, for texts, for each word."""
        import pandas as pd

        rows = replace(self, index=self.index.reshape(-1))
        positions = rows._of(self.whole.case.row_numbers)
        about = {"row": positions, "target": rows.target, "output": rows.output}
        about["base_value"] = rows.base_value
        values, names = rows.values.reshape(len(rows), -1), rows.feature_names
        if self.whole.case.problem.kind == "text":
            lengths = [len(words) for words in names]
            frame = pd.DataFrame(about).loc[np.repeat(range(len(rows)), lengths)]
            return frame.reset_index(drop=True).assign(
                position=[at for length in lengths for at in range(length)],
                feature=[word for words in names for word in words],
                attribution=values[np.arange(values.shape[1]) < np.array(lengths)[:, None]],
            )
        ours = {_unlike(name, names): column for name, column in about.items()}
        return pd.concat([pd.DataFrame(ours), pd.DataFrame(values, columns=names)], axis=1)

    def to_shap(self) -> Any:
        """A `shap.Explanation`, for SHAP's own plots."""
        import shap

        cells = self.whole.subject.cells(self.whole.rows)
        return shap.Explanation(
            self.values,
            self.base_value,
            None if cells is None else cells[self.index],
            feature_names=self.feature_names,
        )

    def __repr__(self) -> str:
        return f"Explanation by {self.method}\n{self.to_frame()}"

    def _repr_html_(self) -> str:
        return str(by_name("bench.reports.notebook:explanation")(self))

    @property
    def _is_one_text(self) -> bool:
        return self.index.ndim == 0 and self.whole.case.problem.kind == "text"

    def _of(self, values: Any) -> Any:
        """These rows' part of a tensor."""
        readable = values.float() if values.is_floating_point() and values.itemsize < 4 else values
        return readable.numpy(force=True)[self.index]


def _unlike(name: str, taken: list[str]) -> str:
    """Our column's name, with underscores before it where a feature has the same one."""
    while name in taken:
        name = f"_{name}"
    return name
