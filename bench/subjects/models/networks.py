"""Finding how to call a torch module or a function on the user's numbers."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bench.core import devices, models, widening
from bench.core.isolation import claim, isolate
from bench.core.models import Model
from bench.core.torch_names import uncompiled
from bench.errors import UsageError, describe
from bench.subjects.options import check_device
from bench.subjects.rows import Names, Unfit, listing, probe_size

from . import exported, wrappers
from .wrappers import Function, RowByRow, Tidied

Way = tuple[Model, Tensor]
"""A way to call the user's model, and a few rows in the type and on the device that it is for."""


@dataclass(frozen=True)
class Adapted:
    """A model of tensors.

    like: a few rows as it takes them.
    shape: of its answer for one row, which it returns flat.
    whole: it takes only integers, such as ids.
    own: the model without any shortcut of ours.
    """

    model: Model
    like: Tensor
    shape: tuple[int, ...]
    whole: bool
    own: Model


def adapted(
    model: Any, rows: Tensor, names: Names | None, *, tensors: bool, device: str | None = None
) -> Adapted:
    """A module is copied, to `device` if one is given.

    `tensors` says whether the user gave the rows as a tensor.
    """
    if models.held_per_row(model):
        raise UsageError("give a model's further inputs with the rows, in a tuple or a dict")
    probe = rows[torch.arange(probe_size(rows.shape[1]), device=rows.device) % len(rows)]
    probe = probe.to(device)
    takes: Sequence[Any] | None = None
    own: Model | None = None
    if exported.is_exported(model):
        module, own, example, takes = exported.as_module(model, rows)
        if device is not None:
            module, own = devices.move(module, device), devices.move(own, device)
            example = example.to(device)
        sizes = zip(takes, probe.shape[1:], strict=False)
        if len(takes) != probe.ndim - 1 or any(a not in (None, b) for a, b in sizes):
            raise _unfit(probe, names, takes, None)
        ways: list[Way] = [(module, probe.to(example))]
        if not example.is_floating_point():
            ways = [(Tidied(module, dtype=example.dtype), probe.to(example.device, torch.float64))]
            own = Tidied(own, dtype=example.dtype)
    elif is_module(model):
        module = private(model, device)
        ways, takes = _module_ways(module, rows, probe), _first_width(module)
    elif callable(model) and not isinstance(model, type):
        if device is None and _needs_gpu(model, rows, probe):
            probe = probe.cuda()
        ways = _function_ways(model, rows, probe, tensors)
    else:
        raise UsageError(
            "the model must be a torch module, an exported program, a fitted estimator or a "
            f"function, not {'a class' if isinstance(model, type) else type(model).__name__}"
        )
    errors = []
    for way, given in ways:
        try:
            found = _probed(way, given)
            return found if own is None else replace(found, own=own)
        except Exception as error:
            errors.append(error)
    if ours := [error for error in errors if isinstance(error, UsageError)]:
        raise ours[0]
    if mismatch := next(filter(devices.is_mismatch, errors), None):
        raise UsageError(f"{devices.MISPLACED} ({describe(mismatch)})") from mismatch
    telling = min(errors, key=_about_form)
    raise _unfit(probe, names, takes, telling) from telling


def is_module(model: Any) -> bool:
    """Whether it is a torch module, or a method of one."""
    return isinstance(getattr(model, "__self__", model), nn.Module)


def rounded(rows: Tensor, dtype: torch.dtype) -> bool:
    """Whether this type would change any whole number in `rows`, such as an id or a time."""
    if dtype.itemsize >= 8 or dtype == rows.dtype:
        return False
    low, high = rows.nan_to_num(0).aminmax()
    if max(-float(low), float(high)) <= 2 / torch.finfo(dtype).eps:
        return False
    return bool(((rows.to(dtype).to(rows.dtype) != rows) & (rows == rows.round())).any())


def call_on_copy(model: Model, rows: Tensor) -> Any:
    """The model's whole answer on a copy of `rows`, with any module that it uses in eval mode."""
    return models.call(model, rows.clone())


def _about_form(error: Exception) -> bool:
    """Whether it probably says only that the rows were of the wrong type or precision."""
    return isinstance(error, TypeError | AttributeError) or "double" in str(error).lower()


def private(model: Any, device: str | None = None) -> nn.Module:
    """A frozen copy of a module, or of one of its methods, in eval mode and on any `device`."""
    if not isinstance(model, nn.Module):
        model = Tidied(model.__self__, model.__name__)
    model = uncompiled(model)  # torch.compile would compile for each batch size
    if any(nn.parameter.is_lazy(weights) for weights in model.parameters()):
        raise UsageError("the model has lazy layers without weights; train it or load them first")
    try:
        copy = isolate(model)
    except Exception as error:
        raise UsageError(
            f"the model cannot be copied ({describe(error)}); pass a function that calls it"
        ) from error
    assert isinstance(copy, nn.Module)
    if device is not None or is_on_mps(copy):
        copy = devices.move(copy, device or "cpu")
    elif (first := next(copy.parameters(), None)) is not None:
        check_device(first.device.type)
    if widening.is_emulated(copy):
        owner, method = (copy.model, copy.method) if isinstance(copy, Tidied) else (copy, None)
        widening.widen(owner, method)
    return copy


def is_on_mps(model: Any) -> bool:
    """Apple's GPU, which lacks the float64 that scores need."""
    owner = getattr(model, "__self__", model)
    first = next(owner.parameters(), None) if isinstance(owner, nn.Module) else None
    return first is not None and first.device.type == "mps"


