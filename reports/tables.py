"""Leaderboards as text: table, markdown, csv, json and latex."""

import json
import math
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import pandas as pd
import tabulate

from bench.ranking.agreement import between_methods
from bench.ranking.columns import Column
from bench.ranking.frames import wide
from bench.ranking.leaderboard import Board
from bench.registry.entries import YARDSTICK
from bench.storage.files import csv_text

from . import overview, wording
from .overview import Section

WIDTH = 100
NAME_WIDTH = 40
SHORT_LEGEND = (
    f"{wording.ARROWS_KEY} #: 1 + the number of methods significantly better on the first score. "
    "The report has the evidence, more metrics and the notes."
)

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$", "±": r"$\pm$", "×": r"$\times$", "–": "--"},
    **{"†": r"\dag{}", "‡": r"\ddag{}", "−": "$-$", "*": "{*}", "•": r"$\bullet$"},
    "○": r"$\circ$",
}


def _plain(text: str) -> str:
    """On one line, and with no character that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def _markdown(text: str) -> str:
    # An underscore inside a word means nothing to Markdown, and names are full of them.
    text = re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _plain(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in _plain(text))


_STYLES: dict[str, tuple[str, Callable[[str], str]]] = {
    "table": ("simple", _plain),
    "markdown": ("pipe", _markdown),
    "latex": ("latex_raw", _latex),
}


def frame_text(frame: pd.DataFrame, format: str = "table", *, left: int = 1) -> str:
    """Any table in any format. The first `left` columns are aligned to the left."""
    if format == "csv":
        return csv_text(frame).rstrip("\n")
    if format == "json":
        return str(frame.to_json(orient="records", indent=1, force_ascii=False))
    style, escape = _STYLES[format]

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return escape("–" if math.isnan(value) else wording.number(value))
        return lines(str(value))

    def lines(text: str) -> str:
        parts = [escape(part) for part in text.split("\n")]
        if format == "latex" and parts[1:]:
            return r"\shortstack[r]{" + r"\\".join(parts) + "}"
        return ("\n" if format == "table" else " ").join(parts)

    sides = ["left" if index < left else "right" for index in range(frame.shape[1])]
    # Only a global sets tabulate's padding of headings, which would cost a column's room.
    padding, tabulate.MIN_PADDING = tabulate.MIN_PADDING, 0
    try:
        return str(
            tabulate.tabulate(
                [[cell(value) for value in row] for row in frame.itertuples(index=False)],
                [lines(str(name)) for name in frame.columns],
                tablefmt=style,
                disable_numparse=True,
                colalign=sides if len(frame) else None,
            )
        )
    finally:
        tabulate.MIN_PADDING = padding


def render(boards: list[Board], format: str, *, brief: bool = False) -> str:
    """The leaderboards, the agreement tables, and last the summary of several tasks.

    A terminal gets each of several tasks in short, or with `brief` only their summary.
    """
    if format == "csv":
        return csv_text(wide(boards))
    if format == "json":
        return (
            json.dumps([_as_json(board) for board in boards], indent=1, ensure_ascii=False) + "\n"
        )
    summary = overview.summary(boards)
    if summary and format == "table":
        return sections_text([summary], format) if brief else _several_tasks(boards, summary)
    sections = []
    for board in boards:
        sections.append(_section(board))
        if not summary or format == "markdown":
            sections += overview.methods_agreement(board)
    sections += overview.references_agreement(boards)
    return sections_text([*sections, *([summary] if summary else [])], format)


def _several_tasks(boards: list[Board], summary: Section) -> str:
    """A user's model in full, each other task in short, and no note twice."""
    full: list[Section] = []
    for section in (_section(board) for board in boards if board.source.info.is_own_model):
        said = {note for earlier in full for note in earlier.notes}
        full.append(replace(section, notes=[note for note in section.notes if note not in said]))
    short = [board for board in boards if not board.source.info.is_own_model]
    if short:
        marks = (line for board in short for line in wording.marks(board, _short_columns(board)))
        summary = replace(summary, notes=[*summary.notes, SHORT_LEGEND, *dict.fromkeys(marks)])
    rest = sections_text([*full, *overview.references_agreement(boards), summary], "table")
    return "".join("\n".join(_in_short(board)) + "\n\n" for board in short) + rest


