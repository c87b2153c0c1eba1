"""How explanations and results draw themselves in a notebook: no script, and only inline styles."""

from bench.explaining.explanation import Explanation
from bench.ranking.results import Results

from . import advice, explanations, html_tables, overview, templating

MOST_ROWS = 4
MOST_TASKS = 3  # with a table each; more have only the summary


def explanation(explanation: Explanation) -> str:
    """Its first few rows."""
    every = explanation.as_rows()
    pictures = [explanations.of_row([one]) for one in every[:MOST_ROWS]]
    return templating.render(
        "notebook_explanation", pictures=pictures, total=len(every), notes=explanation.notes
    )


def results(results: Results) -> str:
    """The verdicts with what they rest on, and the summary of several tasks."""
    boards = results.boards if len(results.boards) <= MOST_TASKS else []
    summary = overview.summary(results.boards)
    return templating.render(
        "notebook_results",
        tasks=[(board, advice.advise(board)) for board in boards],
        sections=[*overview.references_agreement(results.boards), *([summary] if summary else [])],
        folders=results.folders,
        tables=html_tables,
    )
