"""Texts as a tokenizer's ids, with the word or token that each id belongs to."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bench.errors import UsageError, describe
from bench.subjects.models import hub

from . import words

Unit = Literal["word", "token"]


@dataclass(frozen=True)
class Tokens:
    """Texts padded on the right, so that no token's position depends on the other texts.

    ids, groups, types: (rows, tokens). Special tokens and padding are in group -1.
    lengths: (rows,). names: of each row's features.
    """

    ids: Tensor
    lengths: Tensor
    groups: Tensor
    types: Tensor | None
    names: list[list[str]]

    @property
    def arguments(self) -> dict[str, Tensor]:
        """What a `Network` needs beside the ids."""
        return {"lengths": self.lengths} | ({} if self.types is None else {"types": self.types})

    def without_words(self, code: int) -> Tensor:
        return self.ids.masked_fill(self.groups >= 0, code)


def usable(tokenizer: Any) -> Any:
    """A tokenizer of transformers, which one of the tokenizers library is made into."""
    if isinstance(tokenizer, hub.Absent):
        raise UsageError(tokenizer.message)
    if hasattr(tokenizer, "convert_ids_to_tokens"):
        return tokenizer
    if type(tokenizer).__module__.startswith("tokenizers") and hasattr(tokenizer, "to_str"):
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    raise UsageError(
        "the tokenizer must come from transformers or tokenizers, and this is of type "
        f"{type(tokenizer).__name__}; without one, give the model's ids as the data"
    )


def filler(tokenizer: Any) -> int:
    """What replaces a removed token: the mask token or, as in SHAP, an ellipsis."""
    if tokenizer.mask_token_id is not None:
        return int(tokenizer.mask_token_id)
    # Not the unknown token: in GPT-2 that ends the document, and hides all that came before.
    dots = tokenizer("...", add_special_tokens=False)["input_ids"]
    return int(dots[-1]) if dots else 0


def tokenised(tokenizer: Any, texts: np.ndarray, unit: Unit, pad: int, device: Any) -> Tokens:
    """texts: (rows, 1 or 2). None is cut, however long."""
    fast = bool(getattr(tokenizer, "is_fast", False))
    if unit == "word" and not fast:
        raise UsageError("this tokenizer does not say where its tokens lie; use --by token")
    try:
        encoded = tokenizer(
            *texts.T.tolist(),
            padding=False,
            truncation=False,
            verbose=False,
            return_special_tokens_mask=True,
            return_offsets_mapping=fast,
        )
    except Exception as error:
        raise UsageError(f"the tokenizer fails on the texts: {describe(error)}") from error
    features = [
        _by_word(texts[row], encoded.sequence_ids(row), encoded["offset_mapping"][row])
        if unit == "word"
        else _by_token(tokenizer, ids, encoded["special_tokens_mask"][row])
        for row, ids in enumerate(encoded["input_ids"])
    ]

    def padded(rows: Sequence[Sequence[int]], value: int) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=value).to(device)

    types = encoded.get("token_type_ids")
    return Tokens(
        padded(encoded["input_ids"], pad),
        torch.tensor([len(ids) for ids in encoded["input_ids"]], device=device),
        padded([groups for groups, _ in features], -1),
        None if types is None else padded(types, 0),
        [names for _, names in features],
    )


def _by_token(tokenizer: Any, ids: list[int], special: list[int]) -> tuple[list[int], list[str]]:
    groups: list[int] = []
    names: list[str] = []
    for token, fixed in zip(ids, special, strict=True):
        groups.append(-1 if fixed else len(names))
        if not fixed:
            names.append(tokenizer.decode([token]))
    return groups, names


def _by_word(
    texts: Sequence[str], parts: list[int | None], offsets: list[words.Span]
) -> tuple[list[int], list[str]]:
    """A token belongs to the first word that ends after it starts.

    parts: which of the texts each token is from, or None for a special token.
    """
    ends = [[end for _, end in words.spans(text)] for text in texts]

    def word_of(token: int) -> tuple[int, int] | None:
        part = parts[token]
        return None if part is None else (part, bisect_right(ends[part], offsets[token][0]))

    groups: list[int] = []
    names: list[str] = []
    for word, run in groupby(range(len(parts)), word_of):
        tokens = list(run)
        groups += [-1 if word is None else len(names)] * len(tokens)
        if word is not None:
            name = texts[word[0]][offsets[tokens[0]][0] : offsets[tokens[-1]][1]]
            names.append(name.strip() or " ")
    return groups, names
