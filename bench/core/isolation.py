"""Private copies of models.

The user's weights are copied once. A copy of that copy shares its memory until either is written
to, so that every call of a method can have a model of its own at almost no cost.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .models import Model, call, on_this_thread, set_mode
from .problem import Problem
from .torch_names import copy_on_write

T = TypeVar("T")

# Only this memory is shared: the user's own may have NumPy views, which a write would leave behind.
_claimed: WeakSet[torch.UntypedStorage] = WeakSet()


def isolate(model: Model) -> Model:
    """A frozen copy in eval mode, so that nothing a method does reaches the original."""
    if not isinstance(model, nn.Module):
        return model
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in vars(module).values():
            # Activations kept from a training step cannot be deep-copied while attached.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
            # A module has a dozen empty tables of hooks, which are slow to deep-copy.
            elif type(value) is OrderedDict and not value:
                memo[id(value)] = OrderedDict()
    weights = _plain_weights(model)  # held, so that the ids below stay theirs
    for weight in weights:
        if weight.untyped_storage() in _claimed:
            lazy = copy_on_write(weight.detach())
            memo[id(weight)] = nn.Parameter(lazy, False) if type(weight) is nn.Parameter else lazy
            vars(memo[id(weight)]).update(vars(weight))
    private = claim(copy.deepcopy(model, memo))
    set_mode(private, False)
    for parameter in private.parameters():
        parameter.requires_grad_(False)
    for module in private.modules():
        if isinstance(module, nn.TransformerEncoder):
            # Its shortcut, taken only without gradients, zeroes padded positions: methods with and
            # without gradients would explain two different functions.
            module.use_nested_tensor = False
        elif isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # or cuDNN would gather a copy's weights for every pass
    return private


def claim(model: T) -> T:
    """Say that nobody else holds this model's weights, so that copies may share their memory."""
    if isinstance(model, nn.Module):
        _claimed.update(weight.untyped_storage() for weight in _plain_weights(model))
    return model


def _plain_weights(model: nn.Module) -> list[Tensor]:
    return [
        weight
        for weight in (*model.parameters(), *model.buffers())
        if type(weight) in (Tensor, nn.Parameter)
        and weight.layout is torch.strided
        and not weight.is_quantized
    ]


def outside_weights(problem: Problem) -> list[Tensor]:
    """The trainable tensors that no copy has, such as those of a network inside a function."""
    found: dict[int, Tensor] = {}

    def note(module: nn.Module, _: Any) -> None:
        # All of them, since other rows may take another branch.
        found.update({id(weight): weight for weight in module.parameters() if weight.requires_grad})

    few = problem.take(slice(2))
    steps: list[Any] = []
    # A model that fails will fail again where that is reported.
    with (
        torch.enable_grad(),
        register_module_forward_pre_hook(on_this_thread(note)),
        suppress(Exception),
    ):
        steps.append(call(few.model, few.inputs.detach().clone()).grad_fn)
    seen = set(steps)
    while steps:
        step = steps.pop()
        if hasattr(step, "variable"):  # where a backward pass would leave a gradient
            found[id(step.variable)] = step.variable
        earlier = {before for before, _ in getattr(step, "next_functions", ())} - seen
        seen |= earlier
        steps += earlier
    return list(found.values())


@contextmanager
def frozen(weights: Iterable[Tensor]) -> Iterator[None]:
    """In here, no backward pass writes the `.grad` of these weights."""
    trainable = [weight for weight in weights if weight.requires_grad]
    for weight in trainable:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)
