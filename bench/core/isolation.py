"""Private copies of models."""

import copy
from typing import Any

from torch import Tensor, nn

from .models import Model, set_mode


def isolate(model: Model) -> Model:
    """A frozen copy in eval mode, so that nothing a method does reaches the original."""
    if not isinstance(model, nn.Module):
        return model
    # Activations that a module keeps from a training step cannot be deep-copied while attached.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    private = copy.deepcopy(model, memo)
    set_mode(private, False)
    for parameter in private.parameters():
        parameter.requires_grad_(False)
    for module in private.modules():
        if isinstance(module, nn.TransformerEncoder):
            # Its shortcut, taken only without gradients, zeroes padded positions: methods with and
            # without gradients would explain two different functions.
            module.use_nested_tensor = False
    return private
