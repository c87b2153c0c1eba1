"""Fitting a run on a user's model to its time limit, by a few coarse steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

SECONDS = 120
ROW_STEPS = (200, 100, 60, 40, 20, 14, 10, 7, 5)
ENOUGH_ROWS = 20  # above this, rows give way before any method does
ENOUGH_METHODS = 5  # below that, methods give way only down to this many
HEADROOM = 0.9
REFERENCE_SHARE = 0.25  # of the time, at most, goes to the Shapley reference


class Choice(BaseModel):
    """What a run keeps of its plan. `left_out` holds the seconds that each would have added."""

    rows: int
    methods: list[str]
    shapley: bool
    left_out: dict[str, float] = {}
    seconds: float
    limit: float
    most_rows: int


@dataclass(frozen=True)
class Costs:
    """Seconds on one worker.

    start: before any work. shapley: for that reference, whatever the rows.
    preparing, yardstick, scoring: for each row; scoring is spent again on each method.
    methods: for each row, by label. warm_up: how many rows each spends before it is timed.
    tasks: how many times all of it is done, once for each baseline and seed.
    """

    start: float
    shapley: float
    preparing: float
    yardstick: float
    scoring: float
    methods: Mapping[str, float]
    warm_up: int
    workers: int
    tasks: int = 1

    def seconds(self, rows: int, methods: Sequence[str], shapley: bool) -> float:
        """Wall time, where each cell goes in turn to the worker that is free first."""
        preparing = rows * self.preparing + (self.shapley if shapley else 0)
        cells = [self.methods[m] * (rows + self.warm_up) + self.scoring * rows for m in methods]
        cells.insert(0, self.yardstick * rows)
        busy = [0.0] * self.workers
        for _ in range(self.tasks):
            busy[busy.index(min(busy))] += preparing
        if self.tasks < self.workers:
            busy = [preparing] * self.workers  # the others wait for it
        for cell in cells * self.tasks:
            busy[busy.index(min(busy))] += cell
        return self.start + max(busy)


def choose(
    costs: Costs,
    limit: float,
    rows: Sequence[int],
    required: list[str],
    optional: list[str],
    *,
    shapley: bool,
    keep_shapley: bool,
) -> Choice:
    """The most rows and methods that fit.

    rows: the counts to choose among, largest first.
    required: methods that always run, the control among them. optional: the most wanted first.
    """
    room, left_out = HEADROOM * limit, {}
    if shapley and not keep_shapley and costs.shapley > REFERENCE_SHARE * limit:
        shapley, left_out = False, {"shapley_error": costs.shapley}

    def fitting(count: int) -> list[str]:
        methods = list(required)
        for method in optional:
            if costs.seconds(count, [*methods, method], shapley) <= room:
                methods.append(method)
        return methods

    everything = len(required) + len(optional)
    for count in rows:
        methods = fitting(count)
        wanted = everything if count > ENOUGH_ROWS else min(everything, ENOUGH_METHODS + 1)
        if len(methods) >= wanted and costs.seconds(count, methods, shapley) <= room:
            break
    seconds = costs.seconds(count, methods, shapley)
    for method in optional:
        if method not in methods:
            left_out[method] = costs.seconds(count, [*methods, method], shapley) - seconds
    return Choice(
        rows=count,
        methods=methods,
        shapley=shapley,
        left_out=left_out,
        seconds=seconds,
        limit=limit,
        most_rows=rows[0],
    )


def row_steps(most: int) -> list[int]:
    return [most, *(step for step in ROW_STEPS if step < most)]


def estimate(choice: Choice) -> str:
    """What a run says first."""
    line = f"This will take about {_duration(choice.seconds)}, on {choice.rows:,} rows"
    if choice.seconds > choice.limit:
        return f"{line}; the least that was asked for does not fit --time {choice.limit:g}."
    return f"{line}."


def omissions(choice: Choice) -> list[str]:
    """What the limit left out, and at what cost, for the run's notes."""
    parts = [f"{name} ({_duration(cost)} more)" for name, cost in choice.left_out.items()]
    if choice.rows < choice.most_rows:
        more = choice.seconds * (choice.most_rows / choice.rows - 1)
        rows = f"{choice.most_rows - choice.rows:,} of {choice.most_rows:,} rows"
        parts.append(f"{rows} (up to {_duration(more)} more)")
    return [f"to fit --time {choice.limit:g}, it leaves out {', '.join(parts)}"] if parts else []


def _duration(seconds: float) -> str:
    if seconds < 180:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
