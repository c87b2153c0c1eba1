"""One method on one subject: what `Explainer`, `bench.explain` and the command all run on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from bench.core import coalitions, devices
from bench.core.calling import BadAttribution, attribute, require
from bench.core.case import Case
from bench.core.declarations import Returns
from bench.core.isolation import frozen, isolate, outside_weights
from bench.core.problem import Attribution, Problem
from bench.core.removal import UNREAD, FromRows, Population, Removal
from bench.core.seeding import own_generator, stream
from bench.errors import Skip, UsageError
from bench.registry.entries import METHODS, Bound, Method
from bench.shapley import trees
from bench.shapley.setups import Setups
from bench.subjects import checks
from bench.subjects.subject import Subject

PREFERRED = (
    *("attention-gates", "contextcite"),
    *("treeshap", "linearshap", "deeplift-complete", "shapley-surrogate", "shapley-gp"),
)
MOST_INTERACTIONS = 250_000_000  # numbers in one result, which is 2 GB

Known = tuple[Tensor | None, Tensor]
"""Some rows' targets and outputs, from an earlier pass of the model."""


@dataclass(frozen=True)
class Explained:
    """One call of an engine. `answer` has a base value for each of the `rows`.

    caveat: on the target, where the default may not be what the user means.
    reference: the one that the method used, in words that follow "the reference is".
    returns: what the method's values are.
    parts: a row -> the sentences of its answer, and their attributions (sentences, features).
    """

    method: str
    subject: Subject
    rows: Any
    case: Case
    answer: Attribution
    outputs: Tensor
    caveat: str | None
    reference: str
    returns: Returns
    parts: Callable[[int], tuple[list[str], Tensor]]

    @property
    def warnings(self) -> list[str]:
        """What the caller should hear of without asking."""
        of_method = [f"{self.method}: {note}" for note in self.answer.notes]
        return [*filter(None, [self.caveat]), *self.case.notes, *of_method]


