"""`bench.Explainer`, and `bench.explain`, its one-line form."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bench.core import threads
from bench.errors import UsageError
from bench.registry import plugins
from bench.registry.entries import METHODS, Bound, Method
from bench.registry.specs import resolve_one
from bench.subjects import reference, setup
from bench.subjects.models import loading, parcel
from bench.subjects.options import Options
from bench.subjects.rows import as_array, is_pandas, is_sparse
from bench.subjects.subject import Subject

from .engine import Engine, Explained, require_interactions
from .explanation import Explanation


class Explainer:
    """Explains any rows with one method, on one model and one reference.

    It keeps the model as it is now, and may be shared between threads, forked and pickled.

    model: whatever `--model` takes, or a module, an estimator or a function. It is left untouched.
    background: rows that stand for the data, such as the training set.
    method: a spec, such as "ig[steps=16]". By default the first that suits the model of treeshap,
        linearshap, deeplift-complete, shapley-surrogate and shapley-gp, or for a language model's
        answers attention-gates.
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
        self._method, self._seed = _resolved(method, seed), seed
        self._warned: set[str] = set()
        self._engine: Engine | None = None
        self._rebuild: Callable[[], Subject] | None = None  # after a pickle or a fork
        with _TURNS.taken(self), torch.inference_mode(False):
            references = {"background": background, "baseline": options.get("baseline")}
            given = _options(options | snapshot(references))
            self._loaded = loading.given(model).frozen()
            self._options = replace(given, background=None)
            if background is not None:  # otherwise the first rows show the columns
                self._start(setup.of_rows(self._loaded, None, given, "explainer").build())
            elif given.word in reference.FROM_ROWS:
                raise reference.not_fixed(f"it needs a background to take the {given.word} from")

    @classmethod
    def _of(cls, subject: Subject, method: str, seed: int, target: Any) -> Self:
        """On a subject that is built already."""
        explainer = cls(None, method=method, seed=seed, target=target)
        explainer._start(subject)
        return explainer

    @property
    def method(self) -> str | None:
        """The method's spec. Where none was named, the first call chooses."""
        method = self._method if self._engine is None else self._engine.method
        return None if method is None else method.label

    @property
    def reference_rows(self) -> np.ndarray | None:
        """The positions in the background, from 0, of the rows that values are explained against.

        None where the reference is not rows of the background. It needs a first call, which shows
        whether the method takes the whole background, unless the baseline is "sample:N".
        """
        if self._engine is None or self._engine.reference is None:
            raise UsageError("the first call settles the reference; explain a row first")
        positions = getattr(self._engine.reference, "positions", None)
        return None if positions is None else np.sort(positions.numpy())

    def __call__(self, rows: Any, target: Any = None) -> Explanation:
        """Explain a table, tensors, strings or images. `target` replaces the explainer's own."""
        with _TURNS.taken(self), torch.inference_mode(False):
            engine, rows = self._ready_for(snapshot(rows))
            whole, notes = self._explained(engine, rows, target)
        _warn(notes)
        return Explanation.of(replace(whole, parts=partial(self._in_turn, whole.parts)))

    def interactions(self, rows: Any, target: Any = None) -> np.ndarray:
        """Shapley interaction values (rows, features, features), in SHAP's convention.

        Entries (i, j) and (j, i) each hold half of a pair's interaction. The diagonal holds the
        rest of each feature's value, so the last axis sums to `explainer(rows).values`.
        """
        with _TURNS.taken(self), torch.inference_mode(False):
            engine, rows = self._ready_for(snapshot(rows))
            require_interactions(engine.method, engine.subject.case(rows).problem)
            whole, notes = self._explained(engine, rows, target)
            found = engine.interactions(whole)
        _warn(notes)
        return as_array(found)

    def _explained(self, engine: Engine, rows: Any, target: Any) -> tuple[Explained, list[str]]:
        """With the warnings that no earlier call gave."""
        _announce(engine, rows, stacklevel=4)
        whole = engine.explain(rows, self._options.target if target is None else target)
        new = [note for note in whole.warnings if note not in self._warned]
        self._warned.update(new)
        return whole, new

    def _in_turn(self, work: Callable[[int], Any], row: int) -> Any:
        with _TURNS.taken(self):
            return work(row)

    def _ready_for(self, rows: Any) -> tuple[Engine, Any]:
        """The engine, and the rows as its subject takes them."""
        if self._engine is not None:
            subject = self._engine.subject
            if not subject.recipe.loaded.is_private and subject.has_changed():
                raise UsageError(
                    "the model has changed since this explainer was built; build a new explainer"
                )
            return self._engine, subject.prepared(rows)
        if self._rebuild is not None:
            engine = self._start(self._rebuild())
            return engine, engine.subject.prepared(rows)
        needed = _needs_reference(self._method)
        recipe = setup.of_rows(self._loaded, rows, self._options, "explainer", reference=needed)
        return self._start(recipe.build()), recipe.sample.rows

    def _start(self, subject: Subject) -> Engine:
        self._engine, self._rebuild = Engine(subject, self._method, self._seed), None
        return self._engine

    def _abandon_call(self) -> None:
        """In a forked child, whose copy of the subject a thread was halfway through using."""
        if self._engine is not None:
            self._method, self._rebuild = self._engine.method, self._engine.subject.recipe.build
            self._engine = None

    def __reduce__(self) -> tuple[Any, ...]:
        """As a parcel of its recipe, which also takes lambdas and exported programs."""
        with _TURNS.taken(self):
            state: dict[str, Any] = vars(self) | {"_engine": None, "_warned": set()}
            if self._engine is not None:
                recipe = self._engine.subject.recipe
                state["_method"] = self._engine.method
                state["_rebuild"] = recipe.packed(recipe.loaded.packed())
            if state["_rebuild"] is not None:  # it has the model and the options
                state["_loaded"] = self._loaded.empty()
                state["_options"] = Options(target=self._options.target)
            return partial(_unpickled, type(self)), (parcel.pack(state),)

    def __repr__(self) -> str:
        method, engine = self.method or "the method that suits the model", self._engine
        if engine is None:
            return f"<Explainer by {method}>"
        if engine.reference is None:
            return f"<Explainer by {method}, given {engine.subject.removal.used(True).about}>"
        return f"<Explainer by {method}, against {engine.reference.about}>"


