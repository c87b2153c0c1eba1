"""Rounds on a user's model: which methods run on which rows next, within a limit.

Every decision follows from the stored records. Under a limit in passes, none reads a clock.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from bench.ranking import verdict
from bench.ranking.leaderboard import Board
from bench.ranking.results import Results
from bench.ranking.stats import ENOUGH_ROWS
from bench.shapley.budgets import COSTLY_KINDS
from bench.storage import store
from bench.storage.records import CellRecord, Record, TaskRecord
from bench.storage.rounds import DEFAULT_SECONDS, JUDGE, Entry, Round

from .cells import Allowance, Outcome
from .measure import Timing
from .plan import Plan
from .prices import Prices
from .request import Request
from .study import BLOCKS, shapley_budgets

FEW_ROWS = 4  # in the first round on texts and images, and under the curves of named rows
LEAST_ROWS = 2  # in a first round, for an interval
AT_ONCE = 0.7  # of what is left, the most for one round, since its cost is only an estimate
CHEAP = 0.05  # of a row's cost: stopping such a method would save nothing
# Shares of the limit:
FOR_ROUNDS = 0.96  # of a time; the report needs the rest
USED_UP = 0.88
FOR_SHAPLEY, FOR_CURVES, FOR_TWO_CURVES = 0.25, 0.04, 0.1

Entrant = tuple[str, str]  # a task and a method


class Race:
    """Decides the steps of a run on a user's model. With named rows there is one round, in full.

    Before each step:

    1. The contenders are the methods that have not lost, on the tasks that are not decided.
    2. If they cannot all reach the next useful number of rows, the costly ones that trail wait.
    3. Any of the rest that lacks an earlier round runs that. Otherwise a new round begins.
    4. Each job gets an allowance, and is stopped if it runs over that.

    since: the `time.time()` at which this part of the run began.
    """

    def __init__(
        self, plan: Plan, request: Request, folder: Path, workers: int, since: float
    ) -> None:
        own, options = plan.own, request.own or {}
        assert own is not None
        self.folder, self.counts = folder, own.rows
        self.tasks = [task.label for task in own.tasks]
        self.seeds = sorted({seed for task, _, seed in plan.cells if task in self.tasks})
        self.methods = {m: plan.methods[m] for task, m, _ in plan.cells if task in self.tasks}
        self.entrants = list(
            dict.fromkeys(cell[:2] for cell in plan.cells if cell[0] in self.tasks)
        )
        self.has_named_metrics = bool(request.grids[0].metrics)
        self.in_passes = "passes" in options
        self.limit: float = math.inf
        self.timing: Timing = "repeated"
        if own.rows.in_rounds:
            self.limit = options.get("passes") or options.get("time") or DEFAULT_SECONDS
            self.timing = "counted" if self.in_passes else "set up"
        self.workers = 1 if self.in_passes else max(1, workers)
        metrics = [plan.metrics[label] for label in plan.scored[self.tasks[0]]]
        self.prices = {
            task: Prices(problem, self.methods, metrics, own.pass_seconds, in_passes=self.in_passes)
            for task, problem in zip(self.tasks, own.problems, strict=True)
        }
        self.ledger = store.read_ledger(folder)
        self._began = since - self.ledger.seconds
        self._seeds_done: dict[Entry, set[int]] = defaultdict(set)
        self._out: set[Entrant] = set()  # skipped or failed
        self._estimates: list[tuple[float, float]] = []  # of each step, with when it began
        self._slowness = 1.0  # what the last step took, as a multiple of its estimate
        stored: list[Record] = [*store.read_records(folder / "tasks", TaskRecord)]
        stored += store.read_records(folder / "cells", CellRecord)
        for record in sorted(stored, key=lambda record: record.round):
            if record.task in self.tasks and record.failed and self._left > 0:
                store.path_of(folder, record).unlink()  # to be tried again
            elif record.task in self.tasks:
                self._enter(record)

    # What has happened.

    def note(self, outcome: Outcome) -> None:
        record = outcome.record
        prices, span = self.prices[record.task], self.ledger.rounds[record.round]
        self.ledger.passes += outcome.passes
        if outcome.over_limit:
            taken = outcome.passes if self.in_passes else outcome.seconds
            prices.double(_method_of(record), taken / span.rows)
        else:
            self._enter(record)
            self.ledger.passes += prices.preparing_passes(span) * isinstance(record, TaskRecord)
        self._save()

    def _enter(self, record: Record) -> None:
        method = _method_of(record)
        self._seeds_done[record.task, method, record.round].add(record.seed)
        self.prices[record.task].measure(method, record)
        if record.status != "ok":
            self._out.add((record.task, method))

    def _save(self) -> None:
        every = list(self.prices.values())
        self.ledger.seconds = time.time() - self._began
        self.ledger.pass_seconds = every[0].pass_seconds
        self.ledger.row_seconds = {
            name: len(self.seeds) * sum(prices.row_seconds(name) for prices in every)
            for name in (JUDGE, *self.methods)
        }
        store.save_ledger(self.folder, self.ledger)

    def missing_seeds(self, entry: Entry) -> list[int]:
        return [seed for seed in self.seeds if seed not in self._seeds_done[entry]]

    def _missing(self, entrant: Entrant) -> list[Entry]:
        entries = [(*entrant, at) for at in range(len(self.ledger.rounds))]
        return list(filter(self.missing_seeds, entries))

    @property
    def _rows(self) -> int:
        return self.ledger.rounds[-1].stop if self.ledger.rounds else 0

    @property
    def _enough(self) -> int:
        return min(ENOUGH_ROWS, self.counts.most)

    @property
    def _left(self) -> float:
        if self.in_passes:
            return self.limit - self.ledger.passes
        return FOR_ROUNDS * self.limit - (time.time() - self._began)

    # What jobs would cost.

    def _costs(self, entries: Iterable[Entry]) -> dict[Entry, float]:
        """For one seed of each, and of the JUDGE where they have to wait for it."""
        jobs = list(entries)
        jobs += filter(self.missing_seeds, dict.fromkeys((t, JUDGE, at) for t, _, at in jobs))
        rounds = self.ledger.rounds
        return {(t, m, at): self.prices[t].of_round(m, rounds[at]) for t, m, at in jobs}

    def _total(self, costs: Mapping[Entry, float]) -> float:
        """The workers share the methods, once the judge is done."""
        judging = sum(cost for (_, method, _), cost in costs.items() if method == JUDGE)
        jobs = [cost for (_, method, _), cost in costs.items() if method != JUDGE] * len(self.seeds)
        return judging * len(self.seeds) + max([sum(jobs) / self.workers, *jobs])

    def _cost_to(self, goal: int, entrants: list[Entrant]) -> float:
        """Of bringing these up to so many rows."""
        costs = self._costs(entry for entrant in entrants for entry in self._missing(entrant))
        if goal > self._rows:
            span, at = self._span(goal), len(self.ledger.rounds)
            jobs = [*entrants, *((task, JUDGE) for task, _ in entrants)]
            costs |= {(t, m, at): self.prices[t].of_round(m, span) for t, m in jobs}
        return self._total(costs)

    # What to do next.

    def step(self) -> dict[Entry, Allowance]:
        """The next jobs, the cheapest first; none at the end."""
        if len(self._estimates) > 1 and not self.in_passes:  # the first waits for workers to start
            estimate, began = self._estimates[-1]
            self._slowness = max(1.0, (time.time() - began) / estimate) if estimate else 1.0
        entries = []
        if self._left > 0:
            begun = [] if self._estimates else list(filter(self.missing_seeds, self.ledger.begun))
            self.ledger.begun = entries = begun or self._next_entries()
        self._save()
        costs = self._costs(entries)
        self._estimates.append((self._total(costs), time.time()))
        return {
            entry: self._allowance(entry, costs) for entry in sorted(costs, key=costs.__getitem__)
        }

    def _allowance(self, entry: Entry, costs: dict[Entry, float]) -> Allowance:
        """So that a job which takes far more than its estimate cannot starve the others."""
        (task, method, at), left, cost = entry, self._left, costs[entry]
        if math.isinf(left):
            return Allowance()
        if not self.in_passes:
            return Allowance(time.time() + left, max(3 * cost * self._slowness, left / 2))
        # Its estimate, and a part of what is spare: half of that by size, and half evenly.
        spare, share = (left - self._estimates[-1][0]) / len(self.seeds), cost / sum(costs.values())
        most = cost + spare * (share if spare < 0 else (share + 1 / len(costs)) / 2)
        if method == JUDGE:
            most -= self.prices[task].preparing_passes(self.ledger.rounds[at])
        return Allowance(passes=most + 1e-6)

    def _next_entries(self) -> list[Entry]:
        contenders = self._contenders()
        entrants = self._affordable(contenders)
        if behind := [entry for one in entrants for entry in self._missing(one)[:1]]:
            return behind
        has_rival = any(not self.methods[name].entry.control for _, name in entrants)
        if has_rival and (stop := self._next_stop(entrants)) > self._rows:
            return self._begin(stop, entrants)
        # Nothing fits in full. What is left goes to a round that was missed, or to one more row.
        has_time = not self.in_passes and time.time() - self._began < USED_UP * self.limit
        for entry in (entry for one in contenders for entry in self._missing(one)[:1]):
            if has_time or self._total(self._costs([entry])) <= self._left:
                return [entry]
        if has_time and contenders and self._rows < self.counts.most:
            return self._begin(max(LEAST_ROWS, self._rows + 1), contenders)
        return []

    def _contenders(self) -> list[Entrant]:
        """Those that have not lost, the best first, on the tasks that need more evidence."""
        tasks = [task for task in self.tasks if (task, JUDGE) not in self._out]
        found = [one for one in self.entrants if one[0] in tasks]
        if self.counts.in_rounds:
            boards = {board.task: board for board in Results.read([self.folder]).boards}
            found = [(task, name) for task in tasks for name in self._still_in(boards[task])]
        return [one for one in found if one not in self._out]

    def _still_in(self, board: Board) -> list[str]:
        column, source = board.decider, board.source
        controls = [name for name, method in self.methods.items() if method.entry.control]
        rivals = [
            n for n in board.methods if n not in controls and (board.task, n) not in self._out
        ]
        ran = [name for name in rivals if source.finished(name)]
        waiting = [name for name in rivals if name not in ran]
        waiting.sort(key=lambda name: self.prices[board.task].of(name).of(LEAST_ROWS))
        has_enough = max(map(source.rows, ran), default=0) >= self._enough
        if self._rows and (not rivals or (has_enough and board.verdict.state != "open")):
            return []
        if column is None or column.role == "informs" or column.is_blank:  # rows will not help
            return waiting if has_enough else [*ran, *waiting, *controls]
        margin = verdict.margin(column, board.control)

        def has_lost(name: str) -> bool:
            """By more than the margin, or it may yet prove to be tied."""
            gaps = (column.difference(name, better) for better in column.better_than(name))
            return any(gap and abs(gap.mean) > margin for gap in gaps)

        # The runner-up stays for enough rows, so that a few lucky ones cannot settle the verdict.
        safe = ran[: 1 if has_enough else 2]
        kept = [
            name for name in ran if name in safe or not (name in column.beaten and has_lost(name))
        ]
        return [*kept, *waiting, *controls]

    def _affordable(self, contenders: list[Entrant]) -> list[Entrant]:
        """The core goes on while one more row fits, and the others if they too can reach the goal."""
        core = self._core(contenders)
        one_more = min(self.counts.most, max(LEAST_ROWS, self._rows + 1))
        goal = self._goal(core)
        chosen: list[Entrant] = []
        for one in dict.fromkeys([*core, *contenders]):
            stop = one_more if one in core or goal is None else goal
            is_level = goal is None and self._rows and not self._missing(one)
            if is_level or self._cost_to(stop, [*chosen, one]) <= self._left:
                chosen.append(one)
        return chosen

    def _core(self, contenders: list[Entrant]) -> list[Entrant]:
        """The controls, the methods that cost next to nothing, and each task's best two."""
        each = {(task, name): self.prices[task].of(name).row for task, name in contenders}
        whole = sum(each.values()) + sum(prices.of(JUDGE).row for prices in self.prices.values())
        core = [one for one in contenders if self.methods[one[1]].entry.control]
        core += [one for one in contenders if each[one] <= CHEAP * whole]
        for task in self.tasks:
            core += [one for one in contenders if one[0] == task][:2]
        return list(dict.fromkeys(core))

    def _goal(self, core: list[Entrant]) -> int | None:
        """The rows that are worth making others wait for: the last, if in reach, or else enough."""
        rows, most = self._rows, self.counts.most
        if 2 * rows >= most and self._cost_to(most, core) <= self._left:
            return most
        return self._enough if 0 < rows < self._enough else None

    def _next_stop(self, entrants: list[Entrant]) -> int:
        """Where the next round ends. It doubles the rows, if that fits."""
        rows, most = self._rows, self.counts.most
        if not self.counts.in_rounds:
            return most
        room = self._left / self._slowness * (AT_ONCE if rows else AT_ONCE / 2)
        stops = [ENOUGH_ROWS * 2**power for power in range(most.bit_length())]
        is_costly = self.prices[self.tasks[0]].problem.kind in COSTLY_KINDS
        if is_costly or self._cost_to(self._enough, entrants) > room:
            stops = [FEW_ROWS, ENOUGH_ROWS // 2, *stops]
        stop = min(most, next(stop for stop in stops if stop > rows))
        least = max(LEAST_ROWS, rows + 1)
        while stop > least and self._cost_to(stop, entrants) > room:
            stop = max(least, rows + int(0.9 * (stop - rows)))
        return stop if self._cost_to(stop, entrants) <= self._left else rows

    def _begin(self, stop: int, entrants: list[Entrant]) -> list[Entry]:
        span = self._span(stop)
        if not self.has_named_metrics:
            extras = self._curve_rows(span, entrants), self._shapley_budget(span, entrants)
            span = self._span(stop, *extras)
        self.ledger.rounds.append(span)
        return [(*entrant, len(self.ledger.rounds) - 1) for entrant in entrants]

    def _span(self, stop: int, curve_rows: int = 0, budget: int | None = None) -> Round:
        """Metrics that were named score every row."""
        if self.has_named_metrics:
            curve_rows, budget = stop - self._rows, self._shapley_budgets[0]
        return Round(start=self._rows, stop=stop, curve_rows=curve_rows, shapley_budget=budget)

    @property
    def _shapley_budgets(self) -> list[int]:
        return max(shapley_budgets(prices.problem) for prices in self.prices.values())

    def _curve_rows(self, span: Round, entrants: list[Entrant]) -> int:
        """Curves cost passes for each method and decide nothing, so a few rows have to do."""
        if any(earlier.curve_rows for earlier in self.ledger.rounds):
            return 0
        if not self.counts.in_rounds:
            return min(BLOCKS, span.rows, max(FEW_ROWS, span.rows // 10))
        each = sum(self.prices[t].of_passes(self.prices[t].curves) for t, _ in entrants)
        each *= len(self.seeds) / self.workers
        for count in range(min(BLOCKS, span.rows), 0, -1):
            if count * each <= self.limit * (FOR_CURVES if count > 2 else FOR_TWO_CURVES):
                return count
        return 0

    def _shapley_budget(self, span: Round, entrants: list[Entrant]) -> int | None:
        """The best that is affordable for enough rows: for a few, values would say too little."""
        every, budgets = self.prices.values(), self._shapley_budgets
        if not self.counts.in_rounds or all(prices.has_free_shapley for prices in every):
            return budgets[-1]
        if span.start >= ENOUGH_ROWS:
            return None
        stop = max(span.stop, self._enough)
        room = min(FOR_SHAPLEY * self.limit, self._left - self._cost_to(stop, entrants))
        for budget in budgets:
            spans = [*self.ledger.rounds, self._span(stop, 0, budget)]
            cost = sum(p.of_passes(p.shapley_passes(one)) for p in every for one in spans)
            if cost * len(self.seeds) <= room:
                return budget
        return None


def _method_of(record: Record) -> str:
    return record.method if isinstance(record, CellRecord) else JUDGE
