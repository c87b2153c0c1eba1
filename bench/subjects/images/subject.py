"""A model on images that a processor turns into its inputs."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from bench.core.case import Case, Shown
from bench.core.problem import Kind, Problem
from bench.errors import UsageError, unknown
from bench.subjects import features
from bench.subjects.files.sample import Sample, draw
from bench.subjects.files.source import Source
from bench.subjects.options import Options
from bench.subjects.reference import WORDS, Rows
from bench.subjects.subject import Subject
from bench.subjects.tables.subject import Table

from .finding import are_bytes, holds_images, photos_of
from .processing import Processor

# How many images are read for a reference that is taken from the data.
_POOLS = {"mean": 100, "median": 100, "sample": 32}
_BACKGROUND = 100


def recognises(model: Any, data: Any, options: Options) -> bool:
    if options.tokenizer is not None:
        return False
    return holds_images(data) or (options.processor is not None and are_bytes(data))


def open_data(data: Any, options: Options) -> AbstractContextManager[Source]:
    photos, notes = photos_of(data)
    return nullcontext(Source.of(photos, notes))


def build(model: Any, sample: Sample, options: Options) -> Subject:
    return Images(model, sample, options)


class Images(Table):
    """Rows are arrays of `Photo`s. Once processed, they are explained as any array is."""

    def __init__(self, model: Any, sample: Sample, options: Options) -> None:
        options.refuse("images", "drop", "shape", "group", "encoding", "decimal")
        self.processor = processor = Processor(options.processor, sample.rows[0])
        size = _POOLS.get(options.word or "", 1) if options.background is None else 1
        pool = Rows(processor.inputs(sample.rows[:size]), total=sample.total)
        background, left_out = self._background(options.background)
        by = options.by
        if by is None and options.groups is None:
            by = "patch" if features.is_large_image(processor.shape) else "pixel"
        on_inputs = replace(
            options, processor=None, by=by, baseline=self._baseline(options), background=background
        )
        super().__init__(model, pool, on_inputs, "zero")
        source = background or pool
        if options.word == "mean" and len(source) < (source.total or 0):
            self.reference = f"the mean of {len(source)} of {source.total:,} images"
        if self.reference.endswith("everywhere"):
            self.reference += ", after processing"
        self.notes += [processor.note(sample.rows), *left_out]

    def _baseline(self, options: Options) -> Any:
        """An image is processed. Words, numbers and tensors stand for the model's input."""
        baseline = options.baseline
        if options.word not in WORDS and holds_images(baseline):
            return self.processor.inputs(photos_of(baseline)[0])
        if options.word is not None and options.word.isalpha() and options.word not in WORDS:
            raise unknown("baseline", options.word, WORDS)
        return baseline

    def _background(self, given: Any) -> tuple[Rows | None, list[str]]:
        if given is None:
            return None, []
        if not holds_images(given) and not are_bytes(given):
            raise UsageError("the background of images must be images too, such as a folder")
        photos, notes = photos_of(given)
        some = draw(Source.of(photos, notes), lambda _: _BACKGROUND)
        rows = Rows(self.processor.inputs(some.rows), total=some.total)
        return rows, [f"of the background, {note}" for note in notes]

    @property
    def kind(self) -> Kind:
        return "image"

    def prepared(self, rows: Any, options: Options) -> np.ndarray:
        photos, notes = photos_of(rows)
        for note in notes:
            warnings.warn(note, stacklevel=4)
        return photos

    def case(self, rows: Any, positions: Tensor | None = None) -> Case:
        case = super().case(self.processor.inputs(rows), positions)
        return replace(case, row_names=[photo.name for photo in rows])

    def _shown(self, rows: Any, problem: Problem, row: int) -> Shown:
        pixels = self.processor.pixels(problem.inputs[row])
        return replace(super()._shown(rows, problem, row), pixels=pixels)
