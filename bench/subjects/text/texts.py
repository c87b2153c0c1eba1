"""What all subjects of text share."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bench.core.case import Case, Shown
from bench.core.problem import Problem
from bench.errors import UsageError
from bench.subjects.options import Options
from bench.subjects.subject import Subject

from .reading import open_data
from .tokens import Unit


class Texts(Subject):
    def prepared(self, rows: Any, options: Options) -> np.ndarray:
        if isinstance(rows, np.ndarray):  # such as a sample, which has lost its other columns
            options = replace(options, drop=())
        with open_data(rows, options) as source:
            chunks = list(source.chunks())
        if not chunks:
            raise UsageError("there are no texts")
        for note in source.notes:
            warnings.warn(note, stacklevel=4)
        return np.concatenate(chunks)


def unit_of(options: Options) -> Unit:
    by = (options.by or "word").strip().lower()
    if by not in ("word", "token"):
        raise UsageError(f"by must be word or token for texts, not {options.by!r}")
    return "word" if by == "word" else "token"


def baseline_of(options: Options, default: str) -> str:
    if options.baseline is not None and options.word not in ("mask", "delete"):
        given = options.word or type(options.baseline).__name__
        raise UsageError(f"the baseline must be mask or delete for texts, not {given!r}")
    return options.word or default


def text_case(problem: Problem, names: Sequence[Sequence[str]]) -> Case:
    """names: of each row's features."""
    show = partial(_shown, names)
    return Case("texts", replace(problem, kind="text"), players_only=True, show=show)


def _shown(names: Sequence[Sequence[str]], row: int) -> Shown:
    return Shown(names[row])