def with_channels_last(model: Model, rows: Tensor) -> Model:
    """A copy with its weights laid out as convolutions are quickest, if the module allows it."""
    if not isinstance(model, nn.Module):
        return model
    if sum(isinstance(part, nn.Conv2d) for part in model.modules()) < 2:
        return model  # a vision transformer has one, and would gain nothing
    copy = private(model)
    layout: Any = {"memory_format": torch.channels_last}
    for part in copy.modules():
        if isinstance(part, nn.Conv2d):
            part.to(**layout)
    try:
        call_on_copy(copy, rows)
    except RuntimeError:  # such as from `view` on a feature map
        return model
    return claim(copy)


def _first_width(module: nn.Module) -> tuple[int] | None:
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    return (module.in_features,) if isinstance(module, nn.Linear) else None


def _precisions(rows: Tensor, probe: Tensor) -> list[Tensor]:
    forms = [probe, probe.double() if probe.dtype == torch.float32 else probe.float()]
    return [form for form in forms if not rounded(rows, form.dtype)]


def _is_whole(rows: Tensor) -> bool:
    return bool((rows == rows.round()).all())


def _module_ways(module: nn.Module, rows: Tensor, probe: Tensor) -> list[Way]:
    """In the module's own precision, unless that would round the user's whole numbers."""
    weights = [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
    probe = probe.to(weights[0].device) if weights else probe
    lossy = bool(weights) and rounded(rows, weights[0].dtype)
    forms = [probe.to(weights[0])] if weights and not lossy else []
    ways: list[Way] = [(module, form) for form in (*forms, *_precisions(rows, probe))]
    if _is_whole(rows):
        tidied = module if isinstance(module, Tidied) else Tidied(module)
        ways.append((Tidied(tidied.model, tidied.method, torch.long), probe.double()))
    if lossy:
        ways.append((private(module).double(), probe.double()))
    return ways


def _needs_gpu(function: Any, rows: Tensor, probe: Tensor) -> bool:
    """Whether the function takes tensors only on the GPU, as one around a network there does."""
    if probe.is_cuda or not torch.cuda.is_initialized():
        return False
    on_cpu, on_gpu = (
        answer([(Function(function, "tensor"), form) for form in _precisions(rows, given)])
        for given in (probe, probe.cuda())
    )
    return on_cpu is None and on_gpu is not None


def _function_ways(function: Any, rows: Tensor, probe: Tensor, tensors: bool) -> list[Way]:
    """The ways to call a plain function, best first. Tensors are best, as they carry gradients."""
    forms = _precisions(rows, probe)
    on_tensors: list[Way] = [(Function(function, "tensor"), form) for form in forms]
    on_arrays: list[Way] = [(Function(function, "array"), form) for form in forms]
    of_tensor, of_array = (answer(ways) for ways in (on_tensors, on_arrays))
    if of_tensor is None:
        ways = [*on_arrays, *on_tensors]
        if tensors:  # first, so that an error is about the form that the user gave
            ways = on_tensors[:1] + ways
        if _is_whole(rows):
            ways.append((Function(function, "tensor", torch.long), probe.double()))
            ways.append((Function(function, "array", torch.long), probe.double()))
        return ways
    # Some names mean one thing on an array and another on a tensor: std, for one.
    if of_array is None:
        return on_tensors
    if not same(of_array, of_tensor):
        return on_tensors if tensors else on_arrays
    return on_tensors if of_tensor.requires_grad else on_arrays


def same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(
        one.double(), other.double(), rtol=1e-4, atol=1e-6, equal_nan=True
    )


def answer(ways: Sequence[Way]) -> Tensor | None:
    """What the first way that works returns, on rows that ask for gradients."""
    for way, rows in ways:
        with suppress(Exception), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            found: Tensor = call_on_copy(way, rows.detach().requires_grad_())
            return found
    return None


def _probed(model: Model, probe: Tensor) -> Adapted:
    """The model, wrapped where its answer or its layers need that."""
    ours = isinstance(model, Tidied | Function)
    layers: set[str] = set()
    note = models.on_this_thread(lambda layer, _: layers.add(type(layer).__module__))
    with register_module_forward_pre_hook(note):
        result = call_on_copy(
            model.answer if isinstance(model, Tidied | Function) else model, probe
        )
    shape = tuple(wrappers.as_shaped(result, probe).shape[1:])
    whole = ours and getattr(model, "dtype", None) is not None
    if isinstance(model, nn.Module) and not ours:
        plain = isinstance(result, Tensor) and result.ndim <= 2 and result.dtype == probe.dtype
        if not plain or (result[0].numel() > 1 and call_on_copy(model, probe[:1]).ndim != 2):
            model = Tidied(model)
    if any("quantized.dynamic" in layer for layer in layers):
        model = RowByRow(model)
    return Adapted(model, probe, shape, whole, own=model)


def _unfit(
    probe: Tensor, names: Names | None, takes: Sequence[Any] | None, error: Exception | None
) -> Unfit:
    row = tuple(probe.shape[1:])
    given = f"{row[0]} columns" if len(row) == 1 else f"rows of shape {row}"
    given += f" ({listing(names)})" if names and len(row) == 1 and len(names) == row[0] else ""
    if takes is not None and (error is None or tuple(takes) != row):
        wanted = f"{takes[0]} columns" if len(takes) == 1 else f"rows of shape {tuple(takes)}"
        return Unfit(f"the model takes {wanted}, but the data has {given}")
    return Unfit(f"the model fails on the data's {given}: {describe(error) if error else ''}")
