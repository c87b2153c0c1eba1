"""The explained inputs as one tensor, and the model as a function of that."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.problem import as_real
from bench.errors import UsageError
from bench.subjects.models import embeddings
from bench.subjects.models.wrappers import Around

from .batches import Batch, Key
from .roles import Role, answer


class Joined(Around):
    """One explained input keeps its shape. Several are flattened, and lie side by side.

    like: a row of the inputs, for their shapes and types.
    """

    def __init__(self, model: Any, roles: Sequence[Role], like: Batch) -> None:
        super().__init__(model)
        self.roles = roles
        self.like = like

    def forward(self, rows: Tensor, **held: Tensor) -> Tensor:
        parts = {key: held.get(f"input{at}", rows) for at, key in enumerate(self.like.parts)}
        swapped = []
        for role, values in zip(self.roles, self._split(rows), strict=True):
            if role.lookups:
                swapped.append((role.lookups, values))
            else:
                parts[role.key] = values.to(self.like.parts[role.key].dtype)
        with embeddings.replaced(self.model, swapped):
            found = answer(self.model, self.like.replacing(parts))
        return found.reshape(len(rows), -1).to(rows)

    def held(self, batch: Batch) -> dict[str, Tensor]:
        """The inputs that stay with their rows. Ids are among them, to show where padding is."""
        numbers = [role.key for role in self.roles if not role.lookups]
        kept = {at: key for at, key in enumerate(self.like.parts) if key not in numbers}
        return {f"input{at}": batch.parts[key] for at, key in kept.items()}

    def encode(self, parts: Mapping[Key, Tensor]) -> Tensor:
        try:
            pieces = [
                embeddings.vectors_of(self.model, role.lookups, parts[role.key])
                if role.lookups
                else as_real(parts[role.key])
                for role in self.roles
            ]
        except IndexError:
            raise UsageError("an id lies outside the model's embedding table") from None
        if len(pieces) == 1 and pieces[0].ndim > 1:
            return pieces[0]
        return torch.cat([piece.reshape(len(piece), -1) for piece in pieces], 1)

    def groups(self) -> Tensor | None:
        """Each id is a feature, and so is each other number."""
        if not any(role.lookups for role in self.roles):
            return None
        shapes = [self._shape(role) for role in self.roles]
        if len(shapes) == 1:
            return torch.arange(math.prod(shapes[0])).view(1, *shapes[0], 1)
        widths = torch.tensor([_width(role) for role in self.roles])
        each = widths.repeat_interleave(torch.tensor([math.prod(shape) for shape in shapes]))
        return torch.arange(len(each)).repeat_interleave(each)[None]

    def feature_names(self) -> list[str]:
        names = []
        for role in self.roles:
            shape = self._shape(role)
            names += (
                [f"{role.name}[{at}]" for at in range(math.prod(shape))] if shape else [role.name]
            )
        return names

    def by_input(self, values: Tensor) -> Batch:
        """Attributions in the inputs' own shapes, with zeros for those that are held fixed."""
        found = {
            key: values.new_zeros(len(values), *part.shape[1:])
            for key, part in self.like.parts.items()
        }
        sizes = [math.prod(self._shape(role)) for role in self.roles]
        for role, some in zip(self.roles, values.flatten(1).split(sizes, 1), strict=True):
            found[role.key] = some.reshape(found[role.key].shape)
        return self.like.replacing(found)

    def _shape(self, role: Role) -> tuple[int, ...]:
        return tuple(self.like.parts[role.key].shape[1:])

    def _split(self, rows: Tensor) -> list[Tensor]:
        shapes = [
            (*self._shape(role), _width(role)) if role.lookups else self._shape(role)
            for role in self.roles
        ]
        if len(shapes) == 1:
            return [rows.reshape(len(rows), *shapes[0])]
        pieces = rows.split([math.prod(shape) for shape in shapes], 1)
        # Copies, since a model may view an input or change it in place.
        return [p.reshape(len(rows), *s).clone() for p, s in zip(pieces, shapes, strict=True)]


def embedded_columns(adapter: Any) -> list[tuple[slice, int]]:
    """Where several inputs lie side by side: the columns of each one of ids, and an id's width."""
    modules = adapter.modules() if isinstance(adapter, nn.Module) else ()
    joined = next((module for module in modules if isinstance(module, Joined)), None)
    if joined is None or len(joined.roles) == 1:
        return []
    found, start = [], 0
    for role in joined.roles:
        stop = start + math.prod(joined.like.parts[role.key].shape[1:]) * _width(role)
        if role.lookups:
            found.append((slice(start, stop), _width(role)))
        start = stop
    return found


def _width(role: Role) -> int:
    """The numbers in one of its features."""
    return sum(lookup.width for lookup in role.lookups) or 1
