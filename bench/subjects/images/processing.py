"""From images to a model's inputs and back, by a processor whose workings are found by trial."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bench.errors import UsageError, describe
from bench.subjects.features import image_axes

from .photo import Photo

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_VALUES = 100_000_000  # in the images that are explained at once
_TRIALS = 12  # a random flip goes unseen once in 2,048 times
_UNCUT = 0.97  # resampling alone takes a little off a ramp's ends


class Processor:
    """A transformers processor, or any function from a PIL image to a tensor or an array.

    first: the image that sets the inputs' shape.
    """

    def __init__(self, given: Any, first: Photo) -> None:
        if not callable(given):
            raise UsageError(
                "images need a processor, which makes the model's input of each: define "
                "`processor` in the model's FILE.py, or pass processor= in Python"
            )
        self.given, self.first = given, first
        self.shape = tuple(self._of(first).shape)
        if (axes := image_axes(self.shape)) is None:
            raise UsageError(
                f"the processor must give (channels, height, width), not shape {self.shape}"
            )
        self.channels_last = axes == (0, 1)
        self._require_steady()

    def inputs(self, photos: Collection[Photo]) -> Tensor:
        if len(photos) > (most := MAX_VALUES // int(np.prod(self.shape))):
            raise UsageError(
                f"at most {most:,} images of this size are explained at once, not {len(photos):,}"
            )
        for photo in photos:
            if (shape := tuple(self._of(photo).shape)) != self.shape:
                raise UsageError(
                    f"the processor gives shape {self.shape} for {self.first.name} and {shape} for "
                    f"{photo.name}; make it resize or crop all images to one size"
                )
        return torch.stack([self._of(photo) for photo in photos])

    def pixels(self, row: Tensor) -> Tensor:
        """(height, width, 3) bytes: what the model sees of an image, in its own colours."""
        colours = (self._levels(row) * 255).round().clamp(0, 255).to(torch.uint8)
        return colours[self._red_green_blue].permute(1, 2, 0)

    def note(self, photos: Collection[Photo]) -> str:
        """What it does to the size, and what it cuts from the longest image."""
        photo = max(photos, key=lambda photo: max(photo.size) / min(photo.size))
        width, height = photo.size
        across = self._levels(self._run(_ramp(photo.size, across=True))).mean(0)
        down = self._levels(self._run(_ramp(photo.size, across=False))).mean(0)
        about = f"the processor makes each image {across.shape[1]} × {across.shape[0]} pixels"
        kept = [_span(across[len(across) // 2]), _span(down[:, down.shape[1] // 2])]
        if min(kept) > _UNCUT:
            return f"{about}, and crops nothing"
        wide, high = ("all" if share > _UNCUT else f"{share:.0%}" for share in kept)
        return (
            f"{about}, and crops it: the model sees {wide} of the width and {high} of the height "
            f"of {photo.name} ({width:,} × {height:,}), the most elongated"
        )

    def _of(self, photo: Photo) -> Tensor:
        if photo.processed is None:
            photo.processed = self._run(photo.read(), photo.name)
        return photo.processed

    def _run(self, image: "Image", name: str = "a test image") -> Tensor:
        try:
            with torch.no_grad():
                if hasattr(self.given, "from_pretrained"):
                    result = self.given(images=image, return_tensors="pt")
                else:
                    result = self.given(image)
            result = result["pixel_values"] if isinstance(result, Mapping) else result
            values = result if isinstance(result, Tensor) else torch.from_numpy(np.array(result))
        except Exception as error:
            raise UsageError(f"the processor fails on {name}: {describe(error)}") from error
        if not isinstance(result, Tensor | np.ndarray | list):
            raise UsageError(
                f"the processor must return a tensor or an array, not {type(result).__name__}"
            )
        values = values.as_subclass(Tensor).cpu()
        return values[0] if values.ndim == 4 and len(values) == 1 else values

    def _require_steady(self) -> None:
        from PIL import Image

        noise = np.random.default_rng(0).integers(256, size=(256, 320, 3), dtype=np.uint8)
        first, *others = (self._run(Image.fromarray(noise)) for _ in range(_TRIALS))
        if not all(first.equal(other) for other in others):
            raise UsageError(
                "the processor changes an image at random, as in training; "
                "give the one for evaluation"
            )

    def _planes(self, values: Tensor) -> Tensor:
        return (values.permute(2, 0, 1) if self.channels_last else values).float().cpu()

    def _colour(self, name: str) -> Tensor:
        """(channels, 1, 1): what it makes of a plain colour."""
        from PIL import Image

        planes = self._planes(self._run(Image.new("RGB", (256, 256), name)))
        return planes[:, planes.shape[1] // 2, planes.shape[2] // 2, None, None]

    @cached_property
    def _black_and_white(self) -> tuple[Tensor, Tensor]:
        return self._colour("black"), self._colour("white")

    @cached_property
    def _red_green_blue(self) -> list[int]:
        """Which channel holds each. Some models take BGR, or grey."""
        black, white = self._black_and_white
        levels = [
            (self._colour(name) - black) / (white - black) for name in ("red", "lime", "blue")
        ]
        return [int(level.argmax()) for level in levels]

    def _levels(self, values: Tensor) -> Tensor:
        """(channels, height, width), from 0 for black to 1 for white."""
        black, white = self._black_and_white
        return ((self._planes(values) - black) / (white - black)).nan_to_num(0, 1, 0)


def _ramp(size: tuple[int, int], *, across: bool) -> "Image":
    """From black to white along one edge, so that a shade tells where a pixel came from."""
    from PIL import Image

    length = size[0] if across else size[1]
    line = np.linspace(0, 255, length).round().astype(np.uint8)
    strip = Image.fromarray(line[None] if across else line[:, None])
    return strip.resize(size, Image.Resampling.NEAREST).convert("RGB")


def _span(levels: Tensor) -> float:
    """The share of a ramp that is left. Each pixel shows the shade of its middle."""
    return float(levels.max() - levels.min()) * len(levels) / max(1, len(levels) - 1)
