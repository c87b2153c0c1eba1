"""Answers that no method gave, scored like a method's, to show what a score is worth."""

from dataclasses import replace

import torch
from torch import Tensor

from bench.core import batching, coalitions
from bench.core.coalitions import Game, Solver
from bench.core.problem import Problem
from bench.core.seeding import permutations, seeded, stream
from bench.registry.entries import Bound, Metric
from bench.storage.records import TaskRecord

from .prepare import PreparedCase, PreparedTask
from .scoring import AttributedCase, Scores

COALITIONS = 64  # for a row, or two for each feature if that is more
MOST_STEPS = 512  # with more features than this, neighbours move together
ABOUT_FAITHFULNESS = "each feature's mean effect on the output, along random orders and back"


def add_yardsticks(
    record: TaskRecord, task: str, prepared_task: PreparedTask, metrics: list[Bound[Metric]]
) -> None:
    """Score all zeros, the yardstick of faithfulness, and each reference's second answer."""

    def score(readers: list[Bound[Metric]], answers: list[tuple[PreparedCase, Tensor]]) -> Scores:
        scores = Scores(readers, (task, record.seed))
        for prepared, values in answers:
            scores.add(AttributedCase.by_no_method(prepared, values))
        return scores

    def keep(scores: Scores, note: str) -> None:
        record.values += scores.values()
        record.yardsticks.update({label: note for _, label, _ in scores.values()})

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
        keep(score([metric for metric in metrics if name in metric.entry.needs], answers), note)
    deciding = [
        m for m in metrics if m.entry.role == "decides" and m.label not in record.yardsticks
    ]
    if deciding:
        answers = [(prepared, _of_case(prepared, task, record.seed)) for prepared in cases]
        scores = score(deciding, answers)
        keep(scores, ABOUT_FAITHFULNESS)
        record.chance_rows = scores.chance_rows()


def _of_case(prepared: PreparedCase, task: str, seed: int) -> Tensor:
    with seeded(stream("yardstick", task, seed, prepared.case.name)) as draws:
        return batching.shrinking(
            replace(prepared.case.scored_problem, generator=draws), mean_effects
        )


def mean_effects(problem: Problem) -> Tensor:
    """What each feature adds to the output when it joins, along random orders and their reverses.

    These are Shapley values, exactly so where features interact only in pairs. Unlike a linear fit
    to as many coalitions, it gives no noise to the features that a model ignores.
    """

    def solver_for(players: int) -> Solver:
        steps = min(players, MOST_STEPS)
        step_of = torch.arange(players) * steps // players
        trips = max(1, COALITIONS // (2 * steps)) if steps > 2 else 1  # two have only one order

        def solve(game: Game) -> Tensor:
            effects = [_round_trip(game, step_of, problem.generator) for _ in range(trips)]
            return torch.stack(effects).mean(0)

        return solve

    return coalitions.solve(problem, solver_for)


def _round_trip(game: Game, step_of: Tensor, draws: torch.Generator) -> Tensor:
    """(rows, players). The players join in a random order, then leave in that same order."""
    steps = int(step_of[-1]) + 1
    turn = permutations(draws, len(game.rows), steps)[:, step_of]
    time = torch.arange(2 * steps)[:, None]

    def present(rows: slice, some: slice) -> Tensor:
        since = time[some] - turn[rows, None]
        return (since > 0) & (since <= steps)

    worth = game.drawn_values(2 * steps, present).double().cpu()
    change = worth.roll(-1, 1) - worth  # the trip ends where it began, with nobody
    joining, leaving = change.split(steps, 1)
    return ((joining - leaving) / 2).gather(1, turn) / step_of.bincount()[step_of]
