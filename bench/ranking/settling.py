"""What would settle an open verdict: how many rows, roughly how long they take, and the command."""

import math
from typing import Any

from bench import terminal
from bench.storage.rounds import DEFAULT_SECONDS, JUDGE

from .columns import Column
from .phrases import duration
from .sources import Run, TaskResults
from .stats import ENOUGH_ROWS

SPARE = 1.5  # times the rows at which an interval would just be narrow enough
Advice = tuple[tuple[str, ...], str]  # sentences, and the command that the last leads up to


def advice(task: TaskResults, column: Column, unknown: list[str], margin: float) -> Advice:
    """`unknown` are the methods that may yet be as good as the best, or better."""
    run, counts = task.run, task.info.rows
    if not unknown:
        return (), ""
    if run is None or counts is None:
        return ("More rows or seeds may settle it.",), ""
    best = next(name for name in column.ranked if name != task.control)
    methods = list(dict.fromkeys([best, *column.tied, *unknown]))
    done = {name: task.rows(name) for name in methods}
    needed = max(_rows_needed(task, column, name, best, margin) for name in unknown)
    if counts.in_rounds and min(done.values()) < counts.most:
        rows = min(needed, counts.most)
        left = {name: max(0, rows - count) for name, count in done.items()}
        seconds = _seconds(task, left)
        aim = "To settle it" if needed <= counts.most else f"To go on to {rows:,} rows"
        return (f"{aim}, in roughly {duration(seconds)}:",), _resume(run, seconds)
    needed = max(needed, 2 * max(done.values()))
    rows = min(needed, counts.given) if max(done.values()) < counts.given else needed
    seconds = _seconds(task, dict.fromkeys(methods, rows))
    aim = "To settle it" if rows == needed else "To use all the rows"
    if rows > counts.given:
        aim = f"To settle it, give data of about {rows:,} rows"
    specs = [task.methods[name].spec for name in methods if name != task.control]
    return (f"{aim}, in roughly {duration(seconds)}:",), _again(run, specs, rows)


def more_time(task: TaskResults) -> Advice:
    """For a run whose limit ended before its first round did."""
    if task.run is None:
        return (), ""
    seconds = _seconds(task, dict.fromkeys(task.cells, ENOUGH_ROWS))
    return (f"{ENOUGH_ROWS} rows take roughly {duration(seconds)}:",), _resume(task.run, seconds)


def _rows_needed(task: TaskResults, column: Column, name: str, best: str, margin: float) -> int:
    """Until the interval of the gap would leave out 0, or fit within the margin."""
    gap, rows = column.difference(name, best), min(task.rows(name), task.rows(best))
    if gap is None or rows < ENOUGH_ROWS:  # so few say little about the spread
        return max(ENOUGH_ROWS, task.rows(best))
    room = max(abs(gap.mean), margin - abs(gap.mean))
    return _rounded_up(rows * max(2.0, SPARE * (gap.half / room) ** 2 if room else 0.0))


def _seconds(task: TaskResults, rows: dict[str, int]) -> float:
    """On one worker, for so many further rows of each method."""
    assert task.run is not None
    prices = task.run.ledger.row_seconds
    own = sum(count * prices.get(task.methods[name].spec, 0.0) for name, count in rows.items())
    return own + max(rows.values()) * prices.get(JUDGE, 0.0)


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


def _again(run: Run, specs: list[str], rows: int) -> str:
    request, objects = run.manifest.request, run.manifest.unprintable
    options: dict[str, Any] = {
        name: value
        for name, value in request["own"].items()
        if name not in ("time", "passes", *objects)
    }
    more = {"plugins": request.get("plugins"), "metrics": request["grids"][0]["metrics"]}
    options |= {name: value for name, value in more.items() if value}
    return terminal.run_command(options | {"methods": ",".join(specs), "rows": rows}, objects)


def _rounded_up(amount: float) -> int:
    """To two digits."""
    step: int = 10 ** max(0, len(str(math.ceil(amount))) - 2)
    return math.ceil(amount / step) * step
