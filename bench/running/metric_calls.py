"""Calling a metric: seeded, on as much of the problem as it takes, with its answer checked."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from bench.core import batching, views
from bench.core.evaluation import Evaluation, Score
from bench.core.problem import Problem
from bench.core.seeding import stream
from bench.errors import Skip, UsageError
from bench.registry.entries import Bound, Metric


def of_rows(metric: Bound[Metric], whole: Evaluation, seed: int) -> tuple[Tensor, list[Tensor]]:
    """A per-row metric's values (rows,), and any curves, each (some rows, points)."""
    values = whole.output.new_zeros(len(whole.output), dtype=torch.float64)
    curves = []
    for rows, part in _parts(metric.entry, whole):
        results = _results(metric, part, stream(seed, int(rows[0])))
        scored = [result.values if isinstance(result, Score) else result for result in results]
        found = torch.stack([torch.as_tensor(some).detach().to(values) for some in scored])
        if found.shape[1:] != rows.shape:
            raise UsageError(f"returned shape {tuple(found.shape[1:])} for {len(rows)} rows")
        values[rows] = found.mean(0)
        if drawn := [result.curve for result in results if isinstance(result, Score)]:
            curves.append(torch.stack(drawn).detach().double().mean(0).cpu())
    return values, curves


def of_unit(metric: Bound[Metric], unit: Evaluation, seed: int) -> float:
    """The value of a metric that returns one number.

    One that takes numbers may hand the model any rows, so it sees one target's rows at a time.
    """
    parts = [
        (fmean(map(_number, _results(metric, part, seed))), len(rows))
        for rows, part in _parts(metric.entry, unit)
    ]
    if len(parts) == 1:
        return parts[0][0]
    found, counts = zip(*parts, strict=True)
    if metric.entry.reduce == "mean":
        return fmean(found, counts)
    return float(max(found) if metric.entry.reduce == "max" else sum(found))


def _parts(metric: Metric, whole: Evaluation) -> Iterator[tuple[Tensor, Evaluation]]:
    if metric.takes != "numbers":
        yield torch.arange(len(whole.output), device=whole.output.device), whole
        return
    for rows in views.alike_rows(whole.problem):
        part = whole.take(rows)
        yield rows, replace(part, problem=views.of_one_kind(part.problem))


def _results(metric: Bound[Metric], evaluation: Evaluation, seed: int) -> list[Any]:
    """What the metric returns: once, or for each row of the reference if it takes one baseline."""

    def result(seen: Evaluation) -> Any:
        def attempt(problem: Problem) -> Any:
            problem.generator.manual_seed(seed)
            return metric(replace(seen, problem=problem))

        return batching.shrinking(seen.problem, attempt)

    if metric.entry.takes == "features":
        return [result(evaluation)]
    return [result(seen) for seen in _on_numbers(metric.entry, evaluation)]


def _on_numbers(metric: Metric, evaluation: Evaluation) -> Iterator[Evaluation]:
    """On each baseline, with each feature's attribution shared evenly among its numbers."""
    whole = evaluation.problem
    whole.require_quantities()
    if whole.groups is not None and set(metric.needs) & set(evaluation.case.references):
        raise Skip('compares numbers, and these features are groups; it needs takes="features"')

    def shared_out(values: Tensor, problem: Problem) -> Tensor:
        if problem.groups is None:
            return values
        sizes = problem.by_feature(torch.ones_like(problem.inputs)).clamp(min=1)
        return problem.by_number(values / sizes)

    def explain(problem: Problem) -> Tensor:
        # The method runs as it did before: on the groups and on the whole reference.
        groups = whole.groups
        if groups is not None and len(groups) not in (1, len(problem.inputs)):
            raise Skip('runs the method on other rows, for which it needs takes="features"')
        again = replace(
            problem, averaged=whole.averaged, groups=groups, group_count=whole.group_count
        )
        return shared_out(evaluation.explain(again), again)

    attributions = shared_out(evaluation.attributions, whole)
    for problem in views.on_each_baseline(whole):
        yield replace(evaluation, problem=problem, attributions=attributions, explain=explain)


def _number(result: Tensor | float) -> float:
    if isinstance(result, Tensor) and result.numel() != 1:
        raise UsageError(
            f"returned shape {tuple(result.shape)}; return one number, or declare per_row=True"
        )
    return float(result)
