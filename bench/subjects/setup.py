"""The one road from a user's model and data to a subject.

`run`, `explain`, `bench.explain` and `bench.Explainer` all make a `Recipe` here, and build it.
"""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

from bench.errors import UsageError

from .answers.subject import AnsweringFunction, AnsweringNetwork, Answers
from .files.sample import Sample, Size
from .files.source import Source
from .images.subject import Images
from .models import loading
from .models.loading import Loaded
from .options import Options, is_path
from .reference import summarised_rows
from .subject import Recipe, Subject
from .tables.subject import Table
from .tensors.arrays import Array
from .tensors.inputs import Inputs
from .text.subject import Strings, Texts, Tokenised

KINDS: tuple[type[Subject], ...] = (
    AnsweringNetwork,
    AnsweringFunction,
    Inputs,
    Images,
    Tokenised,
    Strings,
    Array,
)
"""The first that recognises a model and its data takes them. Anything else is a table."""


def of_rows(
    loaded: Loaded,
    rows: Any,
    options: Options,
    use: Literal["call", "explainer"],
    *,
    reference: bool = True,
) -> Recipe:
    """On all of `rows` or, if they are None, on those of the background.

    reference: the method reads one.
    """
    options = _completed(loaded, options)
    data = options.background if rows is None else rows
    kind = _kind_of(loaded.model, data, options)
    options = kind.with_references(loaded.model, rows, options)
    if rows is None and isinstance(options.background, Sample):
        sample = options.background
    else:
        sample = Sample.of(kind.whole(loaded.model, data, options))
    return _settled(Recipe(kind, loaded, sample, options, use, reference), data)


def of_sample(
    loaded: Loaded, data: Any, options: Options, size: Size, *, reference: bool = True
) -> tuple[Recipe, Source, ExitStack]:
    """On a sample of data of any length, for a command.

    All of it is read, so that a cell that cannot be is refused before any work. It stays open, to
    be read again, until the stack is closed.
    """
    options = _completed(loaded, options)
    kind = _kind_of(loaded.model, data, options)
    with ExitStack() as reading:  # errors in here name the file
        source, sample = kind.sampled(loaded.model, data, options, size, reading)
        opened = reading.pop_all()
    try:
        options = kind.with_references(loaded.model, data, options)
        recipe = Recipe(kind, loaded, sample, options, "command", reference)
        return _settled(recipe, data), source, opened
    except BaseException:
        opened.close()
        raise


def subject_of(model: Any, rows: Any, **options: Any) -> Subject:
    """For a task: with the defaults of `bench.explain` on these rows."""
    return of_rows(loading.given(model), rows, Options.of(options), "call").build()


def _completed(loaded: Loaded, options: Options) -> Options:
    return replace(loaded.completed(options), background=summarised_rows(options.background))


def _kind_of(model: Any, data: Any, options: Options) -> type[Subject]:
    if Table.recognises(model, data, options):
        return Table
    return next((kind for kind in KINDS if kind.recognises(model, data, options)), Table)


def _settled(recipe: Recipe, data: Any) -> Recipe:
    is_polars = type(data).__module__.startswith("polars.dataframe")
    recipe = replace(recipe, from_file=is_path(data), polars=data.schema if is_polars else None)
    kind = recipe.kind.kind_for(recipe)
    if recipe.options.output == "prediction" and kind is not Table:
        raise UsageError("output 'prediction' is for an estimator that is a regressor, on a table")
    if not issubclass(kind, Texts | Answers):
        recipe.options.refuse("data that is not text", "fixed", "prompt")
    return replace(recipe, kind=kind)
