"""A simulated GPU: real values on the CPU, in memory that is marked as the card's.

It refuses what CUDA refuses: operations on tensors of both devices, NumPy views of the card's
memory, a CPU generator on the card, and products of integers. It rounds convolutions and products
to TF32 where torch's switches allow that, and counts the trips between the devices.
"""

import functools
import operator
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import pytest
import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

ROOT = Path(__file__).parents[2]
SOURCES = tuple(str(ROOT / folder) for folder in ("bench", "methods", "tasks"))
CUDA = torch.device("cuda", 0)
# Where memory is. torch's own kernels make tensors "on the device of" another, which is
# invisible from here, so those go with either.
CARD, HOST, EITHER = "cuda", "cpu", None

FACTORIES = "zeros ones empty full arange linspace eye rand randn randint randperm tensor as_tensor"
FACTORIES += " asarray triu_indices tril_indices"
LIKES = "zeros_like ones_like empty_like full_like rand_like randn_like randint_like"
NEWS = "new_zeros new_ones new_empty new_full new_tensor"
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot"}
DRAWING = {"normal", "uniform", "bernoulli", "rand_like", "randn_like", "multinomial"}
WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "allclose"}


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value] if type(value) in (Tensor, nn.Parameter) else []
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def named(device):
    return torch.device("cuda" if isinstance(device, int) else device).type


class Card(TorchDispatchMode):
    """Counts what happens on it.

    trips: by line of our source, how often that waited for the card or copied to it.
    refused: likewise, how often it was refused, which shows errors that were caught.
    """

    def __init__(self):
        super().__init__()
        self.places = WeakKeyDictionary()
        self.memory = 2**30
        self.trips = Counter()
        self.refused = Counter()
        self.products = Counter()  # by device and arithmetic

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def place(self, tensor):
        if tensor.layout is not torch.strided:
            return HOST
        return self.places.get(tensor.untyped_storage(), HOST)

    def put(self, result, place):
        for tensor in tensors_in(result):
            if tensor.layout is torch.strided:
                self.places[tensor.untyped_storage()] = place
        return result

    def trip(self):
        self.trips[our_line()] += 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        given = tensors_in([*args, *kwargs.values()])
        places = [self.place(tensor) for tensor in given]
        place = CARD if CARD in places else HOST if HOST in places else EITHER
        if place == CARD:
            try:
                self._check(name, given, places, kwargs)
            except RuntimeError:
                self.refused[our_line()] += 1
                raise
        if name in PRODUCTS or name == "convolution":
            args = self._in_arithmetic(name, args, place)
        if kwargs.get("device") is not None and named(kwargs["device"]) == CARD:
            kwargs, place = kwargs | {"device": torch.device("cpu")}, CARD
        if place == CARD and name.rstrip("_") in DRAWING:
            torch.rand(1)  # a GPU's generator gives other numbers
        result = op(*args, **kwargs)
        if name == "_pack_padded_sequence":
            return self.put(result[0], place), self.put(result[1], HOST)
        if name in ("lift_fresh", "set_") or (name == "copy_" and places[0] is not EITHER):
            return result
        return self.put(result, place)

    def _check(self, name, given, places, kwargs):
        strays = [t for t, place in zip(given, places, strict=True) if place == HOST and t.ndim]
        may_mix = name in ("copy_", "set_", "_pack_padded_sequence") or (
            name in INDEXING
            and places[0] != HOST
            and not any(t.is_floating_point() for t in strays)
        )
        if (strays and not may_mix) or (name.endswith("_") and places[0] == HOST and not may_mix):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:0 and cpu! (in {name})"
            )
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if name in PRODUCTS and not given[0].is_floating_point():
            raise RuntimeError(f'"{name}_cuda" not implemented for {given[0].dtype}')
        masks = name in INDEXING and any(t.dtype == torch.bool for t in given[1:])
        if strays or masks or name in WAITING:
            self.trip()

    def _in_arithmetic(self, name, args, place):
        backends = torch.backends
        kernels = backends.cudnn.conv if name == "convolution" else backends.cuda.matmul
        rounds = place == CARD and kernels.fp32_precision == "tf32"
        self.products["tf32" if rounds else place] += 1
        return [to_tf32(arg) if rounds and isinstance(arg, Tensor) else arg for arg in args]

    def copied(self, tensor, place):
        if self.place(tensor) is not EITHER:
            self.trip()
        return Copy.apply(tensor, self, place)


