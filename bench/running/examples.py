"""Choosing what a cell keeps for examples.html, and putting rows in the form that pages draw."""

import io
import math
import traceback
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from bench.core.case import Case, Shown, row_title
from bench.core.problem import Problem
from bench.registry.entries import Bound, Metric
from bench.storage import examples
from bench.storage.examples import About, Examples, Row
from bench.subjects.features import LARGE_IMAGE, image_axes, pixels_of

from .scoring import AttributedCase, Scores

MOST_VALUES = 2**16  # attributions that a cell keeps; beyond that it keeps a sample of the rows
MOST_FEATURES = 2**14  # a row with more is not shown, unless it is an image
LEAST_MAP, MOST_MAP = 14, 56  # a heat map's side, which shrinks to let all the rows be kept
MOST_PICTURE = 224  # a picture's side
_ROLES = ("decides", "quality", "informs")


def kept(answer: AttributedCase, scores: Scores) -> bytes | None:
    """A cell's file of examples, if its case has a way to show a row."""
    try:
        found = _examples(answer, scores)
    except Exception:  # such as in a task's own `show`, which must not cost the cell its scores
        traceback.print_exc()
        return None
    return None if found is None else examples.encoded(found)


def _examples(answer: AttributedCase, scores: Scores) -> Examples | None:
    case, total = answer.prepared.case, len(answer.values)
    problem, pictured = case.problem, is_image(case)
    nameless = case.show is None and case.feature_names is None and not pictured
    if nameless or (problem.features > MOST_FEATURES and not pictured):
        return None
    side = min(MOST_MAP, max(LEAST_MAP, math.isqrt(MOST_VALUES // total)))
    size = side**2 if pictured else problem.features
    positions = list(range(0, total, math.ceil(total / (MOST_VALUES // size))))
    if pictured:
        values = heat_maps(problem, answer.values, answer.attribution.detail, positions, side)
    else:
        values = answer.values[positions].flatten(1).double().numpy(force=True)

    by_metric = scores.by_row.get(case.name, {})
    metric = _judge([one for one in scores.metrics if one.label in by_metric])
    judged = by_metric[metric.label][positions].nan_to_num().tolist() if metric else []
    order = list(range(len(positions)))
    if metric:
        order.sort(key=lambda at: judged[at], reverse=metric.entry.better == "lower")
    chosen = dict.fromkeys(positions[order[at]] for at in (0, len(order) // 2, -1))
    output, start = answer.prepared.outputs
    if answer.attribution.on_population and isinstance(answer.attribution.base_value, Tensor):
        start = answer.attribution.base_value
    about = About(
        case=case.name,
        total=total,
        is_text=problem.kind == "text",
        positions=positions,
        metric=metric.label if metric else None,
        scores=[float(f"{score:.3g}") for score in judged],
        rows=[row_of(case, at, float(output[at]), float(start[at])) for at in chosen],
    )
    return Examples(about, values)


def _judge(metrics: list[Bound[Metric]]) -> Bound[Metric] | None:
    """A correlation if there is one, since other scores also follow the size of a row's output."""

    def preference(metric: Bound[Metric]) -> tuple[bool, int]:
        return metric.entry.name != "faithfulness_correlation", _ROLES.index(metric.entry.role)

    return min(metrics, key=preference, default=None)


def is_image(case: Case) -> bool:
    """Planes of numbers alone may be anything, such as a board, so the task has to show them."""
    shape = tuple(case.problem.inputs.shape[1:])
    shown = case.show is not None or case.feature_names is not None or case.problem.kind == "image"
    return shown and case.problem.kind != "text" and image_axes(shape) is not None


def heat_maps(
    problem: Problem, values: Tensor, detail: Tensor | None, rows: list[int], side: int
) -> np.ndarray:
    """(rows, height, width), at most `side` a side: by pixel where there is `detail`."""
    channels = 2 if image_axes(tuple(problem.inputs.shape[1:])) == (0, 1) else 0
    maps = []
    for row in rows:  # one at a time, as photos are large
        if detail is None:
            numbers = problem.take(slice(row, row + 1)).by_number(values[row : row + 1])[0]
        else:
            numbers = detail[row]
        maps.append(shrunk(numbers.detach().float().sum(channels), side))
    return np.stack(maps)


def shrunk(plane: Tensor, side: int) -> np.ndarray:
    size = min(side, plane.shape[0]), min(side, plane.shape[1])
    return adaptive_avg_pool2d(plane[None], size)[0].numpy(force=True)


def row_of(case: Case, position: int, output: float, start: float) -> Row:
    shown = case.show(position) if case.show else _from_inputs(case, position)
    target = ""
    if case.targets is not None:
        column = int(case.targets[position])
        target = str(case.target_names[column]) if case.target_names else f"target {column}"
    row = Row(
        position=position,
        title=row_title(position, case.row_numbers, case.row_names, case.id_name),
        target=target,
        output=output,
        start=start,
    )
    if is_image(case) and shown.pixels is None:
        shown = replace(shown, pixels=pixels_of(case.problem.inputs[position]))
    return filled(row, shown, pictured=is_image(case))


def filled(row: Row, shown: Shown, *, pictured: bool) -> Row:
    """With its picture, or else its features' names and values."""
    if pictured:
        assert shown.pixels is not None
        row.picture = _picture(shown.pixels)
    else:
        row.names = [str(name) for name in shown.names]
        row.cells = None if shown.cells is None else [str(cell) for cell in shown.cells]
    return row


def _from_inputs(case: Case, position: int) -> Shown:
    names, problem = case.feature_names or (), case.problem
    if problem.groups is not None or problem.codes:  # the numbers are not the features' values
        return Shown(names)
    return Shown(names, [f"{value:.4g}" for value in problem.inputs[position].flatten().tolist()])


def _picture(pixels: Tensor) -> bytes:
    from PIL import Image

    image, content = Image.fromarray(pixels.numpy(force=True)), io.BytesIO()
    image.thumbnail((MOST_PICTURE, MOST_PICTURE))
    image.save(content, "JPEG" if image.width * image.height > LARGE_IMAGE else "PNG")
    return content.getvalue()
