"""The account of a run in rounds: what has run, what is left of the limit, and what more costs."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from bench.storage import store
from bench.storage.records import CellRecord, Record, TaskRecord
from bench.storage.rounds import DEFAULT_SECONDS, JUDGE, Entry, Round

from .cells import Allowance, Outcome
from .measure import Timing
from .plan import Plan
from .prices import Prices
from .request import Request

ROUNDS_SHARE = 0.96  # of a time limit; the report needs the rest

Entrant = tuple[str, str]  # a task and a method


class Account:
    """It is rebuilt from the run's folder on `--resume`. Amounts are in passes, or else seconds.

    since: the `time.time()` at which this part of the run began.
    named_metrics: the user named the metrics, so each of them scores every row.
    ended: the entrants that were skipped or failed.
    shapley_overran: the Shapley values of a round took too long, and were given up.
    """

    def __init__(
        self, plan: Plan, request: Request, folder: Path, workers: int, since: float
    ) -> None:
        own, options = plan.own, request.own or {}
        assert own is not None
        self.folder, self.counts = folder, own.rows
        self.named_metrics = bool(request.grids[0].metrics)
        self.tasks = [task.label for task in own.tasks]
        cells = [cell for cell in plan.cells if cell[0] in self.tasks]
        self.entrants = list(dict.fromkeys((task, method) for task, method, _ in cells))
        self.methods = {method: plan.methods[method] for _, method in self.entrants}
        self.seeds = sorted({seed for *_, seed in cells})

        self.in_passes = "passes" in options
        self.limit: float = math.inf
        self.timing: Timing = "repeated"
        if own.rows.in_rounds:
            self.limit = options.get("passes") or options.get("time") or DEFAULT_SECONDS
            self.timing = "counted" if self.in_passes else "set up"
        self.workers = 1 if self.in_passes else max(1, workers)  # they share time, not passes
        self.metrics = metrics = [plan.metrics[label] for label in plan.scored[self.tasks[0]]]
        self.prices = {
            task: Prices(problem, self.methods, metrics, own.pass_seconds, in_passes=self.in_passes)
            for task, problem in zip(self.tasks, own.problems, strict=True)
        }

        self.ledger = store.read_ledger(folder)
        self.ended: set[Entrant] = set()
        self.shapley_overran = False
        self._began = since - self.ledger.seconds
        self._seeds_done: dict[Entry, set[int]] = defaultdict(set)
        self._read_records()

    # What has run.

    def _read_records(self) -> None:
        stored: list[Record] = [*store.read_records(self.folder / "tasks", TaskRecord)]
        stored += store.read_records(self.folder / "cells", CellRecord)
        for record in sorted(stored, key=lambda record: record.round):
            if record.task not in self.tasks:
                continue
            if record.failed and self.left > 0:
                store.path_of(self.folder, record).unlink()  # to be tried again
            else:
                self._enter(record)

    def add(self, outcome: Outcome) -> None:
        """Book a job that has ended."""
        record = outcome.record
        task, method, at = entry = _entry_of(record)
        prices, span = self.prices[task], self.ledger.rounds[at]
        self.ledger.passes += outcome.passes
        if outcome.over_limit and self._may_give_up_shapley(entry):
            self.ledger.rounds[at] = span.model_copy(update={"shapley_budget": None})
            self.shapley_overran = True
        elif outcome.over_limit:
            taken = outcome.passes if self.in_passes else record.seconds
            prices.double(method, taken / span.rows)
        else:
            self._enter(record)
            if method == JUDGE:
                self.ledger.passes += prices.preparing_passes(span)
        self.save()

    def _may_give_up_shapley(self, entry: Entry) -> bool:
        """Shapley values decide nothing, and can take far more time than their passes do."""
        task, method, at = entry
        is_estimated = self.prices[task].shapley_passes(self.ledger.rounds[at]) > 0
        return method == JUDGE and is_estimated and not (self.in_passes or self.named_metrics)

    def _enter(self, record: Record) -> None:
        task, method, _ = entry = _entry_of(record)
        self._seeds_done[entry].add(record.seed)
        self.prices[task].measure(method, record)
        if record.status != "ok":
            self.ended.add((task, method))

    def save(self) -> None:
        """Write the ledger, with the prices by which a verdict says what more rows would take."""
        every = list(self.prices.values())
        self.ledger.seconds = self.seconds
        self.ledger.pass_seconds = every[0].pass_seconds
        self.ledger.row_seconds = {
            name: len(self.seeds) * sum(prices.row_seconds(name) for prices in every)
            for name in (JUDGE, *self.methods)
        }
        self.ledger.setup_seconds = {
            name: len(self.seeds) * sum(prices.setup_seconds(name) for prices in every)
            for name in self.methods
        }
        store.save_ledger(self.folder, self.ledger)

    def missing_seeds(self, entry: Entry) -> list[int]:
        return [seed for seed in self.seeds if seed not in self._seeds_done[entry]]

    def missing_rounds(self, entrant: Entrant) -> list[Entry]:
        """The rounds that have begun, and that the entrant has not run."""
        entries = [(*entrant, at) for at in range(len(self.ledger.rounds))]
        return [entry for entry in entries if self.missing_seeds(entry)]

    @property
    def rows(self) -> int:
        """In the rounds that have begun."""
        return self.ledger.rounds[-1].stop if self.ledger.rounds else 0

    @property
    def seconds(self) -> float:
        """Since the run began, less any time for which it stood still."""
        return time.time() - self._began

    @property
    def left(self) -> float:
        if self.in_passes:
            return self.limit - self.ledger.passes
        return ROUNDS_SHARE * self.limit - self.seconds

    # What more would cost.

    def forecast(self, asked: int) -> str:
        """What bounds the calls of a function that was `asked` for so many scores at set-up."""
        if not self.counts.in_rounds:
            more = (
                f"as many more as every method needs on {self.counts.most:,} rows; "
                "to cap them, give --passes in place of --rows"
            )
        elif not self.in_passes:
            more = f"as many more as fit in {self.limit:g} s; to cap them, give --passes"
        else:
            more = f"at most {max(0, self.left):,} more"
            # These are booked as the first rows predict, and longer texts may follow.
            if known := [metric.label for metric in self.metrics if metric.entry.reference]:
                more += f", besides those for the reference of {' and '.join(known)}"
        return f"The function gave {asked:,} scores at set-up. The run will ask it for {more}."

    def costs(self, entries: Iterable[Entry], new: Round | None = None) -> dict[Entry, float]:
        """Of one seed of each entry, and of the judge's job in each round that still lacks it.

        new: a next round that has not begun, which entries may name.
        """
        jobs, rounds = list(entries), [*self.ledger.rounds, *([new] if new else [])]
        judges = dict.fromkeys((task, JUDGE, at) for task, _, at in jobs)
        jobs += [entry for entry in judges if self.missing_seeds(entry)]
        return {
            (task, method, at): self.prices[task].of_round(method, rounds[at])
            for task, method, at in jobs
        }

    def total(self, costs: Mapping[Entry, float]) -> float:
        """For all seeds. The judge goes first, and then the workers share the methods."""
        judging = sum(cost for (_, method, _), cost in costs.items() if method == JUDGE)
        jobs = [cost for (_, method, _), cost in costs.items() if method != JUDGE] * len(self.seeds)
        return judging * len(self.seeds) + max([sum(jobs) / self.workers, *jobs])

    def allowances(self, costs: Mapping[Entry, float], slowness: float) -> dict[Entry, Allowance]:
        """The most that each job may take, so that a badly priced one cannot starve the others.

        slowness: how many times their estimates jobs have lately taken.
        """
        if math.isinf(self.limit):
            return dict.fromkeys(costs, Allowance())
        if not self.in_passes:
            return {
                entry: self._in_seconds(entry, cost * slowness) for entry, cost in costs.items()
            }
        return self._in_passes(costs)

    def _in_seconds(self, entry: Entry, estimate: float) -> Allowance:
        left = self.left
        preparing = max(2 * estimate, left / 3) if self._may_give_up_shapley(entry) else math.inf
        return Allowance(time.time() + left, preparing, seconds=max(3 * estimate, left / 2))

    def _in_passes(self, costs: Mapping[Entry, float]) -> dict[Entry, Allowance]:
        """Its estimate, and a part of what is spare: half of that goes by size, and half evenly."""
        spare, whole = (self.left - self.total(costs)) / len(self.seeds), sum(costs.values())
        found = {}
        for (task, method, at), cost in costs.items():
            share = cost / whole if spare < 0 else (cost / whole + 1 / len(costs)) / 2
            most = cost + spare * share + 1e-6  # rounding must not cost the last pass
            if method == JUDGE:  # these are booked, but not counted in the job
                most -= self.prices[task].preparing_passes(self.ledger.rounds[at])
            found[task, method, at] = Allowance(passes=most)
        return found


def _entry_of(record: Record) -> Entry:
    return record.task, record.method if isinstance(record, CellRecord) else JUDGE, record.round
