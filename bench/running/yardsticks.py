"""Answers that no method gave, scored like a method's, to show what a score is worth."""

from torch import Tensor

from bench.registry.entries import Bound, Metric
from bench.storage.records import TaskRecord

from .prepare import PreparedCase, PreparedTask
from .scoring import AttributedCase, Scores


def add_yardsticks(
    record: TaskRecord, task: str, prepared_task: PreparedTask, metrics: list[Bound[Metric]]
) -> None:
    """Score all zeros, and each reference's second answer."""

    def score(readers: list[Bound[Metric]], answers: list[tuple[PreparedCase, Tensor]]) -> Scores:
        scores = Scores(readers, (task, record.seed))
        for prepared, values in answers:
            scores.add(AttributedCase.by_no_method(prepared, values))
        return scores

    cases = prepared_task.cases
    errors = [metric for metric in metrics if metric.entry.error]
    record.zeros = score(errors, [(prepared, prepared.zeros()) for prepared in cases]).values()
    for name in dict.fromkeys(name for prepared in cases for name in prepared.case.references):
        answers, note = [], ""
        for prepared in cases:
            if (known := prepared.case.references.get(name)) and known.yardstick is not None:
                values, note = prepared.zeros(), known.yardstick_note or "a second answer"
                rows = slice(None) if known.rows is None else known.rows
                values[rows] = known.yardstick.reshape(-1, *values.shape[1:]).to(values)
                answers.append((prepared, values))
        found = score([m for m in metrics if name in m.entry.needs], answers).values()
        record.values += found
        record.yardsticks.update({label: note for _, label, _ in found})
