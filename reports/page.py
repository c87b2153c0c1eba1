"""report.html: one file that works offline."""

import base64
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2

from bench.core.figures import Figure, merge
from bench.ranking.leaderboard import Board
from bench.ranking.results import Results

from . import figures, sweeps, tradeoff, wording

MOST_METHODS = 24  # in a picture; the tables hold them all
MOST_FEATURES = 10


@dataclass(frozen=True)
class Picture:
    """panels: (description, data address)."""

    title: str
    caption: str
    panels: list[tuple[str, str]]
    legend: dict[str, figures.Style]
    wide: bool = False


def render(results: Results) -> str:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    order = tuple(results.methods) if len(results.methods) <= 50 else ()
    with figures.drawing():
        return pages.get_template("report.html.jinja").render(
            results=results,
            wording=wording,
            tasks=[(b, _pictures(b, order), _importances(b)) for b in results.boards],
            sweeps=[_picture(figure, order) for figure in sweeps.figures(results.boards)],
            others=[_picture(figure, order) for figure in results.figures if figure.records],
            statuses=results.cells.status.value_counts().to_dict(),
            machines=dict.fromkeys(m for board in results.boards for m in board.machines),
        )


def _address(svg: str) -> str:
    # As an image, an SVG runs no script and shares no ids or styles with the page.
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _picture(figure: Figure, order: tuple[str, ...]) -> Picture:
    looks = figures.styles(figure, order)
    panels = [(title, _address(svg)) for title, svg in figures.svgs(figure, looks)]
    return Picture(
        figure.title, figure.caption, panels, looks, figure.kind in ("heatmap", "boards")
    )


def _leaders(board: Board) -> list[str]:
    methods = [name for name in board.rows if name in board.source.cells]
    return [m for i, m in enumerate(methods) if i < MOST_METHODS or m == board.control]


def _pictures(board: Board, order: tuple[str, ...]) -> list[Picture]:
    source, leaders = board.source, _leaders(board)
    cells = [(name, cell) for name in leaders for cell in source.finished(name)]
    curves = Figure(
        "curves",
        "The output as features go or come",
        "lines",
        [
            {"panel": metric, "series": name, "x": step / (len(curve) - 1), "y": y}
            for name, cell in cells
            for metric, curve in cell.curves.items()
            for step, y in enumerate(curve)
        ],
        "share of the features",
        "mean output",
    )
    own = [figure for record in source.prepared.values() for figure in record.figures]
    # A cell's picture shows that seed's own rows, so only one seed's can stand side by side.
    first = min((cell.seed for _, cell in cells if cell.figures), default=None)
    own += [figure for _, cell in cells if cell.seed == first for figure in cell.figures]
    drawn = [_picture(figure, order) for figure in (curves, *merge(own)) if figure.records]
    return [*_tradeoff(board, curves, order), *drawn]


def _tradeoff(board: Board, like: Figure, order: tuple[str, ...]) -> list[Picture]:
    found = tradeoff.points(board)
    if len(found) < 2 or board.decider is None:
        return []
    series = [{"series": name} for name in list(found)[:MOST_METHODS]]
    looks = figures.styles(replace(like, records=series), order)
    on_front = wording.listed(tradeoff.front(found, board.decider.sign))
    caption = f"The dashed line is the Pareto front: {on_front}. Bars are 95% intervals."
    title = "Quality against cost"
    return [Picture(title, caption, [(title, _address(tradeoff.draw(board, looks)))], looks)]


def _importances(board: Board) -> dict[str, Any] | None:
    """One case's most important features, by the reference or else by the leading method."""
    source = board.source
    for seed, prepared in source.prepared.items():
        cells = {name: source.cells[name].get(seed) for name in _leaders(board)}
        found = {name: cell.importance for name, cell in cells.items() if cell and cell.importance}
        if not found:
            continue
        case = next(iter(next(iter(found.values()))))
        named = [("reference", prepared.importance), *found.items()]
        columns = [(name, by_case[case]) for name, by_case in named if case in by_case]
        leading = columns[0][1]
        if len(prepared.feature_names) != len(leading) and len(leading) > 60:
            return None  # pixels and the like, which mean nothing by number
        names = prepared.feature_names if len(prepared.feature_names) == len(leading) else None
        top = sorted(range(len(leading)), key=lambda index: -leading[index])[:MOST_FEATURES]
        return {
            "of": f"{case}, seed {seed}",
            "features": len(leading),
            "columns": [name for name, _ in columns],
            "rows": [
                (names[i] if names else f"feature {i}", [values[i] for _, values in columns])
                for i in top
            ],
            "largest": max(values[i] for _, values in columns for i in top) or 1.0,
        }
    return None
