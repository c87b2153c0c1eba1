"""Rounds on a user's model: which methods run on which rows next, within a limit.

Every decision follows from the stored records. Under a limit in passes, none reads a clock.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bench.core.problem import Problem
from bench.ranking import verdict
from bench.ranking.leaderboard import Board
from bench.ranking.results import Results
from bench.ranking.stats import ENOUGH_ROWS
from bench.shapley import reference, trees
from bench.shapley.budgets import COSTLY_KINDS
from bench.storage import store
from bench.storage.records import CellRecord, Record, TaskRecord
from bench.storage.rounds import DEFAULT_SECONDS, JUDGE, Entry, Round

from . import passes
from .cells import Allowance, Outcome
from .measure import Timing
from .plan import Plan
from .request import Request
from .study import BLOCKS, shapley_budgets

FEW_ROWS = 4  # in the first round on texts and images, and under the curves
LEAST_ROWS = 2  # in a first round, for an interval
# Shares of the limit:
AIM = 0.96  # of a time limit, for the rounds; the report needs the rest
USED_UP = 0.88
FOR_CURVES, FOR_SHAPLEY = 0.04, 0.25
ONE_CURVE = 0.15  # the most for the curves of a single row
# A round takes at most this share of what is left, since its cost is only an estimate.
AT_ONCE = 0.7
CHEAP = 0.05  # of a row's cost: stopping such a method would save nothing

Entrant = tuple[str, str]  # a task and a method


@dataclass(frozen=True)
class Price:
    """In the limit's unit: for a round whatever its size, and for each row."""

    setup: float
    row: float

    def of(self, rows: int) -> float:
        return self.setup + rows * self.row if rows > 0 else 0.0