def _warn(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, stacklevel=3)


def _announce(engine: Engine, rows: Any, stacklevel: int) -> None:
    if forecast := engine.forecast(rows):
        warnings.warn(forecast, stacklevel=stacklevel)


def _unpickled(kind: type[Explainer], content: bytes) -> Explainer:
    explainer = kind.__new__(kind)
    vars(explainer).update(parcel.unpack(content))
    return explainer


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
    given = _options({"baseline": baseline, "background": background, **options})
    named = _resolved(method, seed)
    with _TURNS.taken(), torch.inference_mode(False):
        needed = _needs_reference(named)
        recipe = setup.of_rows(loading.given(model), inputs, given, "call", reference=needed)
        subject = recipe.build()
        engine = Engine(subject, named, seed)
        _announce(engine, recipe.sample.rows, stacklevel=3)
        whole = engine.explain(recipe.sample.rows, target)
    _warn(whole.warnings)
    if subject.recipe.reference_rows and background is not None and not whole.answer.on_population:
        warnings.warn(f"the reference is {whole.reference}", stacklevel=2)
    return subject.in_form_of(whole.rows, whole.answer.values)


class _Turns:
    """Lets one thread of a process explain at a time.

    A method hooks its subject's model, and libraries change the process's warning filters.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._busy: list[Explainer | None] = []
        self._used = self._forked = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    @contextmanager
    def taken(self, explainer: Explainer | None = None) -> Iterator[None]:
        # OpenMP hangs in a forked child if it starts threads after its parent has.
        with self._lock, threads.pinned(1) if self._forked else nullcontext():
            self._used, busy = True, self._busy
            busy.append(explainer)
            try:
                yield
            finally:
                busy.pop()

    def _after_fork(self) -> None:
        for explainer in filter(None, self._busy):
            explainer._abandon_call()
        self._lock, self._busy, self._forked = threading.RLock(), [], self._used


_TURNS = _Turns()


def snapshot(value: Any) -> Any:
    """A copy of rows that the user's later edits do not reach. Anything else is left as it is."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray) or is_sparse(value):
        return value.copy()
    if is_pandas(value) or is_pandas(value, "Series"):
        return value.copy()
    if type(value) is dict:
        return {key: snapshot(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    return value


def _options(options: dict[str, Any]) -> Options:
    given = Options.of(options, ("method", "seed"))
    given.refuse("an explainer", "rows", "time", "passes")
    return given


def _resolved(method: Any, seed: Any) -> Bound[Method] | None:
    if not isinstance(seed, int | np.integer):
        raise UsageError(f"seed must be a whole number, not {seed!r}")
    if not isinstance(method, str | None):
        raise UsageError(f"name the method by a string, such as 'ig[steps=16]', not {method!r}")
    plugins.load()
    return None if method is None else resolve_one(METHODS, method)


def _needs_reference(method: Bound[Method] | None) -> bool:
    return method is None or method.entry.reads_reference(**method.resolved)
