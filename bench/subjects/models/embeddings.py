"""Reaching past integer ids to the vectors that a module looks up for them, which have gradients.

The layers are hooked, since few modules take vectors in place of ids, and some that do then lose
track of their padding.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.errors import UsageError

MAX_NUMBERS = 2**27  # in all the vectors of one call: 174,000 tokens of a model as wide as BERT


@dataclass(frozen=True)
class Lookup:
    """One call of an embedding layer on a tensor of ids (rows, positions).

    layer: its name in the model. turn: which of that layer's calls in a pass, from 0.
    transposed: the layer gets the positions first.
    """

    layer: str
    turn: int
    width: int
    transposed: bool


def layers_of(model: Any) -> dict[str, nn.Embedding]:
    named = model.named_modules() if isinstance(model, nn.Module) else ()
    return {name: layer for name, layer in named if isinstance(layer, nn.Embedding)}


def lookups_of(model: Any, run: Callable[[], Any], ids: Tensor) -> list[Lookup]:
    """The calls that get `ids` while `run` makes a pass. BigBird and Longformer pad them first."""
    found: list[Lookup] = []
    turns: Counter[str] = Counter()

    def watch(name: str, _: nn.Module, given: tuple[Tensor, ...], vectors: Tensor) -> None:
        seen = given[0].to(ids) if given else ids[:0]
        straight = seen.equal(ids) or (
            ids.ndim == seen.ndim == 2 and seen[:, : ids.shape[1]].equal(ids)
        )
        if straight or (ids.ndim == 2 and seen.equal(ids.T)):
            found.append(Lookup(name, turns[name], vectors.shape[-1], not straight))
        turns[name] += 1

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in layers_of(model).items():
            hooks.enter_context(layer.register_forward_hook(partial(watch, name)))
        run()
    return found


@torch.no_grad()
def vectors_of(model: nn.Module, lookups: Sequence[Lookup], ids: Tensor) -> Tensor:
    """(*ids.shape, width): what all the lookups return, side by side, in at least float32."""
    width = sum(lookup.width for lookup in lookups)
    if ids.numel() * width > MAX_NUMBERS:
        most = max(1, MAX_NUMBERS // (width * ids[0].numel()))
        raise UsageError(
            f"at most {most:,} rows of {ids[0].numel():,} tokens fit in one call on this model, "
            f"not {len(ids):,}; explain them in parts"
        )
    vectors = torch.cat([model.get_submodule(lookup.layer)(ids) for lookup in lookups], -1)
    return vectors if vectors.itemsize >= 4 else vectors.float()


@contextmanager
def replaced(model: nn.Module, pairs: Sequence[tuple[Sequence[Lookup], Tensor]]) -> Iterator[None]:
    """For one pass, each set of lookups returns its vectors, as `vectors_of` lays them out."""
    wanted: dict[tuple[str, int], Tensor] = {}
    for lookups, vectors in pairs:
        start = 0
        for lookup in lookups:
            part = vectors[..., start : start + lookup.width]
            wanted[lookup.layer, lookup.turn] = part.transpose(0, 1) if lookup.transposed else part
            start += lookup.width
    turns: Counter[str] = Counter()

    def swap(name: str, _: nn.Module, __: Any, own: Tensor) -> Tensor:
        vectors = wanted.get((name, turns[name]), own)
        turns[name] += 1
        if own.ndim == 3 and own.shape[1] > vectors.shape[1]:  # the model's own padding
            vectors = torch.cat([vectors.to(own.dtype), own[:, vectors.shape[1] :]], 1)
        # A copy, since models add their positions in place.
        return vectors.to(own.dtype).clone(memory_format=torch.contiguous_format)

    with ExitStack() as hooks:
        for name in {layer for layer, _ in wanted}:
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(swap, name)))
        yield


def agree(found: Tensor, expected: Tensor) -> bool:
    """Whether two answers differ by no more than rounding."""
    if found.shape != expected.shape:
        return False
    share = 1e-4 if min(found.itemsize, expected.itemsize) >= 4 else 0.05
    gap = (found.double() - expected.double()).abs().max()
    return bool(gap <= share * expected.double().abs().max())
