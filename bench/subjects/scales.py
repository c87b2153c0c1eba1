"""A network on the scale and in the precision that the user asks for."""

from typing import Literal

import torch
from torch import Tensor

from bench.core.models import Model, call

from .foreign import Around

Output = Literal["probability", "margin"]


class Rescaled(Around):
    """Logits as probabilities, or either of them as a margin.

    A margin is the log-odds for one or two classes, and for more a logit less the mean of them.
    """

    def __init__(self, model: Model, wanted: Output, given: Literal["logits", "shares"]) -> None:
        super().__init__(model)
        self.wanted = wanted
        self.given = given

    def forward(self, rows: Tensor, **arguments: Tensor) -> Tensor:
        values: Tensor = call(self.model, rows, **arguments).reshape(len(rows), -1)
        classes = values.shape[1]
        if self.wanted == "probability":
            return values.sigmoid() if classes == 1 else values.softmax(1)
        if self.given == "shares":
            values = torch.cat([1 - values, values], 1) if classes == 1 else values
            values = values.clamp(min=torch.finfo(values.dtype).tiny).log()
        if values.shape[1] == 2:
            return (values - values.flip(1))[:, -classes:]
        return values if classes == 1 else values - values.mean(1, keepdim=True)


def rescaled(model: Model, wanted: Output | None, outputs: Tensor) -> tuple[Model, str]:
    """The model on the wanted scale, and what that is in words. `outputs` are some of its own."""
    if wanted is None:
        return model, "the output"
    within = bool(((outputs >= 0) & (outputs <= 1)).all())
    summed = outputs.shape[1] == 1 or bool(((outputs.sum(1) - 1).abs() < 0.02).all())
    if not (within and summed):
        return Rescaled(model, wanted, "logits"), f"the {wanted}, taking the output for logits"
    about = f"the {wanted}, taking the output for probabilities"
    return (model if wanted == "probability" else Rescaled(model, wanted, "shares")), about


class InBfloat16(Around):
    """Runs a model's products in bfloat16. Its inputs and outputs keep their own type."""

    def forward(self, rows: Tensor, **arguments: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, torch.bfloat16):
            values: Tensor = call(self.model, rows, **arguments)
        return values.to(rows.dtype)


def in_precision(model: Model, precision: str | None) -> Model:
    return InBfloat16(model) if precision == "bfloat16" else model