class Engine:
    """The first call checks the model and settles the method. Later calls only explain.

    method: if None, the first of PREFERRED that suits the model and takes the first rows.
    reference: what the method explains against. Where it has a choice, None until it has run.
    """

    def __init__(self, subject: Subject, method: Bound[Method] | None, seed: int) -> None:
        self.subject = subject
        self.method = method
        self.seed = seed
        removal = subject.removal
        self.reference: Removal | Population | None = None if removal.is_sampled else removal
        self._settled = False
        self._on_gpu = torch.cuda.is_initialized()  # until the first rows show where it runs
        self._setups = Setups()
        self._outside: list[Tensor] = []
        self._changes_model = False

    def explain(
        self, rows: Any, target: Any, positions: Tensor | None = None, known: Known | None = None
    ) -> Explained:
        """`rows` are as the subject prepared them, and lie at `positions` in the user's data."""
        subject, precision = self.subject, self.subject.options.precision
        with torch.inference_mode(False), self._setups.in_use(), self._arithmetic():
            case, outputs = subject.aimed(rows, target, positions, known)
            base = None if self._settled else self._checked(case, outputs)
            removal = subject.removal
            with trees.knowing(outputs), self._arithmetic(precision):
                case, answer = (case, self._later(case)) if self._settled else self._first(case)
            if answer.base_value is not None:
                base = torch.as_tensor(answer.base_value)
            elif base is None or subject.removal is not removal:
                base = subject.base_values(case)
        assert self.method is not None
        if answer.errors is None and self.method.entry.returns == "contributions":
            answer = replace(answer, errors=subject.errors(case))
        self.reference = subject.removal.used(answer.on_population)
        if not self.method.entry.reads_reference(**self.method.resolved):
            by_trees = self.method.entry.procedure == trees.PROCEDURE
            self.reference = FromRows(trees.PATHS if by_trees else UNREAD)
        answer, caveat = replace(answer, base_value=base), subject.outputs.caveat(target)
        label, about = self.method.label, self.reference.about
        returns, parts = self.method.entry.returns, cache(partial(self._parts, case, answer.values))
        return Explained(label, subject, rows, case, answer, outputs, caveat, about, returns, parts)

    def forecast(self, rows: Any, total: int | None = None) -> str | None:
        """What explaining these rows, or a `total` like them, asks of a function of texts."""
        method = self.method or Bound(METHODS[PREFERRED[-1]])
        if self.subject.asked is None or method.entry.passes is None:
            return None
        problem = self.subject.case(rows).problem
        counts = coalitions.player_counts(problem).tolist()
        each = [2 + method.entry.passes(problem, count, **method.resolved) for count in counts]
        asked = round(sum(each) * (total or len(each)) / len(each))
        return (
            f"{method.label} will ask the function for {'about' if total else 'at most'} "
            f"{asked:,} scores, up to {problem.batch_rows:,} in a call"
        )

    def _parts(self, case: Case, values: Tensor, row: int) -> tuple[list[str], Tensor]:
        names, problem = self.subject.parts(case, row)
        if problem is None:
            return names, values[row][None]
        with torch.inference_mode(False), self._arithmetic(self.subject.options.precision):
            return names, self._later(Case(case.name, problem)).values

    def interactions(self, whole: Explained) -> Tensor:
        """(rows, features, features), in SHAP's convention, for what `explain` returned."""
        method, problem, answer = self.method, whole.case.scored_problem, whole.answer
        require_interactions(method, problem)
        assert method is not None and method.entry.interactions is not None
        generator = own_generator(_stream("interactions", self.seed))
        population = problem.population if answer.on_population else None
        problem = replace(problem, generator=generator, population=population)
        with torch.no_grad(), self._arithmetic(self.subject.options.precision), _named(method):
            found: Tensor = method.entry.interactions(problem, **method.resolved)
        if not found.sum().isfinite():
            raise UsageError("the model returns NaN or infinity where some features are removed")
        found.diagonal(dim1=1, dim2=2).add_(answer.values.flatten(1) - found.sum(2))
        return found

    def outputs(self, rows: Any, target: Any, positions: Tensor) -> Known:
        """The pass that `explain` begins with, which refuses any row that the model rejects."""
        with torch.inference_mode(False), self._arithmetic():
            case, outputs = self.subject.aimed(rows, target, positions)
        return None if case.targets is None else case.targets.cpu(), outputs.cpu()

    def _arithmetic(self, precision: str | None = None) -> Any:
        return devices.arithmetic(precision, on_gpu=self._on_gpu)

    def _checked(self, case: Case, outputs: Tensor) -> Tensor:
        """The output on the reference, if the model passes its checks."""
        devices.require_for(self.subject.options.precision, case.problem)
        self._on_gpu = devices.used_by(case.problem) == "cuda"
        return checks.checked(case, outputs)

    def _first(self, case: Case) -> tuple[Case, Attribution]:
        *hopeful, last = [self.method] if self.method else [Bound(METHODS[n]) for n in PREFERRED]
        for method in hopeful:
            with suppress(Skip):
                if method.entry.suits(case.scored_problem):
                    return self._settle_on(method, case)
        return self._settle_on(last, case)

    def _settle_on(self, method: Bound[Method], case: Case) -> tuple[Case, Attribution]:
        with _named(method):
            require(method.entry.needs, case.problem)
            if not method.entry.takes_population(case.scored_problem, **method.resolved):
                case = self.subject.with_reference(case)
            if method.entry.builtin:
                answer = self._answer(method, case)
            else:
                # A plugin may write to the model. It gets a copy now, and later if it does write.
                self._outside = outside_weights(case.problem)
                private = _with_own_model(case)
                answer = self._answer(method, private)
                self._changes_model = not _state(private).equal(_state(case))
        self.method, self._settled = method, True
        return case, answer

    def _later(self, case: Case) -> Attribution:
        assert self.method is not None
        with _named(self.method):
            return self._answer(self.method, _with_own_model(case) if self._changes_model else case)

    def _answer(self, method: Bound[Method], case: Case) -> Attribution:
        seed, problem = _stream(method.entry.name, self.seed), case.problem
        with frozen(self._outside):
            return attribute(method, problem, targets=case.targets, seed=seed, owns_process=False)


_stream = cache(stream)


def require_interactions(method: Bound[Method] | None, problem: Problem) -> None:
    """Refuse too large a result, and a method whose values are not Shapley values."""
    count, features = len(problem.inputs), problem.features
    if (numbers := count * features**2) > MOST_INTERACTIONS:
        fit = MOST_INTERACTIONS // features**2
        fewer = f"give at most {fit:,} rows at a time, or " if fit else ""
        raise UsageError(
            f"the interactions of {count:,} × {features:,} × {features:,} would take "
            f"{numbers * problem.inputs.itemsize / 1e9:,.1f} GB, and the limit is "
            f"{MOST_INTERACTIONS:,} numbers; {fewer}group the features"
        )
    if method is not None and method.entry.interactions is None:
        raise Skip(
            f"interactions split Shapley values, which {method.label} does not give; "
            "leave the method out, or name shapley-gp"
        )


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
    return few.outputs(few.inputs)
