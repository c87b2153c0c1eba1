"""Texts as a tokenizer's ids, with the word or token that each id belongs to."""

import copy
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bench.errors import UsageError, describe
from bench.subjects.models import hub

from . import words

_UNCUT = {"padding": False, "truncation": False, "max_length": None, "verbose": False}
_CONTENT = "\ue000"  # stands for a message in a chat template; no template holds it


@dataclass(frozen=True)
class Tokens:
    """Texts padded on the right, so that no token's position depends on the other texts.

    ids, groups, types: (rows, tokens). Tokens that stay fixed, and padding, are in group -1.
    lengths: (rows,). names: of each row's features. is_cut: some of those have no tokens.
    """

    ids: Tensor
    lengths: Tensor
    groups: Tensor
    types: Tensor | None
    names: list[list[str]]
    is_cut: bool

    def arguments(self, rows: Any = slice(None)) -> dict[str, Tensor]:
        """What a `Network` needs beside the ids."""
        given = {"lengths": self.lengths, "types": self.types}
        return {name: values[rows] for name, values in given.items() if values is not None}

    def without_words(self, code: int) -> Tensor:
        return self.ids.masked_fill(self.groups >= 0, code)


class _Row(NamedTuple):
    """One text or pair of `Tokens`."""

    ids: list[int]
    groups: list[int]
    types: list[int]
    names: list[str]
    is_cut: bool


class ChatTemplate:
    """Finds the user's turns in a prompt, by the text that a tokenizer's template puts around them.

    ending: the template's text after the last turn. gap: what it puts between that and the reply.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        opening, closing = self._around("user")
        _, self.ending = self._around("user", add_generation_prompt=True)
        _, before_reply, after_reply, _ = self._around("user", "assistant", "user")
        _, after_system, _ = self._around("system", "user")
        self.gap = " " if before_reply == f"{self.ending} " else ""
        starts = [text for text in (opening, after_reply, after_system) if text.strip()]
        ends = [text.rstrip() for text in (closing, self.ending, before_reply) if text.strip()]
        start, end = "|".join(map(re.escape, starts)), "|".join([*map(re.escape, ends), "$"])
        # A turn runs from a start to the next end, and holds no other start.
        self.turn = re.compile(f"(?s)(?:{start})((?:(?!{start}).)*?)(?={end})") if starts else None

    def turns(self, text: str) -> list[words.Span]:
        return [match.span(1) for match in self.turn.finditer(text)] if self.turn else []

    def _around(self, *roles: str, **settings: bool) -> list[str]:
        """The template's text before, between and after these messages, if it takes them."""
        chat = [{"role": role, "content": _CONTENT} for role in roles]
        if self.tokenizer.chat_template:
            with suppress(Exception):  # many templates refuse a system message
                text: str = self.tokenizer.apply_chat_template(chat, tokenize=False, **settings)
                if text.count(_CONTENT) == len(roles):
                    return text.split(_CONTENT)
        return [""] * (len(roles) + 1)


