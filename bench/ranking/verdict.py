"""Which method to use: the cheapest of those that are practically tied with the best."""

from dataclasses import dataclass
from statistics import fmean

from .columns import Column

PRACTICAL = 0.02  # of the gap between the best method and the control
COMPOSITE = "faithfulness"


@dataclass(frozen=True)
class Verdict:
    """`tied` includes the best. Where the evidence picks nothing, only `text` is set."""

    text: str
    use: str | None = None
    best: str | None = None
    tied: tuple[str, ...] = ()


def composite(columns: list[Column], control: str | None) -> Column | None:
    """The mean of the deciding metrics, each scaled so that the control is 0 and the best is 1."""
    parts = [
        column
        for column in columns
        if column.role == "decides" and not column.flagged and control in column.ranked[1:]
    ]
    if not parts or control is None:
        return None
    scales = [
        (part.entries[control].mean, part.entries[part.ranked[0]].mean - part.entries[control].mean)
        for part in parts
    ]
    names = set.intersection(*(set(part.ranked) for part in parts))
    units = set.intersection(*(set(part.values[control]) for part in parts))
    values = {
        name: {
            unit: fmean(
                (part.values[name][unit] - floor) / gap
                for part, (floor, gap) in zip(parts, scales, strict=True)
            )
            for unit in units
        }
        for name in sorted(names)
    }
    summary = (
        f"The mean of {listed([part.label for part in parts])}, scaled so that {control} is 0 and "
        "the best method 1."
    )
    return Column(COMPOSITE, "higher", "quality", summary, True, values).score((), (), control)


def decide(column: Column | None, cost: Column | None, control: str | None) -> Verdict:
    if column is None:
        return Verdict("No verdict: no metric that can decide one has a score.")
    on = column.label
    rivals = [name for name in column.ranked if name != control]
    if not rivals:
        return Verdict(f"No verdict: no method is ranked on {on}.")
    if control not in column.ranked:
        return Verdict(f"No verdict: there is no complete control to compare with on {on}.")
    if column.entries[rivals[0]].units < 2:
        return Verdict("No verdict: one unit gives no interval. Run more seeds.")
    if column.flagged:
        return Verdict(f"No verdict: the evidence separates no method from {control} on {on}.")
    best = rivals[0]
    means = {name: column.entries[name].mean for name in column.ranked}
    floors = [means[str(control)], *([] if column.zeros is None else [column.zeros])]
    close = PRACTICAL * min(abs(means[best] - floor) for floor in floors)
    near = {name for name in rivals if abs(means[best] - means[name]) < close}
    # Scores too noisy to tell from the best's or the control's are no reason to pick a method.
    unseparated = column.above_control - column.beaten_by_best
    tied = tuple(name for name in rivals if name in near or name in unseparated)
    price = {name: entry.mean for name, entry in cost.entries.items()} if cost else {}
    use = min(tied, key=lambda name: price.get(name, float("inf")))
    if len(rivals) == 1:
        text = f"Use {best}: it beats {control} on {on}, and no other method is ranked."
    elif len(tied) == 1:
        clearly = "significantly " * column.beaten_by_best.issuperset(rivals[1:])
        text = f"Use {best}: {clearly}the best on {on}."
    elif use == best:
        text = f"Use {best}: the best on {on}, and cheaper than its ties ({listed(tied[1:])})."
        if not near.issuperset(tied):
            text += " The evidence does not separate them."
    else:
        saving = price[best] / price[use] if price[use] > 0 else float("inf")
        cheaper = "cheaper" if saving > 1e6 else f"{saving:,.{int(saving < 10)}f}× cheaper"
        cheaper = "at about the same cost" if saving < 1.05 else cheaper
        by_rows = " in model rows" if cost and cost.label == "model_rows" else ""
        text = f"Use {use}: tied with {best} on {on}, {cheaper}{by_rows}."
        if use not in near:
            text += (
                f" That tie is only a lack of evidence ({means[use]:.3g} against "
                f"{means[best]:.3g}); more seeds or rows may separate them."
            )
        if others := [name for name in tied if name not in (use, best)]:
            text += f" Also tied: {listed(others)}."
    return Verdict(text, use, best, tied)


def listed(names: list[str] | tuple[str, ...], most: int = 6) -> str:
    """ "a, b and c", cut short where there are many."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
