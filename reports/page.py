"""report.html: one file that works offline, and holds nothing of the user's data."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from bench.core.figures import Figure, merge
from bench.ranking.columns import Column
from bench.ranking.leaderboard import Board
from bench.ranking.results import Results
from bench.storage import examples

from . import advice, charts, html_tables, overview, privacy, series, sweeps, templating, tradeoff
from .advice import Advice
from .charts import Chart
from .html_tables import Table
from .series import Style

MOST_POINTS = 30  # labelled methods in a plot; the tables hold them all
MOST_CURVES = 6
MOST_STYLES = 50  # beyond this many methods, looks are given out anew in each picture


@dataclass(frozen=True)
class Picture:
    """A figure as one of: charts with a legend, a table, or tiles by their row."""

    title: str
    caption: str
    charts: list[Chart] = field(default_factory=list)
    legend: dict[str, Style] = field(default_factory=dict)
    table: Table | None = None
    tiles: dict[str, series.Records] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """One task's part of the page.

    title: its label, with the default of any option that the run varied.
    plots: quality against cost, wide and narrow. front: the methods on its Pareto front.
    """

    board: Board
    title: str
    advice: Advice | None
    shown: list[Column]
    more: list[Column]
    plots: list[tradeoff.Plot]
    front: list[str]
    pictures: list[Picture]
    importances: html_tables.Importances | None
    has_private_notes: bool


def render(results: Results) -> str:
    order = list(results.methods) if len(results.methods) <= MOST_STYLES else []
    controls = [name for name, info in results.methods.items() if info.control]
    titles = sweeps.titles(results.tasks)
    tasks = [_task(board, titles[board.task], results, order) for board in results.boards]
    boards = [task.board for task in tasks]
    return templating.render(
        "report",
        results=results,
        tasks=tasks,
        leading=_leading(tasks),
        boards=boards,
        summary=overview.summary(boards),
        references=overview.references_agreement(boards),
        sweeps=[_picture(figure, order, controls) for figure in sweeps.figures(boards)],
        others=[_picture(figure, order) for figure in results.figures if figure.records],
        statuses=Counter(
            cell.status if cell else "unfinished" for cell in results.records.values()
        ),
        machines=dict.fromkeys(machine for board in boards for machine in board.machines),
        commands=[privacy.command(manifest) for manifest in results.manifests],
        colours=series.COLOURS,
        tables=html_tables,
        overview=overview,
    )


def _leading(tasks: list[Task]) -> Task | None:
    """The one whose verdict the page opens on: the only one, or that of the user's own model."""
    own = [task.board for task in tasks if len(tasks) == 1 or task.board.source.info.is_own_model]
    if not own:
        return None
    first = overview.leading(own) if overview.are_baselines(own) else own[0]
    return next(task for task in tasks if task.board is first)


def _task(whole: Board, title: str, results: Results, order: list[str]) -> Task:
    board = privacy.shareable(whole)
    others = [column for column in board.columns if column is not board.decider]
    found = tradeoff.points(board)
    plots, front = [], []
    if len(found) > 1 and board.decider is not None:
        looks = series.styles(list(found)[:MOST_POINTS], order)
        plots = [tradeoff.plot(board, looks, width) for width in (tradeoff.WIDE, tradeoff.NARROW)]
        front = tradeoff.front(found, board.decider.sign)
    return Task(
        board=board,
        title=title,
        advice=advice.advise(board),
        shown=[column for column in others if column.shown],
        more=[column for column in others if not column.shown],
        plots=plots,
        front=front,
        pictures=[_picture(figure, order) for figure in _figures(board) if figure.records],
        importances=None if _is_by_place(board, results) else html_tables.importances(board),
        has_private_notes=board.source.prepared != whole.source.prepared,
    )


def _is_by_place(board: Board, results: Results) -> bool:
    """Then a feature is the word or the patch at some place, and a mean over rows says little."""
    files = (file for key, file in results.example_files.items() if key[0] == board.task)
    kept = next(filter(None, map(examples.read, files)), None)
    return kept is not None and (kept.about.is_text or kept.about.rows[0].picture is not None)


def _picture(figure: Figure, order: list[str], controls: list[str] | None = None) -> Picture:
    if figure.kind == "heatmap":
        return Picture(figure.title, figure.caption, table=html_tables.of_heat_map(figure))
    if figure.kind == "tiles":
        return Picture(figure.title, figure.caption, tiles=series.by(figure.records, "row"))
    looks = series.styles(series.by(figure.records, "series"), order)
    return Picture(
        figure.title, figure.caption, charts.panels(figure, looks, controls or ()), looks
    )


def _leaders(board: Board, count: int) -> list[str]:
    """The best methods that have run, any that the verdict offers, and the control."""
    scored = [m for m in board.methods if any(cell.values for cell in board.source.finished(m))]
    kept = {*scored[:count], board.verdict.cheaper, board.control}
    return [name for name in board.rows if name in kept]


def _figures(board: Board) -> list[Figure]:
    source = board.source
    own = [figure for record in source.prepared.values() for figure in record.figures]
    cells = [cell for name in _leaders(board, MOST_POINTS) for cell in source.finished(name)]
    # A cell's picture shows that seed's own rows, so only one seed's can stand side by side.
    first = min((cell.seed for cell in cells if cell.figures), default=None)
    own += [figure for cell in cells if cell.seed == first for figure in cell.figures]
    return [_curves(board), *merge(own)]


def _curves(board: Board) -> Figure:
    source, leaders = board.source, _leaders(board, MOST_CURVES)
    records: list[dict[str, Any]] = [
        {"panel": metric, "series": name, "x": step / (len(curve) - 1), "y": y}
        for name in leaders
        for cell in source.finished(name)
        for metric, curve in cell.curves.items()
        for step, y in enumerate(curve)
    ]
    meanings = {
        "deletion": "In deletion, features are removed, the largest attribution first: "
        "the sooner a curve falls, the better.",
        "insertion": "In insertion, they join the reference in that order: "
        "the sooner a curve rises, the better.",
    }
    panels = series.by(records, "panel")
    drawn = {source.metrics[metric].name for metric in panels}
    caption = [meaning for name, meaning in meanings.items() if name in drawn]
    if source.info.rows and (scored := [c for c in board.columns if c.label in panels]):
        rows = max(entry.units for entry in scored[0].entries.values())
        caption += [f"They are means over {rows} of the rows."] if rows < board.units else []
    if len(board.methods) > MOST_CURVES:
        caption.append("Only the leading methods are drawn.")
    title, axes = "The output as features go or come", ("share of the features", "mean output")
    return Figure("curves", title, "lines", records, *axes, " ".join(caption))
