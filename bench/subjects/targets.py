"""Which of a model's outputs is explained for each row."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from bench.errors import UsageError, unknown

from .names import spelt_as
from .options import Options
from .rows import listing


@dataclass(frozen=True)
class Outputs:
    """What a model returns for one row.

    shape: before it is flattened.
    about: what the numbers are, in a few words: "the probability", "the logits".
    classes: their labels.
    default: what is explained where no target is given. With "none", one must be.
    are_classes: they are known to be classes, although they have no labels.
    """

    shape: tuple[int, ...]
    about: str = "the output"
    classes: Sequence[Any] | None = None
    default: Literal["largest", "second", "none"] = "largest"
    are_classes: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(size for size in self.shape if size > 1)

    @cached_property
    def names(self) -> list[str] | None:
        labelled = self.classes is not None and len(self.classes) == self.count
        return [str(label) for label in self.classes or ()] if labelled else None

    def columns(self, target: Any, rows: int) -> Tensor | None:
        """(rows,): each row's flat position in the outputs, or None for each row's largest."""
        if target is None:
            return self._default(rows)
        if len(self.axes) > 1:
            return self._places(target, rows)
        given = np.asarray(target.cpu() if isinstance(target, Tensor) else target).reshape(-1)
        if len(given) not in (1, rows):
            raise UsageError(
                f"there are {len(given)} targets for {rows} rows; give one, or one each"
            )
        try:
            distinct, which = np.unique(given, return_inverse=True)
        except TypeError:
            raise UsageError(
                "the targets must be all numbers or all labels, with none missing"
            ) from None
        return torch.tensor([self.column(value) for value in distinct.tolist()])[which].expand(rows)

    def labels(self, columns: Tensor | None, rows: int) -> np.ndarray | None:
        """(rows,): the classes at these positions, or else the positions; None for one quantity."""
        classes = self.classes or ()
        if columns is None and len(classes) != 2:
            return None
        # The one output of a model of two classes is its score for the second.
        places = np.ones(rows, int) if columns is None else columns.numpy(force=True)
        return self._labels[places] if columns is None or self.names else places

    @cached_property
    def _labels(self) -> np.ndarray:
        classes = list(self.classes or ())
        return np.array(classes, dtype=object if isinstance(classes[0], str) else None)

    def is_per_row(self, target: Any) -> bool:
        """Whether `target` holds one for each row, rather than one for all."""
        axes_of_one = 1 if len(self.axes) > 1 else 0  # a position such as (2, 5, 5), or a class
        return np.ndim(target) > axes_of_one

    def describe(self, target: Any) -> str:
        """What is explained, in words."""
        if self.count == 1:
            return self.about
        if target is None and self.default == "second":
            target = (self.names or range(2))[1]
        if target is None:
            which = "largest output" if self.caveat(target) else "predicted class"
            return f"{self.about} for each row's {which}"
        if self.is_per_row(target):
            return f"{self.about} for each row's given target"
        return f"{self.about} for {'class' if self.names else 'target'} {target}"

    def seen(self, outputs: Tensor) -> Self:
        """With what some rows' outputs show: shares that add up to 1 are of classes."""
        shares = (outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all()
        return replace(self, are_classes=True) if shares else self

    def caveat(self, target: Any) -> str | None:
        """Where each row is explained for its largest output, and that may be no class."""
        known = self.are_classes or self.classes is not None
        if target is not None or known or self.count == 1 or self.default != "largest":
            return None
        return (
            f"explains the largest of each row's {self.count:,} outputs, which suits classes; for "
            "other outputs, such as a forecast's horizons, choose one with target"
        )

    def column(self, target: Any) -> int:
        """The output that a target names: a class label where there are any, or else a position."""
        classes = list(self.classes or ())
        if len(classes) == 2 and self.count == 1:
            raise UsageError(
                f"the model has one output, its score for class {classes[1]!r}; "
                "leave the target out"
            )
        names = self.names or []
        classes = classes if names else []
        if target in classes:
            return classes.index(target)
        if (spelt := spelt_as([str(target)], names)[0]) in names:
            return names.index(spelt)
        position = target
        if isinstance(target, str):
            with suppress(ValueError):
                position = int(target)
        if position in classes:
            return classes.index(position)
        # Where the labels are numbers, a position could be mistaken for one.
        by_position = not classes or isinstance(classes[0], str)
        if by_position and position in range(self.count):
            return int(position)
        if len(classes) > 20 and get_close_matches(spelt.lower(), names):
            raise unknown("class", spelt, names)
        if classes:
            raise UsageError(
                f"target {target!r} is not one of the model's classes: {listing(classes)}"
            )
        if self.count == 1:
            raise UsageError(f"target {target!r} does not apply: the model has only one output")
        raise UsageError(
            f"target {target!r} is not one of the model's outputs, 0 to {self.count - 1}"
        )

    def _default(self, rows: int) -> Tensor | None:
        if len(self.axes) > 1:
            raise self._needs_place()
        if self.count > 1 and self.default == "none":
            raise UsageError(
                f"the model predicts {self.count} quantities; "
                f"say which to explain with target, from 0 to {self.count - 1}"
            )
        if self.count > 1 and self.default == "largest":
            return None
        return torch.full((rows,), 1 if self.count > 1 else 0)

    def _places(self, target: Any, rows: int) -> Tensor:
        """For an output with several axes, a target is a position along each."""
        if isinstance(target, str):
            target = [int(part) for part in re.findall(r"-?\d+", target)]
        given = np.atleast_2d(target.cpu() if isinstance(target, Tensor) else target)
        shape = self.shape if given.shape[-1] == len(self.shape) else self.axes
        try:
            flat = np.ravel_multi_index(tuple(given.T), shape)
        except (TypeError, ValueError):
            raise self._needs_place() from None
        if flat.shape not in ((1,), (rows,)):
            raise UsageError(f"there are {len(flat)} targets for {rows} rows")
        return torch.from_numpy(flat).expand(rows)

    def _needs_place(self) -> UsageError:
        first = ",".join("0" * len(self.shape))
        return UsageError(
            f"the model returns shape {self.shape} for a row, so target must give a position along "
            f"each axis, such as {first}; to explain a sum, wrap the model in a function"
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


def outputs_of(network: Any, shape: tuple[int, ...], about: str, options: Options) -> Outputs:
    """Of a network or a function on tensors. Only classes have a margin or a probability."""
    outputs = with_classes(Outputs(shape, about, are_classes=options.output is not None), network)
    problem = getattr(getattr(network, "config", None), "problem_type", None)
    return replace(outputs, default="none") if problem == "regression" else outputs
