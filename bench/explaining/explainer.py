"""`bench.Explainer`, and `bench.explain`, its one-line form."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from bench.core import coalitions
from bench.core.case import Case
from bench.core.isolation import frozen, isolate, outside_weights
from bench.core.models import WithArguments
from bench.core.problem import Attribution
from bench.core.seeding import stream
from bench.errors import Skip, UsageError
from bench.registry import plugins
from bench.registry.entries import METHODS, Bound, Method
from bench.registry.specs import resolve_one
from bench.running.calling import BadAttribution, attribute, require, unused_reference
from bench.shapley.setups import Setups
from bench.subjects import checks, kinds, loading
from bench.subjects.options import Options
from bench.subjects.reading.sample import Sample
from bench.subjects.rows import listing
from bench.subjects.subject import Subject
from bench.subjects.tables.baseline import Rows
from bench.subjects.tables.subject import Table

from .explanation import Explained, Explanation

PREFERRED = ("treeshap", "deeplift-complete", "shapley-gp")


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
        given = Options.of({"background": background, **options}, ("method", "seed"))
        given.refuse("an explainer", "rows", "time")
        loaded = loading.load(model) if kinds.is_path(model) else loading.Loaded(model, "model")
        self._start(loaded.model, loaded.completed(given), method, seed)
        if background is not None:
            self._set_up(None)

    @classmethod
    def on(cls, subject: Subject, options: Options, method: str | None, seed: int = 0) -> Self:
        """Not for users: an explainer of a subject that is set up already."""
        explainer = cls.__new__(cls)
        explainer._start(None, options, method, seed)
        explainer._subject = subject
        return explainer

    def _start(self, model: Any, options: Options, method: str | None, seed: int) -> None:
        plugins.load()
        self._model, self._options, self._seed = model, options, seed
        self._method = None if method is None else resolve_one(METHODS, method)
        self._subject: Subject | None = None
        self._checked = False
        self._setups = Setups()
        self._bases: dict[int | None, float] = {}

    @property
    def method(self) -> str | None:
        """The method's spec. Where none was named, the first call chooses."""
        return None if self._method is None else self._method.label

    def __call__(self, rows: Any, target: Any = None) -> Explanation:
        """Explain a table, tensors, strings or images. `target` replaces the explainer's own."""
        return self.explain(rows, target)

    def explain(
        self, rows: Any, target: Any = None, positions: Tensor | None = None
    ) -> Explanation:
        """The same, where the rows lie at these `positions` in a file."""
        with torch.inference_mode(False):
            subject = self._subject or self._set_up(rows)
            target = self._options.target if target is None else target
            rows = subject.prepared(rows, self._options)
            case, outputs = subject.aimed(rows, target, positions)
            if self._checked:
                answer = self._answer(case)
            else:
                checks.checked(case, outputs)
                answer = self._first_answer(case)
            base = self._base_values(case) if answer.base_value is None else answer.base_value
        for note in answer.notes:
            warnings.warn(f"{self.method}: {note}", stacklevel=3)
        answer = replace(answer, base_value=base)
        whole = Explained(str(self.method), subject, rows, case, answer, outputs)
        return Explanation(whole, np.arange(len(outputs)))

    def _set_up(self, rows: Any, *, sampling: bool = False) -> Subject:
        """From the background or, without one, from the first rows to explain."""
        options = self._options
        source = options.background if rows is None else rows
        kind = kinds.kind_of(self._model, source, options)
        options = kinds.read_references(kind, None, options)
        if rows is None:
            source = options.background.rows if isinstance(options.background, Rows) else source
        data = kinds.in_memory(kind, source, options)
        if kind == "tables" and options.background is None and not sampling:
            _require_reference(options, data)
        count = len(data) if isinstance(data, list) else data.shape[0]
        sample = Sample(data, torch.arange(count), None, count)
        with torch.inference_mode(False):
            self._subject = kinds.build(kind, self._model, sample, options, command=False)
        self._model = None
        return self._subject

    def _first_answer(self, case: Case) -> Attribution:
        named = self._method
        known = [name for name in PREFERRED if name in METHODS.all()]
        choices = [named] if named else [resolve_one(METHODS, name) for name in known]
        for method in choices:
            try:
                answer = self._answer(case, method)
            except Skip:
                if method is choices[-1]:
                    raise
                continue
            break
        self._method, self._checked = method, True
        return replace(answer, notes=(*answer.notes, *unused_reference(method, case, self._seed)))

    def _answer(self, case: Case, untried: Bound[Method] | None = None) -> Attribution:
        method = untried or self._method
        assert method is not None
        try:
            if untried:
                require(method.entry.needs, case.problem)
            seed = stream(method.entry.name, self._seed)
            problem, outside = case.problem, []
            if not method.entry.builtin:  # it may write to the model; the copy shares its weights
                problem = replace(problem, model=isolate(problem.model))
                outside = outside_weights(problem)
            with self._setups.in_use(), frozen(outside):
                return attribute(method, problem, targets=case.targets, seed=seed)
        except (Skip, BadAttribution) as error:
            raise type(error)(f"{method.label}: {error}") from None

    def _base_values(self, case: Case) -> Tensor:
        """The output on the reference, which is kept for each target where all rows share it."""
        problem = case.problem
        if (
            len(problem.reference) > 1
            or problem.kind != "table"
            or isinstance(problem.model, WithArguments)
        ):
            return coalitions.base_values(case.scored_problem)
        count = len(problem.inputs)
        targets: list[Any] = [None] * count if case.targets is None else case.targets.tolist()
        if not self._bases.keys() >= set(targets):
            found = coalitions.base_values(case.scored_problem).tolist()
            self._bases.update(zip(targets, found, strict=True))
        return problem.inputs.new_tensor([self._bases[target] for target in targets])


def _require_reference(options: Options, data: Any) -> None:
    from_rows = options.word in ("sample", "mean", "median")
    is_table = data.ndim == 2 and options.shape is None and not hasattr(data, "tocsr")
    if from_rows or (options.baseline is None and is_table):
        raise UsageError(
            "an explainer fixes its reference when it is built, so on a table it needs a "
            "background, such as the training rows, or a baseline row"
        )


def explain(
    model: Any,
    inputs: Any,
    method: str | None = None,
    baseline: Any = None,
    background: Any = None,
    target: Any = None,
    seed: int = 0,
    **options: Any,
) -> Tensor:
    """Explain `model` on `inputs` with one method, and return attributions of the inputs' shape.

    With groups, words or patches, the shape is (rows, features). The arguments are those of
    `Explainer`, but a table without a baseline or a background takes a sample of `inputs`.
    """
    explainer = Explainer(
        model, None, method, baseline=baseline, target=target, seed=seed, **options
    )
    explainer._options = replace(explainer._options, background=background)
    subject = explainer._set_up(inputs, sampling=True)
    values = explainer(inputs).whole.answer.values
    if not isinstance(subject, Table):
        return values
    if subject.picks is not None and background is not None:
        warnings.warn(f"the reference is {subject.reference}", stacklevel=2)
    if (places := subject.encoding.places) is None:
        return values
    columns = list(getattr(inputs, "columns", range(np.shape(inputs)[1])))
    columns = [name for name in columns if str(name) not in explainer._options.dropped]
    unused = [name for at, name in enumerate(columns) if at not in places]
    warnings.warn(f"the model does not use the columns {listing(unused, 20)}", stacklevel=2)
    if subject.features.groups is not None:
        return values
    # Zeros keep the result in line with the user's columns.
    return values.new_zeros(len(values), len(columns)).index_copy_(1, torch.tensor(places), values)
