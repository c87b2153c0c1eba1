"""What is stored about single rows, which means would hide. It holds no value of the data."""

import math

import torch
from torch import Tensor

from bench.core.evaluation import Evaluation
from bench.core.seeding import content_digest
from bench.registry.entries import Bound, Metric
from bench.shapley.budgets import COSTLY_KINDS
from bench.storage.records import CaseInfo, TaskRecord

from .prepare import PreparedCase, PreparedTask

SAMPLED_ROWS = 100  # of a case, whose top features are stored
MOST_TOP = 5  # a row's top features are a quarter of them, and at most this many
ROUNDING = 1e-6


def describe_cases(
    record: TaskRecord, prepared_task: PreparedTask, metrics: list[Bound[Metric]]
) -> None:
    """Record what verdicts say of the cases: how many rows, and which question a metric answers."""
    record.cases = {prepared.case.name: _case_info(prepared) for prepared in prepared_task.cases}
    record.rows = sum(case.rows for case in record.cases.values())
    rankings = [prepared.case.references.get("importance") for prepared in prepared_task.cases]
    if any(known is not None and known.rows is None for known in rankings):
        record.overall = [metric.label for metric in metrics if "importance" in metric.entry.needs]


def _case_info(prepared: PreparedCase) -> CaseInfo:
    case, inputs = prepared.case, prepared.case.problem.inputs
    # Beyond a table, the inputs may be embeddings, which change with the model and not the rows.
    known_by = inputs if inputs.ndim == 2 or case.row_numbers is None else case.row_numbers
    digest = content_digest([_sample(known_by).float()])[:16]
    # Rows of a table lie on both sides of a sensible reference, and a word or a patch should add.
    output, start = prepared.outputs
    below = int((output < start).sum()) if case.problem.kind in COSTLY_KINDS else 0
    return CaseInfo(
        unit=prepared.unit,
        rows=len(inputs),
        digest=digest,
        kind=case.problem.kind,
        below_reference=below,
    )


def top_features(attributions: Tensor) -> list[list[int]]:
    """For a sample of the rows, the features with the largest absolute attributions, if not 0."""
    sizes = _sample(attributions).flatten(1).abs()
    largest, indices = sizes.topk(min(MOST_TOP, math.ceil(sizes.shape[1] / 4)))
    counts = (largest > 0).sum(1).tolist()
    return [row[:count] for row, count in zip(indices.tolist(), counts, strict=True)]


def zero_rows(evaluation: Evaluation) -> list[int]:
    """The rows that get no attribution at all, although their output is not the reference's."""
    moved = ~torch.isclose(evaluation.output, evaluation.baseline_output, rtol=ROUNDING, atol=0)
    return (moved & ~evaluation.attributions.flatten(1).any(1)).nonzero()[:, 0].tolist()


def _sample(rows: Tensor) -> Tensor:
    return rows[:: math.ceil(len(rows) / SAMPLED_ROWS)]