def _short_columns(board: Board) -> list[Column]:
    """The task's own scores, local accuracy wherever it was measured, and one cost."""
    scores = [column for column in board.columns if column.role != "cost"]
    shown = [column for column in scores if column.shown or column.label == "local_accuracy"]
    return [*shown, *([board.cost] if board.cost else [])]


def _in_short(board: Board) -> Iterator[str]:
    methods = [name for name in board.source.cells if name != board.control]
    cells = [cell for name in methods for cell in board.source.finished(name)]
    if methods and all(wording.status(board, name) == "skipped" for name in methods):
        none = "Neither method" if len(methods) == 2 else "No method"
        reasons = "; ".join(dict.fromkeys(cell.reason for cell in cells))
        yield from _wrapped(f"{board.task}. {none} runs here ({reasons}).")
        return
    columns = _short_columns(board)
    rows = []
    for name in (name for name in board.rows if name != YARDSTICK):
        scores = [wording.score(column, column.entries.get(name)) for column in columns]
        if scores and (status := wording.status(board, name)):
            scores[0] = status
        rows.append([wording.rank(board, name), name, *scores])
    frame = overview.table(["#", "method", *map(wording.heading, columns)], rows)
    yield from _wrapped(f"{board.task}. {wording.basis(board)}")
    yield from filter(None, _table_lines(frame, 2))
    yield from _wrapped(board.verdict.headline)
    incomplete = {cell.method for cell in cells if cell.status != "ok"}
    incomplete |= {name for c in columns for name, entry in c.entries.items() if entry.partial}
    for line in wording.gaps(board, among=incomplete):
        yield from _wrapped(line, "  ")


def sections_text(sections: list[Section], format: str) -> str:
    """As a table for the terminal, Markdown or LaTeX."""
    write = {"table": _as_table, "markdown": _as_markdown, "latex": _as_latex}[format]
    return "\n".join("\n".join(write(section)).rstrip("\n") + "\n" for section in sections)


def _section(board: Board) -> Section:
    """What the verdict rests on comes first, and the other metrics after it."""
    shown = [column for column in board.columns if column.shown]
    costs = [column for column in shown if column.role == "cost"]
    others = [column for column in shown if column.role != "cost" and column is not board.decider]

    def scores(column: Column) -> tuple[str, list[str]]:
        texts = [wording.score(column, column.entries.get(name)) for name in board.rows]
        return wording.heading(column), texts

    first = [("#", [wording.rank(board, name) for name in board.rows]), ("method", board.rows)]
    if board.decider:
        first.append(scores(board.decider))
        first.append(("from best", [wording.from_best(board, name) for name in board.rows]))
    if board.bad_rows:
        first.append(("bad rows", [wording.bad_rows(board, name) for name in board.rows]))
    if board.source.in_rounds:
        first.append(("rows", [wording.rows(board, name) for name in board.rows]))
    first += map(scores, costs)
    headings, texts = zip(*first, *map(scores, others), strict=True)
    frame = overview.table(list(headings), [list(row) for row in zip(*texts, strict=True)])
    notes = [*wording.notes(board, shown), *wording.gaps(board)]
    about, verdict = wording.basis(board), board.verdict
    return Section(board.task, about, frame, 2, verdict.prose, notes, len(first), verdict.command)


def _narrow(frame: pd.DataFrame) -> pd.DataFrame:
    """With headings and long names broken over lines."""
    rows = [
        [textwrap.fill(text, NAME_WIDTH) for text in row] for row in frame.itertuples(index=False)
    ]
    return overview.table([_broken(heading) for heading in frame.columns], rows)


