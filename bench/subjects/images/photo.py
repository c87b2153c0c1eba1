"""One of a user's images, read as a person would see it: upright, in RGB, on white."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from bench.errors import UsageError, describe

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 175_000_000  # just under what Pillow itself refuses
MAX_ASPECT = 100  # a processor that resizes the shorter edge would make the longer one huge
# By content, whatever the name: browsers save WebP as .jpg.
_FORMATS = ("JPEG", "PNG", "WEBP")
_ORIENTATION = 0x0112
_SIDEWAYS = (5, 6, 7, 8)


class Photo:
    """A file or a PIL image, which is read when it is first needed.

    processed: the model's input for it, once made. It is then all that a worker process gets.
    """

    def __init__(self, name: str, source: "Path | Image") -> None:
        self.name = name
        self.source = source
        self.processed: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        unneeded = None if self.processed is None else "source"
        return {key: value for key, value in vars(self).items() if key != unneeded}

    @cached_property
    def size(self) -> tuple[int, int]:
        """Width and height, from the header alone."""
        with self._opened() as image:
            # A PNG would be decoded in search of its EXIF data, unless that came first.
            turned = "exif" in image.info and image.getexif().get(_ORIENTATION) in _SIDEWAYS
            return (image.height, image.width) if turned else image.size

    def read(self) -> "Image":
        from PIL import ImageOps

        with self._opened() as image:
            return _in_rgb(ImageOps.exif_transpose(image))

    @contextmanager
    def _opened(self) -> Iterator["Image"]:
        from PIL import Image

        try:
            with warnings.catch_warnings(action="ignore"):  # about its size, or its EXIF data
                if not isinstance(self.source, Path):
                    yield self._within_limits(self.source)
                    return
                with Image.open(self.source, formats=_FORMATS) as image:
                    yield self._within_limits(image)
        except UsageError:
            raise
        except Image.DecompressionBombError:
            raise self._too_large() from None
        except Image.UnidentifiedImageError:
            raise UsageError(
                f"{self.name} is not a JPEG, PNG or WebP image; convert it or remove it"
            ) from None
        except Exception as error:
            why = getattr(error, "strerror", None) or describe(error)
            raise UsageError(f"cannot read {self.name} ({why}); replace it or remove it") from error

    def _within_limits(self, image: "Image") -> "Image":
        if image.width * image.height > MAX_PIXELS:
            raise self._too_large()
        if max(image.size) > MAX_ASPECT * min(image.size):
            raise UsageError(
                f"{self.name} is {image.width:,} × {image.height:,} pixels, and one edge may be at "
                f"most {MAX_ASPECT} times the other; crop it or remove it"
            )
        return image

    def _too_large(self) -> UsageError:
        return UsageError(f"{self.name} has over {MAX_PIXELS // 10**6} megapixels; shrink it")


def _in_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode == "F":
        raise ValueError("its pixels are floats of no known range")
    if image.mode == "I" and not 0 <= np.asarray(image).min() <= np.asarray(image).max() <= 255:
        raise ValueError("its pixels are 32-bit integers of no known range")
    if image.mode.startswith("I;16"):  # 16-bit grey, which Pillow's conversion clips at 255
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        screen = ImageCms.createProfile("sRGB")
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
