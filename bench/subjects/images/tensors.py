"""What suits a model of images, whether they come as files or as tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.models import Model, call
from bench.core.seeding import seeded
from bench.errors import UsageError
from bench.subjects.features import PATCHES_ACROSS, image_axes
from bench.subjects.rows import listing
from bench.subjects.targets import Outputs


def blur_width(shape: tuple[int, ...]) -> float:
    """The Gaussian's deviation: half a default patch, which keeps little but its colour."""
    if (axes := image_axes(shape)) is None:
        raise UsageError(f"only images can be blurred, and a row has shape {shape}")
    return max(1.0, max(shape[axis] for axis in axes) / PATCHES_ACROSS / 2)


def blurred(images: Tensor) -> Tensor:
    """Each pixel as a Gaussian mean of those in its image, so that edges do not darken."""
    shape = tuple(images.shape[1:])
    deviation = blur_width(shape)
    for axis in image_axes(shape) or ():
        places = torch.arange(shape[axis], device=images.device)
        weights = (-((places[:, None] - places) / deviation).square() / 2).softmax(0)
        images = (images.movedim(axis + 1, -1) @ weights.to(images)).movedim(-1, axis + 1)
    return images.contiguous()


def prefer_channels_last(model: Model, rows: Tensor) -> None:
    """Lay a private module's weights out as convolutions are quickest, if the module allows it."""
    if not isinstance(model, nn.Module):
        return
    convolutions = [part for part in model.modules() if isinstance(part, nn.Conv2d)]
    if len(convolutions) < 2:  # a vision transformer has one, and would gain nothing
        return
    layout: Any = {"memory_format": torch.channels_last}
    for convolution in convolutions:
        convolution.to(**layout)
    try:
        with seeded(0), torch.no_grad():
            call(model, rows)
    except RuntimeError:  # such as from `view` on a feature map
        for convolution in convolutions:
            convolution.weight.data = convolution.weight.clone(
                memory_format=torch.contiguous_format
            )


@dataclass(frozen=True)
class Classes(Outputs):
    """Outputs whose labels may list synonyms, as ImageNet's do: "tabby, tabby cat"."""

    def column(self, target: Any) -> int:
        wanted, labels = str(target).strip().casefold(), self.names or []
        whole = [at for at, label in enumerate(labels) if label.casefold() == wanted]
        found = whole or [at for at, label in enumerate(labels) if wanted in _synonyms(label)]
        if len(found) > 1:
            choices = " or ".join(f"{at} for {labels[at]!r}" for at in found[:6])
            raise UsageError(f"several classes are called {target!r}; give its number, {choices}")
        if found:
            return found[0]
        near = [label for label in labels if wanted in label.casefold().replace(",", "").split()]
        if near and not wanted.isdecimal():
            raise UsageError(f"no class is called {target!r}; did you mean {listing(near)}?")
        return super().column(target)


def _synonyms(label: str) -> list[str]:
    return [name.strip() for name in label.casefold().split(",")]


def with_classes(outputs: Outputs, model: Any) -> Outputs:
    """With the names in a transformers model's configuration, if it has one for each output."""
    labels = getattr(getattr(model, "config", None), "id2label", None) or {}
    if outputs.count < 2 or sorted(labels) != list(range(outputs.count)):
        return outputs
    return Classes(outputs.shape, outputs.about, [labels[at] for at in sorted(labels)])
