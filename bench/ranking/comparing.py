"""What changed between two runs, and whether anything got worse."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from bench.errors import UsageError
from bench.storage.records import same_cases

from . import stats
from .columns import Column
from .leaderboard import TIMES, Board
from .phrases import listed
from .results import Results
from .sources import Unit, overlap


@dataclass(frozen=True)
class Change:
    """One score of one method, in both runs.

    half: the half-width of the interval of `new - old`. All judged intervals hold together with
        95% confidence. NaN where there is none.
    judged: whether it can fail the comparison.
    worse: its whole interval lies beyond the tolerance, on the wrong side.
    """

    task: str
    method: str
    metric: str
    better: str
    old: float
    new: float
    half: float
    judged: bool
    worse: bool


@dataclass
class Comparison:
    """What changed from one run to another. Tasks go by their labels in the new run.

    moved: by task and method, the share of each row's top features that are new.
    lost: a line for each method or score that the old run has, and the new one should have too.
    """

    tolerance: float
    changes: list[Change] = field(default_factory=list)
    moved: dict[str, dict[str, float]] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def worse(self) -> list[Change]:
        return [change for change in self.changes if change.worse]

    @property
    def failed(self) -> bool:
        return bool(self.worse or self.lost)


@dataclass(frozen=True)
class _Score:
    """A score that both runs have. `model_changed` also holds where only the rows did."""

    before: Board
    after: Board
    method: str
    old: Column
    new: Column
    judged: bool
    model_changed: bool


def compare(old: Results, new: Results, tolerance: float = 0.02) -> Comparison:
    """Methods match by spec and tasks by label, whatever has changed in their code or model."""
    if not 0 <= tolerance < math.inf:
        raise UsageError(
            f"--tolerance must be a share of at least 0, such as 0.02, not {tolerance}"
        )
    found = Comparison(tolerance)
    no_time = {name for run in new.manifests for name in run.chosen.get("left_out", ())}
    for source in (board.source for board in new.boards if board.source.in_rounds):
        no_time |= {name for name in source.cells if not source.finished(name)}
    absent: list[str] = []
    scores: list[_Score] = []
    for before, after in _pairs(old, new):
        if after is None:
            absent.append(before.task)
            continue
        methods = [name for name in after.methods if name in before.methods and name not in no_time]
        missing = [name for name in before.methods if name not in (*methods, *no_time)]
        absent += [f"{name} on {after.task}" for name in missing]
        found.lost += [line for name in methods for line in _lost(before, after, name)]
        found.moved[after.task] = dict(_moved(before, after, methods))
        scores += _scores(before, after, methods, found.notes)
    if no_time:
        found.notes.append(f"The new run's limit left out {listed(sorted(no_time))}.")
    if _asked(old) == _asked(new):
        found.lost += [f"{name}: not in the new run" for name in absent]
    elif absent:
        found.notes.append(f"Only in the old run, so not compared: {listed(absent)}.")
    tests = sum(score.judged for score in scores)
    if not tests and not found.lost:
        raise UsageError(
            f"the runs have no score in common: one has {_contents(old)}, and the other "
            f"{_contents(new)}; run the same tasks and methods"
        )
    found.changes = [_change(score, tests, tolerance) for score in scores]
    if any(change.judged and math.isnan(change.half) for change in found.changes):
        found.notes.append("One unit gives no interval, so such a score cannot fail. Add --seeds.")
    return found


def _contents(results: Results) -> str:
    methods = dict.fromkeys(name for board in results.boards for name in board.methods)
    return f"{listed(list(methods), 3)} on {listed(list(results.tasks), 3)}" if methods else "none"


def _asked(results: Results) -> list[object]:
    grids = [grid for manifest in results.manifests for grid in manifest.request["grids"]]
    return [(grid["tasks"], grid["methods"]) for grid in grids]


def _pairs(old: Results, new: Results) -> Iterator[tuple[Board, Board | None]]:
    """A user's model is named after its file or class, which may have changed along with it."""
    later = {board.task: board for board in new.boards}
    was, now = _own_model(old), _own_model(new)
    for board in old.boards:
        renamed = was and now and board.source.info.name == was
        yield board, later.get(board.task.replace(was, now, 1) if renamed else board.task)


def _own_model(results: Results) -> str:
    """The name of the task that `--model` made, if any."""
    return next((info.name for info in results.tasks.values() if info.is_own_model), "")


def _lost(before: Board, after: Board, method: str) -> Iterator[str]:
    was, now = before.source.cells[method], after.source.cells[method]
    ran = {seed for seed, cell in was.items() if cell and cell.status == "ok"}
    for seed, cell in now.items():
        should_run = seed in ran or (seed not in was and len(ran) == len(was))
        if should_run and (cell is None or cell.status != "ok"):
            why = f"{cell.status}: {cell.reason}" if cell else "unfinished"
            yield f"{method} on {after.task} no longer runs ({why})"
            return
    gaps = {m: why for cell in after.source.finished(method) for m, why in cell.gaps.items()}
    old_gaps = {metric for cell in before.source.finished(method) for metric in cell.gaps}
    for column in before.columns:
        had = method in column.entries and column.label not in old_gaps
        if had and column.label in gaps and column.role != "cost":
            yield f"{method} on {after.task} no longer has {column.label} ({gaps[column.label]})"


