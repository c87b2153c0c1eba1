"""Texts as a tokenizer's ids, with the word or token that each id belongs to."""

import copy
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from sys import maxsize
from typing import Any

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


class Tokenizer:
    """The user's tokenizer, with the `settings` and `prefix` that their library gives it.

    own: a copy, since a call changes a tokenizer's truncation, which other threads would see.
    filler: what replaces a removed token: the mask token or, as in SHAP, an ellipsis.
    special: the text of each token that stays fixed where a text spells it out.
    """

    def __init__(self, given: Any, settings: Mapping[str, Any], prefix: str = "") -> None:
        self.own = own = _copied(given)
        self.settings, self.prefix = dict(settings), prefix
        self.filler = own.mask_token_id
        if self.filler is None:
            # Not the unknown token: in GPT-2 that ends the document, and hides all before it.
            self.filler = [0, *own("...", add_special_tokens=False)["input_ids"]][-1]
        ordinary = {own.mask_token_id, own.unk_token_id} - {own.eos_token_id, own.pad_token_id}
        added = own.added_tokens_decoder.items()
        self.special = {
            at: str(token) for at, token in added if token.special and at not in ordinary
        }

    def settings_for(self, texts: Sequence[str]) -> dict[str, Any]:
        """A prompt from a chat template has its special tokens already."""
        return self.settings | ({"add_special_tokens": False} if self.turns(texts) else {})

    def turns(self, texts: Sequence[str]) -> list[words.Span]:
        """Where the user speaks, if this is a prompt from the tokenizer's chat template."""
        found = (
            self._chat[0].finditer(self.prefix + texts[0]) if self._chat and len(texts) == 1 else ()
        )
        return [match.span(1) for match in found]

    def gap_after(self, text: str) -> str:
        """What stands between the text and a next word: a space, or nothing."""
        if self._chat and self.turns([text]):
            for ending, gap in self._chat[1].items():
                if text.endswith(ending):
                    return gap
        return "" if text[-1].isspace() or text.endswith(tuple(self.special.values())) else " "

    def tokenised(self, rows: np.ndarray, by_word: bool, pad: int, device: Any) -> Tokens:
        """rows: (rows, 1 or 2). None is cut, unless the settings say so."""
        if by_word and not self.own.is_fast:
            raise UsageError("this tokenizer does not say where its tokens lie; use --by token")
        try:
            found = [self._row(list(texts), by_word) for texts in rows]
        except Exception as error:
            raise UsageError(f"the tokenizer fails on the texts: {describe(error)}") from error
        ids, groups, types, names, cut = zip(*found, strict=True)

        def padded(rows: Sequence[Sequence[int]], value: int) -> Tensor:
            tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=value).to(device)

        return Tokens(
            padded(ids, pad),
            torch.tensor([len(row) for row in ids], device=device),
            padded(groups, -1),
            padded(types, 0) if types[0] else None,
            list(names),
            any(cut),
        )

    def _row(self, texts: list[str], by_word: bool) -> tuple[Any, ...]:
        """One row's ids, groups and types, its features' names, and whether it was cut."""
        settings = self.settings_for(texts) | {"return_special_tokens_mask": True}
        spoken = self.turns(texts) or [(len(self.prefix), maxsize)] * bool(self.prefix)
        texts[0] = self.prefix + texts[0]
        whole = self.own(*texts, **settings | _UNCUT, return_offsets_mapping=self.own.is_fast)
        ids, parts, offsets = whole["input_ids"], _parts(whole), whole.get("offset_mapping")
        ends = [[end for _, end in words.spans(text)] for text in texts] if by_word else []

        def feature_of(token: int) -> Any:
            """A token belongs to the first word that ends after it starts."""
            part, special = parts[token], self.special.get(ids[token])
            if part is None or (special and any(special in text for text in texts)):
                return None
            start, end = offsets[token] if offsets else (0, maxsize)
            if spoken and not any(start < until and end > since for since, until in spoken):
                return None
            return (part, bisect_right(ends[part], start)) if by_word else token

        groups: list[int] = []
        names: list[str] = []
        for feature, run in groupby(range(len(ids)), feature_of):
            first, *others = run
            groups += [-1 if feature is None else len(names)] * (1 + len(others))
            if feature is not None and by_word:
                name = texts[feature[0]][offsets[first][0] : offsets[[first, *others][-1]][1]]
                names.append(name.strip() or " ")
            elif feature is not None:
                names.append(self.own.decode([ids[first]]))
        kept = self._kept(parts, texts, settings)
        columns = ids, groups, whole.get("token_type_ids")
        taken = ([column[token] for token in kept] if column else [] for column in columns)
        return *taken, names, len(kept) < len(ids)

    def _kept(self, parts: list[Any], texts: list[str], settings: dict[str, Any]) -> Sequence[int]:
        """The places of the tokens that truncation leaves."""
        if not settings.keys() & {"truncation", "max_length"}:
            return range(len(parts))
        room = Counter(_parts(self.own(*texts, **settings)))
        kept = []
        for token in sorted(range(len(parts)), reverse=self.own.truncation_side == "left"):
            room[parts[token]] -= 1
            if parts[token] is None or room[parts[token]] >= 0:
                kept.append(token)
        return sorted(kept)

    @cached_property
    def _chat(self) -> tuple[re.Pattern[str], dict[str, str]] | None:
        """What finds the user's turns in a prompt, and the gap after the template's own ending."""

        def around(*roles: str, prompts: bool = False) -> list[str]:
            """The template's text before, between and after these messages."""
            chat = [{"role": role, "content": _CONTENT} for role in roles]
            with suppress(Exception):  # many templates refuse a system message
                text = self.own.apply_chat_template(
                    chat, tokenize=False, add_generation_prompt=prompts
                )
                if text.count(_CONTENT) == len(roles):
                    return list(text.split(_CONTENT))
            return [""] * (len(roles) + 1)

        if not self.own.chat_template:
            return None
        (opening, closing), (_, ending) = around("user"), around("user", prompts=True)
        _, to_reply, to_user, _ = around("user", "assistant", "user")
        starts = [opening, to_user, around("system", "user")[1]]
        before = "|".join(re.escape(text) for text in starts if text.strip())
        after = [re.escape(text.rstrip()) for text in (closing, ending, to_reply) if text.strip()]
        turn = rf"(?:{before})((?:(?!{before}).)*?)(?={'|'.join([*after, '$'])})"
        gaps = {ending: " " * (to_reply == f"{ending} ")} if ending else {}
        return (re.compile(turn, re.DOTALL), gaps) if before else None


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
