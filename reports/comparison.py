"""The command `compare`. It imports what it needs late, so that `--help` does not wait."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from bench.ranking.comparing import Change, Comparison

    from .overview import Section


def compare(
    old: Path,
    new: Path,
    *,
    tolerance: float = 0.02,
    format: Literal["table", "markdown", "json"] = "table",
) -> int:
    """Compare two runs. Exit with 1 if a score got worse, or a method no longer runs.

    Parameters
    ----------
    old
        The folder of the run to hold to.
    new
        The folder of the run to check.
    tolerance
        The share by which a score may get worse: 0.02 is 2%.
    format
        How to print the changes.
    """
    from bench.ranking import comparing
    from bench.ranking.results import Results

    from .tables import sections_text

    found = comparing.compare(Results.read([old]), Results.read([new]), tolerance)
    print(_as_json(found) if format == "json" else sections_text(_sections(found), format), end="")
    return int(found.failed)


def _sections(found: "Comparison") -> list["Section"]:
    """A table for each task, then the outcome."""
    from .overview import Section, table
    from .wording import percent

    headings = ["method", "score", "old", "new", "change", "", "top features moved"]
    sections = []
    for task, moved in found.moved.items():
        rows, seen = [], set()
        for change in found.changes:
            if change.task == task:
                first = change.method not in seen
                seen.add(change.method)
                top = percent(moved[change.method]) if change.method in moved else "–"
                rows.append([change.method if first else "", *_cells(change), top if first else ""])
        if rows:
            about = "Changes ± intervals that hold all together with 95% confidence"
            sections.append(Section(task, about, table(headings, rows), 2))
    worse = [[change.task, change.method, *_cells(change)[:-1]] for change in found.worse]
    beyond = f"significantly worse by more than {100 * found.tolerance:g}%"
    if worse:
        about = f"1 score is {beyond}" if len(worse) == 1 else f"{len(worse)} scores are {beyond}"
    elif found.lost:
        about = "Something that ran no longer does"
    else:
        about = f"No score is {beyond}"
    frame = table(["task", *headings[:5]], worse)
    title = "Failed" if found.failed else "Passed"
    return [*sections, Section(title, about, frame, 3, notes=[*found.lost, *found.notes])]


def _cells(change: "Change") -> list[str]:
    from .wording import ARROWS, number, signed

    difference = change.new - change.old
    return [
        f"{change.metric} {ARROWS[change.better]}",
        number(change.old),
        number(change.new),
        signed(difference, change.half) if difference else "0",
        "worse" if change.worse else "",
    ]


def _as_json(found: "Comparison") -> str:
    from pydantic import TypeAdapter

    # Pydantic writes NaN as null, which the json module would not.
    content = {"failed": found.failed} | TypeAdapter(type(found)).dump_python(found)
    return TypeAdapter(dict).dump_json(content, indent=1).decode() + "\n"
