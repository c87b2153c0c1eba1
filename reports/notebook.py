"""How explanations and results draw themselves in a notebook: no script, and only inline styles."""

import numpy as np

from bench.explaining.explanation import Explanation
from bench.ranking.results import Results
from bench.running.examples import MOST_MAP, heat_maps, is_image, row_of

from . import advice, html_tables, overview, rows, templating

MOST_ROWS = 4
MOST_TASKS = 3  # with a table each; more have only the summary


def explanation(explanation: Explanation) -> str:
    """Its first few rows."""
    whole, positions = explanation.whole, explanation.index.reshape(-1).tolist()
    case, answer = whole.case, whole.answer
    starts = np.reshape(explanation.base_value, -1)
    drawings = []
    for position, start in zip(positions[:MOST_ROWS], starts, strict=False):
        if is_image(case):
            values = heat_maps(case.problem, answer.values, answer.detail, [position], MOST_MAP)[0]
        else:
            values = answer.values[position].flatten().double().numpy(force=True)
        row = row_of(case, position, float(whole.outputs[position]), float(start))
        answers = [rows.MethodValues(explanation.method, values)]
        drawings.append(rows.draw(row, answers, is_text=case.problem.kind == "text"))
    return templating.render(
        "notebook_explanation", drawings=drawings, total=len(positions), notes=explanation.notes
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