class Race:
    """Decides the steps of a run on a user's model. With named rows there is one round, in full.

    since: the `time.time()` at which this part of the run began.
    """

    def __init__(self, plan: Plan, request: Request, folder: Path, workers: int, since: float):
        assert plan.own is not None
        self.plan, self.own, self.folder = plan, plan.own, folder
        self.tasks = [task.label for task in self.own.tasks]
        self.seeds = sorted({seed for task, _, seed in plan.cells if task in self.tasks})
        self.methods = list(dict.fromkeys(m for task, m, _ in plan.cells if task in self.tasks))
        self.named_metrics = bool(request.grids[0].metrics)
        self.ledger = store.read_ledger(folder)
        self.began = since - self.ledger.seconds
        options = request.own or {}
        self.in_passes = "passes" in options
        self.limit: float = options.get("passes") or options.get("time") or DEFAULT_SECONDS
        if not self.own.rows.in_rounds:
            self.limit = math.inf
        self.workers = 1 if self.in_passes else max(1, workers)
        self.records: dict[Entry, dict[int, Record]] = defaultdict(dict)  # by seed
        self.least_prices: dict[str, float] = {}  # for a row, of what ran over its allowance
        self.slowness = 1.0  # what the last step took, as a share of its estimate
        self._last_step: tuple[float, float] | None = None  # when it began, and its estimate
        self._steps = 0
        self.timing: Timing = "repeated"
        if self.own.rows.in_rounds:
            self.timing = "counted" if self.in_passes else "set up"
        self._declare(self.own.problem)
        self._read()

    def _declare(self, problem: Problem) -> None:
        """The passes to expect of what has not run yet."""
        metrics = [self.plan.metrics[label] for label in self.plan.scored[self.tasks[0]]]
        self.curves = passes.of_metrics([m for m in metrics if m.entry.passes_each_method], problem)
        self.needs_shapley = any("shapley" in metric.entry.needs for metric in metrics)
        self.has_exact_values = (
            self.needs_shapley and trees.exact(problem.take(slice(1))) is not None
        )
        self.preparing = 2 + problem.reference.shape[1]
        shared = passes.of_metrics([m for m in metrics if m.entry.shares], problem)
        self.declared = {JUDGE: Price(0, shared)}
        for label in self.methods:
            # A method's set-up is declared as a share for each row, so two sizes tell it apart.
            one, two = (
                passes.of_method(self.plan.methods[label], problem.take(slice(n))) for n in (1, 2)
            )
            setup = max(0.0, 2 * (one - two)) if problem.is_sampled else 0.0
            row = passes.of_method(self.plan.methods[label], problem) - setup / len(problem.inputs)
            self.declared[label] = Price(setup + row * problem.is_sampled, row)  # with a warm-up

    def _read(self) -> None:
        """What failed before is tried again."""
        stored: list[Record] = [*store.read_records(self.folder / "tasks", TaskRecord)]
        for record in [*stored, *store.read_records(self.folder / "cells", CellRecord)]:
            if record.task in self.tasks and record.failed:
                store.path_of(self.folder, record).unlink()
            elif record.task in self.tasks:
                self.records[_entry(record)][record.seed] = record

    # What has happened.

    def note(self, outcome: Outcome) -> None:
        record, entry = outcome.record, _entry(outcome.record)
        self.ledger.passes += outcome.passes
        if outcome.over_limit:
            taken = outcome.passes if self.in_passes else outcome.seconds
            per_row = max(taken / self.ledger.rounds[record.round].rows, self._price(entry[1]).row)
            self.least_prices[entry[1]] = 2 * per_row
        else:
            self.records[entry][record.seed] = record
            if isinstance(record, TaskRecord) and record.status == "ok":
                span = self.ledger.rounds[record.round]
                self.ledger.passes += span.rows * self.preparing + self._shapley_passes(span)
        self.save()

    def save(self) -> None:
        self.ledger.seconds = time.time() - self.began
        self.ledger.pass_seconds = self._pass_seconds()
        self.ledger.row_seconds = {name: self._row_seconds(name) for name in self.declared}
        store.save_ledger(self.folder, self.ledger)

    def missing_seeds(self, entry: Entry) -> list[int]:
        return [seed for seed in self.seeds if seed not in self.records.get(entry, ())]

    def _missing_rounds(self, entrant: Entrant) -> list[int]:
        return [at for at in range(len(self.ledger.rounds)) if self.missing_seeds((*entrant, at))]

    def _is_out(self, entrant: Entrant) -> bool:
        found = (seeds for entry, seeds in self.records.items() if entry[:2] == entrant)
        return any(record.status != "ok" for seeds in found for record in seeds.values())

    @property
    def _rows(self) -> int:
        return self.ledger.rounds[-1].stop if self.ledger.rounds else 0

    @property
    def _left(self) -> float:
        if self.in_passes:
            return self.limit - self.ledger.passes
        return AIM * self.limit - (time.time() - self.began)

    # What things cost.

    def _measured(self, method: str) -> list[Record]:
        """The latest round's last."""
        entries = sorted(
            (entry for entry in self.records if entry[1] == method), key=lambda e: e[2]
        )
        return [one for entry in entries for one in self.records[entry].values() if one.rows]

    def _pass_seconds(self) -> float:
        timed = [record.work for record in self._measured(JUDGE) if record.work.passes]
        return timed[-1].seconds / timed[-1].passes if timed else self.own.pass_seconds

    def _row_seconds(self, method: str) -> float:
        if measured := self._measured(method):
            return measured[-1].work.seconds / measured[-1].rows
        return self.declared[method].row * self._pass_seconds()

    def _of_passes(self, count: float) -> float:
        return count if self.in_passes else count * self._pass_seconds()

    def _price(self, method: str) -> Price:
        setup, row = self.declared[method].setup, self.declared[method].row
        if measured := self._measured(method):
            setup = max(record.work.setup for record in measured)
            row = sum(r.work.passes for r in measured) / sum(r.rows for r in measured)
        row = row if self.in_passes else self._row_seconds(method)
        if method == JUDGE:
            row += self._of_passes(self.preparing)
        elif self.named_metrics:
            row += self._of_passes(self.curves)
        return Price(self._of_passes(setup), max(row, self.least_prices.get(method, 0.0)))

    def _shapley_passes(self, span: Round) -> int:
        if not (self.needs_shapley and span.shapley_budget):
            return 0
        rows = span.rows if self.own.rows.in_rounds else min(BLOCKS, span.rows)
        return reference.model_rows(self.own.problem, span.shapley_budget, rows)

    def _together(self, judging: float, jobs: Iterable[float]) -> float:
        """The workers share the methods, which wait for the judge."""
        each = [job for job in jobs for _ in self.seeds]
        return judging * len(self.seeds) + max(sum(each) / self.workers, max(each, default=0.0))

    def _cost(self, entrants: list[Entrant], goal: int) -> float:
        """Of bringing these up to so many rows."""
        rounds, new = self.ledger.rounds, goal - self._rows

        def owed(entrant: Entrant) -> float:
            sizes = [new, *(rounds[at].rows for at in self._missing_rounds(entrant))]
            return sum(map(self._price(entrant[1]).of, sizes))

        judging = sum(owed((task, JUDGE)) for task in {task for task, _ in entrants})
        if self.named_metrics and self.needs_shapley and new > 0:
            judging += self._of_passes(self._shapley_passes(self._round(new, entrants)))
        return self._together(judging, map(owed, entrants))

    def _job_cost(self, entry: Entry) -> float:
        span = self.ledger.rounds[entry[2]]
        extra = self._shapley_passes(span) if entry[1] == JUDGE else self.curves * span.curve_rows
        is_priced = self.named_metrics and entry[1] != JUDGE
        return self._price(entry[1]).of(span.rows) + (0 if is_priced else self._of_passes(extra))

    # What to do next.

    def step(self) -> dict[Entry, Allowance]:
        """The next jobs, the cheapest first and with those of the JUDGE; none at the end."""
        if self._last_step and self._steps > 1:  # the first waits for the workers to start
            began, estimate = self._last_step
            self.slowness = 1.0 if self.in_passes else max(1.0, (time.time() - began) / estimate)
        resumed = [] if self._steps else list(filter(self.missing_seeds, self.ledger.begun))
        self.ledger.begun = entries = (resumed or self._entries()) if self._left > 0 else resumed
        self._steps += 1
        self.save()
        if self._left <= 0:
            return {}
        judged = {(task, JUDGE, at): None for task, _, at in entries}
        jobs = [*filter(self.missing_seeds, judged), *sorted(entries, key=self._job_cost)]
        costs = {entry: self._job_cost(entry) for entry in jobs}
        judging = sum(cost for entry, cost in costs.items() if entry[1] == JUDGE)
        estimate = self._together(judging, (costs[entry] for entry in entries))
        self._last_step = time.time(), max(estimate, 1e-9)
        return {entry: self._allowance(entry, costs, estimate) for entry in jobs}

    def _allowance(self, entry: Entry, costs: dict[Entry, float], estimate: float) -> Allowance:
        """All that is left, shared out so that one job cannot take the others' part."""
        left, cost = self._left, costs[entry]
        if math.isinf(left):
            return Allowance()
        if not self.in_passes:
            return Allowance(time.time() + left, max(3 * cost * self.slowness, left / 2))
        spare = (left - estimate) / len(self.seeds)
        share = cost / sum(costs.values()) if estimate else 0.0
        most = cost + spare * (share if spare < 0 else (share + 1 / len(costs)) / 2)
        if entry[1] == JUDGE:  # less what is counted apart from the job
            span = self.ledger.rounds[entry[2]]
            most -= span.rows * self.preparing + self._shapley_passes(span)
        return Allowance(passes=most + 1e-6)

    def _entries(self) -> list[Entry]:
        contenders = self._contenders()
        entrants = self._affordable(contenders)
        if behind := self._behind(entrants):
            return behind
        if entrants and (rows := self._size(entrants)):
            return self._begin(rows, entrants)
        # Nothing fits in full. What is left goes to a round that was missed, or else to one row.
        is_spare = not self.in_passes and time.time() - self.began < USED_UP * self.limit
        for entry in self._behind(contenders):
            judging = self._job_cost((entry[0], JUDGE, entry[2])) * len(
                self.missing_seeds((entry[0], JUDGE, entry[2]))
            )
            if is_spare or judging + self._job_cost(entry) * len(self.seeds) <= self._left:
                return [entry]
        if is_spare and contenders and self._rows < self.own.rows.most:
            return self._begin(1 if self._rows else LEAST_ROWS, entrants or contenders)
        return []

    def _behind(self, entrants: list[Entrant]) -> list[Entry]:
        return [(*one, at) for one in entrants for at in self._missing_rounds(one)[:1]]

    def _contenders(self) -> list[Entrant]:
        """Those that have not lost, the best first, on the tasks that need more evidence."""
        boards = {board.task: board for board in Results.read([self.folder]).boards}
        found = []
        for task in self.tasks:
            if not self._is_out((task, JUDGE)):
                methods = self._still_in(boards[task]) if self.own.rows.in_rounds else self.methods
                found += [(task, name) for name in methods if not self._is_out((task, name))]
        return found

    def _still_in(self, board: Board) -> list[str]:
        column, control = board.decider, board.control
        waiting = [name for name in self.methods if not board.source.finished(name)]
        waiting.sort(key=lambda name: self._price(name).of(LEAST_ROWS))
        rivals = [name for name in board.methods if name not in waiting]
        has_enough = max(map(board.source.rows, rivals), default=0) >= self._enough
        if column is None or column.role == "informs":
            return waiting if has_enough else [*rivals, *waiting, *filter(None, [control])]
        can_go_on = waiting or any(not self._is_out((board.task, name)) for name in rivals)
        if not can_go_on or (has_enough and board.verdict.state != "open"):
            return []
        margin = verdict.margin(column, control)

        def has_lost(name: str) -> bool:
            gaps = (column.difference(name, better) for better in column.better_than(name))
            return any(gap and abs(gap.mean) > margin for gap in gaps)

        # The runner-up stays for enough rows, so that a few lucky ones cannot settle the verdict.
        safe = rivals[: 1 if has_enough else 2]
        kept = [n for n in rivals if n in safe or n not in column.beaten or not has_lost(n)]
        return list(dict.fromkeys([*kept, *waiting, *filter(None, [control])]))

    @property
    def _enough(self) -> int:
        return min(ENOUGH_ROWS, self.own.rows.most)

    def _affordable(self, contenders: list[Entrant]) -> list[Entrant]:
        """Where not all can reach a useful number of rows, costly ones that trail make room."""
        rows, most, left = self._rows, self.own.rows.most, self._left
        soon = min(most, max(LEAST_ROWS, rows + 1))
        whole = self._price(JUDGE).row + sum(self._price(name).row for _, name in contenders)
        cheap = [one for one in contenders if self._price(one[1]).row <= CHEAP * whole]
        leaders = [
            one
            for task in self.tasks
            for one in [other for other in contenders if other[0] == task][:2]
        ]
        is_last = 2 * rows >= most and self._cost([*{*cheap, *leaders}], most) <= left
        goal = soon if not rows else most if is_last else max(self._enough, soon)
        chosen: list[Entrant] = []
        for one in dict.fromkeys([*cheap, *leaders, *contenders]):
            is_new = rows >= self._enough and goal == soon and not self._missing_rounds(one)
            needed = soon if one in cheap or one in leaders else goal
            if is_new or self._cost([*chosen, one], needed) <= left:
                chosen.append(one)
        return chosen

    def _size(self, entrants: list[Entrant]) -> int:
        """The next round doubles the rows, if that fits."""
        rows, most = self._rows, self.own.rows.most
        if not self.own.rows.in_rounds:
            return most - rows
        stops = [
            FEW_ROWS,
            ENOUGH_ROWS // 2,
            *(ENOUGH_ROWS * 2**n for n in range(most.bit_length())),
        ]
        least = 1 if rows else LEAST_ROWS
        room = self._left / self.slowness * (AT_ONCE if rows else AT_ONCE / 2)
        # Small rounds pay only where a pass is costly, or the limit is tight.
        if (
            self.own.problem.kind not in COSTLY_KINDS
            and self._cost(entrants, max(rows, self._enough)) <= room
        ):
            stops = stops[2:]
        size = min(most, next(stop for stop in stops if stop > rows)) - rows
        while size > least and self._cost(entrants, rows + size) > room:
            size = max(least, min(size - 1, int(0.9 * size)))
        return size if size and self._cost(entrants, rows + size) <= self._left else 0

    def _begin(self, rows: int, entrants: list[Entrant]) -> list[Entry]:
        self.ledger.rounds.append(self._round(rows, entrants))
        return [(*entrant, len(self.ledger.rounds) - 1) for entrant in entrants]

    def _round(self, rows: int, entrants: list[Entrant]) -> Round:
        """Metrics that were named score every row. The others take a share of the limit at most."""
        earlier, problem = self.ledger.rounds, self.own.problem
        span = Round(start=self._rows, stop=self._rows + rows)
        times = len(self.seeds) * len({task for task, _ in entrants})
        budgets = [0] if self.has_exact_values else shapley_budgets(problem)
        if self.named_metrics:
            return span.model_copy(update={"curve_rows": rows, "shapley_budget": budgets[0]})

        curve_rows = 0
        if not any(one.curve_rows for one in earlier):
            each = self._of_passes(self.curves) * len(entrants) * len(self.seeds) / self.workers
            wanted = min(
                BLOCKS, max(FEW_ROWS, rows // 10) if math.isinf(self.limit) else rows, rows
            )
            fitting = [n for n in range(2, wanted + 1) if n * each <= FOR_CURVES * self.limit]
            curve_rows = max(fitting, default=int(each <= ONE_CURVE * self.limit))
        span = span.model_copy(update={"curve_rows": curve_rows})

        # Values for a few rows only would say too little to be worth it.
        spent = sum(map(self._shapley_passes, earlier))
        rest = Round(start=span.start, stop=max(span.stop, self._enough))
        room = min(FOR_SHAPLEY * self.limit, self._left - self._cost(entrants, rest.stop))
        for budget in budgets[-1:] if math.isinf(self.limit) else budgets:
            needed = self._shapley_passes(rest.model_copy(update={"shapley_budget": budget}))
            fits = span.start < ENOUGH_ROWS and times * self._of_passes(spent + needed) <= room
            if self.needs_shapley and (fits or not budget):
                return span.model_copy(update={"shapley_budget": budget})
        return span


def _entry(record: Record) -> Entry:
    return record.task, record.method if isinstance(record, CellRecord) else JUDGE, record.round
