"""Which of a model's inputs are explained, and through what."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.models import call
from bench.subjects.models import embeddings
from bench.subjects.models.embeddings import Lookup
from bench.subjects.models.wrappers import as_shaped

from .batches import Batch, Key

_LAYOUT_IDS = re.compile(r"token_type|segment|position")


@dataclass(frozen=True)
class Role:
    """An input that is explained. With `lookups` it holds ids, and is explained through them."""

    key: Key
    name: str
    lookups: Sequence[Lookup] = ()


def answer(model: Any, batch: Batch) -> Tensor:
    """The model's answer, in its own shape."""
    first = next(iter(batch.parts.values()))
    return as_shaped(call(lambda _: batch.passed_to(model), first), first)


def names_of(model: Any, batch: Batch) -> dict[Key, str]:
    """What the user, or else the model's signature, calls each input."""
    if batch.form == "dict":
        return {key: str(key) for key in batch.parts}
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        own = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    except (TypeError, ValueError):
        own = []
    return {at: own[at] if at < len(own) else f"input {at}" for at in range(len(batch.parts))}


def roles_of(model: Any, probe: Batch) -> list[Role]:
    """Real numbers, ids that the model looks up, and whatever comes first, but never a mask."""
    roles = []
    for at, (key, name) in enumerate(names_of(model, probe).items()):
        part = probe.parts[key]
        is_mask = "mask" in name.lower() and not name.lower().startswith("masked")
        if is_mask or (not part.is_floating_point() and _LAYOUT_IDS.search(name)):
            continue
        lookups = lookups_of(model, probe, key)
        if part.is_floating_point() or lookups or at == 0:
            roles.append(Role(key, name, lookups))
    return roles


@torch.no_grad()
def lookups_of(model: Any, probe: Batch, key: Key) -> list[Lookup]:
    """The embeddings of one input, if its ids matter only through them, padding aside."""
    ids = probe.parts[key]
    if ids.is_floating_point() or ids.dtype == torch.bool or not embeddings.layers_of(model):
        return []
    found = embeddings.lookups_of(model, partial(answer, model, probe), ids)
    if not found:
        return []
    others = _others(model, found, ids)
    changed = probe.replacing({key: others})
    try:
        # Another input may hold the same numbers by chance, but will not follow these.
        again = embeddings.lookups_of(model, partial(answer, model, changed), others)
        found = [lookup for lookup in found if lookup in again]
        expected = answer(model, changed)
        with embeddings.replaced(model, [(found, embeddings.vectors_of(model, found, others))]):
            return found if embeddings.agree(answer(model, probe), expected) else []
    except (RuntimeError, ValueError, IndexError):  # the model needs certain ids in certain places
        return []


def padding_id(model: Any, lookups: Sequence[Lookup]) -> int:
    declared = [model.get_submodule(lookup.layer).padding_idx for lookup in lookups]
    declared.append(getattr(getattr(model, "config", None), "pad_token_id", None))
    return next((pad for pad in declared if isinstance(pad, int) and pad >= 0), 0)


def _others(model: Any, lookups: Sequence[Lookup], ids: Tensor) -> Tensor:
    """Different ids, with padding in the same places."""
    size = min(model.get_submodule(lookup.layer).num_embeddings for lookup in lookups)
    padding = torch.tensor([0, padding_id(model, lookups)]).to(ids)
    moved = torch.where(torch.isin(ids - 1, padding), ids + 1, ids - 1)
    stays = torch.isin(ids, padding) | torch.isin(moved, padding) | (moved >= size)
    return torch.where(stays, ids, moved)
