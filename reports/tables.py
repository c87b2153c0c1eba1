"""Leaderboards as text: table, markdown, csv, json and latex."""

import json
import math
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import pandas as pd
import tabulate

from bench.ranking.columns import Column
from bench.ranking.leaderboard import Board, wide
from bench.storage.files import csv_text

from . import wording

WIDTH = 100
METHOD_WIDTH = 40

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$", "±": r"$\pm$", "×": r"$\times$", "–": "--"},
    **{"†": r"\dag{}", "‡": r"\ddag{}", "−": "$-$", "*": "{*}"},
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


def render(boards: list[Board], format: str) -> str:
    if format == "csv":
        return csv_text(wide(boards))
    if format == "json":
        return (
            json.dumps([_as_json(board) for board in boards], indent=1, ensure_ascii=False) + "\n"
        )
    write = {"table": _as_table, "markdown": _as_markdown, "latex": _as_latex}[format]
    return "\n".join("\n".join(write(board)) + "\n" for board in boards)


def _frame(board: Board, columns: list[Column], *, narrow: bool = False) -> pd.DataFrame:
    """`narrow` breaks long names over lines."""
    rows = [
        [
            wording.rank(board, method),
            textwrap.fill(method, METHOD_WIDTH) if narrow else method,
            *(wording.score(column, column.entries.get(method)) for column in columns),
        ]
        for method in board.rows
    ]
    names = [_broken(wording.heading(c)) if narrow else wording.heading(c) for c in columns]
    return pd.DataFrame(rows, columns=["#", "method", *names], dtype=object)


def _broken(name: str) -> str:
    """On two lines, split after the underscore or before the bracket nearest the middle."""
    places = [match.end() for match in re.finditer(r"_|(?=\[)", name)]
    if not places:
        return textwrap.fill(name, 24)
    at = min(places, key=lambda place: abs(2 * place - len(name)))
    return f"{textwrap.fill(name[:at], 24)}\n{textwrap.fill(name[at:], 24)}"


def _shown(board: Board) -> list[Column]:
    return [column for column in board.columns if column.shown]


def _footer(board: Board) -> list[str]:
    return [*wording.notes(board, _shown(board)), *wording.gaps(board)]


def _as_table(board: Board) -> Iterator[str]:
    def wrapped(text: str, indent: str = "") -> list[str]:
        return textwrap.wrap(_plain(text), WIDTH, subsequent_indent=indent, break_on_hyphens=False)

    yield from wrapped(f"{board.task}. {wording.basis(board)}")
    yield ""
    frame = _frame(board, _shown(board), narrow=True)
    # Closer columns are better than a second table.
    gap = 1 if len(_fitting(frame, 1)) < len(_fitting(frame, 2)) else 2
    for part in _fitting(frame, gap):
        lines = frame_text(frame.iloc[:, part], left=2).split("\n")
        yield from (line.rstrip() for line in (lines if gap == 2 else _closer(lines)))
        yield ""
    yield from wrapped(board.verdict.text)
    yield ""
    for line in _footer(board):
        yield from wrapped(line, "  ")


def _closer(lines: list[str]) -> list[str]:
    """With one space between columns. tabulate has no such style for cells of several lines."""
    rule = next(line for line in lines if set(line) == {"-", " "})
    spare = {match.start() for match in re.finditer("  ", rule)}
    return ["".join(c for i, c in enumerate(line) if c != " " or i not in spare) for line in lines]


def _fitting(frame: pd.DataFrame, gap: int) -> list[list[int]]:
    """Columns for as many tables as the width needs, each led by the rank and the method."""

    def width(index: int) -> int:
        texts = [frame.columns[index], *frame.iloc[:, index]]
        return max(len(line) for text in texts for line in text.split("\n")) + gap

    widths = [width(index) for index in range(frame.shape[1])]
    parts = [[0, 1]]
    for index in range(2, len(widths)):
        if len(parts[-1]) > 2 and sum(widths[i] for i in [*parts[-1], index]) - gap > WIDTH:
            parts.append([0, 1])
        parts[-1].append(index)
    return parts


def _as_markdown(board: Board) -> Iterator[str]:
    yield f"## {_markdown(board.task)}\n"
    yield f"**{_markdown(board.verdict.text)}**\n"
    yield frame_text(_frame(board, _shown(board)), "markdown", left=2) + "\n"
    for line in [f"{wording.basis(board)}.", *_footer(board)]:
        yield f"- {_markdown(line)}"


def _as_latex(board: Board) -> Iterator[str]:
    yield r"\begin{table}"
    yield r"\centering\scriptsize\setlength{\tabcolsep}{2pt}"
    yield rf"\caption{{{_latex(f'{board.task}. {board.verdict.text} {wording.basis(board)}.')}}}"
    yield frame_text(_frame(board, _shown(board), narrow=True), "latex", left=2)
    yield r"\par\smallskip\raggedright"
    for line in _footer(board):
        yield rf"{_latex(line)}\par"
    yield r"\end{table}"


def _as_json(board: Board) -> dict[str, Any]:
    def entry(column: Column, method: str) -> dict[str, Any]:
        found = asdict(column.entries[method])
        half = found.pop("half")
        return found | {"ci95": None if math.isnan(half) else half}

    return {
        "task": board.task,
        "units": {"count": board.units, "what": board.source.info.units},
        "ranked_by": board.decider.label if board.decider else None,
        "verdict": asdict(board.verdict),
        "metrics": {c.label: {"better": c.better, "flagged": c.flagged} for c in board.columns},
        "methods": [
            {
                "method": method,
                "rank": board.rank(method),
                "scores": {c.label: entry(c, method) for c in board.columns if method in c.entries},
                "notes": board.gaps.get(method, []),
            }
            for method in board.rows
        ],
        "notes": wording.notes(board, board.columns),
    }
