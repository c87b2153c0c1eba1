"""Which method to use, and whether that is settled, a tie, or still open."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

from bench.registry.entries import YARDSTICK

from . import settling
from .columns import Column, Difference
from .phrases import change, listed, number, percent, with_interval
from .sources import TaskResults
from .stats import ENOUGH_ROWS

MARGIN = 0.01  # of the scale: a loss that does not matter in practice
SMALL_LOSS = 0.05  # of the scale; on an error, a small loss is a factor of 2
SAME_REASONS = 0.9  # of a row's top features, which tied methods have in common
SAVING = 3  # a cheaper method costs at most a third
POOR_FAITHFULNESS, POOR_ON_TABLES = 0.5, 0.75
POOR_ERROR = 0.5  # of the error of all zeros
SOME_BAD_ROWS, MANY_BAD_ROWS = 0.02, 0.05
ADDS_UP = 0.01  # the violation of local accuracy, as a share of that of all zeros

Question = Literal["each row's reasons", "a ranking of features overall"]
State = Literal["settled", "tied", "open"]


@dataclass(frozen=True)
class Costs:
    """What each method takes: `amounts[method]` of `unit`, to explain `rows`.

    model_rows: by method, a measure of work that is the same in every run.
    """

    amounts: Mapping[str, float]
    unit: str = "s"
    rows: str = "1,000 rows"
    model_rows: Mapping[str, float] = field(default_factory=dict)

    def amount(self, method: str) -> str:
        """To two digits, and without an exponent."""
        return format(Decimal(f"{self.amounts[method]:.2g}"), ",f")

    def of(self, method: str) -> str:
        """As in "0.35 s"."""
        return f"{self.amount(method)} {self.unit}"

    def cheapest(self, methods: list[str]) -> str:
        return min(methods, key=lambda name: (self.model_rows.get(name, 0.0), name))


@dataclass(frozen=True)
class Verdict:
    """Which method to use on one task. Where the evidence picks none, `best` is None.

    headline: the pick and the question that it answers, or why there is none.
    reasons: a few sentences each on its score and cost, how sure that is, and what was left out.
    best: the pick's row of the leaderboard. use: the spec that runs it again.
    tied: the pick, and the methods that are shown to be as good.
    in_doubt: the methods that are shown neither to be worse nor to be as good.
    cheaper: the row of the method that is offered beside the pick.
    good: false where even the pick is poor.
    command: what would settle an open verdict. The last of the reasons leads up to it.
    """

    headline: str
    reasons: tuple[str, ...] = ()
    state: State = "open"
    best: str | None = None
    use: str | None = None
    tied: tuple[str, ...] = ()
    in_doubt: tuple[str, ...] = ()
    cheaper: str | None = None
    question: Question | None = None
    good: bool = False
    command: str = ""

    @property
    def prose(self) -> str:
        return " ".join([self.headline, *self.reasons])

    @property
    def text(self) -> str:
        return f"{self.prose} {self.command}".rstrip()

    @property
    def is_firm(self) -> bool:
        """Whether it can be acted on."""
        return self.good and self.state != "open"


def margin(column: Column, control: str | None) -> float:
    """The loss that does not matter. Errors are mostly squares, so theirs is the share squared."""
    if column.zeros is not None:
        return MARGIN**2 * column.zeros + column.rounding
    return MARGIN * _scale(column, control) + column.rounding


def _scale(column: Column, control: str | None) -> float:
    if column.is_faithfulness:
        return 1.0
    chance = column.difference(control or "")
    return abs(chance.mean) if chance else 0.0


def ties(column: Column, task: TaskResults) -> list[str]:
    """The methods that are shown to be within the margin of the best, with the same top reasons."""
    if not column.ranked or column.ranked[0] == task.control:
        return []
    best, *others = column.ranked
    # A few rows on which two methods agree say little about the rest.
    least = min(ENOUGH_ROWS, task.info.rows.given) if task.info.rows else 2
    allowed = margin(column, task.control)

    def is_tied(name: str) -> bool:
        gap = _gap(column, name, best)
        if gap.units < max(2, least) or not abs(gap.mean) + gap.half <= allowed:
            return False
        agreement = task.agreement(name, best)
        return agreement is None or agreement >= SAME_REASONS

    return [name for name in others if name != task.control and is_tied(name)]


def _gap(column: Column, method: str, other: str) -> Difference:
    found = column.difference(method, other)
    assert found is not None
    return found


def decide(
    task: TaskResults,
    columns: list[Column],
    column: Column | None,
    costs: Costs,
    bad_rows: Mapping[str, float],
) -> Verdict:
    """`column` is the one of `columns` that orders the methods."""
    control = task.control
    if task.in_rounds and not any(map(task.finished, task.cells)):
        more, command = settling.more_time(task)
        return Verdict("No verdict: no method has run.", more, command=command)
    if column is None or column.role == "informs":
        return Verdict("No verdict: no metric that can decide one has a score.")
    rivals = [name for name in column.ranked if name != control]
    caveats = (*_senseless_reference(task), *_left_out(task, column))
    if obstacle := _obstacle(column, rivals, control):
        return Verdict(f"No verdict: {obstacle}", caveats)
    if column.is_blank:
        return Verdict(
            "No verdict: there are no features to tell apart, as there is just one or they all "
            "have the same effect. Any method that adds up will do."
        )
    assert control is not None
    tied = column.tied or rivals[:1]
    best = costs.cheapest(tied)
    in_doubt = [name for name in rivals if name not in (*tied, *column.beaten)]
    in_doubt += [name for name in column.better_than(rivals[0]) if name not in (*tied, *in_doubt)]
    if best not in column.above_control:
        in_doubt.insert(0, control)
    unknown = [*in_doubt, *(n for n in task.cells if task.in_rounds and not task.finished(n))]
    more, command = settling.advice(task, column, unknown, margin(column, control))
    if column.flagged:
        headline = f"No verdict: the evidence separates no method from {control} on {column.label}."
        return Verdict(headline, (*caveats, *more), command=command)

    state: State = "open" if unknown else "tied" if tied[1:] else "settled"
    overall = task.is_overall(column.label)
    question: Question = "a ranking of features overall" if overall else "each row's reasons"
    good = _is_good(task, column, best, bad_rows.get(best, 0))
    evidence = _Evidence(task, columns, column, costs, bad_rows, best)
    most_bad = bad_rows.get(best, 0) + SOME_BAD_ROWS
    sound = [name for name in rivals if name != best and bad_rows.get(name, 0) <= most_bad]
    cheaper = evidence.cheapest([name for name in sound if evidence.loses_little(name, shown=True)])
    hopeful = [*in_doubt, *(name for name in sound if evidence.loses_little(name, shown=False))]
    offered = cheaper or evidence.cheapest([name for name in rivals if name in hopeful])
    topics = (
        _senseless_reference(task),
        evidence.score(),
        evidence.certainty(rivals, tied, in_doubt),
        evidence.second_removal(),
        evidence.offer(offered, shown=bool(cheaper)),
        _left_out(task, column),
    )
    reasons = list(filter(None, map(" ".join, topics)))
    if not good:
        reasons.append("Try others, with --methods all.")
    return Verdict(
        _headline(state, good, best, question, len(tied)),
        (*reasons, *more),
        state,
        best,
        task.methods[best].spec,
        tuple(dict.fromkeys([best, *tied])),
        tuple(in_doubt),
        cheaper,
        question,
        good,
        command,
    )


def _obstacle(column: Column, rivals: list[str], control: str | None) -> str | None:
    if not rivals:
        return f"no method is ranked on {column.label}."
    if control not in column.ranked:
        return f"there is no complete control to compare with on {column.label}."
    if column.entries[rivals[0]].units < 2:
        return "one unit gives no interval. Run more seeds."
    return None


def _headline(state: State, good: bool, best: str, question: Question, tied: int) -> str:
    if state == "open":
        poorly = "" if good else ", with a poor score"
        return f"Not settled: {best} leads so far for {question}{poorly}."
    if not good:
        return f"No method in this run is good for {question}; {best} leads them."
    if state == "tied":
        return f"Use {best} for {question}: it is the cheapest of {tied} equally good methods."
    return f"Use {best} for {question}."


def _is_good(task: TaskResults, column: Column, best: str, bad: float) -> bool:
    """False if even the better end of an interval is poor: its score's, or its bad rows'."""
    if bad and bad - 2 * math.sqrt(bad * (1 - bad) / task.rows(best)) > MANY_BAD_ROWS:
        return False
    score = column.entries[best]
    reach = score.mean + column.sign * score.half
    if column.top == YARDSTICK:
        return reach >= 1 - SMALL_LOSS
    if column.is_faithfulness:
        return reach >= (POOR_ON_TABLES if task.is_table else POOR_FAITHFULNESS)
    return not column.zeros or reach <= POOR_ERROR * column.zeros


def _senseless_reference(task: TaskResults) -> Iterator[str]:
    if share := task.senseless_share:
        yield (
            f"The reference may make no sense: with every feature removed, the model's output is "
            f"higher than on {percent(share)} of the rows, which turns the signs over. Try "
            "another --baseline."
        )


def _left_out(task: TaskResults, column: Column) -> Iterator[str]:
    if task.info.rows is None:
        return
    rows = {name: task.rows(name) for name in task.cells if name != task.control}
    used = max(rows.values(), default=0)
    yield f"The run used {used:,} of {task.info.rows.given:,} rows."
    stopped = [name for name in column.ranked if rows.get(name, used) < used]
    statuses = {name: {cell.status for cell in task.finished(name)} for name in rows}
    groups = {
        "Stopped early, having lost": [name for name in stopped if name in column.beaten],
        "Stopped early to keep the limit": [name for name in stopped if name not in column.beaten],
        "Never ran": [name for name, found in statuses.items() if not found],
        "Skipped or failed": [name for name, found in statuses.items() if found - {"ok"}],
    }
    yield from (f"{what}: {listed(names, 9)}." for what, names in groups.items() if names)


@dataclass(frozen=True)
class _Evidence:
    """Sentences on the pick, which is `best` by `column`."""

    task: TaskResults
    columns: list[Column]
    column: Column
    costs: Costs
    bad_rows: Mapping[str, float]
    best: str

    def _other(self, metric: str) -> Column | None:
        label = self.task.label_of(metric)
        return next((column for column in self.columns if column.label == label), None)

    def score(self) -> Iterator[str]:
        column, best, costs = self.column, self.best, self.costs
        score = column.entries[best]
        text = f"It scores {with_interval(score.mean, score.half)} on {column.label}"
        if column.top is not None:
            top = f"the {YARDSTICK}" if column.top == YARDSTICK else column.top
            text += f", where chance is 0 and {top} 1"
        elif column.is_faithfulness:
            text += ", where chance is 0 and a perfect forecast 1"
        elif column.zeros:
            text += f", where all zeros score {number(column.zeros)}"
        if best in costs.amounts:
            text += f", and takes {costs.of(best)} for {costs.rows}"
        yield f"{text}."
        yield from self._in_practice(best)
        if (
            self.task.in_rounds
            and self.task.label_of("top_reasons")
            and not self._other("top_reasons")
        ):
            yield "The limit left no room to check its top reasons against Shapley values."

    def _in_practice(self, method: str) -> Iterator[str]:
        """What a user of the method would notice."""
        reasons, accuracy = self._other("top_reasons"), self._other("local_accuracy")
        if reasons and (right := reasons.entries.get(method)):
            rows = f"{right.units:,} rows" if self.task.in_rounds else "the rows"
            yield f"Its top three reasons are right on {percent(right.mean)} of {rows}."
        elif method != self.best and (share := self.task.agreement(method, self.best)) is not None:
            yield f"It names {percent(share)} of the pick's top features."
        if accuracy and accuracy.zeros:
            violation = accuracy.entries.get(method)
            if violation is None or violation.mean > ADDS_UP * accuracy.zeros:
                yield "Its values do not add up to the output."
        if (bad := self.bad_rows.get(method, 0)) >= SOME_BAD_ROWS:
            yield f"It fails on {percent(bad)} of the rows."

    def certainty(self, rivals: list[str], tied: list[str], in_doubt: list[str]) -> Iterator[str]:
        if others := [name for name in tied if name != self.best]:
            yield (
                f"It is shown to be as good as {listed(others)}, within "
                f"{number(margin(self.column, self.task.control))} and with the same top reasons."
            )
        if in_doubt:
            yield f"It is not shown to be better than {listed(in_doubt)}."
        elif len(rivals) == 1:
            yield f"It is shown to beat {self.task.control}, and no other method is ranked."
        elif len(rivals) > len(tied):
            yield "Every other ranked method is shown to be worse."

    def second_removal(self) -> Iterator[str]:
        second = self._other("second_removal")
        if second is None or self.best not in second.ranked:
            return
        under = "under a second removal, which no method saw"
        if better := [
            name for name in second.better_than(self.best) if name not in self.column.tied
        ]:
            yield f"The pick does not hold {under}: it is shown to be worse than {listed(better)}."
        elif second.ranked[0] in (self.best, *self.column.tied):
            yield f"The pick holds {under}."
        else:
            yield f"{second.ranked[0]} leads {under}, but is not shown to beat the pick there."

    def _saves(self, method: str) -> bool:
        """Whether it costs far less. On a user's model that goes by model rows, not by time."""
        price = self.costs.model_rows if self.task.info.rows else self.costs.amounts
        if method not in self.costs.amounts or self.best not in self.costs.amounts:
            return False
        return price[self.best] > 0 and SAVING * price[method] <= price[self.best]

    def loses_little(self, method: str, *, shown: bool) -> bool:
        """shown: over the whole interval of its loss, and not just on average."""
        column = self.column
        allowed = SMALL_LOSS * _scale(column, self.task.control)
        if column.zeros is not None:
            allowed = column.entries[self.best].mean + column.rounding
        gap = _gap(column, method, self.best)
        return -column.sign * gap.mean + (gap.half if shown else 0.0) <= allowed

    def cheapest(self, methods: list[str]) -> str | None:
        """The cheaper method to offer, if any of these saves much. `methods` are best first."""
        offers = [name for name in methods if self._saves(name)]
        # Times are noisy, so take the best of those whose model rows are near the fewest.
        work = {name: self.costs.model_rows.get(name, 0.0) for name in offers}
        return next((name for name in offers if work[name] <= SAVING * min(work.values())), None)

    def offer(self, method: str | None, *, shown: bool) -> Iterator[str]:
        if method is None:
            return
        costs, gap = self.costs, _gap(self.column, method, self.best)
        loss = -self.column.sign * gap.mean
        how_much = f"a loss of {change(loss, gap.half)}" if loss or gap.half else "no loss"
        yield (
            f"{'Cheaper' if shown else 'Cheaper, though it may lose more'}: {method} takes "
            f"{costs.of(method)} against {costs.of(self.best)} for {costs.rows}, at {how_much} on "
            f"{self.column.label}."
        )
        yield from self._in_practice(method)
