"""A model's trees, read once and kept for as long as its adapter lives."""

import weakref
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core.problem import Problem
from bench.errors import Skip, UsageError, describe
from bench.shapley import steps
from bench.shapley.setups import same_rows

from . import readers
from .forest import Forest
from .layout import Layout
from .links import IDENTITY, SOFTMAX, Link, centred
from .population import Population
from .tables import COUNTED_ROWS
from .values import Reference

# Libraries add their trees up in float32. This is relative to the largest sum that there can be.
TOLERANCE = 1e-5
TRIAL_ROWS = 64
CHECKED_ROWS = 2048  # of a population, which is in random order

_readings: dict[int, "Reading"] = {}  # by the adapter's id


def reading_of(problem: Problem) -> "Reading":
    adapter = problem.adapter
    if id(adapter) not in _readings:
        try:
            _readings[id(adapter)] = Reading(adapter, problem.inputs[:TRIAL_ROWS])
        except UsageError:
            raise
        except (AttributeError, LookupError, ValueError) as error:
            # A library may change how it stores its trees. The other methods still apply.
            reason = describe(error)
            raise Skip(f"cannot read this model's trees ({reason}); use shapley-gp") from error
        weakref.finalize(adapter, _readings.pop, id(adapter), None)
    return _readings[id(adapter)]


def _with_centred_leaves(forest: Forest) -> Forest:
    """For trees whose leaves hold every class."""
    trees = [replace(tree, value=centred(tree.value)) for tree in forest.trees]
    return replace(forest, trees=trees, intercept=centred(forest.intercept))


class Reading:
    """The trees of `adapter.original`, checked against its outputs on some rows.

    It keeps the last layout, shared reference and population that it was asked for.
    """

    def __init__(self, adapter: Any, rows: Tensor) -> None:
        self.adapter = weakref.ref(adapter)
        self.steps, estimator = steps.unwrap(adapter.original)
        reader = readers.reader_for(estimator)
        assert reader is not None
        self.forest = reader(estimator)
        if adapter.output == "label":
            raise Skip("explains scores, and not labels; give the model in place of its predict")
        source = adapter.predictor.source
        if source in ("probabilities", "log-probabilities") and self.forest.link is IDENTITY:
            raise Skip(
                "these trees add up to a probability, and not to its log-odds; "
                "set output=probability, or use shapley-gp"
            )
        # Among classes that exclude each other, a margin is a logit less the others.
        self.centred = source is not None and self.forest.link is SOFTMAX
        if self.centred and self.forest.trees[0].value.shape[1] > 1:
            self.forest, self.centred = _with_centred_leaves(self.forest), False
        self.name = type(estimator).__name__
        names = getattr(adapter.given(rows), "columns", ())
        # The user's column behind each column of the last step, and behind each of the trees'.
        self.step_origins = np.array(steps.origins(self.steps, list(adapter.order), names))
        self.origins = self.step_origins
        if self.forest.origins is not None:
            self.origins = self.origins[self.forest.origins]
        self._layout: tuple[np.ndarray, Layout] | None = None
        self._reference: tuple[Layout, np.ndarray, Reference] | None = None
        self._population: Population | None = None

        layout = self.layout(np.arange(rows.shape[1]))
        margins, outputs = layout.margins(self.numbers(layout, rows)), self._real_outputs(rows)
        self.reach = layout.reach
        # Two classes have one margin between them, which is the second's.
        self.mirrored = (margins.shape[1], outputs.shape[1]) == (1, 2)
        # Some models answer with the margin itself, whatever their objective's link is.
        self.link: Link = IDENTITY
        if adapter.output == "probability" or self.mismatch(self.outputs(margins), outputs):
            self.link = self.forest.link
        self.check(self.outputs(margins), outputs)

    @property
    def rescaled(self) -> bool:
        return self.link is not IDENTITY

    @property
    def weights(self) -> np.ndarray:
        """(outputs, margins): without a link, each output is a weighted sum of the margins."""
        return self.outputs(np.eye(len(self.forest.intercept))).T

    def layout(self, features: np.ndarray) -> Layout:
        """`features` holds each of the user's columns' feature."""
        if self._layout is None or not np.array_equal(self._layout[0], features):
            self._layout = features.copy(), Layout(self.forest, features[self.origins])
        return self._layout[1]

    def numbers(self, layout: Layout, rows: Tensor) -> np.ndarray:
        adapter: Any = self.adapter()
        table = steps.transform(self.steps, adapter.given(rows))
        if table.shape[1] != len(self.step_origins):
            raise Skip("cannot tell which columns the pipeline's steps make; use shapley-gp")
        return layout.numbers(table)

    def reference(self, layout: Layout, rows: Tensor) -> Reference:
        """From (1 or rows, n, columns)."""
        flat = rows.flatten(0, 1)
        cells = flat.cpu().numpy()
        if self._reference is not None:
            kept_layout, kept_cells, kept = self._reference
            alike = kept_layout is layout and kept.each == rows.shape[1]
            if alike and np.array_equal(kept_cells, cells, equal_nan=True):
                return kept
        numbers = self.numbers(layout, flat)
        reference = Reference(numbers, layout.margins(numbers), rows.shape[1])
        self.check(self.outputs(reference.margins), self._real_outputs(flat))
        if reference.shared:
            self._reference = layout, cells.copy(), reference
        return reference

    def population(self, layout: Layout, rows: Tensor) -> Population:
        """From (n, columns). The link must be the identity."""
        kept = self._population
        if kept is not None and kept.layout is layout and same_rows(kept.rows, rows):
            return kept
        first = rows[:CHECKED_ROWS]
        ours = self.outputs(layout.margins(self.numbers(layout, first)))
        self.check(ours, self._real_outputs(first))
        population = Population(layout, rows, partial(self.numbers, layout), self.weights)
        if population.sample is not None:
            sums = (self._real_outputs(some).sum(0) for some in rows.split(COUNTED_ROWS))
            population.means = np.sum(list(sums), axis=0) / len(rows)
        self._population = population
        return population

    def outputs(self, margins: np.ndarray) -> np.ndarray:
        """(rows, outputs), as the adapter has them."""
        if self.centred:
            return centred(margins)
        return self.link(np.hstack([-margins, margins]) if self.mirrored else margins)

    def check(self, ours: np.ndarray, real: np.ndarray) -> None:
        """Raise Skip unless what the trees add up to is the model's own output."""
        if mismatch := self.mismatch(ours, real):
            raise Skip(
                f"the trees of this {self.name} do not add up to its output: "
                f"they give {mismatch}; use shapley-gp"
            )

    def mismatch(self, ours: np.ndarray, real: np.ndarray) -> str | None:
        """The largest difference in words, if rounding does not explain it."""
        if ours.shape != real.shape:
            return f"{ours.shape[1]} outputs in place of {real.shape[1]}"
        # No link is much steeper than 1 or, as the exponential is, than its own value.
        steepest = np.maximum(1, np.abs(real)) if self.rescaled else 1
        gaps = np.abs(ours - real)
        if np.all(gaps <= TOLERANCE * np.maximum(self.reach * steepest, np.abs(real))):
            return None
        worst = gaps.argmax()
        return f"{ours.flat[worst]:.6g} in place of {real.flat[worst]:.6g}"

    def _real_outputs(self, rows: Tensor) -> np.ndarray:
        adapter: Any = self.adapter()
        with torch.no_grad():
            return adapter(rows).reshape(len(rows), -1).cpu().double().numpy()
