"""From a task's records to its leaderboard."""

import math
from collections import defaultdict
from dataclasses import dataclass
from string import ascii_lowercase

from bench.registry.entries import FAITHFULNESS, YARDSTICK
from bench.storage.records import Machine

from .columns import Column, TieBreak
from .faithfulness import composite
from .phrases import listed
from .sources import TaskResults
from .stats import RELATIVE_NOISE
from .verdict import Costs, Verdict, decide, ties

TIMES = ("cpu_seconds", "wall_seconds")
ACCURACIES = ("local_accuracy", "local_accuracy_max")
_PREFERRED = ("decides", "quality", "informs")  # roles, where no composite can decide
# Rounding, as a share of the score of all zeros. Most errors are squares; ACCURACIES are not.
ERROR_ROUNDING, ACCURACY_ROUNDING = 1e-9, 1e-4


@dataclass
class Board:
    """One task's leaderboard.

    rows: the methods best first, then any yardstick.
    decider: the column that orders the rows.
    cost: the column that "cheaper" is judged by.
    costs: that column for 1,000 rows.
    bad_rows: by method, the share of rows that are all zeros or no better than chance.
    gaps: by method, what is missing and why.
    """

    source: TaskResults
    columns: list[Column]
    rows: list[str]
    decider: Column | None
    cost: Column | None
    costs: Costs
    control: str | None
    verdict: Verdict
    bad_rows: dict[str, float]
    gaps: dict[str, list[str]]
    machines: list[Machine]

    @property
    def task(self) -> str:
        return self.source.label

    @property
    def units(self) -> int:
        scored = [column for column in self.columns if column.role != "cost"] or self.columns
        return max((e.units for column in scored for e in column.entries.values()), default=0)

    @property
    def methods(self) -> list[str]:
        """The rows, less the control and the yardstick."""
        return [name for name in self.rows if name not in (self.control, YARDSTICK)]

    def rank(self, method: str) -> int | None:
        entry = self.decider.entries.get(method) if self.decider else None
        return entry.rank if entry else None

    def difference(self, method: str) -> tuple[float, float] | None:
        """The method's deciding score less the best's, and its paired interval's half-width."""
        found = self.decider.difference(method) if self.decider else None
        return (found.mean, found.half) if found else None

    def scored_rows(self, method: str) -> int | None:
        """None for a yardstick, and in a run of format 1, which did not count them."""
        counted = any(record.cases for record in self.source.prepared.values())
        return self.source.rows(method) if counted and method != YARDSTICK else None


def build(task: TaskResults) -> Board:
    control, columns = task.control, _columns(task)
    model_rows = _for_1000_rows(task, next((c for c in columns if c.label == "model_rows"), None))
    tiebreak = _tiebreak(columns, model_rows)
    for column in columns:
        column.rank(control, tiebreak)
    decider = _decider(task, columns, tiebreak)
    if decider is not None:
        decider.shown = True
        decider.tie(ties(decider, task))
        columns = [decider, *(column for column in columns if column is not decider)]
    columns.sort(key=lambda column: column is not decider and column.role == "cost")
    machines = _mark_machines(task, columns)
    clock = "cpu_seconds" if all(m.device == "cpu" for m in machines) else "wall_seconds"
    # Times from different machines are never ranked together; rows of the model carry over.
    price = clock if len(machines) < 2 else "model_rows"
    cost = next((column for column in columns if column.label == price), None)
    costs, bad_rows = _costs(task, cost, model_rows), task.bad_rows()
    verdict = decide(task, columns, decider, costs, bad_rows)

    def place(name: str) -> tuple[float, str]:
        if decider is None or name not in decider.entries:
            return math.inf, name
        return -decider.sign * decider.entries[name].mean, name

    ranked = decider.ranked if decider else []
    rows = [*ranked, *sorted(set(task.cells) - set(ranked), key=place)]
    if any(YARDSTICK in column.entries for column in columns):
        rows.append(YARDSTICK)
    gaps = {name: _gaps(task, name) for name in task.cells}
    return Board(
        task, columns, rows, decider, cost, costs, control, verdict, bad_rows, gaps, machines
    )


