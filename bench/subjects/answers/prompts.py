"""A question as the ids that its model is given, and an answer as ids and sentences."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from torch import Tensor

from bench.errors import Skip, UsageError, describe
from bench.subjects.text import words
from bench.subjects.text.tokens import Tokenizer

from .questions import PASSAGE_GAP, Question

PROMPT = "Context: {context}\n\nQuestion: {question}"
OUTSIDE = -1  # the owner of a token that belongs to no source

_FIELD = re.compile(r"\{(context|question)\}")
_FIRST_MARK = 0xF0000  # of the characters for private use, which bracket each source in turn
_MARKED = re.compile("([\U000f0000-\U000ffffd])(.*?)\\1", re.DOTALL)


@dataclass(frozen=True)
class Answer:
    """sentences: each with its tokens.

    is_cut, log_probabilities: of a generated one, whether it had not ended, and its tokens' own.
    """

    ids: list[int]
    text: str
    sentences: list[tuple[str, slice]]
    is_cut: bool = False
    log_probabilities: Tensor | None = None


class Prompts:
    """The user's prompt and the tokenizer's chat template. All copies of a model share one."""

    def __init__(self, tokenizer: Tokenizer, prompt: str | None, *, apart: bool) -> None:
        """apart: the answer is a sequence of its own, as an encoder-decoder's is."""
        self.tokenizer = tokenizer
        self.own = tokenizer.own
        self.prompt = PROMPT if prompt is None else prompt
        self.apart = apart
        self.is_chat = bool(self.own.chat_template)
        fields = _FIELD.findall(self.prompt)
        if fields.count("context") != 1 or "question" not in fields:
            raise UsageError("the prompt must hold {context} once, and {question}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def messages(self, question: Question, present: Sequence[bool] | None = None) -> list[Any]:
        row = question.keeping([True] * len(question.sources) if present is None else present)
        if question.is_conversation:
            return list(row["messages"][: len(question.texts) + 1])
        context = row["context"]
        row["context"] = context if isinstance(context, str) else PASSAGE_GAP.join(context)
        return [{"role": "user", "content": _FIELD.sub(lambda field: row[field[1]], self.prompt)}]

    def text(self, question: Question, present: Sequence[bool] | None = None) -> str:
        messages = self.messages(question, present)
        if not self.is_chat:
            if question.is_conversation:
                raise UsageError(
                    f"{question.where} has messages, and the tokenizer has no chat template; give "
                    "a context and a question"
                )
            return str(self.tokenizer.prefix + messages[0]["content"])
        try:
            return str(
                self.own.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            )
        except Exception as error:
            raise UsageError(
                f"the chat template refuses {question.where}: {describe(error)}"
            ) from error

    def ids(self, question: Question, present: Sequence[bool] | None = None) -> list[int]:
        return list(self._encoded(self.text(question, present))["input_ids"])

    def owners(self, question: Question, present: Sequence[bool] | None = None) -> list[int]:
        """Each token's source, or OUTSIDE. White space between two sources goes with the second."""
        text = self.text(question, present)
        marks = map(_marked, question.sources, range(len(question.sources)))
        pieces = _MARKED.split(self.text(question.with_sources(list(marks)), present))
        ends: list[int] = []
        owners: list[int] = []
        length = 0
        for before, mark, source in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            owner = ord(mark) - _FIRST_MARK
            ends += [length + len(before), length := length + len(before) + len(source)]
            owners += [owner if owners and not before.strip() else OUTSIDE, owner]
        del pieces[1::3]
        if not self.own.is_fast or not owners or "".join(pieces) != text:
            raise Skip("cannot tell which of the prompt's tokens belong to which source")
        owners.append(OUTSIDE)
        offsets = self._encoded(text, return_offsets_mapping=True)["offset_mapping"]

        def owner_of(start: int, end: int) -> int:
            """A token that straddles a source's edge belongs to the source."""
            touched = owners[bisect_right(ends, start) : bisect_left(ends, end) + 1]
            return next((one for one in touched if one != OUTSIDE and end > start), OUTSIDE)

        return [owner_of(*span) for span in offsets]

    def given_answer(self, question: Question) -> Answer:
        """Spelt as it would follow the prompt, and without an end token."""
        assert question.answer is not None
        if self.apart:
            ids = self.own(text_target=question.answer, verbose=False)["input_ids"]
            return self.answer(ids[:-1] if ids[-1:] == [self.own.eos_token_id] else ids, question)
        text = self.text(question)
        gap = self.tokenizer.chat.gap if self.is_chat else self.tokenizer.gap_after(text)
        spelt = question.answer if question.answer[0].isspace() else gap + question.answer
        before, ids = (self._plain_ids(one) for one in (text, text + spelt))
        is_clean = ids[: len(before)] == before
        return self.answer(ids[len(before) :] if is_clean else self._plain_ids(spelt), question)

    def answer(self, ids: list[int], question: Question) -> Answer:
        starts = [ids[:count] for count in range(1, len(ids) + 1)]
        decoded = self.own.batch_decode(starts, skip_special_tokens=True) if ids else [""]
        text, ends = decoded[-1], list(map(len, decoded))
        spans = words.spans(text, "sentence")
        if not spans:
            fault = "the tokenizer keeps nothing of its answer" if question.answer else None
            raise UsageError(f"{question.where}: {fault or 'the model gives an empty answer'}")
        edges = [0, *(bisect_left(ends, end) + 1 for _, end in spans[:-1]), len(ids)]
        sentences = [
            (text[start:end], slice(*tokens))
            for (start, end), tokens in zip(spans, pairwise(edges), strict=True)
        ]
        return Answer(ids, question.answer or text.strip(), sentences)

    def _encoded(self, text: str, **more: bool) -> Any:
        """A chat template spells out its special tokens itself."""
        return self.own(text, add_special_tokens=not self.is_chat, verbose=False, **more)

    def _plain_ids(self, text: str) -> list[int]:
        return list(self.own(text, add_special_tokens=False, verbose=False)["input_ids"])


def _marked(source: str, position: int) -> str:
    """Inside its white space, which a template may trim."""
    mark = chr(_FIRST_MARK + position)
    return source.replace(source.strip(), f"{mark}{source.strip()}{mark}", 1)
