"""Rounds on a user's model: which methods run on which rows next, within a limit.

Rounds end at 20, 40, 80 rows and so on, and on a costly model first at 4 and 10. Before each step:

1. The contenders are the methods that have not lost, on the tasks whose verdict is open.
2. If they cannot all reach the next milestone of rows, the costly ones that trail have to wait.
3. Any of the rest that lacks an earlier round runs that. Otherwise a new round begins.
4. Each job gets an allowance, and is stopped if it runs over that.

Named rows make one round, in full. Every decision follows from the stored records, and under a
limit in passes none reads a clock.
"""

import time
from collections.abc import Iterator

from bench.ranking import verdict
from bench.ranking.columns import Column
from bench.ranking.leaderboard import Board
from bench.ranking.results import Results
from bench.ranking.stats import ENOUGH_ROWS
from bench.shapley.budgets import COSTLY_KINDS
from bench.storage.rounds import JUDGE, Entry, Round

from .account import Account, Entrant
from .cells import Allowance
from .study import BLOCKS, shapley_budgets

FEW_ROWS = 4  # in the first round of a costly model, and under the curves of named rows
LEAST_ROWS = 2  # in a first round, for an interval
ROUND_SHARE = 0.7  # of what is left, the most for one round, since its cost is only an estimate
LITTLE_MORE = 1.25  # times what a round of one row costs
CHEAP_SHARE = 0.05  # of a row's cost: stopping such a method would save nothing
# Shares of the limit:
SPENT = 0.88  # of a time, from which on no job is begun that may not fit
SHAPLEY_SHARE = 0.25  # for the Shapley values behind `top_reasons`
CURVES_SHARE, TWO_CURVES_SHARE = 0.04, 0.1  # for the curves; more if two rows need it

Step = dict[Entry, Allowance]  # jobs, the cheapest first


