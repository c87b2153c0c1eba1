"""examples.html: a few rows, explained by the methods side by side. It shows the user's data."""

import io
from dataclasses import dataclass

import numpy as np

from bench.ranking.leaderboard import Board
from bench.ranking.results import Results
from bench.storage import examples
from bench.storage.examples import About, Examples, Row

from . import html_tables, privacy, rows, templating, wording
from .drawing import Picture

MOST_METHODS = 8  # side by side, beside any cheaper one that the verdict offers


@dataclass(frozen=True)
class Task:
    """One task's part of the page.

    leader: the method whose scores chose the rows. kept: what it stored.
    drawings: each with what makes its row worth a look.
    notes: the sentences that report.html leaves out.
    """

    board: Board
    leader: str
    kept: Examples | None
    drawings: list[tuple[str, Picture]]
    notes: list[str]


def render(results: Results) -> str:
    return templating.render("examples", tasks=[_task(board, results) for board in results.boards])


def _task(board: Board, results: Results) -> Task:
    safe = privacy.shareable(board)
    told = {*wording.notes(safe, []), *wording.gaps(safe)}
    notes = [line for line in (*wording.notes(board, []), *wording.gaps(board)) if line not in told]
    found = _stored(board, results)
    if not found:
        return Task(board, "", None, [], notes)
    leader, kept = next(iter(found.items()))
    chosen = kept.about.rows
    reasons = ["worst", "middling", "best"] if len(chosen) == 3 else ["worst", "best"]
    drawings = [
        (reason, rows.draw(_shown(row, kept.about.is_text), _answers(board, found, row)))
        for reason, row in zip(reasons, chosen, strict=False)
    ]
    return Task(board, leader, kept, drawings, notes)


def _stored(board: Board, results: Results) -> dict[str, Examples]:
    """Best first, the leading methods' examples of one case: the first that the best one kept."""
    found: dict[str, Examples] = {}
    for seed in board.source.prepared:
        for method in board.methods:
            file = results.example_files.get((board.task, method, seed))
            wanted = len(found) < MOST_METHODS or method == board.verdict.cheaper
            kept = examples.read(file) if file and wanted else None
            if kept and all(kept.about.case == other.about.case for other in found.values()):
                found[method] = kept
        if found:
            break
    return found


def _answers(board: Board, found: dict[str, Examples], row: Row) -> list[rows.MethodValues]:
    answers, metric = [], next(iter(found.values())).about.metric
    for method, kept in found.items():
        if row.position not in kept.about.positions:
            continue
        about, at = kept.about, kept.about.positions.index(row.position)
        same_metric = about.metric == metric  # which merged runs need not have
        score = f"scores {wording.number(about.scores[at])}" if about.scores and same_metric else ""
        start, tag = _start(about, at), html_tables.tag(board, method)
        answers.append(
            rows.MethodValues(method, kept.values[at], about.returns, start, tag=tag, score=score)
        )
    return answers


def _start(about: About, at: int) -> float | None:
    """The method's own base value, which older runs kept only with its own few rows."""
    if about.starts:
        return about.starts[at]
    return next((row.start for row in about.rows if row.position == about.positions[at]), None)


def _shown(row: Row, is_text: bool) -> rows.Row:
    from PIL import Image

    pixels = None
    if row.picture is not None:
        image = Image.open(io.BytesIO(row.picture), formats=["PNG", "JPEG"])
        pixels = np.asarray(image.convert("RGB"))
    numbers = None if row.numbers is None else np.array(row.numbers, dtype=float)
    shown = row.names, row.cells, pixels, numbers, row.question, row.answer
    return rows.Row(row.title, row.target, row.output, is_text, *shown)
