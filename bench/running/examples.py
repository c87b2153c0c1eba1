"""Choosing what a cell keeps for examples.html."""

import io
import math
import traceback

import numpy as np
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from bench.core.case import Case, Shown, row_title
from bench.core.problem import Problem
from bench.registry.entries import FAITHFULNESS, Bound, Metric
from bench.storage import examples
from bench.storage.examples import About, Examples, Row
from bench.subjects.features import LARGE_IMAGE, image_axes, pixels_of

from .scoring import AttributedCase, Scores

MOST_VALUES = 2**16  # attributions that a cell keeps; beyond that it keeps a sample of the rows
MOST_FEATURES = 2**14  # a row with more is not shown, unless it is an image
MOST_MAP = 112  # a heat map's side
MOST_MAP_VALUES = 2**19  # in place of MOST_VALUES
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
    size = problem.width if problem.inputs.ndim == 3 else problem.features
    if nameless or (size > MOST_FEATURES and not pictured):
        return None
    most = MOST_VALUES // problem.features
    if is_map := pictured or (case.show is not None and case.show(0).numbers is not None):
        most = max(3, MOST_MAP_VALUES // min(problem.width, MOST_MAP**2))
    positions = list(range(0, total, math.ceil(total / most)))
    if is_map:
        values = heat_maps(problem, answer.values, answer.attribution.detail, positions)
    else:
        values = answer.values[positions].flatten(1).double().numpy(force=True)

    by_metric = scores.by_row.get(case.name, {})
    metric = _ordering_metric([one for one in scores.metrics if one.label in by_metric])
    judged = by_metric[metric.label][positions].nan_to_num().tolist() if metric else []
    order = list(range(len(positions)))
    if metric:
        order.sort(key=lambda at: judged[at], reverse=metric.entry.better == "lower")
    chosen = dict.fromkeys(positions[order[at]] for at in (0, len(order) // 2, -1))
    output, start = answer.prepared.outputs
    if isinstance(answer.attribution.base_value, Tensor):
        start = answer.attribution.base_value
    about = About(
        case=case.name,
        total=total,
        is_text=problem.kind == "text",
        positions=positions,
        metric=metric.label if metric else None,
        scores=[float(f"{score:.3g}") for score in judged],
        rows=[row_of(case, at, float(output[at]), float(start[at])) for at in chosen],
        returns=answer.returns,
        lower_is_better=metric is not None and metric.entry.better == "lower",
        starts=[float(f"{value:.6g}") for value in start[positions].tolist()],
    )
    return Examples(about, values)


def _ordering_metric(metrics: list[Bound[Metric]]) -> Bound[Metric] | None:
    """Faithfulness if it is there, since other scores also follow the size of a row's output."""

    def preference(metric: Bound[Metric]) -> tuple[bool, int]:
        return metric.entry.name != FAITHFULNESS, _ROLES.index(metric.entry.role)

    return min(metrics, key=preference, default=None)


def is_image(case: Case) -> bool:
    """Planes of numbers alone may be anything, such as a board, so the task has to show them."""
    shape = tuple(case.problem.inputs.shape[1:])
    shown = case.show is not None or case.feature_names is not None or case.problem.kind == "image"
    return shown and case.problem.kind != "text" and image_axes(shape) is not None


def heat_maps(
    problem: Problem, values: Tensor, detail: Tensor | None, rows: list[int]
) -> np.ndarray:
    """(rows, height, width): by number where there is `detail`. An image's is shrunk."""
    axes, maps = image_axes(tuple(problem.inputs.shape[1:])), []
    for row in rows:  # one at a time, as photos are large
        if detail is None:
            one = problem.take(slice(row, row + 1))
            sizes = one.by_feature(one.inputs.new_ones(one.inputs.shape))
            numbers = one.by_number(values[row : row + 1] / sizes.clamp(min=1))[0]
        else:
            numbers = detail[row]
        plane = numbers.detach().float()
        if axes is not None:
            plane = plane.sum(2 if axes == (0, 1) else 0)
            size = min(MOST_MAP, plane.shape[0]), min(MOST_MAP, plane.shape[1])
            plane = adaptive_avg_pool2d(plane[None], size)[0]
        maps.append(plane.numpy(force=True))
    return np.stack(maps)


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
        question=shown.question,
        answer=shown.answer,
    )
    if is_image(case):
        pixels = pixels_of(case.problem.inputs[position]) if shown.pixels is None else shown.pixels
        assert pixels is not None
        row.picture = _picture(pixels)
    elif shown.numbers is not None:
        row.numbers = shown.numbers.tolist()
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
