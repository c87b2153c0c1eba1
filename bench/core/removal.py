"""What a removed feature becomes: rows of the data, a number, a token, or a blurred image."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .problem import Problem

BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The integers that are as wide as a float, by its bytes."""

UNREAD = "the method's own"
"""What a method that reads no reference explains against."""


@dataclass(frozen=True)
class Removal(ABC):
    """about: `Problem.reference`, in words that follow "the reference is"."""

    about: str

    @property
    def is_sampled(self) -> bool:
        """Whether it stands for a larger population, which a method may use in its place."""
        return False

    def used(self, on_population: bool) -> "Removal | Population":
        """What a method explained against, by its `Attribution.on_population`."""
        return self

    @abstractmethod
    def applied(self, problem: Problem) -> Problem:
        """The same model, rows and features, with this removal as their reference."""


@dataclass(frozen=True)
class Population:
    """A table's whole background, or a random sample of its `total` rows.

    positions: (rows,), where each lies in the user's data.
    """

    about: str
    rows: Tensor
    positions: Tensor
    total: int


@dataclass(frozen=True)
class FromRows(Removal):
    """A feature takes its value from given rows. The first fields are those of `Problem`.

    positions: where the background's rows lie in the user's data, if they are some of its rows.
    """

    baseline: Tensor | None = None
    background: Tensor | None = None
    averaged: bool = False
    population: Population | None = None
    positions: Tensor | None = None

    @property
    def is_sampled(self) -> bool:
        if self.population is None or self.background is None:
            return False
        return len(self.population.rows) > len(self.background)

    def used(self, on_population: bool) -> "Removal | Population":
        return self.population if on_population and self.population is not None else self

    def applied(self, problem: Problem) -> Problem:
        given: dict = {"baseline": self.baseline, "background": self.background}
        if (whole := self.population) is not None:
            total = whole.total if whole.total > len(whole.rows) else None
            given |= {"population": whole.rows, "population_total": total}
        return replace(problem, averaged=self.averaged, **given)


@dataclass(frozen=True)
class Filling(Removal):
    """One code stands for every number of a feature, as a mask token does. The rest stay."""

    code: int

    def applied(self, problem: Problem) -> Problem:
        inputs = problem.inputs
        filled = torch.full_like(inputs, self.code)
        if problem.groups is not None:
            filled = filled.where(problem.groups >= 0, inputs)
        return FromRows(self.about, filled).applied(problem)


@dataclass(frozen=True)
class Blur(Removal):
    """Each image is its own reference, blurred.

    axes: of a row's height and width. deviation: the Gaussian's, in pixels.
    background: for the methods that draw on one.
    """

    axes: tuple[int, int]
    deviation: float
    background: Tensor | None = None

    def applied(self, problem: Problem) -> Problem:
        return FromRows(self.about, self.blurred(problem.inputs), self.background).applied(problem)

    def blurred(self, images: Tensor) -> Tensor:
        """Each pixel as a weighted mean of those in its image, so that edges do not darken."""
        for axis in self.axes:
            places = torch.arange(images.shape[axis + 1], device=images.device)
            weights = (-((places[:, None] - places) / self.deviation).square() / 2).softmax(0)
            images = (images.movedim(axis + 1, -1) @ weights.to(images)).movedim(-1, axis + 1)
        return images.contiguous()


def selected(present: Tensor, kept: Tensor, removed: Tensor) -> Tensor:
    """`kept` where `present` is 1, and `removed` where it is 0. `present` is of a type in BITS.

    Selecting on the bit patterns is as exact as torch.where, NaN included, and ten times as fast.
    """
    other = removed.view(present.dtype)
    return (present * (kept.view(present.dtype) ^ other)).bitwise_xor_(other).view(kept.dtype)