class Rounds:
    """Decides the steps of a run on a user's model."""

    def __init__(self, account: Account) -> None:
        self.account, self.counts = account, account.counts
        self.enough_rows = min(ENOUGH_ROWS, self.counts.most)
        self.controls = [name for name, method in account.methods.items() if method.entry.control]
        self.shapley_budgets = max(shapley_budgets(p.problem) for p in account.prices.values())
        self.slowness = 1.0  # what the last step took, as a multiple of its estimate

    def steps(self) -> Iterator[Step]:
        """Each must be carried out, and booked in the account, before the next is asked for."""
        account, ledger = self.account, self.account.ledger
        interrupted = [entry for entry in ledger.begun if account.missing_seeds(entry)]
        is_first = True
        while account.left > 0 and (entries := interrupted or self._next_entries()):
            ledger.begun = entries
            account.save()
            costs = account.costs(entries)
            allowances, began = account.allowances(costs, self.slowness), time.time()
            yield {entry: allowances[entry] for entry in sorted(costs, key=costs.__getitem__)}
            estimate = account.total(costs)
            if estimate and not account.in_passes and not is_first:  # which waits for the workers
                self.slowness = max(1.0, (time.time() - began) / estimate)
            interrupted, is_first = [], False
        account.save()

    def _next_entries(self) -> list[Entry]:
        contenders = self._contenders()
        entrants = self._affordable(contenders)
        if missed := self._first_missed(entrants):
            return missed
        has_rival = any(name not in self.controls for _, name in entrants)
        if has_rival and (stop := self._next_stop(entrants)) > self.account.rows:
            return self._begin(stop, entrants)
        return self._last_entries(contenders)

    def _last_entries(self, contenders: list[Entrant]) -> list[Entry]:
        """Where no round fits, what is left goes to one that was missed, or to one more row."""
        account = self.account
        has_time = not account.in_passes and account.seconds < SPENT * account.limit
        for entry in self._first_missed(contenders):
            if has_time or account.total(account.costs([entry])) <= account.left:
                return [entry]
        if has_time and contenders and account.rows < self.counts.most:
            return self._begin(self._one_more_row, contenders)
        return []

    def _first_missed(self, entrants: list[Entrant]) -> list[Entry]:
        """Each entrant's earliest missed round."""
        return [entry for one in entrants for entry in self.account.missing_rounds(one)[:1]]

    # Who goes on.

    def _contenders(self) -> list[Entrant]:
        """Those that have not lost, the best first, on the tasks that need more evidence."""
        account = self.account
        tasks = [task for task in account.tasks if (task, JUDGE) not in account.ended]
        if self.counts.in_rounds:
            boards = {board.task: board for board in Results.read([account.folder]).boards}
            found = [(task, name) for task in tasks for name in self._still_in(boards[task])]
        else:
            found = [(task, name) for task, name in account.entrants if task in tasks]
        return [one for one in found if one not in account.ended]

    def _still_in(self, board: Board) -> list[str]:
        """Those that have run, by rank; then those that have not, by price; then the controls."""
        account, column, source = self.account, board.decider, board.source
        rivals = [
            name
            for name in board.methods
            if name not in self.controls and (board.task, name) not in account.ended
        ]
        ran = [name for name in rivals if source.finished(name)]
        waiting = [name for name in rivals if name not in ran]
        waiting.sort(key=lambda name: account.prices[board.task].of(name).of(LEAST_ROWS))
        has_enough = max(map(source.rows, ran), default=0) >= self.enough_rows
        is_decided = has_enough and board.verdict.state != "open"
        if account.rows and (is_decided or not rivals):
            return []
        if column is None or column.role == "informs" or column.is_blank:  # rows will not help
            return waiting if has_enough else [*ran, *waiting, *self.controls]
        # The runner-up stays for enough rows, so that a few lucky ones cannot settle the verdict.
        leaders = ran[: 1 if has_enough else 2]
        margin = verdict.margin(column, board.control)
        kept = [name for name in ran if name in leaders or not _has_lost(column, name, margin)]
        return [*kept, *waiting, *self.controls]

    def _affordable(self, contenders: list[Entrant]) -> list[Entrant]:
        """The essential ones while one more row fits, and others that can reach the milestone."""
        account, essential = self.account, self._essential(contenders)
        milestone = self._milestone(essential)
        chosen: list[Entrant] = []
        for one in dict.fromkeys([*essential, *contenders]):
            stop = self._one_more_row if one in essential or milestone is None else milestone
            # With no milestone to save for, none that has kept up waits: the round shrinks instead.
            stays = milestone is None and account.rows > 0 and not account.missing_rounds(one)
            if stays or self._cost_to(stop, [*chosen, one]) <= account.left:
                chosen.append(one)
        return chosen

    def _essential(self, contenders: list[Entrant]) -> list[Entrant]:
        """The controls, the methods that cost next to nothing, and each task's best two."""
        prices = self.account.prices
        per_row = {(task, name): prices[task].of(name).row for task, name in contenders}
        whole = sum(per_row.values()) + sum(of_task.of(JUDGE).row for of_task in prices.values())
        found = [(task, name) for task, name in contenders if name in self.controls]
        found += [one for one in contenders if per_row[one] <= CHEAP_SHARE * whole]
        for task in self.account.tasks:
            found += [one for one in contenders if one[0] == task][:2]
        return list(dict.fromkeys(found))

    def _milestone(self, essential: list[Entrant]) -> int | None:
        """The rows that are worth making others wait for: all, once in reach, or else enough."""
        rows, most = self.account.rows, self.counts.most
        if 2 * rows >= most and self._cost_to(most, essential) <= self.account.left:
            return most
        return self.enough_rows if 0 < rows < self.enough_rows else None

    # On which rows.

    @property
    def _one_more_row(self) -> int:
        return min(self.counts.most, max(LEAST_ROWS, self.account.rows + 1))

    def _cost_to(self, stop: int, entrants: list[Entrant]) -> float:
        """Of bringing these up to so many rows."""
        account = self.account
        entries = [entry for one in entrants for entry in account.missing_rounds(one)]
        if stop > account.rows:
            entries += [(*one, len(account.ledger.rounds)) for one in entrants]
        return account.total(account.costs(entries, self._round(stop)))

    def _next_stop(self, entrants: list[Entrant]) -> int:
        """Where the next round ends: at twice the rows, if that fits. Or here, if no row fits."""
        account, rows, most = self.account, self.account.rows, self.counts.most
        if not self.counts.in_rounds or rows == most:
            return most
        # The first round has only declared prices to go by.
        room = account.left / self.slowness * (ROUND_SHARE if rows else ROUND_SHARE / 2)
        stops = [ENOUGH_ROWS * 2**power for power in range(most.bit_length())]
        is_costly = any(prices.problem.kind in COSTLY_KINDS for prices in account.prices.values())
        if is_costly or self._cost_to(self.enough_rows, entrants) > room:
            stops = [FEW_ROWS, ENOUGH_ROWS // 2, *stops]
        stop, *later = dict.fromkeys(min(most, stop) for stop in stops if stop > rows)
        # Where a round is mostly its set-up, more rows cost little, and fewer save little.
        little_more = LITTLE_MORE * self._cost_to(self._one_more_row, entrants)
        if rows >= self.enough_rows:
            stop = max(
                [stop, *(one for one in later if self._cost_to(one, entrants) <= little_more)]
            )
        room = max(room, min(little_more, account.left))
        while stop > self._one_more_row and self._cost_to(stop, entrants) > room:
            stop = max(self._one_more_row, rows + int(0.9 * (stop - rows)))
        return stop if self._cost_to(stop, entrants) <= account.left else rows

    def _begin(self, stop: int, entrants: list[Entrant]) -> list[Entry]:
        rounds, new = self.account.ledger.rounds, self._round(stop)
        if not self.account.named_metrics:
            curve_rows = self._curve_rows(new, entrants)
            new = self._round(stop, curve_rows, self._shapley_budget(new, entrants))
        rounds.append(new)
        return [(*one, len(rounds) - 1) for one in entrants]

    # With which of the metrics that decide nothing.

    def _round(self, stop: int, curve_rows: int = 0, budget: int | None = None) -> Round:
        start = self.account.rows
        if self.account.named_metrics:
            curve_rows, budget = stop - start, self.shapley_budgets[0]
        return Round(start=start, stop=stop, curve_rows=curve_rows, shapley_budget=budget)

    def _curve_rows(self, new: Round, entrants: list[Entrant]) -> int:
        """Curves cost passes for each method, so a few rows of one round have to do."""
        account = self.account
        if any(earlier.curve_rows for earlier in account.ledger.rounds):
            return 0
        if not self.counts.in_rounds:
            return min(BLOCKS, new.rows, max(FEW_ROWS, new.rows // 10))
        prices = [account.prices[task] for task, _ in entrants]
        per_row = sum(p.of_passes(p.curves) for p in prices) * len(account.seeds) / account.workers
        for count in range(min(BLOCKS, new.rows), 0, -1):
            if count * per_row <= account.limit * (CURVES_SHARE if count > 2 else TWO_CURVES_SHARE):
                return count
        return 0

    def _shapley_budget(self, new: Round, entrants: list[Entrant]) -> int | None:
        """The largest that is affordable for enough rows. On fewer, the values say too little."""
        account, prices = self.account, self.account.prices.values()
        if not self.counts.in_rounds or all(p.has_free_shapley for p in prices):
            return self.shapley_budgets[-1]
        if new.start >= ENOUGH_ROWS or account.shapley_overran:
            return None
        stop = max(new.stop, self.enough_rows)
        room = min(SHAPLEY_SHARE * account.limit, account.left - self._cost_to(stop, entrants))
        for budget in self.shapley_budgets:
            rounds = [*account.ledger.rounds, self._round(stop, budget=budget)]
            cost = sum(p.of_passes(p.shapley_passes(one)) for p in prices for one in rounds)
            if cost * len(account.seeds) <= room:
                return budget
        return None


def _has_lost(column: Column, method: str, margin: float) -> bool:
    """By more than the margin. A method that is only just worse may yet prove to be tied."""
    if method not in column.beaten:
        return False
    gaps = (column.difference(method, better) for better in column.better_than(method))
    return any(gap and abs(gap.mean) > margin for gap in gaps)
