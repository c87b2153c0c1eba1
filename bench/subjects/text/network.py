"""A network of ids as a model of batches, in which each text gets the answer that it gets alone."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.core.isolation import isolate
from bench.core.models import call
from bench.core.torch_names import attributes
from bench.subjects.models import embeddings
from bench.subjects.models.embeddings import Lookup
from bench.subjects.models.wrappers import Around, as_shaped

DELETED = -1
_NO_ID = -1

Setting = tuple[nn.Module, str, Any]
"""A module, the name of one of its attributes, and a value for it."""


class Network(Around):
    """Rows of texts in, and (rows, outputs) out. A language model answers for its last token.

    The rows are ids, or DELETED. Given `ids`, the rows are the embeddings (rows, tokens, width)
    that the `lookups` return, and the model gets the ids only to find its special tokens by.

    pad: the id of padding. start: the id that stands for a text with nothing left in it.
    ignores_padding: otherwise texts of each length get a pass of their own.
    changes: by a pass's width, what it changes in the model.
    """

    def __init__(self, model: Any, tokenizer: Any, filler: int) -> None:
        is_padless = bool(_padless(model))
        super().__init__(_with_padding(model) if is_padless else model)
        configs = [getattr(part, "config", None) for part in _parts(model)]
        own = [getattr(config, "pad_token_id", None) for config in configs]
        pad = _first_id(*own, tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        self.pad = _NO_ID if is_padless else pad
        self.start = _first_id(tokenizer.bos_token_id, tokenizer.eos_token_id, filler)
        self.takes = arguments_of(model)
        self.lookups: Sequence[Lookup] = ()
        self.ignores_padding = True
        self.changes: dict[int, list[Setting]] = {}

    def forward(
        self, rows: Tensor, lengths: Tensor, ids: Tensor | None = None, types: Tensor | None = None
    ) -> Tensor:
        vectors = None if ids is None else rows
        if ids is None:
            ids, lengths, types = self._closed_up(rows.long(), lengths, types)

        def in_parts(parts: Sequence[Tensor]) -> Tensor:
            answers = [
                self._pass(ids[some], lengths[some], _taken(types, some), _taken(vectors, some))
                for some in parts
            ]
            return torch.cat(answers)[torch.cat(list(parts)).argsort()]

        # Some models refuse a batch, as BART does where its texts differ in their end tokens.
        with suppress(ValueError):
            if self.ignores_padding:
                return self._pass(ids, lengths, types, vectors)
            return in_parts([(lengths == length).nonzero()[:, 0] for length in lengths.unique()])
        return in_parts(torch.arange(len(ids), device=ids.device).split(1))

    def find_lookups(
        self, ids: Tensor, masked: Tensor, given: dict[str, Tensor], own: Tensor
    ) -> None:
        """Keep the layers that look up one text's ids, if the words reach the model only so."""
        with suppress(Exception):
            self.lookups = embeddings.lookups_of(self.model, partial(self, ids, **given), ids)
            if len(self.lookups) > 1:  # the ids may equal the positions or the types by chance
                again = embeddings.lookups_of(self.model, partial(self, masked, **given), masked)
                self.lookups = [lookup for lookup in self.lookups if lookup in again]
            vectors = embeddings.vectors_of(self.model, self.lookups, ids)
            if embeddings.agree(self(vectors, ids=masked, **given), own):
                return
        self.lookups = ()

    def check_padding(self, rows: Tensor, given: dict[str, Tensor], own: Tensor) -> None:
        """Stop padding unless it is seen to change no row's answer. `own` is the first row's."""
        if not self.ignores_padding:
            return
        ids, lengths, types = self._closed_up(rows, given["lengths"], given.get("types"))
        others = [slice(row, row + 1) for row in range(1, len(ids))]
        with suppress(Exception):
            alone = [self._pass(ids[row], lengths[row], _taken(types, row), None) for row in others]
            padded = self._pass(ids, lengths, types, None, ids.shape[1])
            if embeddings.agree(padded, torch.cat([own, *alone])):
                return
        self.ignores_padding = False

    def _pass(
        self,
        ids: Tensor,
        lengths: Tensor,
        types: Tensor | None,
        vectors: Tensor | None,
        width: int = 0,
    ) -> Tensor:
        width = width or int(lengths.max())  # padding that all rows have is trimmed
        mask = torch.arange(width, device=ids.device) < lengths[:, None]
        inputs = {"input_ids": ids[:, :width], "attention_mask": mask.long()}
        if types is not None:
            inputs["token_type_ids"] = types[:, :width]
        with self._as_built(width), ExitStack() as hooks:
            if vectors is not None:
                swapped = [(self.lookups, vectors[:, :width])]
                hooks.enter_context(embeddings.replaced(self.model, swapped))
            # The layer that gives a language model's logits is much of a short text's cost.
            if generates(self.model) and (head := self.model.get_output_embeddings()) is not None:
                hooks.enter_context(head.register_forward_pre_hook(partial(_only_last, lengths)))
            values = answer(self.model, self.takes, inputs)
        if values.ndim == 3 and values.shape[1] > 1:
            values = _at_last(values, lengths)
        return values.reshape(len(ids), -1)

    @contextmanager
    def _as_built(self, width: int) -> Iterator[None]:
        """No pass changes the model for the next. The first of each width is watched."""
        if width in self.changes:
            undo = _set(self.changes[width])  # made in advance, since BigBird logs each switch
            try:
                yield
            finally:
                _set(undo)
            return
        with restored(self.model) as made:
            yield
        if all(isinstance(value, str | nn.Module) for _, _, value in made):
            self.changes[width] = made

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