def _same_seeds(before: Board, after: Board) -> list[tuple[int, int]]:
    """The seeds of the two runs that stand for the same model and rows."""
    was, now = before.source.prepared, after.source.prepared
    common = [(seed, seed) for seed in was if seed in now]
    if before.source.info.shared_units and not common:
        return list(zip(was, now, strict=False))
    return common


def _moved(before: Board, after: Board, methods: list[str]) -> Iterator[tuple[str, float]]:
    was, now = before.source, after.source
    same_rows = [
        ((old_seed, old_name), (new_seed, new_name))
        for old_seed, new_seed in _same_seeds(before, after)
        for (old_name, old), (new_name, new) in zip(
            was.prepared[old_seed].cases.items(), now.prepared[new_seed].cases.items(), strict=False
        )
        if old.digest == new.digest
    ]
    for method in methods:
        old_tops, new_tops = was.tops(method), now.tops(method)
        kept = overlap((old_tops.get(one, []), new_tops.get(other, [])) for one, other in same_rows)
        if kept is not None:
            yield method, 1 - kept


def _model_changed(before: Board, after: Board) -> bool:
    was, now = before.source, after.source
    return was.info.fingerprint != now.info.fingerprint or not all(
        same_cases(was.prepared[one].probe, now.prepared[other].probe)
        for one, other in _same_seeds(before, after)
    )


def _scores(before: Board, after: Board, methods: list[str], notes: list[str]) -> list[_Score]:
    changed = _model_changed(before, after)
    if changed:
        notes.append(
            f"{after.task}: the model or its rows have changed. New errors are rescaled by the "
            "error of all zeros, and areas under the output count only through faithfulness."
        )
    earlier = {column.label: column for column in before.columns}
    columns = []
    for new in after.columns:
        old = earlier.get(new.label)
        if old is None or (new.role == "cost" and not new.shown):
            continue
        if old.top != new.top:
            notes.append(f"{after.task}: {new.label} is on two scales, so it is not compared.")
        elif new.label not in TIMES or before.machines == after.machines:
            columns.append((old, new))
    has_faithfulness = any(new.is_faithfulness for _, new in columns)
    scores = []
    for method in methods:
        for old, new in columns:
            if method in old.entries and method in new.entries:
                left_to_faithfulness = changed and has_faithfulness and _is_area(new)
                judged = new.role != "cost" and not left_to_faithfulness
                scores.append(_Score(before, after, method, old, new, judged, changed))
    return scores


def _is_area(column: Column) -> bool:
    return column.role == "decides" and not column.is_faithfulness


def _by_unit(board: Board, column: Column, method: str) -> dict[Unit, float]:
    """Without the model's name, which a user's units begin with and which may have changed."""
    name, values = board.source.info.name, column.values[method]
    return {(seed, unit.removeprefix(name)): value for (seed, unit), value in values.items()}


def _change(score: _Score, tests: int, tolerance: float) -> Change:
    was = _by_unit(score.before, score.old, score.method)
    now = _by_unit(score.after, score.new, score.method)
    common = sorted(was.keys() & now.keys())
    # Units of the same name are single rows in rounds, and blocks of rows under --rows.
    alike = score.before.source.in_rounds == score.after.source.in_rounds
    paired = alike and len(common) == min(len(was), len(now))
    old = np.array([was[unit] for unit in (common if paired else was)])
    new = np.array([now[unit] for unit in (common if paired else now)])
    if score.model_changed and score.old.zeros and score.new.zeros:
        new *= score.old.zeros / score.new.zeros
    if not score.judged:
        change, half = float(new.mean() - old.mean()), math.nan
    elif paired:
        change, half = stats.interval(new - old, tests)
    else:
        rows = [board.source.rows(score.method) for board in (score.before, score.after)]
        is_counted = all(rows)  # not in a run of format 1
        change, half = stats.unpaired(old, new, tests, rows if is_counted and not alike else None)
    # An area under the output has no natural 0, so its size is its distance from chance.
    chance = score.old.entries.get(score.before.control or "")
    size = abs(old.mean() - (chance.mean if chance and _is_area(score.old) else 0.0))
    allowed = (tolerance + stats.RELATIVE_NOISE) * size + score.old.rounding
    if score.model_changed and score.old.top:
        # What lies above 1 is the yardstick's own error, which differs from model to model.
        allowed += max(0.0, old.mean() - 1)
    return Change(
        task=score.after.task,
        method=score.method,
        metric=score.new.label,
        better=score.new.better,
        old=float(old.mean()),
        new=float(new.mean()),
        half=half,
        judged=score.judged,
        worse=bool(-score.new.sign * change - half > allowed),
    )
