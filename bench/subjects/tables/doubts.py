"""Which of a file's doubtful columns the model takes as text, such as 02134 or NA."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from bench.errors import UsageError
from bench.subjects.models import sklearn_names
from bench.subjects.models.estimators import estimator_of, is_estimator
from bench.subjects.models.fitted import is_a
from bench.subjects.models.networks import is_module
from bench.subjects.models.pipelines import Trace

from .adapting import TRIAL_ROWS, Probe, Sample, agree, fewest, spell_for_catboost, typed_model
from .cells import BadCell, as_number
from .columns import catboost_text

# How R and NumPy write a missing cell.
_USUAL_MARKERS = ({"NA"}, {"nan"}, {"NaN"})


def text_columns(
    model: Any,
    rows: Any,
    doubts: Mapping[Any, str],
    reread: Callable[[list[str]], pd.DataFrame],
) -> list[str]:
    """The columns to read as text.

    rows: a sample of the file, as it is read by default.
    doubts: as `Source.doubts`.
    reread: gives the same rows, with the named columns as text.
    """
    if is_module(model) or not (doubts or is_estimator(model)):
        return []
    try:
        sample = Sample.of(model, rows)
        usages = sample.usages
    except UsageError:  # which is raised again when the model is set up
        return []
    text, hashed, untold = [], {}, []
    for at, (cells, usage) in enumerate(zip(sample.cells, usages, strict=True)):
        # 1.10 and TRUE are no doubt by themselves, but a model that takes text needs them so.
        respelt = pd.api.types.infer_dtype(cells) in ("floating", "boolean")
        if cells.name not in doubts and not respelt:
            continue
        if usage.takes_text:
            text.append(cells.name)
        elif usage.categories is None:
            if usage.hashed:
                hashed[cells.name] = at
            if usage.unknown_code and (cells.name in doubts or usage.maybe_text):
                untold.append(cells.name)
    if tried := dict.fromkeys([*hashed, *untold]):
        written = reread([str(label) for label in (*text, *tried)])
        readings = _Readings(model, rows, written, {c: doubts[c] for c in tried if c in doubts})
        settled = readings.known_to_catboost(text, hashed) if hashed else {}
        text += [label for label, is_text in settled.items() if is_text]
        if left := tuple(label for label in untold if label not in settled):
            text += readings.needed(text, left)
    return [str(label) for label in text]


class _Readings:
    """A sample as it is read by default (`parsed`), and with its doubtful columns as `written`."""

    def __init__(
        self, model: Any, parsed: pd.DataFrame, written: pd.DataFrame, doubts: dict[Any, str]
    ) -> None:
        self.model, self.doubts = model, doubts
        self.parsed, self.written = (one.reset_index(drop=True) for one in (parsed, written))
        shown = set(range(min(len(parsed), TRIAL_ROWS)))
        for label, cell in doubts.items():
            if not (self.written[label] == cell).any():
                self._add_row(label, cell)
            cells = self.written[label]
            shown |= set(cells.drop_duplicates().index[:TRIAL_ROWS])
            shown |= set(cells.index[cells.isin([cell]) | self.parsed[label].isna()][-TRIAL_ROWS:])
        self.shown = sorted(shown)

    def _add_row(self, label: Any, cell: str) -> None:
        """The doubtful cell lies outside the sample, and is put in a copy of its first row."""
        try:
            number = as_number(cell)
        except BadCell:
            number = np.nan
        self.parsed, self.written = (
            pd.concat([one, one[:1]], ignore_index=True) for one in (self.parsed, self.written)
        )
        last = self.parsed.index == len(self.parsed) - 1
        self.parsed[label] = self.parsed[label].mask(last, number)
        self.written[label] = self.written[label].mask(last, cell)

    def rows(self, text: list[Any]) -> pd.DataFrame:
        rows = self.parsed.copy()
        for label in text:
            rows[label] = self.written[label]
        return rows

    def known_to_catboost(self, text: list[Any], hashed: dict[Any, int]) -> dict[Any, bool]:
        """Where CatBoost knows more of a column's cells in one reading: whether that is text."""
        known = {}
        # If the model fails here, it fails again when it is set up, with the cause named.
        with suppress(Exception):
            sample = Sample.of(self.model, self.rows(text))
            probe = Probe(typed_model(sample, verbatim=False), sample)
            for label, at in hashed.items():
                cells = self.written[label].dropna().drop_duplicates()
                parsed = self.parsed[label][cells.index].dropna().astype(object).map(catboost_text)
                written, parsed = set(cells) - set(parsed), set(parsed) - set(cells)
                counts = probe.known(at, [sorted(written), sorted(parsed)])
                if counts[0] != counts[1]:
                    known[label] = bool(counts[0] > counts[1])
        return known

    def needed(self, text: list[Any], untold: tuple[Any, ...]) -> tuple[Any, ...]:
        """Those of the `untold` columns that the model takes only as text. Refuses a real doubt."""
        for model in _strict_first(self.model):
            answer = cache(partial(self._answer, model, text))
            needed = fewest(untold, answer)
            if (first := answer(needed)) is not None:
                break
        else:
            return ()
        for label in untold:
            if label in needed or self._plainly_missing(label):
                continue
            second = answer((*needed, label))
            if second is not None and not agree(first, second):
                raise UsageError(
                    f"column {label!r} has cells such as {self._example(label)!r}, and the model "
                    f"answers otherwise if they are text; give --as-text {str(label)!r} to keep "
                    "them as they are written, or else write them as plain numbers and empty cells"
                )
        return needed

    def _answer(self, model: Any, text: list[Any], more: tuple[Any, ...]) -> Tensor | None:
        """None if the model rejects the rows with these columns as text."""
        rows = self.rows([*text, *more])
        with suppress(Exception):
            sample = Sample.of(model, rows)
            table = typed_model(sample, verbatim=False)
            spell_for_catboost(table, sample)
            answer = table(table.encode(rows.iloc[self.shown]))
            return answer if answer.isfinite().all() else None
        return None

    def _example(self, label: Any) -> Any:
        written = self.written[label].dropna()
        others = written[written != self.parsed[label][written.index].map(str)]
        return self.doubts.get(label, next(iter(others), written.iloc[0]))

    def _plainly_missing(self, label: Any) -> bool:
        """Whether the only doubt is a usual marker, in a column with no other missing cells."""
        written, parsed = self.written[label], self.parsed[label]
        others = written[parsed.notna()]
        padded = parsed.dtype.kind != "O" and others.str.match(r"\s*(\+|-?0\d)").any()
        return set(written[parsed.isna()]) in _USUAL_MARKERS and not padded


def _strict_first(model: Any) -> Iterator[Any]:
    """A copy whose encoders reject unseen categories shows which reading they were fitted on."""
    if _forgiving_encoders(model):
        strict = copy.deepcopy(model)
        for encoder in _forgiving_encoders(strict):
            encoder.handle_unknown = "error"
        yield strict
    yield model


def _forgiving_encoders(model: Any) -> list[Any]:
    trace = Trace({})
    trace.through(estimator_of(model), [])
    steps = (step for step, _ in trace.readers if is_a(step, sklearn_names.ENCODER))
    return [step for step in steps if getattr(step, "handle_unknown", "error") != "error"]
