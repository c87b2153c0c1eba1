"""Joining the records of several runs, in which one label may stand for different things."""

from collections.abc import Mapping
from typing import TypeVar

from bench.storage.records import CellRecord, Info, Record, TaskRecord, Value

T = TypeVar("T")
Described = TypeVar("Described", bound=Info)
R = TypeVar("R", bound=Record)


def enter(known: dict[str, Described], new: dict[str, Described], run: int) -> dict[str, str]:
    """Add the entries of run number `run` to `known`, and return the label that each has there.

    An entry keeps its label unless another has it. So if `ig` was edited between two runs, the
    second run's becomes "ig (run 2)", and a third run of the edited code joins that one.
    """
    labels = {}
    for label, info in new.items():
        names = [label, *(f"{label} (run {number})" for number in range(2, run + 1))]
        alike = [name for name in names if name in known and _same(known[name], info)]
        if alike:
            labels[label] = alike[0]
        else:
            labels[label] = names[-1] if label in known else label
            known[labels[label]] = info
    return labels


def _same(one: Info, other: Info) -> bool:
    same_spec = one.name == other.name and one.options == other.options
    return same_spec and one.fingerprint == other.fingerprint


def relabel(record: CellRecord | TaskRecord, labels: Mapping[str, str]) -> None:
    """Give the record's metrics the labels that `enter` chose."""

    def label(metric: str) -> str:
        return labels.get(metric, metric)

    def of_values(values: list[Value]) -> list[Value]:
        return [(unit, label(metric), value) for unit, metric, value in values]

    def of_keys(by_metric: dict[str, T]) -> dict[str, T]:
        return {label(metric): value for metric, value in by_metric.items()}

    record.values = of_values(record.values)
    if isinstance(record, CellRecord):
        record.gaps, record.curves = of_keys(record.gaps), of_keys(record.curves)
    else:
        record.zeros = of_values(record.zeros)
        record.procedures = of_keys(record.procedures)
        record.yardsticks = of_keys(record.yardsticks)
        record.overall = [label(metric) for metric in record.overall]


def later(old: R | None, new: R) -> R:
    """Of two records of one thing, the later unless it failed, with any metrics that it lacks."""
    if old is None:
        return new
    if new.failed and not old.failed:
        return old
    measured = {metric for _, metric, _ in new.values}

    def lacking(values: list[Value]) -> list[Value]:
        if new.status != "ok":
            return []
        return [(unit, metric, value) for unit, metric, value in values if metric not in measured]

    def joined(earlier: dict[str, T], own: dict[str, T]) -> dict[str, T]:
        return {metric: value for metric, value in earlier.items() if metric not in measured} | own

    new.values += lacking(old.values)
    if new.status == "ok":
        new.chance_rows = new.chance_rows or old.chance_rows
    if isinstance(new, CellRecord) and isinstance(old, CellRecord):
        new.gaps, new.curves = joined(old.gaps, new.gaps), joined(old.curves, new.curves)
    if isinstance(new, TaskRecord) and isinstance(old, TaskRecord):
        new.zeros += lacking(old.zeros)
        new.procedures = joined(old.procedures, new.procedures)
        new.yardsticks = joined(old.yardsticks, new.yardsticks)
        new.overall = list(dict.fromkeys(new.overall + old.overall))
        new.cases = old.cases | new.cases
        new.shareable += old.shareable
    return new
