"""Which method to use: the best one, with a cheaper one beside it if that loses little."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

from bench.registry.entries import YARDSTICK

from .columns import Column
from .phrases import change, listed, number, percent, with_interval

SAVING = 3  # a cheaper method takes at most a third of the time
SMALL_LOSS = 0.05  # of the scale; on an error, a small loss is a factor of 2
NEAR_YARDSTICK = 0.01
GOOD_ERROR = 0.5  # of the error of all zeros
MANY_BAD_ROWS = 0.02

Question = Literal["each row's reasons", "a ranking of features overall"]


@dataclass(frozen=True)
class Costs:
    """What each method takes: `amounts[method]` of `unit`, to explain `rows`.

    model_rows: by method, a measure of work that is the same in every run.
    """

    amounts: Mapping[str, float]
    unit: str = "s"
    rows: str = "1,000 rows"
    model_rows: Mapping[str, float] = field(default_factory=dict)

    def of(self, method: str) -> str:
        """As in "0.35 s"."""
        two_digits = Decimal(f"{self.amounts[method]:.2g}")
        return f"{two_digits:,f} {self.unit}"


@dataclass(frozen=True)
class Verdict:
    """Which method to use on one task. Where the evidence picks none, only `headline` is set.

    headline: the pick and the question that it answers, or why there is none.
    reasons: sentences on its score and cost, how sure that is, its bad rows and a cheaper method.
    best: the pick's row of the leaderboard.
    use: the spec that runs the pick again.
    tied: the pick, and the methods that are not significantly worse.
    cheaper: the row of the method that is offered beside the pick.
    good: false where even the pick is poor.
    """

    headline: str
    reasons: tuple[str, ...] = ()
    best: str | None = None
    use: str | None = None
    tied: tuple[str, ...] = ()
    cheaper: str | None = None
    question: Question | None = None
    good: bool = False

    @property
    def text(self) -> str:
        return " ".join([self.headline, *self.reasons])


def decide(
    column: Column | None,
    costs: Costs,
    control: str | None,
    *,
    overall: bool,
    bad_rows: Mapping[str, float],
    specs: Mapping[str, str],
    on_population: Collection[str] = (),
) -> Verdict:
    """`overall` says that the column judges one ranking of the features, and not each row's.

    on_population: the methods that explain against the whole background, where others do not.
    """
    if column is None:
        return Verdict("No verdict: no metric that can decide one has a score.")
    rivals = [name for name in column.ranked if name != control]
    if obstacle := _obstacle(column, rivals, control):
        return Verdict(f"No verdict: {obstacle}")
    assert control is not None
    best = rivals[0]
    tied = tuple(name for name in rivals if name not in column.beaten_by_best)
    # The scores hardly see the error of a few rows, so a lead by chance must not choose them.
    whole = [name for name in tied if name in on_population]
    if whole and best not in whole:
        best = min(whole, key=lambda name: costs.model_rows.get(name, 0.0))
    question: Question = "a ranking of features overall" if overall else "each row's reasons"
    good = _is_good(column, best)
    if good:
        headline = f"Use {best} for {question}."
    else:
        headline = f"No method in this run is good for {question}; {best} is the best of them."
    reasons = [_score(column, best, costs)]
    if is_leader := best == rivals[0]:
        reasons += _certainty(column, rivals, tied, control)
    else:
        reasons.append(
            f"It explains against the whole reference, which {rivals[0]} does not, and is not "
            "significantly worse."
        )
    if bad_rows.get(best, 0) >= MANY_BAD_ROWS:
        reasons.append(f"It fails on {percent(bad_rows[best])} of the rows.")
    most_bad = bad_rows.get(best, 0) + MANY_BAD_ROWS
    sound = [name for name in rivals[1:] if bad_rows.get(name, 0) <= most_bad]
    cheaper = _cheaper(column, best, sound, costs, control) if is_leader else None
    if cheaper:
        reasons.append(_offer(column, cheaper, best, costs))
    if not good:
        reasons.append("Try others, with --methods all.")
    elif column.top == YARDSTICK and _reach(column, best) < 1 - NEAR_YARDSTICK:
        reasons.append("It falls short of the yardstick, so another method may do better.")
    return Verdict(headline, tuple(reasons), best, specs[best], tied, cheaper, question, good)


def _obstacle(column: Column, rivals: list[str], control: str | None) -> str | None:
    if not rivals:
        return f"no method is ranked on {column.label}."
    if control not in column.ranked:
        return f"there is no complete control to compare with on {column.label}."
    if column.entries[rivals[0]].units < 2:
        return "one unit gives no interval. Run more seeds."
    if column.flagged:
        return f"the evidence separates no method from {control} on {column.label}."
    return None


def _is_good(column: Column, best: str) -> bool:
    """False if the whole interval is well short of the yardstick, or near the error of zeros."""
    if column.top == YARDSTICK:
        return _reach(column, best) >= 1 - SMALL_LOSS
    return not column.zeros or _reach(column, best) <= GOOD_ERROR * column.zeros


def _reach(column: Column, method: str) -> float:
    """The better end of the method's interval."""
    score = column.entries[method]
    return score.mean + column.sign * score.half


