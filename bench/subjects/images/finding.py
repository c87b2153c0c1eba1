"""The images in a folder, a file or a list."""

import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bench.errors import UsageError
from bench.subjects.rows import is_pandas, listing

from .photo import Photo

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp")
MAX_FILES = 2_000_000


def holds_images(data: Any) -> bool:
    """Whether it is a folder, an image's file, a PIL image, or a list that starts with one."""
    if isinstance(data, str | os.PathLike):
        return os.path.isdir(data) or _is_image(data)  # noqa: PTH112 (Path's raises on a long text)
    if _is_list(data):
        return len(data) > 0 and _is_image(next(iter(data)))
    return _is_image(data)


def are_bytes(data: Any) -> bool:
    """Whether it is an array of (rows, height, width, 3) bytes, as libraries decode images."""
    is_array = isinstance(data, np.ndarray | Tensor) and str(data.dtype).endswith("uint8")
    return is_array and data.ndim == 4 and data.shape[3] == 3


def _is_list(data: Any) -> bool:
    is_column = is_pandas(data, "Series") or (isinstance(data, np.ndarray) and data.ndim == 1)
    return is_column or isinstance(data, list | tuple)


def _is_image(item: Any) -> bool:
    if isinstance(item, str | os.PathLike):
        # A text to classify may also end like an image's name.
        is_path = isinstance(item, os.PathLike) or not any(map(str.isspace, item))
        named = os.fspath(item).lower().endswith(SUFFIXES)
        return named and (is_path or os.path.isfile(item))  # noqa: PTH113
    pillow = sys.modules.get("PIL.Image")
    return isinstance(item, Photo) or (pillow is not None and isinstance(item, pillow.Image))


def photos_of(data: Any) -> tuple[np.ndarray, list[str]]:
    """An array of `Photo`s, and notes on the files that were left out."""
    if find_spec("PIL") is None:
        raise UsageError('images need Pillow: pip install ".[hub]"')
    if isinstance(data, str | os.PathLike) and Path(data).is_dir():
        found, notes = _in_folder(Path(data))
    else:
        items = data if _is_list(data) or are_bytes(data) else [data]
        found, notes = [_photo(item, at) for at, item in enumerate(items)], []
    if not found:
        raise UsageError("there are no images")
    return np.array(found, dtype=object), notes


def _photo(item: Any, position: int) -> Photo:
    from PIL import Image

    if isinstance(item, Photo):
        return item
    if isinstance(item, str | os.PathLike):
        return Photo(_printable(os.fspath(item)), Path(item))
    if isinstance(item, np.ndarray | Tensor) and are_bytes(item[None]):
        item = Image.fromarray(item.numpy(force=True) if isinstance(item, Tensor) else item)
    if not isinstance(item, Image.Image):
        raise UsageError(
            f"image {position} (counting from 0) is of type {type(item).__name__}; "
            "give PIL images or paths"
        )
    return Photo(f"image {position}", item)


def _in_folder(folder: Path) -> tuple[list[Photo], list[str]]:
    photos, others = [], []
    for count, path in enumerate(_files(folder, set())):
        if count == MAX_FILES:
            raise UsageError(f"{folder} holds over {MAX_FILES:,} files; give a part of it")
        name = _printable(path.relative_to(folder).as_posix())
        if path.suffix.lower() in SUFFIXES and not _is_hidden(path):
            photos.append(Photo(name, path))
        else:
            others.append(name)
    if not photos:
        only = f", only {listing(others)}" if others else ""
        raise UsageError(f"there are no JPEG or PNG files in {folder}{only}")
    return photos, [f"left out as hidden or not JPEG or PNG: {_counted(others)}"] if others else []


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """By name. A hidden folder counts as one file, and no folder comes twice."""
    seen.add(folder.resolve())
    try:
        paths = sorted(folder.iterdir(), key=lambda path: path.name)
    except OSError as error:
        raise UsageError(f"cannot read the folder {folder}: {error.strerror}") from None
    for path in paths:
        if not path.is_dir() or _is_hidden(path):
            yield path
        elif path.resolve() not in seen:
            yield from _files(path, seen)


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name == "__MACOSX"


def _counted(names: list[str]) -> str:
    shown = listing(names, 20)
    return shown if len(names) <= 20 else f"{shown} ({len(names):,} in all)"


def _printable(name: str) -> str:
    """A file's name need not be valid text."""
    return os.fsencode(name).decode(errors="replace")