def _columns(task: TaskResults) -> list[Column]:
    values = task.values()
    stoppable = [name for name in task.cells if task.in_rounds and task.is_sound(name)]
    columns = []
    for label in task.info.metrics:
        if not values[label]:
            continue
        info, shown = task.metrics[label], label in task.info.shown
        about = label, info.better, info.role, info.summary, shown
        column = Column(*about, values[label], design=task.design, stoppable=stoppable)
        column.zeros = task.zeros(label)
        for name in task.circular(label) & set(column.entries):
            column.entries[name].circular = True
        # Rounding follows the metric's own scale, so that the output's units do not matter.
        control = column.entries.get(task.control or "")
        size = abs(column.zeros or (control.mean if control else 0.0))
        column.rounding = size * (ACCURACY_ROUNDING if info.name in ACCURACIES else ERROR_ROUNDING)
        if info.name == FAITHFULNESS:
            column.rounding = RELATIVE_NOISE
        columns.append(column)
    return columns


def _tiebreak(columns: list[Column], model_rows: dict[str, float]) -> TieBreak:
    """What orders methods of equal score: local accuracy, then model rows. Neither is a time."""
    accuracy = next((column for column in columns if column.label == "local_accuracy"), None)

    def violation(method: str) -> float:
        if accuracy is None or method not in accuracy.entries:
            return math.inf
        mean = accuracy.entries[method].mean
        return mean // accuracy.rounding if accuracy.rounding else mean

    return lambda method: (violation(method), model_rows.get(method, math.inf))


def _decider(task: TaskResults, columns: list[Column], tiebreak: TieBreak) -> Column | None:
    """The declared metric or faithfulness; if `--metrics` left those out, the first one named."""
    rank_by = task.info.rank_by
    wanted = rank_by or FAITHFULNESS
    declared = [c for c in columns if wanted in (c.label, task.metrics[c.label].name)]
    if declared:
        return declared[0]
    is_old = rank_by is None and task.label_of(FAITHFULNESS) is None
    if is_old and (combined := composite(columns, task.control)):
        return combined.rank(task.control, tiebreak)
    scored = [column for column in columns if column.role != "cost"]
    if rank_by is None:
        return min(scored, key=lambda column: _PREFERRED.index(column.role), default=None)
    return min(scored, key=lambda column: column.role == "informs", default=None)


def _costs(task: TaskResults, cost: Column | None, model_rows: dict[str, float]) -> Costs:
    if cost is None:
        return Costs({})
    unit = "s" if cost.label in TIMES else "model rows"
    rows = "1,000 rows" if _is_counted(task, cost) else "one model's rows"
    return Costs(_for_1000_rows(task, cost), unit, rows, model_rows)


def _is_counted(task: TaskResults, cost: Column) -> bool:
    return all(
        found.keys() <= task.rows_by_unit(name).keys() for name, found in cost.values.items()
    )


def _for_1000_rows(task: TaskResults, cost: Column | None) -> dict[str, float]:
    """By method. Where the rows were not counted, it is for those of one model."""
    if cost is None:
        return {}
    if not _is_counted(task, cost):
        return {name: entry.mean for name, entry in cost.entries.items()}
    rows = {name: task.rows_by_unit(name) for name in cost.values}
    return {
        name: 1000 * sum(found.values()) / sum(rows[name][unit] for unit in found)
        for name, found in cost.values.items()
    }


def _mark_machines(task: TaskResults, columns: list[Column]) -> list[Machine]:
    """The task's machines. Where there are several, each time gets its machine's letter."""
    used = {
        name: dict.fromkeys(c.machine for c in task.finished(name) if c.machine and c.values)
        for name in task.cells
    }
    machines = list(dict.fromkeys(machine for found in used.values() for machine in found))
    for column in columns:
        if len(machines) > 1 and column.label in TIMES:
            for name, entry in list(column.entries.items()):
                first, *others = used[name]
                entry.machine = ascii_lowercase[machines.index(first) % 26]
                if others:  # a mean over machines would describe none of them
                    del column.entries[name]
    return machines


def _gaps(task: TaskResults, method: str) -> list[str]:
    """Lines on the method's seeds that did not run, the metrics that it lacks, and its notes."""
    cells = task.cells[method]
    seeds: dict[tuple[str, str], list[int]] = defaultdict(list)
    metrics: dict[str, dict[str, None]] = defaultdict(dict)
    for seed, cell in cells.items():
        if cell is None or cell.status != "ok":
            seeds[(cell.status, cell.reason) if cell else (task.missing, "")].append(seed)
    for cell in task.finished(method):
        for metric, reason in cell.gaps.items():
            metrics[reason][metric] = None
    lines = []
    for (status, reason), where in seeds.items():
        which = "" if len(where) == len(cells) else f" on seed {listed(list(map(str, where)))}"
        lines.append(f"{status}{which}: {reason}".removesuffix(": "))
    lines += [f"no {listed(list(names))}: {reason}" for reason, names in metrics.items()]
    lines += dict.fromkeys(note for cell in task.finished(method) for note in cell.notes)
    return lines