def _score(column: Column, best: str, costs: Costs) -> str:
    score = column.entries[best]
    text = f"It scores {with_interval(score.mean, score.half)} on {column.label}"
    if column.top is not None:
        top = f"the {YARDSTICK}" if column.top == YARDSTICK else column.top
        text += f", where chance is 0 and {top} 1"
    elif column.zeros:
        text += f", where all zeros score {number(column.zeros)}"
    if best in costs.amounts:
        text += f", and takes {costs.of(best)} for {costs.rows}"
    return f"{text}."


def _certainty(column: Column, rivals: list[str], tied: tuple[str, ...], control: str) -> list[str]:
    best = rivals[0]
    if len(rivals) == 1:
        return [f"It is significantly better than {control}, and no other method is ranked."]
    if len(tied) == 1 and best in column.above_control:
        return ["It is significantly better than every other ranked method."]
    equal = [name for name in tied[1:] if column.equal(best, name)]
    close = [name for name in tied[1:] if name not in equal]
    if best not in column.above_control:
        close.insert(0, control)
    sentences = []
    if equal:
        sentences.append(
            f"Its score equals that of {listed(equal)}, so local accuracy, model rows or name "
            "settles the order."
        )
    if close:
        sentences.append(
            f"Its lead over {listed(close)} is not significant; more rows or seeds may change "
            "the pick."
        )
    return sentences


def _cheaper(
    column: Column, best: str, others: list[str], costs: Costs, control: str
) -> str | None:
    """Of the methods that save much and are shown to lose little, the one to offer."""
    price = costs.amounts
    if not price.get(best):
        return None
    top = column.entries[best].mean
    if column.zeros is not None:
        allowed = top + column.rounding
    elif column.top is not None:
        allowed = SMALL_LOSS
    else:
        allowed = SMALL_LOSS * abs(top - column.entries[control].mean)
    offers = []
    for name in others:
        if name in price and SAVING * price[name] <= price[best]:
            loss, half = column.difference(name) or (0.0, 0.0)
            if abs(loss) + half <= allowed:
                offers.append(name)
    # Times would choose among these by the clock's noise. So: the best with few model rows.
    work = {name: costs.model_rows.get(name, 0.0) for name in offers}
    return next((name for name in offers if work[name] <= SAVING * min(work.values())), None)


def _offer(column: Column, cheaper: str, best: str, costs: Costs) -> str:
    mean, half = column.difference(cheaper) or (0.0, 0.0)
    loss = f"a loss of {change(abs(mean), half)}" if mean or half else "no loss"
    return (
        f"Cheaper: {cheaper} takes {costs.of(cheaper)} against {costs.of(best)} for {costs.rows}, "
        f"at {loss} on {column.label}."
    )
