"""A torch module, an exported program or a function, on one array of numbers."""

import math
from contextlib import suppress
from typing import Any

from torch import Tensor

from bench.core.models import call
from bench.errors import UsageError
from bench.subjects import features
from bench.subjects.models import exported, networks, scales
from bench.subjects.models.estimators import default_method, is_estimator
from bench.subjects.models.wrappers import Function, as_outputs
from bench.subjects.names import columns_in
from bench.subjects.numbers import Numbers
from bench.subjects.options import Options
from bench.subjects.rows import BY_POSITION, Names, as_tensor, listing, names_of
from bench.subjects.subject import Recipe
from bench.subjects.targets import outputs_of


class Array(Numbers):
    @classmethod
    def recognises(cls, model: Any, data: Any, options: Options) -> bool:
        """Also what is no model at all, to say so."""
        is_network = networks.is_module(model) or exported.is_exported(model)
        return is_network or isinstance(model, type) or not (callable(model) or is_estimator(model))

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        rows, options = recipe.sample.rows, recipe.options
        options.refuse("tables and arrays", "tokenizer")
        if options.shape is None and features.image_axes(tuple(rows.shape[1:])) is None:
            options.refuse("tables and arrays", "processor")
        self.adapt(rows, recipe.sample.positions)
        by_patch = recipe.use == "command" and features.is_large_image(self.shape)
        self.choose_features("patch" if by_patch else None)
        if options.processor is not None:
            self.notes.append("the rows are taken for the model's inputs, and are not processed")

    def adapt(self, rows: Any, positions: Tensor | None) -> None:
        """Find how to call the model on rows like these."""
        model, options = self.recipe.loaded.model, self.options
        if is_estimator(model) and not callable(model):  # on rows that are not flat
            model = getattr(model, default_method(model))
        self.names = names_of(rows)
        given = as_tensor(rows, "the inputs")
        self.shape = features.row_shape(options.shape, tuple(given.shape[1:]))
        given = given.reshape(-1, *self.shape)
        self.adapted = found = networks.adapted(
            model, given, self.names, tensors=isinstance(rows, Tensor), device=options.device
        )
        self.check(given, positions, "the inputs")
        quick, original = found.model, self.recipe.loaded.model
        if self.kind == "image":
            quick = networks.with_channels_last(quick, found.like[:1])
        scale = scales.scale_of(
            original,
            options.scale,
            lambda: scales.telling_outputs(quick, given[:64].to(found.like)),
        )
        (scaled, about), (self.untouched, _) = scale(quick), scale(found.own)
        if isinstance(quick, Function) and options.output is None:
            about = f"the output (of a function of {quick.form}s)"
        if isinstance(quick, Function) and quick.form == "array":
            options.refuse_gpu("a function that takes arrays, or tensors only on the CPU")
        self.model = scales.in_precision(scaled, options.precision)
        self.outputs = outputs_of(original, found.shape, about, options)
        self.codes = ("the integer inputs",) if found.whole else ()
        self.by_position = self.names is not None and len(self.shape) == 1
        self.notes += [BY_POSITION] if self.by_position else []

    def own_answer(self, rows: Any) -> Tensor:
        inputs = self.encode(rows)
        return as_outputs(call(self.untouched, inputs.clone()), inputs)

    @property
    def threaded(self) -> bool:
        return not isinstance(self.adapted.model, Function)

    def encode(self, rows: Any, what: str = "the data", positions: Any = None) -> Tensor:
        like, shape = self.adapted.like, self.shape
        values, own = as_tensor(rows, what), names_of(rows)
        if self.names and own and own != self.names:
            values = values[:, _order(self.names, own, what)]
        fits = values.shape[1:] == shape or values.shape[1:] == (math.prod(shape),)
        if not fits and not (values.ndim == 1 and math.prod(shape) == 1):
            raise UsageError(f"{what} has rows of shape {tuple(values.shape[1:])}, not {shape}")
        if networks.rounded(values, like.dtype):
            raise UsageError(
                f"{what} holds whole numbers that the model's {like.dtype} would round"
            )
        if self.adapted.whole and not values.equal(values.round()):
            raise UsageError(f"the model takes only whole numbers, and {what} holds fractions")
        return values.reshape(-1, *shape).to(like)

    def check(self, inputs: Tensor, positions: Any, what: str) -> None:
        """Refuse the first row with a missing cell, unless the model has an answer for it."""
        if inputs.sum().isfinite():  # the quick test
            return
        gaps = inputs.flatten(1).isfinite().logical_not().nonzero()
        if not len(gaps):
            return
        row, column = gaps[0].tolist()
        one = inputs[row : row + 1].to(self.adapted.like, copy=True)
        with suppress(Exception):
            if call(self.adapted.model, one).isfinite().any():
                return
        raise UsageError(
            f"there is a missing or infinite value in {what} in row "
            f"{row if positions is None else int(positions[row])}, column "
            f"{repr(self.names[column]) if self.names else column} (counting from 0), and the "
            "model has no finite answer for it; fill it or remove the row"
        )


def _order(names: Names, own: Names, what: str) -> list[int]:
    """Where the columns that the model was set up on are in other rows, which may hold no more."""
    owner = "the background" if what == "the data" else "the data"
    places = columns_in(names, own, what, owner)
    if extra := [name for at, name in enumerate(own) if at not in places]:
        raise UsageError(f"{what} has the column {listing(extra)}, which {owner} does not")
    return places