class Tokenizer:
    """The user's tokenizer, with the `settings` and `prefix` that their library gives it.

    own: a copy, since a call changes a tokenizer's truncation, which other threads would see.
    filler: what replaces a removed token: the mask token or, as in SHAP, an ellipsis.
    special: the text of each token that stays fixed where a text spells it out.
    """

    def __init__(self, given: Any, settings: Mapping[str, Any], prefix: str = "") -> None:
        self.own = own = _copied(given)
        self.settings = dict(settings)
        self.prefix = prefix
        self.chat = ChatTemplate(own)
        self.filler = own.mask_token_id
        if self.filler is None:
            # Not the unknown token: in GPT-2 that ends the document, and hides all before it.
            dots = own("...", add_special_tokens=False)["input_ids"]
            self.filler = dots[-1] if dots else 0
        for_words = {own.mask_token_id, own.unk_token_id} - {own.eos_token_id, own.pad_token_id}
        special = {at: token for at, token in own.added_tokens_decoder.items() if token.special}
        self.special = {at: special[at].content for at in special.keys() - for_words}

    def turns(self, texts: Sequence[str]) -> list[words.Span]:
        """Where the user speaks, if this is a prompt from the tokenizer's chat template."""
        return self.chat.turns(self.prefix + texts[0]) if len(texts) == 1 else []

    def settings_for(self, texts: Sequence[str]) -> dict[str, Any]:
        """A prompt from a chat template has its special tokens already."""
        return self.settings | ({"add_special_tokens": False} if self.turns(texts) else {})

    def gap_after(self, text: str) -> str:
        """What stands between the text and a next word: a space, or nothing."""
        if self.chat.ending and text.endswith(self.chat.ending) and self.turns([text]):
            return self.chat.gap
        return "" if text[-1].isspace() or text.endswith(tuple(self.special.values())) else " "

    def tokenised(
        self, texts: np.ndarray, unit: str, fixed: int | None, pad: int, device: Any
    ) -> Tokens:
        """texts: (rows, 1 or 2). None is cut, unless the settings say so.

        fixed: the text of each pair that has no features.
        """
        if unit != "token" and not self.own.is_fast:
            raise UsageError("this tokenizer does not say where its tokens lie; use --by token")
        if fixed is not None and not self.own.is_fast:
            raise UsageError("this tokenizer does not tell a pair's texts apart; leave out --fixed")
        try:
            rows = [self._row(parts, unit, fixed) for parts in texts]
        except Exception as error:
            raise UsageError(f"the tokenizer fails on the texts: {describe(error)}") from error

        def padded(lists: Sequence[list[int]], value: int) -> Tensor:
            tensors = [torch.tensor(values, dtype=torch.long) for values in lists]
            return pad_sequence(tensors, batch_first=True, padding_value=value).to(device)

        return Tokens(
            padded([row.ids for row in rows], pad),
            torch.tensor([len(row.ids) for row in rows], device=device),
            padded([row.groups for row in rows], -1),
            padded([row.types for row in rows], 0) if rows[0].types else None,
            [row.names for row in rows],
            any(row.is_cut for row in rows),
        )

    def _row(self, given: Sequence[str], unit: str, fixed: int | None) -> _Row:
        by_word = unit != "token"  # or by a larger unit
        settings = self.settings_for(given) | {"return_special_tokens_mask": True}
        texts = [self.prefix + given[0], *given[1:]]
        spoken = self.turns(given)
        if self.prefix and not spoken:
            spoken = [(len(self.prefix), len(texts[0]))]
        whole = self.own(*texts, **settings | _UNCUT, return_offsets_mapping=self.own.is_fast)
        ids, parts, offsets = whole["input_ids"], _parts(whole), whole.get("offset_mapping")
        ends = [[end for _, end in words.spans(text, unit)] for text in texts] if by_word else []

        def feature_of(token: int) -> Any:
            """A token that is not fixed belongs to the first word that ends after it starts."""
            part, special = parts[token], self.special.get(ids[token])
            if part in (None, fixed) or (special and any(special in text for text in texts)):
                return None
            assert part is not None
            if not offsets:
                return token
            start, end = offsets[token]
            if spoken and not any(start < until and end > since for since, until in spoken):
                return None
            return (part, bisect_right(ends[part], start)) if by_word else token

        groups: list[int] = []
        names: list[str] = []
        for feature, run in groupby(range(len(ids)), feature_of):
            tokens = list(run)
            groups += [-1 if feature is None else len(names)] * len(tokens)
            if feature is not None and by_word:
                name = texts[feature[0]][offsets[tokens[0]][0] : offsets[tokens[-1]][1]]
                names.append(name.strip() or " ")
            elif feature is not None:
                names.append(self.own.decode([ids[feature]]))
        kept = self._kept(parts, texts, settings)

        def cut(values: list[int] | None) -> list[int]:
            return [values[token] for token in kept] if values else []

        types = cut(whole.get("token_type_ids"))
        return _Row(cut(ids), cut(groups), types, names, len(kept) < len(ids))

    def _kept(self, parts: list[Any], texts: list[str], settings: dict[str, Any]) -> Sequence[int]:
        """The places of the tokens that truncation leaves: the first or last few of each text."""
        if not settings.keys() & {"truncation", "max_length"}:
            return range(len(parts))
        room = Counter(_parts(self.own(*texts, **settings)))
        kept = []
        for token in sorted(range(len(parts)), reverse=self.own.truncation_side == "left"):
            if parts[token] is None or room[parts[token]] > 0:
                kept.append(token)
                room[parts[token]] -= 1
        return sorted(kept)


def _parts(encoded: Any) -> list[int | None]:
    """Which text of a pair each token is from, or None for one that the tokenizer adds."""
    if encoded.is_fast:
        return list(encoded.sequence_ids())
    return [None if added else 0 for added in encoded["special_tokens_mask"]]


def _copied(tokenizer: Any) -> Any:
    """A tokenizer of transformers, which one of the tokenizers library is made into."""
    if isinstance(tokenizer, hub.Absent):
        raise UsageError(tokenizer.message)
    if hasattr(tokenizer, "convert_ids_to_tokens"):
        return copy.deepcopy(tokenizer)
    if type(tokenizer).__module__.startswith("tokenizers") and hasattr(tokenizer, "to_str"):
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    raise UsageError(
        "the tokenizer must come from transformers or tokenizers, and this is of type "
        f"{type(tokenizer).__name__}; without one, give the model's ids as the data"
    )
