"""A module on integer ids, and any model on a tuple or dict of tensors."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.core import batching, seeding
from bench.core.case import Case, Shown
from bench.core.models import WithArguments, weights
from bench.core.problem import Problem
from bench.core.removal import FromRows, Removal
from bench.errors import UsageError, describe
from bench.subjects.files.opening import mapped, named
from bench.subjects.files.source import Source
from bench.subjects.models import embeddings, networks
from bench.subjects.models.scales import EVIDENCE_ROWS, in_precision, scale_of, telling_outputs
from bench.subjects.options import Options, is_path
from bench.subjects.rows import listing
from bench.subjects.subject import Recipe, Subject
from bench.subjects.targets import outputs_of

from . import roles
from .batches import Batch, Key, as_part, is_several, keyed
from .joined import Joined

BACKGROUND_ROWS = 100
_TABLES_ONLY = (
    *("drop", "id", "as_text", "shape", "by", "group", "groups"),
    *("encoding", "decimal", "processor"),
)


class Inputs(Subject):
    """Rows are a `Batch` or, to be sampled, an array of batches of one row."""

    @classmethod
    def recognises(cls, model: Any, data: Any, options: Options) -> bool:
        if is_several(data):
            return True
        if not embeddings.layers_of(model) or options.word not in (None, "zero"):
            return False
        # Whatever is wrong with other data, the arrays say it better.
        with suppress(Exception):
            options.refuse("ids", *_TABLES_ONLY)
            data = _mapped(data)
            if isinstance(data, Tensor | np.ndarray) and data.ndim > 1:
                model = networks.private(model)
                return bool(roles.lookups_of(model, _placed(model, Batch.of(data[:2])), 0))
        return False

    @classmethod
    def open(cls, model: Any, data: Any, options: Options) -> AbstractContextManager[Source]:
        data, step = _mapped(data), 10_000
        if is_several(data):
            return nullcontext(Source.of(Batch.of(data).one_by_one()))
        parts = [data[at : at + step] for at in range(0, len(data), step)]
        return nullcontext(Source(lambda: (Batch.of(part).one_by_one() for part in parts)))

    @classmethod
    def whole(cls, model: Any, data: Any, options: Options) -> Batch:
        return Batch.of(_mapped(data))

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        model, options = recipe.loaded.model, recipe.options
        some = Batch.of(recipe.sample.first(EVIDENCE_ROWS)[0])
        options.refuse("several inputs", *_TABLES_ONLY)
        if not callable(model):
            raise UsageError("only a torch module or a function takes several inputs")
        if isinstance(model, nn.Module):
            model = networks.private(model, options.device)
        self.model = model
        some = _placed(model, some, options.device)
        probe = some.take(slice(2))
        self.names = roles.names_of(model, probe)
        answer = _tried(model, probe)
        self.roles = roles.roles_of(model, probe)
        if not self.roles:
            raise UsageError("there is nothing to explain: the inputs are all masks or integers")
        self.scale = scale_of(model, options.scale, partial(self._evidence, some))
        self.outputs = outputs_of(model, tuple(answer.shape[1:]), self.scale(model)[1], options)
        explained = [role.key for role in self.roles]
        if held := [name for key, name in self.names.items() if key not in explained]:
            self.notes.append(f"held fixed, and not explained: {listing(held)}")
        self.background = self._background()

    def removal_of(self, options: Options) -> Removal:
        """Without its rows, which `case` adds in the shapes of each call's inputs."""
        averaged = self.background is not None and options.baseline is None
        return FromRows(self._about(), averaged=averaged)

    def answer(self, rows: Any, positions: Tensor) -> Tensor:
        batch = self._batch(rows)
        problem = self._problem(batch, self._joined(batch))
        return self.outputs_on(problem.model, problem.inputs, positions)

    def own_answer(self, rows: Any) -> Tensor:
        batch = self._batch(rows)
        own, _ = self.scale(lambda _: roles.answer(self.model, batch))
        return own(torch.empty(batch.count))

    def case(self, rows: Any, positions: Tensor | None = None) -> Case:
        batch, removal = self._batch(rows), self.removal
        assert isinstance(removal, FromRows)
        joined = self._joined(batch)
        removal = replace(
            removal,
            baseline=None if removal.averaged else joined.encode(self._baseline(batch)),
            background=None if self.background is None else joined.encode(self.background.parts),
        )
        problem = removal.applied(self._problem(batch, joined))
        is_text = problem.kind == "text"
        names = joined.feature_names()
        ids = batch.parts[self.roles[0].key].reshape(batch.count, -1)
        return Case(
            "rows",
            batching.fitted(problem),
            feature_names=None if is_text else names,
            players_only=any(role.lookups for role in self.roles),
            show=partial(self._ids, ids) if is_text else partial(_named, names),
        )

    def content(self, rows: Any) -> Tensor:
        return self.case(rows).problem.inputs

    def in_form_of(self, rows: Batch, values: Tensor) -> Any:
        """Attributions in the form and the shapes of the user's inputs."""
        return self._joined(rows).by_input(values).as_given()

    def _batch(self, rows: Any) -> Batch:
        batch = _placed(self.model, Batch.of(rows), self.options.device)
        if batch.parts.keys() != self.names.keys():
            raise UsageError(f"give the inputs {listing(list(self.names.values()))}, as before")
        return batch

    def _problem(self, batch: Batch, joined: Joined) -> Problem:
        """Without its reference."""
        model, _ = self.scale(joined)
        model = in_precision(model, self.options.precision)
        held = joined.held(batch)
        whole = [role for role in self.roles if not batch.parts[role.key].is_floating_point()]
        return Problem(
            WithArguments(model, **held) if held else model,
            joined.encode(batch.parts),
            groups=joined.groups(),
            codes=[role.name for role in whole if not role.lookups],
            batch=self.options.batch,
            kind="text" if len(self.roles) == 1 and self.roles[0].lookups else None,
        )

    def _ids(self, ids: Tensor, row: int) -> Shown:
        tokenizer, own = self.options.tokenizer, ids[row].tolist()
        return Shown([str(one) if tokenizer is None else tokenizer.decode([one]) for one in own])

    def _evidence(self, some: Batch) -> Tensor:
        some = some.take(torch.arange(EVIDENCE_ROWS) % some.count)
        joined = self._joined(some)
        model = WithArguments(joined, **joined.held(some))
        return telling_outputs(model, joined.encode(some.parts))

    def _joined(self, batch: Batch) -> Joined:
        return Joined(self.model, self.roles, batch.take(slice(1)))

    def _background(self) -> Batch | None:
        if self.options.background is None:
            return None
        batch = Batch.of(_mapped(self.options.background), "the background")
        batch = _placed(self.model, batch, self.options.device)
        if batch.parts.keys() != self.names.keys():
            raise UsageError("the background must hold the same inputs as the data")
        if batch.count <= BACKGROUND_ROWS:
            return batch
        self.notes.append(f"the background is thinned at random from {batch.count:,} rows")
        order = torch.randperm(batch.count, generator=seeding.generator("background"))
        return batch.take(order[:BACKGROUND_ROWS])

    def _about(self) -> str:
        if self.options.word not in (None, "zero"):
            raise UsageError(
                "the baseline for several inputs is zero, or a tuple or dict like them; "
                "give rows to average over as the background"
            )
        if self.options.baseline is not None:
            return "zero" if self.options.word else "the given baseline"
        if self.background is not None:
            return f"{self.background.count} rows of the background"
        return " and ".join(
            f"the id {self._default(role)} in {role.name}" if role.lookups else f"0 in {role.name}"
            for role in self.roles
        )

    def _default(self, role: roles.Role) -> int:
        by_padding = role.lookups and not self.options.word
        return roles.padding_id(self.model, role.lookups) if by_padding else 0

    def _baseline(self, batch: Batch) -> dict[Key, Tensor]:
        """For each explained input: one row, or one for each of the batch's."""
        baseline = None if self.options.word else self.options.baseline
        if isinstance(baseline, tuple | Mapping):
            given = dict(keyed(baseline))
        else:
            given = {role.key: baseline for role in self.roles}
        if unknown := [key for key in given if key not in batch.parts]:
            raise UsageError(f"the baseline has an input {unknown[0]!r}, which the data does not")
        found = {}
        for role in self.roles:
            like, value = batch.parts[role.key], given.get(role.key)
            what = f"the baseline of {role.name}"
            part = as_part(self._default(role) if value is None else value, what)
            if part.shape not in ((), like.shape[1:], like[:1].shape, like.shape):
                raise UsageError(
                    f"{what} has shape {tuple(part.shape)}; give a number, one row "
                    f"{tuple(like.shape[1:])} or one for each row {tuple(like.shape)}"
                )
            if not like.is_floating_point() and not part.double().frac().eq(0).all():
                raise UsageError(f"{what} must be whole numbers, as that input is")
            found[role.key] = part.to(like).expand_as(
                like if part.shape == like.shape else like[:1]
            )
        rows = max(len(part) for part in found.values())
        return {key: part.expand(rows, *part.shape[1:]) for key, part in found.items()}


def _mapped(data: Any) -> Any:
    if not (is_path(data) and str(data).lower().endswith(".npy")):
        return data
    with named(Path(data), None):
        return mapped(Path(data))


def _placed(model: Any, batch: Batch, device: str | None = None) -> Batch:
    """On the model's device or else on `device`, with real numbers in its precision."""
    like = next((part for part in weights(model) if part.is_floating_point()), None)
    if like is None:
        return batch.replacing({key: part.to(device) for key, part in batch.parts.items()})
    return batch.replacing(
        {
            key: part.to(like) if part.is_floating_point() else part.to(like.device)
            for key, part in batch.parts.items()
        }
    )


def _tried(model: Any, probe: Batch) -> Tensor:
    try:
        return roles.answer(model, probe.take(slice(None)))
    except UsageError:
        raise
    except Exception as error:
        how = "by their names" if probe.form == "dict" else "in their order"
        raise UsageError(
            f"the model fails on the inputs, given {how}: {describe(error)}"
        ) from error


def _named(names: list[str], row: int) -> Shown:
    return Shown(names)
