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

SHOWN = 10  # features, where one row is printed


@dataclass(frozen=True)
class Explained:
    """One call of an explainer. `answer` has a base value for each of the `rows`."""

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

    @classmethod
    def of(cls, whole: Explained) -> Self:
        return cls(whole, np.arange(len(whole.outputs)))

    def __len__(self) -> int:
        if self.index.ndim == 0:
            raise TypeError("one row's explanation has no length; its .values do")
        return len(self.index)

    def __bool__(self) -> bool:
        return self.index.size > 0

    def __getitem__(self, rows: Any) -> Self:
        if isinstance(rows, tuple) or self.index.ndim == 0:
            raise IndexError("an explanation is indexed by rows; for features, index its .values")
        return replace(self, index=np.asarray(self.index[rows]))

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    @property
    def method(self) -> str:
        return self.whole.method

    @property
    def kind(self) -> str:
        """One of "table", "text", "image" and "array"."""
        return self.whole.case.problem.kind

    @property
    def notes(self) -> list[str]:
        """What the reference is, and what was left out or assumed."""
        subject = self.whole.subject
        return [f"the reference is {subject.reference}", *subject.notes, *self.whole.answer.notes]

    @property
    def values(self) -> np.ndarray:
        """(rows, features). Texts are padded with zeros to the longest; one text alone is not."""
        values = self.part_of(self.whole.answer.values)
        return values[: len(self.feature_names)] if self._is_one_text else values

    @property
    def feature_names(self) -> list[Any]:
        """For several texts, a list of words for each."""
        case = self.whole.case
        if self.kind == "text":
            names = [list(shown.names) for shown in self.shown()]
            return names[0] if self._is_one_text else names
        return list(case.feature_names or map(str, range(case.problem.features)))

    @property
    def base_value(self) -> Any:
        """The output that the attributions start from."""
        return self.part_of(self.whole.answer.base_value)

    @property
    def output(self) -> Any:
        """The model's own output for the target."""
        return self.part_of(self.whole.outputs)

    @property
    def target(self) -> Any:
        """The class's label or the output's position; None where the model has no classes."""
        targets, outputs = self.whole.case.targets, self.whole.subject.outputs
        classes = outputs.classes or ()
        if targets is None:
            # The one output of a model of two classes is its score for the second.
            return _labels(classes, np.ones_like(self.index)) if len(classes) == 2 else None
        columns = self.part_of(targets)
        return _labels(classes, columns) if outputs.names else columns

    def shown(self) -> list[Shown]:
        """Each row as a person sees it."""
        show = self.whole.case.show
        assert show is not None
        return [show(row) for row in self.index.reshape(-1).tolist()]

    def as_rows(self) -> Self:
        """With the first axis, also where it is one row's."""
        return replace(self, index=self.index.reshape(-1))

    def part_of(self, values: Any) -> Any:
        """These rows' part of a tensor that has an entry for each row of the call."""
        readable = values.float() if values.is_floating_point() and values.itemsize < 4 else values
        return readable.numpy(force=True)[self.index]

    def to_frame(self) -> "pd.DataFrame":
        """A line for each row or, for texts and very wide rows, for each feature."""
        from .frames import frame_of

        return frame_of(self.as_rows())

    def to_shap(self, *, flat: bool = False) -> Any:
        """A `shap.Explanation`, for SHAP's own plots.

        flat: a column for each patch or each distinct word, as `beeswarm` needs. Otherwise images
            and texts are in the forms of `shap.plots.image` and `shap.plots.text`.
        """
        from .for_shap import converted

        every = converted(self.as_rows(), flat)
        return every[0] if self.index.ndim == 0 else every

    def __repr__(self) -> str:
        if self.index.ndim:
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
    def _is_one_text(self) -> bool:
        return self.index.ndim == 0 and self.kind == "text"


def _labels(classes: Any, columns: Any) -> Any:
    labels = [classes[column] for column in np.ravel(columns)]
    if np.ndim(columns) == 0:
        return labels[0]
    return np.array(labels, dtype=object if isinstance(classes[0], str) else None)
