"""A network on the scale and in the precision that the user asks for."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from bench.core.models import Model, call
from bench.errors import UsageError

from .wrappers import Around, as_outputs

Output = Literal["probability", "margin"]
# Logits leave the range from 0 to 1 on rows that are stretched so far, and probabilities cannot.
_STRETCHES = (-1000, -10, -1, 0, 10, 1000)
EVIDENCE_ROWS = 16


class Rescaled(Around):
    """Logits as probabilities, or either of them as a margin.

    A margin is the log-odds for one or two classes, and for more a logit less the mean of them.
    given: "shares" are probabilities that add up to 1, and "chances" are each of its own event.
        "log-odds" are the logits of such events, as for several labels to a row.
    """

    def __init__(
        self,
        model: Model,
        wanted: Output,
        given: Literal["logits", "log-odds", "shares", "chances"],
    ) -> None:
        super().__init__(model)
        self.wanted = wanted
        self.given = given

    def forward(self, rows: Tensor, **arguments: Tensor) -> Tensor:
        values: Tensor = call(self.model, rows, **arguments).reshape(len(rows), -1)
        classes = values.shape[1]
        separate = classes == 1 or self.given == "log-odds"
        if self.wanted == "probability":
            return values.sigmoid() if separate else values.softmax(1)
        if self.given == "chances":
            return _log(values) - _log(1 - values)
        logits = _log(values) if self.given == "shares" else values
        if separate:
            return logits
        return logits - (logits.flip(1) if classes == 2 else logits.mean(1, keepdim=True))


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()


def add_up(probabilities: Tensor) -> bool:
    """Whether each row (rows, outputs) sums to 1, as the shares of exclusive classes do."""
    return bool(((probabilities.sum(1) - 1).abs() < 0.02).all())


def telling_outputs(model: Model, rows: Tensor) -> Tensor:
    """(some, outputs) for `rescaled`: on a few of the rows, and on large multiples of them."""
    rows = rows[torch.arange(EVIDENCE_ROWS, device=rows.device) % len(rows)]
    found = [as_outputs(call(model, rows.clone()), rows)]
    # A whole number may be an index, and one out of range spoils a GPU for the whole process.
    fixed = (rows == rows.round()) & (rows.device.type != "cpu")
    for stretch in _STRETCHES:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            found.append(as_outputs(call(model, rows.where(fixed, rows * stretch)), rows))
    outputs = torch.cat(found)
    return outputs[outputs.isfinite().all(1)]


def rescaled(model: Model, wanted: Output | None, outputs: Tensor) -> tuple[Model, str]:
    """The model on the wanted scale, and what that is in words. `outputs` are some of its own."""
    if wanted is None:
        return model, "the output"
    within = bool(((outputs >= 0) & (outputs <= 1)).all())
    several = outputs.shape[1] > 1
    shares = within and several and add_up(outputs)
    # The logits of a few rows can lie between 0 and 1 by chance.
    chances = within and (not several or len(outputs) >= EVIDENCE_ROWS)
    if not shares and not chances:
        return Rescaled(model, wanted, "logits"), f"the {wanted} (taking the output for logits)"
    about = f"the {wanted} (taking the output for probabilities)"
    if wanted == "probability":
        return model, about
    return Rescaled(model, wanted, "shares" if shares else "chances"), about


def scale_of(
    original: Any, wanted: Output | None, evidence: Callable[[], Tensor]
) -> Callable[[Model], tuple[Model, str]]:
    """`rescaled` for any form of the `original`, whose configuration may say what it returns."""
    problem = getattr(getattr(original, "config", None), "problem_type", None)
    if wanted is not None and problem == "regression":
        raise UsageError("the option output does not apply to a regression model")
    if wanted is not None and problem == "multi_label_classification":
        return lambda model: (Rescaled(model, wanted, "log-odds"), f"each label's {wanted}")
    return partial(rescaled, wanted=wanted, outputs=evidence() if wanted else torch.empty(0))


class InBfloat16(Around):
    """Runs a model's products in bfloat16. Its inputs and outputs keep their own type."""

    def forward(self, rows: Tensor, **arguments: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, torch.bfloat16):
            values: Tensor = call(self.model, rows, **arguments)
        return values.to(rows.dtype)


def in_precision(model: Model, precision: str | None) -> Model:
    return InBfloat16(model) if precision == "bfloat16" else model
