"""A network of ids as a model of its embeddings, or of the ids themselves."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.models import call
from bench.subjects.models import embeddings
from bench.subjects.models.embeddings import Lookup
from bench.subjects.models.wrappers import Around, as_shaped

DELETED = -1


class Network(Around):
    """Rows of texts in, and (rows, outputs) out. A language model answers for its last token.

    With `lookups`, the rows are embeddings (rows, tokens, width). The model is then given `ids`
    only to find its special tokens and padding by. Without, the rows are ids, or DELETED.

    pad: the id of padding. start: the id that stands for a text with nothing left in it.
    ignores_padding: otherwise texts of each length get a pass of their own.
    """

    def __init__(self, model: Any, pad: int, start: int) -> None:
        super().__init__(model)
        self.pad = pad
        self.start = start
        self.lookups: Sequence[Lookup] = ()
        self.ignores_padding = True
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        self.takes = {name: part.kind for name, part in signature.parameters.items()}

    def forward(
        self, rows: Tensor, lengths: Tensor, ids: Tensor | None = None, types: Tensor | None = None
    ) -> Tensor:
        vectors = rows if self.lookups else None
        if ids is None:
            ids, lengths, types = self._closed_up(rows.long(), lengths, types)
        if self.ignores_padding:
            return self._last(ids, lengths, types, vectors)
        alike = [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]
        answers = [
            self._last(ids[some], lengths[some], _taken(types, some), _taken(vectors, some))
            for some in alike
        ]
        return torch.cat(answers)[torch.cat(alike).argsort()]

    def answer(self, ids: Tensor, lengths: Tensor, types: Tensor | None = None) -> Tensor:
        """The model's own answer, in its own shape."""
        mask = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
        offered: dict[str, Any] = {"attention_mask": mask.long(), "token_type_ids": types}
        takes_any = inspect.Parameter.VAR_KEYWORD in self.takes.values()
        given = {
            name: value
            for name, value in offered.items()
            if value is not None and (takes_any or name in self.takes)
        }
        if "use_cache" in self.takes:
            given["use_cache"] = False
        if list(self.takes.values()) == [inspect.Parameter.VAR_KEYWORD]:
            return as_shaped(call(lambda _: self.model(input_ids=ids, **given), ids), ids)
        return as_shaped(call(self.model, ids, **given), ids)

    def _last(
        self, ids: Tensor, lengths: Tensor, types: Tensor | None, vectors: Tensor | None
    ) -> Tensor:
        used = (slice(None), slice(int(lengths.max())))  # padding that all rows have is trimmed
        with ExitStack() as hooks:
            if vectors is not None:
                swapped = [(self.lookups, vectors[used])]
                hooks.enter_context(embeddings.replaced(self.model, swapped))
            if (head := self._head()) is not None:
                hooks.enter_context(head.register_forward_pre_hook(partial(_only_last, lengths)))
            values = self.answer(ids[used], lengths, _taken(types, used))
        if values.ndim == 3 and values.shape[1] > 1:
            values = _at_last(values, lengths)
        return values.reshape(len(ids), -1)

    def _head(self) -> nn.Module | None:
        """The layer that gives a language model's logits, which is much of a short text's cost."""
        return self.model.get_output_embeddings() if generates(self.model) else None

    def _closed_up(
        self, ids: Tensor, lengths: Tensor, types: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Without the deleted tokens, and so with the rest moved to the left."""
        places = torch.arange(ids.shape[1], device=ids.device)
        gone = (ids == DELETED) | (places >= lengths[:, None])
        order = gone.byte().argsort(dim=1, stable=True)
        ids, lengths = ids.masked_fill(gone, self.pad).gather(1, order), (~gone).sum(1)
        ids[lengths == 0, 0] = self.start
        return ids, lengths.clamp(min=1), None if types is None else types.gather(1, order)


class InRowsType(Around):
    """A model in half precision, with its answer in the type of its rows."""

    def forward(self, rows: Tensor, **arguments: Tensor) -> Tensor:
        values: Tensor = call(self.model, rows, **arguments)
        return values.to(rows.dtype)


def generates(model: Any) -> bool:
    """Whether it is a causal language model of transformers."""
    able = hasattr(model, "can_generate") and model.can_generate()
    return able and not model.config.is_encoder_decoder


def _taken(values: Tensor | None, part: Any) -> Tensor | None:
    return None if values is None else values[part]


def _at_last(values: Tensor, lengths: Tensor) -> Tensor:
    """(rows, tokens, n) -> (rows, 1, n)."""
    return values.gather(1, (lengths - 1)[:, None, None].expand(-1, 1, values.shape[2]))


def _only_last(lengths: Tensor, _: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (_at_last(given[0], lengths), *given[1:])