def _broken(name: str) -> str:
    """On two lines, split between the words or before the bracket nearest the middle."""
    places = [match.end() for match in re.finditer(r"[_-]| (?=\w)|(?=\[)", name)]
    if not places:
        return textwrap.fill(name, 24)
    at = min(places, key=lambda place: abs(2 * place - len(name)))
    return f"{textwrap.fill(name[:at], 24)}\n{textwrap.fill(name[at:], 24)}"


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(_plain(text), WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _as_table(section: Section) -> Iterator[str]:
    yield from _wrapped(f"{section.title}. {section.about}")
    yield ""
    if len(section.frame):
        yield from _table_lines(section.frame, section.left, section.split)
    if section.conclusion:
        yield from _wrapped(section.conclusion)
        yield from [_plain(section.command)] if section.command else []  # whole, to be copied
        yield ""
    for line in section.notes:
        yield from _wrapped(line, "  ")


def _table_lines(frame: pd.DataFrame, left: int, split: int | None = None) -> Iterator[str]:
    """As one table or more, each followed by an empty line. `left` and `split` are a Section's."""
    if max(map(len, frame_text(frame).split("\n"))) > WIDTH:
        frame = _narrow(frame)
    split = split if len(_fitting(frame, left, 1)) > 1 else None
    # Closer columns are better than one more table.
    gap = min((2, 1), key=lambda gap: len(_fitting(frame, left, gap, split)))
    for part in _fitting(frame, left, gap, split):
        lines = frame_text(frame.iloc[:, part], left=left).split("\n")
        yield from (line.rstrip() for line in (lines if gap == 2 else _closer(lines)))
        yield ""


def _closer(lines: list[str]) -> list[str]:
    """With one space between columns. tabulate has no such style for cells of several lines."""
    rule = next(line for line in lines if set(line) == {"-", " "})
    spare = {match.start() for match in re.finditer("  ", rule)}
    return ["".join(c for i, c in enumerate(line) if c != " " or i not in spare) for line in lines]


def _fitting(frame: pd.DataFrame, left: int, gap: int, split: int | None = None) -> list[list[int]]:
    """Columns for as many tables as the width needs, each led by the first `left`."""

    def width(index: int) -> int:
        texts = [frame.columns[index], *frame.iloc[:, index]]
        return max(len(line) for text in texts for line in text.split("\n")) + gap

    widths = [width(index) for index in range(frame.shape[1])]
    parts = [list(range(left))]
    for index in range(left, len(widths)):
        full = sum(widths[i] for i in [*parts[-1], index]) - gap > WIDTH
        if len(parts[-1]) > left and (full or index == split):
            parts.append(list(range(left)))
        parts[-1].append(index)
    return parts


def _as_markdown(section: Section) -> Iterator[str]:
    yield f"## {_markdown(section.title)}\n"
    if section.conclusion:
        yield f"**{_markdown(section.conclusion)}**\n"
    if section.command:
        yield f"    {_plain(section.command)}\n"
    if len(section.frame):
        yield frame_text(section.frame, "markdown", left=section.left) + "\n"
    for line in [f"{section.about}.", *section.notes]:
        yield f"- {_markdown(line)}"


def _as_latex(section: Section) -> Iterator[str]:
    parts = [f"{section.title}.", section.conclusion, section.command, f"{section.about}."]
    caption = filter(None, parts)
    yield r"\begin{table}"
    yield r"\centering\scriptsize\setlength{\tabcolsep}{2pt}"
    yield rf"\caption{{{_latex(' '.join(caption))}}}"
    yield frame_text(_narrow(section.frame), "latex", left=section.left)
    yield r"\par\smallskip\raggedright"
    for line in section.notes:
        yield rf"{_latex(line)}\par"
    yield r"\end{table}"


def _as_json(board: Board) -> dict[str, Any]:
    def entry(column: Column, method: str) -> dict[str, Any]:
        found = asdict(column.entries[method])
        half = found.pop("half")
        return found | {"ci95": None if math.isnan(half) else half}

    def from_best(method: str) -> dict[str, Any] | None:
        if (found := board.difference(method)) is None:
            return None
        return {"mean": found[0], "ci95": None if math.isnan(found[1]) else found[1]}

    agreement = between_methods(board)
    return {
        "task": board.task,
        "units": {"count": board.units, "what": board.source.info.units},
        "ranked_by": board.decider.label if board.decider else None,
        "verdict": {"text": board.verdict.text} | asdict(board.verdict),
        "metrics": {c.label: {"better": c.better, "flagged": c.flagged} for c in board.columns},
        "methods": [
            {
                "method": method,
                "rank": board.rank(method),
                "rows": board.scored_rows(method),
                "from_best": from_best(method),
                "bad_rows": board.bad_rows.get(method),
                "scores": {c.label: entry(c, method) for c in board.columns if method in c.entries},
                "notes": board.gaps.get(method, []),
            }
            for method in board.rows
        ],
        "agreement": agreement.shares if agreement else {},
        "notes": wording.notes(board, board.columns),
    }
