"""`bench.Explainer`, and `bench.explain`, its one-line form."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bench.errors import UsageError
from bench.registry import plugins
from bench.registry.entries import METHODS, Bound, Method
from bench.registry.specs import resolve_one
from bench.subjects import kinds
from bench.subjects.models import estimators, loading
from bench.subjects.options import Options
from bench.subjects.rows import listing
from bench.subjects.tables.subject import Table
from bench.subjects.tensors.inputs import Inputs

from . import subjects
from .engine import Engine
from .explanation import Explanation


class Explainer:
    """Explains any rows with one method, on one model and one reference.

    model: whatever `--model` takes, or a module, an estimator or a function. It is left untouched.
    background: rows that stand for the data, such as the training set.
    method: a spec, such as "ig[steps=16]". By default the first that suits the model of treeshap,
        deeplift-complete and shapley-gp.
    options: those of `run` for a model of your own, such as `baseline`, `groups` or `tokenizer`.
    """

    def __init__(
        self,
        model: Any,
        background: Any = None,
        method: str | None = None,
        *,
        seed: int = 0,
        **options: Any,
    ) -> None:
        with torch.inference_mode(False):
            options["background"] = subjects.snapshot(background)
            options["baseline"] = subjects.snapshot(options.get("baseline"))
        self._model, given = _loaded(model, options)
        self._method, self._seed = _resolved(method, seed), seed
        self._options = replace(given, background=None)
        self._engine: Engine | None = None  # without a background, the first rows show the columns
        self._warned: set[str] = set()
        if background is not None:
            self._engine = Engine(subjects.of_background(self._model, given), self._method, seed)
        elif given.word in subjects.FROM_ROWS:
            raise subjects.no_reference(f"it needs a background to take the {given.word} from")

    @classmethod
    def _of(cls, engine: Engine, options: Options) -> Self:
        """An explainer that is set up already."""
        explainer = cls(None)
        explainer._engine, explainer._options = engine, options
        return explainer

    @property
    def method(self) -> str | None:
        """The method's spec. Where none was named, the first call chooses."""
        method = self._method if self._engine is None else self._engine.method
        return None if method is None else method.label

    def __call__(self, rows: Any, target: Any = None) -> Explanation:
        """Explain a table, tensors, strings or images. `target` replaces the explainer's own."""
        options = self._options
        if self._engine is None:
            subject = subjects.of_rows(self._model, rows, options, self._method, sampling=False)
            self._engine = Engine(subject, self._method, self._seed)
        with torch.inference_mode(False):
            rows = subjects.snapshot(subjects.prepared(self._engine.subject, rows, options))
        whole = self._engine.explain(rows, options.target if target is None else target)
        for note in whole.answer.notes:
            if note not in self._warned:
                warnings.warn(f"{whole.method}: {note}", stacklevel=2)
                self._warned.add(note)
        return Explanation.of(whole)

    def __repr__(self) -> str:
        against = "" if self._engine is None else f", against {self._engine.subject.reference}"
        return f"<Explainer by {self.method or 'the method that suits the model'}{against}>"


def explain(
    model: Any,
    inputs: Any,
    method: str | None = None,
    baseline: Any = None,
    background: Any = None,
    target: Any = None,
    seed: int = 0,
    **options: Any,
) -> Any:
    """Explain `model` on `inputs` with one method, and return a tensor of the inputs' shape.

    With groups, words or patches, the shape is (rows, features). For a tuple or dict of tensors it
    returns the same, with zeros for the masks that are held fixed. The arguments are those of
    `Explainer`, but a table without a baseline or a background takes a sample of `inputs`.
    """
    model, given = _loaded(model, {"baseline": baseline, "background": background, **options})
    named = _resolved(method, seed)
    subject = subjects.of_rows(model, inputs, given, named, sampling=True)
    with torch.inference_mode(False):
        rows = subject.prepared(inputs, given)
    whole = Engine(subject, named, seed).explain(rows, target)
    for note in whole.answer.notes:
        warnings.warn(f"{whole.method}: {note}", stacklevel=2)
    if subject.picks is not None and background is not None:
        warnings.warn(f"the reference is {subject.reference}", stacklevel=2)
    if isinstance(subject, Inputs):
        return subject.by_input(rows, whole.answer.values)
    if isinstance(subject, Table) and subject.encoding.places is not None:
        return _in_all_columns(subject, rows, whole.answer.values)
    return whole.answer.values


def _in_all_columns(table: Table, rows: Any, values: Tensor) -> Tensor:
    """With zeros for the columns that the model does not use, to stay in line with the user's."""
    places = table.encoding.places or ()
    columns = list(getattr(rows, "columns", range(np.shape(rows)[1])))
    unused = [name for at, name in enumerate(columns) if at not in places]
    warnings.warn(f"the model does not use the columns {listing(unused, 20)}", stacklevel=3)
    if table.features.groups is not None:
        return values
    return values.new_zeros(len(values), len(columns)).index_copy_(1, torch.tensor(places), values)


def _loaded(model: Any, options: dict[str, Any]) -> tuple[Any, Options]:
    given = Options.of(options, ("method", "seed"))
    given.refuse("an explainer", "rows", "time")
    if not kinds.is_path(model):
        return estimators.wrapped(model), given
    loaded = loading.load(model)
    return loaded.model, loaded.completed(given)


def _resolved(method: Any, seed: Any) -> Bound[Method] | None:
    if not isinstance(seed, int | np.integer):
        raise UsageError(f"seed must be a whole number, not {seed!r}")
    if not isinstance(method, str | None):
        raise UsageError(f"name the method by a string, such as 'ig[steps=16]', not {method!r}")
    plugins.load()
    return None if method is None else resolve_one(METHODS, method)