def our_line():
    """The innermost line of the project's source that is running."""
    frame = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(SOURCES):
            return f"{Path(file).name}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def to_tf32(values):
    if values.dtype != torch.float32:
        return values
    return ((values.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class Copy(torch.autograd.Function):
    """To the other device. Its gradient goes back."""

    @staticmethod
    def forward(context, tensor, card, place):
        context.back = card, card.place(tensor)
        return card.put(tensor.clone(), place)

    @staticmethod
    def backward(context, gradient):
        card, place = context.back
        return card.put(gradient.clone(), place), None, None


def patch_factories(patch, card):
    def factory(make, follows):
        @functools.wraps(make)
        def made(*args, device=None, **kwargs):
            if device is not None and named(device) not in (CARD, HOST):
                return make(*args, device=device, **kwargs)
            source = args[0] if args and isinstance(args[0], Tensor) else None
            inherited = HOST if source is None else card.place(source)
            place = inherited if device is None else named(device)
            if place == CARD and kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            if place == CARD and make.__name__.startswith("rand"):
                torch.rand(1)
            result = make(*args, **kwargs)
            if source is not None and not follows:  # it may be the same memory
                return result.to(place) if place else result
            converts = make.__name__ in ("as_tensor", "asarray")
            return card.put(result.clone() if converts and place == CARD else result, place)

        return made

    for name in FACTORIES.split():
        patch.setattr(torch, name, factory(getattr(torch, name), follows=False))
    for owner, names in ((torch, LIKES), (Tensor, NEWS)):
        for name in names.split():
            patch.setattr(owner, name, factory(getattr(owner, name), follows=True))


def patch_tensors(patch, card):
    real = SimpleNamespace(
        to=Tensor.to, numpy=Tensor.numpy, tolist=Tensor.tolist, device=Tensor.device
    )
    clone_storage, reduce = UntypedStorage.clone, Tensor.__reduce_ex__

    def on_card(tensor):
        return bool(tensors_in(tensor)) and card.place(tensor) == CARD

    def to(tensor, *args, **kwargs):
        device = kwargs.pop("device", None)
        if args and isinstance(args[0], Tensor):
            device, args = card.place(args[0]), (args[0].dtype, *args[1:])
        elif args and not isinstance(args[0], torch.dtype):
            device, args = args[0], (None, *args[1:])
        if device is not None and (named(device) not in (CARD, HOST) or not tensors_in(tensor)):
            return real.to(tensor, device, *args[1:], **kwargs)
        result = real.to(tensor, *args, **kwargs)
        stays = device is None or named(device) == card.place(result)
        return result if stays else card.copied(result, named(device))

    def numpy(tensor, *, force=False):
        if not on_card(tensor):
            return real.numpy(tensor, force=force)
        if not force:
            card.refused[our_line()] += 1
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return real.numpy(tensor.cpu(), force=True)

    def tolist(tensor):
        if on_card(tensor):
            card.trip()
        with _disable_current_modes():
            return real.tolist(tensor)

    def pickled(tensor, protocol):
        if on_card(tensor):
            return operator.methodcaller("cuda"), (tensor.detach().cpu(),)
        return reduce(tensor, protocol)

    def cloned(storage):
        with _disable_current_modes():
            copy = clone_storage(storage)
        card.places[copy] = card.places.get(storage, HOST)
        return copy

    replaced = {
        "device": property(lambda tensor: CUDA if on_card(tensor) else real.device.__get__(tensor)),
        "is_cuda": property(on_card),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        "cuda": lambda tensor, device=None: tensor.to(CUDA),
        "cpu": lambda tensor: tensor.to("cpu"),
        "type_as": to,
        "to": to,
        "numpy": numpy,
        "tolist": tolist,
        "__reduce_ex__": pickled,
    }
    for name, value in replaced.items():
        patch.setattr(Tensor, name, value)
    patch.setattr(UntypedStorage, "clone", cloned)


def patch_driver(patch, card):
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_name": "a simulated GPU",
        "get_rng_state": None,
        "set_rng_state": None,
        "manual_seed_all": None,
        "synchronize": None,
        "reset_peak_memory_stats": None,
        "max_memory_allocated": 0,
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    patch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=card.memory)
    )
    patch.setattr(torch.backends.cuda, "is_built", lambda: True)
    patch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: False)


@contextmanager
def simulated():
    """In here, torch takes the simulated GPU for "cuda"."""
    card = Card()
    with pytest.MonkeyPatch.context() as patch, card:
        for install in (patch_factories, patch_tensors, patch_driver):
            install(patch, card)
        yield card
