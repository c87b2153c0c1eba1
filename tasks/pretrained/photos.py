"""Four photos in a grid, explained for the class of one: the evidence is known to lie in that one.

This is the grid pointing game (Böhle et al. 2021), on photos that installed libraries ship.
"""

from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

import bench

if TYPE_CHECKING:
    from PIL.Image import Image

    from bench.subjects.subject import Subject

MODELS = {"resnet": "microsoft/resnet-18", "vit": "google/vit-base-patch16-224"}
# By the package that ships it, its path there, and its credit.
PHOTOS = (
    ("skimage", "data/chelsea.png", "a cat (Stefan van der Walt, CC0)"),
    ("skimage", "data/coffee.png", "a coffee cup (Rachel Michetti, CC0)"),
    ("skimage", "data/camera.png", "a cameraman (Lav Varshney, CC0)"),
    ("skimage", "data/rocket.jpg", "a rocket (SpaceX, public domain)"),
    ("skimage", "data/astronaut.png", "Eileen Collins (NASA, public domain)"),
    ("skimage", "data/coins.png", "coins (Brooklyn Museum, no known restrictions)"),
    ("sklearn", "datasets/images/china.jpg", "a pagoda (danielbuechele on Flickr, CC BY 2.0)"),
    ("sklearn", "datasets/images/flower.jpg", "a flower (vultilion on Flickr, CC BY 2.0)"),
)
TILE = 128
LIKELIEST = 5  # a model sees a class in an image if it is among so many
TRIES = 8  # grids for each row, before giving up


@bench.task(
    "photos",
    metrics=("deletion[steps=8]", "insertion[steps=8]", "relevance_mass"),
    extra_metrics=("relevance_rank",),
    methods=("gradcam", "deeplift-complete", "libragrad", "gradient-x-input", "ig[steps=8]"),
    units="grids",
    seeds=1,
    shared_units=True,
    downloads=True,
)
def photos(
    seed: int,
    *,
    model: Literal["resnet", "vit"] = "resnet",
    rows: Annotated[int, Field(ge=2, le=200)] = 16,
    patch: Literal[14, 28, 56] = 56,
) -> Iterator[bench.Case]:
    """ResNet-18 or ViT-B on grids of four photos, one of which shows the target class."""
    from bench.subjects.models import hub

    if find_spec("skimage") is None:
        raise bench.UsageError('the photos come with scikit-image: pip install ".[hub]"')
    found = hub.load(MODELS[model])
    yield planted(MODELS[model], found.model, found.preparer, rows, patch)


def planted(name: str, model: Any, processor: Any, rows: int, patch: int) -> bench.Case:
    """The case of a classifier whose processor keeps the middle of a square image."""
    from bench.core.models import weights
    from bench.core.seeding import content_digest
    from bench.subjects import setup

    sources = originals()
    subject = setup.subject_of(model, [_grid(sources, 0)], processor=processor, by=f"patch:{patch}")
    chosen = bench.cached(
        "photos",
        (content_digest(weights(model)), rows),
        lambda: _recognised(subject, sources, rows),
        sources=[__file__],
    )
    numbers = chosen["numbers"].tolist()
    case = subject.case(subject.prepared([_grid(sources, number) for number in numbers]))
    problem = case.problem
    height, width = problem.inputs.shape[2:]
    quarters = 2 * (torch.arange(height) >= height / 2)[:, None] + (
        torch.arange(width) >= width / 2
    )
    places = torch.tensor([_place(number) for number in numbers])
    inside = (quarters == places[:, None, None, None]).to(problem.inputs)
    notes = (
        f"{name}, explained for the logit of the class that it gives one photo of the grid alone",
        f"{rows} of {numbers[-1] + 1} grids are kept: those where that class is among the model's "
        f"{LIKELIEST} likeliest for the grid, and for none of its other photos",
        f"the reference is {subject.removal.about}, and a feature is {patch} × {patch} pixels",
        f"the grids show {len(chosen['targets'].unique())} target classes in crops of "
        f"{len(PHOTOS)} photos, so intervals hold for these alone: "
        + "; ".join(credit for _, _, credit in PHOTOS),
    )
    mask = problem.by_feature(inside) > 0
    return replace(
        case,
        name="photos",
        references={"mask": bench.Reference.per_row(mask)},
        targets=chosen["targets"],
        target_names=subject.outputs.names,
        blocks=torch.arange(rows),
        row_names=None,
        notes=notes,
    )


def originals() -> list["Image"]:
    from bench.subjects.images.photo import Photo

    return [Photo(credit, Path(str(files(home) / path))).read() for home, path, credit in PHOTOS]


def _recognised(subject: "Subject", sources: list["Image"], rows: int) -> dict[str, Tensor]:
    """The numbers of the first grids whose answer is known, and their targets."""

    def likeliest(images: list["Image"]) -> Tensor:
        problem = subject.case(subject.prepared(images)).problem
        return problem.outputs(problem.inputs).topk(LIKELIEST).indices

    alone = likeliest([_square(photo, 1.0, 0.5, 0.5, 2 * TILE) for photo in sources])
    numbers, targets = [], []
    for number in range(TRIES * rows):
        shown = _members(number)
        target = alone[shown.pop(_place(number)), 0]
        if target not in alone[shown] and target in likeliest([_grid(sources, number)]):
            numbers.append(number)
            targets.append(target)
        if len(numbers) == rows:
            return {"numbers": torch.tensor(numbers), "targets": torch.stack(targets)}
    raise bench.Skip(f"the model finds the planted photo in {len(numbers)} of {number + 1} grids")


def _place(number: int) -> int:
    """The planted photo's quarter, in reading order. Each photo comes to each in turn."""
    return (number + number // len(PHOTOS)) % 4


def _members(number: int) -> list[int]:
    """Which photos a grid shows, in reading order."""
    planted = number % len(PHOTOS)
    order = torch.randperm(len(PHOTOS), generator=bench.generator("photos", number)).tolist()
    members = [photo for photo in order if photo != planted][:3]
    members.insert(_place(number), planted)
    return members


def _grid(sources: list["Image"], number: int) -> "Image":
    from PIL import Image

    grid = Image.new("RGB", (2 * TILE, 2 * TILE))
    crops = torch.rand(4, 3, generator=bench.generator("crops", number)).tolist()
    for place, (photo, (zoom, left, top)) in enumerate(zip(_members(number), crops, strict=True)):
        tile = _square(sources[photo], 1 - zoom / 5, 0.3 + 0.4 * left, 0.3 + 0.4 * top, TILE)
        grid.paste(tile, (place % 2 * TILE, place // 2 * TILE))
    return grid


def _square(photo: "Image", share: float, left: float, top: float, size: int) -> "Image":
    """A square of `share` of the shorter edge, placed from 0 to 1 along each, at `size` pixels."""
    side = share * min(photo.size)
    x, y = left * (photo.width - side), top * (photo.height - side)
    return photo.resize((size, size), box=(x, y, x + side, y + side))
