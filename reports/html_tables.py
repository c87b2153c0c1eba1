"""The tables of a page. Each is cut into parts whose every column fits a phone and A4."""

import math
import re
from dataclasses import dataclass, replace

from bench.core.figures import Figure
from bench.ranking.columns import Column
from bench.ranking.leaderboard import Board
from bench.registry.entries import YARDSTICK

from . import series, tradeoff, wording
from .overview import PICK, Section

MOST_COLUMNS = 6  # beside the names of the rows
MOST_LETTERS, LEAST_LETTERS = 52, 6  # that fit across a phone, and that a number takes
MOST_IMPORTANCES = 24  # methods
TOP_OF_FIRST, TOP_OF_EACH = 10, 5  # features


@dataclass(frozen=True)
class Cell:
    """A cell of a table.

    value: what it sorts by.
    share: how much of it a bar fills.
    """

    text: str
    value: float | None = None
    share: float | None = None
    is_pick: bool = False


@dataclass(frozen=True)
class Heading:
    """A column's heading. A first click sorts the `better` end to the top."""

    text: str
    better: str = "lower"


@dataclass(frozen=True)
class Line:
    """A row of a table.

    kind: "pick", "pick open" where that is not firm, or "control" for no method to use.
    tag: a word beside its name.
    """

    name: str
    cells: list[Cell]
    kind: str = ""
    tag: str = ""


@dataclass(frozen=True)
class Table:
    corner: str
    headings: list[Heading]
    lines: list[Line]
    sortable: bool = True

    def parts(self) -> list["Table"]:
        return [
            replace(
                self,
                headings=self.headings[part],
                lines=[replace(line, cells=line.cells[part]) for line in self.lines],
            )
            for part in _even_parts([heading.text for heading in self.headings])
        ]


