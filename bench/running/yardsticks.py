"""Answers that no method gave, scored like a method's, to show what a score is worth."""

from typing import NoReturn

from torch import Tensor

from bench.core.problem import Attribution, Problem
from bench.errors import Skip
from bench.registry.entries import Bound, Metric
from bench.storage.records import TaskRecord, Value

from .prepare import Prepared, Ready
from .scoring import Answer, Scores


def add_yardsticks(
    record: TaskRecord, task: str, prepared: Prepared, metrics: list[Bound[Metric]]
) -> None:
    """Score each reference's second answer, and all zeros, as if a method had given them."""

    def no_method(_: Problem) -> NoReturn:
        raise Skip("a yardstick is not a method")

    def score(readers: list[Bound[Metric]], answers: list[tuple[Ready, Tensor]]) -> list[Value]:
        scores = Scores(readers, (task, record.seed))
        for ready, values in answers:
            scores.add(Answer(ready, Attribution(values), "contributions", no_method))
        return scores.values()

    def zeros(ready: Ready) -> Tensor:
        problem = ready.case.problem
        return problem.inputs.new_zeros(len(problem.inputs), *problem.feature_shape)

    errors = [metric for metric in metrics if metric.entry.error]
    record.zeros = score(errors, [(ready, zeros(ready)) for ready in prepared.cases])
    for name in dict.fromkeys(name for ready in prepared.cases for name in ready.case.references):
        answers, note = [], ""
        for ready in prepared.cases:
            if (known := ready.case.references.get(name)) and known.yardstick is not None:
                values, note = zeros(ready), known.yardstick_note or "a second answer"
                rows = slice(None) if known.rows is None else known.rows
                values[rows] = known.yardstick.reshape(-1, *values.shape[1:]).to(values)
                answers.append((ready, values))
        scored = score([metric for metric in metrics if name in metric.entry.needs], answers)
        record.values += scored
        record.yardsticks.update({label: note for _, label, _ in scored})
