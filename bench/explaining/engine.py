"""One method on one subject: what `Explainer`, `bench.explain` and the command all run on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bench.core import coalitions, devices
from bench.core.calling import BadAttribution, attribute, require
from bench.core.case import Case
from bench.core.isolation import frozen, isolate, outside_weights
from bench.core.models import WithArguments
from bench.core.problem import Attribution
from bench.core.seeding import content_digest, seeded, stream
from bench.errors import Skip
from bench.registry.entries import METHODS, Bound, Method
from bench.shapley import trees
from bench.shapley.setups import Setups
from bench.subjects import checks
from bench.subjects.subject import Subject
from bench.subjects.tables.subject import Table
from bench.subjects.text.tokenised import Tokenised

from .explanation import Explained

PREFERRED = ("treeshap", "deeplift-complete", "shapley-gp")
_ONE_AT_A_TIME = threading.RLock()  # a call seeds the random state of the whole process


class Engine:
    """The first call checks the model and settles the method. Later calls only explain.

    method: if None, the first of PREFERRED that takes the first rows.
    """

    def __init__(self, subject: Subject, method: Bound[Method] | None, seed: int) -> None:
        self.subject = subject
        self.method = method
        self.seed = seed
        self._settled = False
        self._setups = Setups()
        self._outside: list[Tensor] = []
        self._changes_model = False
        self._bases: Tensor | None = None  # by target, and NaN until it is known
        self._text_bases: dict[str, Tensor] = {}

    def explain(self, rows: Any, target: Any, positions: Tensor | None = None) -> Explained:
        """`rows` are as the subject prepared them, and lie at `positions` in the user's data."""
        with (
            _ONE_AT_A_TIME,
            torch.inference_mode(False),
            self._setups.in_use(),
            devices.arithmetic(),
        ):
            case, outputs = self.subject.aimed(rows, target, positions)
            base = None if self._settled else self._checked(case, outputs)
            with trees.knowing(outputs), devices.arithmetic(self.subject.precision):
                answer = self._later(case) if self._settled else self._first(case)
            if answer.base_value is not None:
                base = torch.as_tensor(answer.base_value)
            elif base is None:
                base = self._base_values(case)
        assert self.method is not None
        answer = replace(answer, base_value=base)
        return Explained(self.method.label, self.subject, rows, case, answer, outputs)

    def _checked(self, case: Case, outputs: Tensor) -> Tensor:
        """The output on the reference, if the model passes its checks."""
        devices.require_for(self.subject.precision, case.problem)
        return checks.checked(case, outputs)

    def _first(self, case: Case) -> Attribution:
        *hopeful, last = [self.method] if self.method else [Bound(METHODS[n]) for n in PREFERRED]
        for method in hopeful:
            with suppress(Skip):
                return self._settle_on(method, case)
        return self._settle_on(last, case)

    def _settle_on(self, method: Bound[Method], case: Case) -> Attribution:
        with _named(method):
            require(method.entry.needs, case.problem)
            if method.entry.builtin:
                answer = self._answer(method, case)
            else:
                # A plugin may write to the model. It gets a copy now, and later if it does write.
                self._outside = outside_weights(case.problem)
                private = _with_own_model(case)
                answer = self._answer(method, private)
                self._changes_model = not _state(private).equal(_state(case))
        self.method, self._settled = method, True
        return answer

    def _later(self, case: Case) -> Attribution:
        assert self.method is not None
        with _named(self.method):
            return self._answer(self.method, _with_own_model(case) if self._changes_model else case)

    def _answer(self, method: Bound[Method], case: Case) -> Attribution:
        seed = _stream(method.entry.name, self.seed)
        with frozen(self._outside):
            return attribute(
                method, case.problem, targets=case.targets, seed=seed, owns_process=False
            )

    def _base_values(self, case: Case) -> Tensor:
        """The output on the reference. Where all rows share that, it is kept for each target."""
        subject, problem = self.subject, case.problem
        if isinstance(subject, Tokenised) and len(problem.inputs) == 1:
            return self._base_of_text(case)
        if not isinstance(subject, Table) or subject.start.blurs or len(problem.reference) > 1:
            return coalitions.base_values(case.scored_problem)
        if self._bases is None:
            self._bases = problem.inputs.new_full((subject.outputs.count,), torch.nan)
        first = torch.zeros(len(problem.inputs), dtype=torch.long, device=self._bases.device)
        targets = first if case.targets is None else case.targets
        if self._bases[targets].isnan().any():
            self._bases[targets] = coalitions.base_values(case.scored_problem)
        return self._bases[targets]

    def _base_of_text(self, case: Case) -> Tensor:
        """Without their words, texts of one length are mostly the same, so their value is kept."""
        model = case.problem.model
        assert isinstance(model, WithArguments)
        targets = [] if case.targets is None else [case.targets]
        key = content_digest([case.problem.baseline, *model.arguments.values(), *targets])
        if key not in self._text_bases:
            self._text_bases[key] = coalitions.base_values(case.scored_problem)
        return self._text_bases[key]


_stream = cache(stream)


@contextmanager
def _named(method: Bound[Method]) -> Iterator[None]:
    try:
        yield
    except (Skip, BadAttribution) as error:
        raise type(error)(f"{method.label}: {error}") from None


def _with_own_model(case: Case) -> Case:
    """The copy shares the weights' memory until it writes to them."""
    return replace(case, problem=replace(case.problem, model=isolate(case.problem.model)))


def _state(case: Case) -> Tensor:
    """The outputs on a few rows, which show whether a model has been changed."""
    few = case.scored_problem.take(slice(8))
    with seeded(0):
        return few.outputs(few.inputs)