def _even_parts(headings: list[str]) -> list[slice]:
    """The fewest that fit, where a heading breaks only between its words."""
    words = [re.split(r"(?<=[-_,])|(?=\[)| (?![↑↓])", heading) for heading in headings]
    widths, columns = [1 + max(LEAST_LETTERS, *map(len, some)) for some in words], len(headings)
    parts = []
    for count in range(math.ceil(columns / MOST_COLUMNS), columns + 1):
        parts = [slice(at * columns // count, (at + 1) * columns // count) for at in range(count)]
        if all(sum(widths[part]) <= MOST_LETTERS for part in parts):
            break
    return parts


def standings(board: Board) -> Table:
    """What the verdict rests on."""
    columns = {}
    if board.decider:
        columns[Heading("rank")] = [
            Cell(wording.rank(board, name), board.rank(name)) for name in board.rows
        ]
        columns |= _scores(board, [board.decider])
        columns[Heading("from best", board.decider.better)] = [
            Cell(wording.from_best(board, name), (board.difference(name) or [None])[0])
            for name in board.rows
        ]
    if board.bad_rows:
        columns[Heading("bad rows ↓")] = [
            Cell(wording.bad_rows(board, name), board.bad_rows.get(name)) for name in board.rows
        ]
    if board.source.in_rounds:
        columns[Heading("rows", "higher")] = [
            Cell(wording.rows(board, name), board.scored_rows(name)) for name in board.rows
        ]
    if amounts := board.costs.amounts:
        columns[Heading(tradeoff.cost_heading(board))] = [
            Cell(board.costs.amount(name) if name in amounts else "–", amounts.get(name))
            for name in board.rows
        ]
    return _of_methods(board, columns)


def metrics(board: Board, columns: list[Column]) -> Table:
    return _of_methods(board, _scores(board, columns))


def _scores(board: Board, columns: list[Column]) -> dict[Heading, list[Cell]]:
    def cell(column: Column, name: str) -> Cell:
        entry = column.entries.get(name)
        comparable = entry is not None and not entry.machine
        return Cell(wording.score(column, entry), entry.mean if entry and comparable else None)

    return {
        Heading(wording.heading(column), column.better): [cell(column, name) for name in board.rows]
        for column in columns
    }


def _of_methods(board: Board, columns: dict[Heading, list[Cell]]) -> Table:
    lines = []
    for at, name in enumerate(board.rows):
        line = Line(name, [cells[at] for cells in columns.values()], tag=tag(board, name))
        if name == board.verdict.best:
            line = replace(line, kind="pick" if board.verdict.is_firm else "pick open")
        elif name in (board.control, YARDSTICK):
            line = replace(line, kind="control")
        lines.append(line)
    return Table("method", list(columns), lines)


def tag(board: Board, method: str) -> str:
    """The part that a method plays in the verdict, in a word."""
    verdict = board.verdict
    tags: dict[str | None, str] = dict.fromkeys(verdict.in_doubt, "in doubt")
    tags |= dict.fromkeys(verdict.tied, "as good")
    tags |= {board.control: "chance", verdict.cheaper: "cheaper", verdict.best: wording.role(board)}
    return tags.get(method) or wording.status(board, method)


def of_section(section: Section) -> Table:
    corner, *headings = section.frame.columns
    lines = [
        Line(name, [Cell(text, is_pick=text.startswith(PICK)) for text in texts])
        for name, *texts in section.frame.itertuples(index=False)
    ]
    return Table(corner, [Heading(text) for text in headings], lines, sortable=False)


def of_heat_map(figure: Figure) -> Table:
    rows, columns, values = series.grid(figure)
    low, high = min([0.0, *values.values()]), max(values.values(), default=0.0)

    def cell(value: float | None) -> Cell:
        if value is None:
            return Cell("–")
        return Cell(wording.number(value), value, (value - low) / ((high - low) or 1.0))

    lines = [Line(row, [cell(values.get((row, column))) for column in columns]) for row in rows]
    corner = " against ".join(filter(None, [figure.y_label, figure.x_label]))
    return Table(corner, [Heading(column, "higher") for column in columns], lines)


@dataclass(frozen=True)
class Importances:
    """One case's most important features.

    tables: each of a few methods.
    of: the case and seed.
    features: how many there are in all.
    """

    tables: list[Table]
    of: str
    features: int


def importances(board: Board) -> Importances | None:
    """One case's most important features, by its reference and by each leading method."""
    for seed, prepared in board.source.prepared.items():
        cells = {name: board.source.cells[name].get(seed) for name in board.methods}
        found = {name: cell.importance for name, cell in cells.items() if cell and cell.importance}
        if not found:
            continue
        case = next(iter(next(iter(found.values()))))
        named = [("known answer", prepared.importance), *list(found.items())[:MOST_IMPORTANCES]]
        columns = [(name, by_case[case]) for name, by_case in named if case in by_case]
        names, count = prepared.feature_names, len(columns[0][1])
        if len(names) != count:
            if count > 60:
                return None  # pixels and the like, which mean nothing by number
            names = [f"feature {at}" for at in range(count)]
        tables = [
            _top_features(names, columns[part])
            for part in _even_parts([name for name, _ in columns])
        ]
        return Importances(tables, f"{case}, seed {seed}", count)
    return None


def _top_features(names: list[str], columns: list[tuple[str, list[float]]]) -> Table:
    def top(values: list[float], count: int) -> list[int]:
        return sorted(range(len(values)), key=lambda at: -values[at])[:count]

    first = columns[0][1]
    chosen = set(top(first, TOP_OF_FIRST)).union(*(top(v, TOP_OF_EACH) for _, v in columns))
    largest = max(max(values) for _, values in columns) or 1.0
    lines = [
        Line(names[at], [Cell(f"{v[at]:.1%}", v[at], v[at] / largest) for _, v in columns])
        for at in sorted(chosen, key=lambda at: (-first[at], at))
    ]
    return Table("feature", [Heading(name, "higher") for name, _ in columns], lines)
