"""A model on images that a processor turns into its inputs."""

import warnings
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from bench.core.case import Case
from bench.core.problem import Kind
from bench.core.removal import Removal
from bench.errors import UsageError, unknown
from bench.subjects import features, reference
from bench.subjects.files.sample import Sample, Size, draw
from bench.subjects.files.source import Source
from bench.subjects.numbers import Numbers
from bench.subjects.options import Options
from bench.subjects.subject import Recipe
from bench.subjects.tensors.arrays import Array

from .finding import are_bytes, holds_images, photos_of
from .photo import Photo
from .processing import Processor

# How many images are read for a reference that is taken from the data.
_POOLS = {"mean": 100, "median": 100, "sample": 32}
_CHUNK = 256


class Images(Array):
    """Rows are arrays of `Photo`s. Once processed, they are explained as any array is."""

    judged_rows = 1
    compared_rows = 200
    checked_rows = 8

    @classmethod
    def recognises(cls, model: Any, data: Any, options: Options) -> bool:
        if options.tokenizer is not None:
            return False
        return holds_images(data) or (options.processor is not None and are_bytes(data))

    @classmethod
    def open(cls, model: Any, data: Any, options: Options) -> AbstractContextManager[Source]:
        photos, notes = photos_of(data)
        starts = range(0, len(photos), _CHUNK)
        # New objects, since a photo keeps its pixels once it is processed.
        source = Source(lambda: (_unread(photos[at : at + _CHUNK]) for at in starts), notes=notes)
        return nullcontext(source)

    @classmethod
    def sampled(
        cls, model: Any, data: Any, options: Options, size: Size, stack: ExitStack
    ) -> tuple[Source, Sample]:
        """As any subject's, where `Numbers` would read a table and its population."""
        source = stack.enter_context(cls.open(model, data, options))
        return source, draw(source, size)

    @classmethod
    def whole(cls, model: Any, data: Any, options: Options) -> np.ndarray:
        photos, notes = photos_of(data)
        for note in notes:
            warnings.warn(note, stacklevel=4)
        return photos

    @classmethod
    def with_references(cls, model: Any, data: Any, options: Options) -> Options:
        """An image is processed. Words, numbers and tensors stand for the model's input."""
        options.refuse("images", "drop", "id", "as_text", "shape", "group", "encoding", "decimal")
        baseline, background, word = options.baseline, options.background, options.word
        if word not in reference.WORDS and holds_images(baseline):
            baseline = Sample.of(photos_of(baseline)[0])
        elif word is not None and word.isalpha() and word not in reference.WORDS:
            raise unknown("baseline", word, reference.WORDS)
        if background is not None and not isinstance(background, Sample):
            if not holds_images(background) and not are_bytes(background):
                raise UsageError("the background of images must be images too, such as a folder")
            background = draw(Source.of(*photos_of(background)), lambda _: reference.USED_WHOLE)
        return replace(options, baseline=baseline, background=background)

    def __init__(self, recipe: Recipe) -> None:
        Numbers.__init__(self, recipe)
        photos, options = recipe.sample.rows, recipe.options
        self.processor = Processor(options.processor, photos[0])
        self.adapt(self.processor.inputs(photos[:1]), None)
        self.choose_features("patch" if features.is_large_image(self.shape) else "pixel")
        self.notes.append(self.processor.note(photos))
        if options.background is not None:
            self.notes += [f"of the background, {note}" for note in options.background.notes]

    @property
    def kind(self) -> Kind:
        return "image"

    def reference_sources(self, options: Options) -> tuple[Sample, Options]:
        def processed(given: Any, most: int | None = None) -> Any:
            if not isinstance(given, Sample):
                return given
            return replace(given, rows=self.processor.inputs(given.rows[:most]), mean=None)

        size = _POOLS.get(options.word or "", 1) if options.background is None else 1
        baseline, background = processed(options.baseline), processed(options.background)
        pool = processed(self.recipe.sample, size)
        return pool, replace(options, baseline=baseline, background=background)

    def removal_of(self, options: Options) -> Removal:
        removal, source = super().removal_of(options), options.background or self.recipe.sample
        used = len(source) if options.background else min(len(source), _POOLS["mean"])
        if options.word == "mean" and used < source.total:
            return replace(removal, about=f"the mean of {used} of {source.total:,} images")
        if removal.about.endswith("everywhere"):
            return replace(removal, about=f"{removal.about}, after processing")
        return removal

    def default_baseline(self, options: Options) -> str:
        return "zero"

    def prepared(self, rows: Any) -> np.ndarray:
        return self.whole(None, rows, self.options)

    def encode(self, rows: Any, what: str = "the data", positions: Any = None) -> Tensor:
        are_photos = isinstance(rows, np.ndarray) and rows.dtype == object
        return super().encode(self.processor.inputs(rows) if are_photos else rows, what)

    def case(self, rows: Any, positions: Tensor | None = None) -> Case:
        names = np.array([photo.name for photo in rows], dtype=object)
        return replace(super().case(rows, positions), row_names=names)

    def pixels(self, inputs: Tensor) -> Tensor:
        return self.processor.pixels(inputs)


def _unread(photos: np.ndarray) -> np.ndarray:
    return np.array([Photo(photo.name, photo.source) for photo in photos], dtype=object)