def arguments_of(model: Any) -> list[str]:
    """The names that a model takes, with "**" where it takes any."""
    signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    parts = signature.parameters.values()
    return ["**" if part.kind is part.VAR_KEYWORD else part.name for part in parts]


def answer(model: Callable[..., Any], takes: list[str], inputs: Mapping[str, Any]) -> Tensor:
    """The model's answer to those of a tokenizer's `inputs` that it takes, in its own shape."""
    given = {name: value for name, value in inputs.items() if name in takes or "**" in takes}
    ids = given.pop("input_ids", inputs["input_ids"])
    if "use_cache" in takes:
        given["use_cache"] = False
    if takes == ["**"]:
        return as_shaped(call(lambda _: model(input_ids=ids, **given), ids), ids)
    return as_shaped(call(model, ids, **given), ids)


def generates(model: Any) -> bool:
    """Whether it is a causal language model of transformers."""
    able = hasattr(model, "can_generate") and model.can_generate()
    return able and not model.config.is_encoder_decoder


@contextmanager
def restored(model: Any) -> Iterator[list[Setting]]:
    """Undo what the model does to its own attributes, and list that.

    On a short text, BigBird switches to another attention for good.
    """
    before = _attributes(model)
    made: list[Setting] = []
    try:
        yield made
    finally:
        after = _attributes(model)
        made += _set([(*key, old) for key, old in before.items() if after.get(key, old) is not old])


def _attributes(model: Any) -> dict[tuple[nn.Module, str], Any]:
    return {
        (part, name): value for part in _parts(model) for name, value in attributes(part).items()
    }


def _set(settings: list[Setting]) -> list[Setting]:
    """Returns the settings that were replaced."""
    replaced = [(part, name, getattr(part, name, None)) for part, name, _ in settings]
    for part, name, value in settings:
        setattr(part, name, value)
    return replaced


def _padless(model: Any) -> list[Any]:
    """The configurations of its classifiers that have no id for padding."""
    configs = [
        part.config.get_text_config()
        for part in _parts(model)
        if hasattr(getattr(part, "config", None), "get_text_config")
        and any(kind.__name__.endswith("ForSequenceClassification") for kind in type(part).__mro__)
    ]
    return [config for config in configs if getattr(config, "pad_token_id", 0) in (None, _NO_ID)]


def _with_padding(model: Any) -> Any:
    """A decoder's classifier reads the last token that is not padding, and needs an id for that.

    Any real id might end a text, so this copy pads with one that is not in the vocabulary.
    """
    model = isolate(model)
    for config in _padless(model):
        config.pad_token_id = _NO_ID
    for layer in embeddings.layers_of(model).values():
        layer.register_forward_pre_hook(_in_vocabulary)
    return model


def _in_vocabulary(_: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(ids.clamp(min=0) if isinstance(ids, Tensor) else ids for ids in given)


def _parts(model: Any) -> Iterator[Any]:
    return model.modules() if isinstance(model, nn.Module) else iter(())


def _first_id(*ids: Any) -> int:
    return next(token for token in ids if isinstance(token, int) and token >= 0)


def _taken(values: Tensor | None, part: Any) -> Tensor | None:
    return None if values is None else values[part]


def _at_last(values: Tensor, lengths: Tensor) -> Tensor:
    """(rows, tokens, n) -> (rows, 1, n)."""
    return values.gather(1, (lengths - 1)[:, None, None].expand(-1, 1, values.shape[2]))


def _only_last(lengths: Tensor, _: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (_at_last(given[0], lengths), *given[1:])
