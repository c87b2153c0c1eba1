"""How explanations and results draw themselves in a notebook: no script, and only inline styles."""

import torch

from bench.explaining.explanation import Explanation
from bench.ranking.results import Results
from bench.running.examples import MOST_MAP, filled, shrunk
from bench.storage.examples import Row

from . import advice, html_tables, overview, rows, templating

MOST_ROWS = 4
MOST_TASKS = 3  # with a table each; more have only the summary


def explanation(explanation: Explanation) -> str:
    """Its first few rows."""
    every = explanation.as_rows()
    first, drawings = every[:MOST_ROWS], []
    maps = first.maps(finest=True)
    for at, (one, shown, title) in enumerate(
        zip(first, first.shown(), first.titles(), strict=True)
    ):
        target = "" if one.target is None else str(one.target)
        row = Row(position=at, title=title, target=target, output=one.output, start=one.base_value)
        values = one.values.reshape(-1).astype(float)
        if maps is not None:
            values = shrunk(torch.from_numpy(maps[at]), MOST_MAP)
        answers = [rows.MethodValues(one.method, values)]
        row = filled(row, shown, pictured=maps is not None)
        drawings.append(rows.draw(row, answers, is_text=one.kind == "text"))
    return templating.render(
        "notebook_explanation", drawings=drawings, total=len(every), notes=explanation.notes
    )


def results(results: Results) -> str:
    """The verdicts with what they rest on, and the summary of several tasks."""
    boards = results.boards if len(results.boards) <= MOST_TASKS else []
    return templating.render(
        "notebook_results",
        tasks=[(board, advice.advise(board, results.manifests)) for board in boards],
        sections=[
            *overview.references_agreement(results.boards),
            *overview.summary(results.boards),
        ],
        folders=results.folders,
        tables=html_tables,
    )
