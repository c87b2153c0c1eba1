"""What would settle an open verdict: how many rows, roughly how long they take, and the command."""

import math
from typing import Any

from bench import terminal
from bench.storage.rounds import DEFAULT_SECONDS, JUDGE

from .columns import Column, Difference
from .phrases import duration, listed
from .sources import Run, TaskResults
from .stats import ENOUGH_ROWS

SPARE = 1.5  # times the rows at which an interval would just be narrow enough
MOST_TIMES = 10.0  # as many seeds as a run had
Advice = tuple[tuple[str, ...], str]  # sentences, and the command that the last leads up to


def advice(task: TaskResults, column: Column, unknown: list[str], margin: float) -> Advice:
    """`unknown` are the methods that may yet be as good as the best, or better."""
    run, counts = task.run, task.info.rows
    if not unknown:
        return (), ""
    best = next(name for name in column.ranked if name != task.control)
    methods = list(dict.fromkeys([best, *column.tied, *unknown]))
    if run is None or counts is None:
        factor = max(_factor(column.difference(name, best), margin) for name in unknown)
        return _more_seeds(task, methods, factor, column.entries[best].units)
    done = {name: task.rows(name) for name in methods}
    needed = max(_rows_needed(task, column, name, best, margin) for name in unknown)
    if counts.in_rounds and min(done.values()) < counts.most:
        rows = min(needed, counts.most)
        left = {name: max(0, rows - count) for name, count in done.items()}
        seconds = _seconds(task, left, judged=max(0, rows - max(done.values())))
        behind = listed([name for name in methods if left[name]])
        aim = "To settle it" if needed <= counts.most else f"To score {behind} on {rows:,} rows"
        return (f"{aim}, in roughly {duration(seconds)}:",), _resume(run, seconds)
    needed = max(needed, 2 * max(done.values()))
    rows = min(needed, counts.given) if max(done.values()) < counts.given else needed
    seconds = _seconds(task, dict.fromkeys(methods, rows), judged=rows)
    aim = "To settle it" if rows == needed else "To use all the rows"
    if rows > counts.given:
        aim = f"To settle it, give data of about {rows:,} rows"
    return (f"{aim}, in roughly {duration(seconds)}:",), _again(task, methods, rows=rows)


def _more_seeds(task: TaskResults, methods: list[str], factor: float, units: int) -> Advice:
    """For any task but a user's model. Seeds that repeat the same rows would add no unit.

    A few units say little about the spread, so then it asks only for ENOUGH_ROWS of them.
    """
    records = [*task.prepared.values(), *(cell for name in methods for cell in task.finished(name))]
    seconds = sum(record.seconds for record in records)
    if task.run is None or task.info.shared_units or not seconds:
        return (f"More {'rows' if task.info.shared_units else 'seeds'} may settle it.",), ""
    most = max(2.0, ENOUGH_ROWS / units) if units < ENOUGH_ROWS else MOST_TIMES
    aim = "To settle it" if factor <= most else "For more evidence"
    seeds = _rounded_up(min(factor, most) * len(task.prepared))
    how_long = duration(seconds * seeds / len(task.prepared))
    command = _again(task, methods, seeds=seeds)
    return (f"{aim}, in roughly {how_long} and any training:",), command


def more_time(task: TaskResults) -> Advice:
    """For a run whose limit ended before its first round did."""
    if task.run is None:
        return (), ""
    seconds = _seconds(task, dict.fromkeys(task.cells, ENOUGH_ROWS), judged=ENOUGH_ROWS)
    return (f"{ENOUGH_ROWS} rows take roughly {duration(seconds)}:",), _resume(task.run, seconds)


def _rows_needed(task: TaskResults, column: Column, name: str, best: str, margin: float) -> int:
    gap, rows = column.difference(name, best), min(task.rows(name), task.rows(best))
    if gap is None or rows < ENOUGH_ROWS:  # so few say little about the spread
        return max(ENOUGH_ROWS, task.rows(best))
    return _rounded_up(rows * _factor(gap, margin))


def _factor(gap: Difference | None, margin: float) -> float:
    """How many times the units, for the gap's interval to leave out 0 or fit within the margin."""
    room = max(abs(gap.mean), margin - abs(gap.mean)) if gap else 0.0
    return max(2.0, SPARE * (gap.half / room) ** 2) if gap and room else 2.0


def _seconds(task: TaskResults, rows: dict[str, int], *, judged: int) -> float:
    """On one worker, for so many further rows of each method, and of the shared scoring."""
    assert task.run is not None
    per_row, setup = task.run.ledger.row_seconds, task.run.ledger.setup_seconds
    specs = {task.methods[name].spec: count for name, count in rows.items() if count}
    own = sum(
        setup.get(spec, 0.0) + count * per_row.get(spec, 0.0) for spec, count in specs.items()
    )
    return own + judged * per_row.get(JUDGE, 0.0)


def _resume(run: Run, seconds: float) -> str:
    own, ledger = run.manifest.request["own"], run.ledger
    if "passes" in own:
        further = seconds / ledger.pass_seconds if ledger.pass_seconds else own["passes"]
        limit = {"passes": _rounded_up(max(own["passes"], ledger.passes) + SPARE * further + 1)}
    else:
        spent = max(own.get("time", DEFAULT_SECONDS), ledger.seconds)
        limit = {"time": _rounded_up(spent + SPARE * seconds + 10)}  # with time to start again
    if not run.manifest.objects:
        return terminal.run_command({"resume": str(run.folder), **limit})
    given = {name: name for name in run.manifest.objects} | {k: str(v) for k, v in limit.items()}
    return f"bench.resume({str(run.folder)!r}, {', '.join(f'{k}={v}' for k, v in given.items())})"


def _again(task: TaskResults, methods: list[str], **changed: Any) -> str:
    """A new run of only these methods."""
    assert task.run is not None
    request, is_own = task.run.manifest.request, task.info.is_own_model
    objects = task.run.manifest.unprintable if is_own else []
    own = request["own"] if is_own else {}
    options = {name: v for name, v in own.items() if name not in ("time", "passes", *objects)}
    more = {
        "tasks": None if is_own else task.info.spec,
        "methods": ",".join(task.methods[name].spec for name in methods if name != task.control),
        "metrics": request["grids"][0]["metrics"],
        "plugins": request.get("plugins"),
    }
    options |= {name: value for name, value in more.items() if value}
    return terminal.run_command(options | changed, objects)


def _rounded_up(amount: float) -> int:
    """To two digits."""
    step: int = 10 ** max(0, len(str(math.ceil(amount))) - 2)
    return math.ceil(amount / step) * step
