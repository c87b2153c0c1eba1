"""One row: a question, the sources that it is answered from, and perhaps the answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bench.errors import UsageError
from bench.subjects.text import words
from bench.subjects.text.words import Split

KEYS = ("context", "question", "answer", "messages")
ROLES = ("system", "developer", "user", "assistant", "tool")
MOST_SOURCES = 10_000
PASSAGE_GAP = "\n\n"


@dataclass(frozen=True, eq=False)
class Question:
    """row: as the user gave it. where: its name in messages, such as "line 3".

    texts: its context, each of its passages, or each message before the question.
    """

    row: Mapping[str, Any]
    where: str
    question: str
    answer: str | None
    texts: Sequence[Split]

    @classmethod
    def of(cls, row: Any, where: str, unit: str, fixed: str | None = None) -> Self:
        """unit: what a source is. fixed: the role whose messages are no sources."""
        try:
            if not isinstance(row, Mapping):
                raise UsageError(f"must hold a context and a question, and is {_kind(row)}")
            row = {key: _plain(value) for key, value in with_usual_keys(row).items()}
            answer = None if row.get("answer") is None else _text(row["answer"], "answer")
            if row.get("messages") is None:
                texts, question = _context(row.get("context"), unit), row.get("question")
            else:
                texts, question, answer = _conversation(row, answer, unit, fixed)
            found = cls(row, where, _text(question, "question"), answer, texts)
            if not found.sources:
                raise UsageError("has no context: no message before the question can be removed")
            if (count := len(found.sources)) > MOST_SOURCES:
                raise UsageError(f"has {count:,} sources, and the limit is {MOST_SOURCES:,}")
        except UsageError as error:
            raise UsageError(f"{where} {error}") from None
        return found

    @cached_property
    def sources(self) -> list[str]:
        return [source for text in self.texts for source in text.words]

    @property
    def is_conversation(self) -> bool:
        return self.row.get("messages") is not None

    def keeping(self, present: Sequence[bool]) -> dict[str, Any]:
        """The user's row without the other sources. A message stays, even if it is left empty."""
        row, texts = dict(self.row), words.keeping(self.texts, present)
        if self.is_conversation:
            row["messages"] = [dict(message) for message in row["messages"]]
            for message, text in zip(row["messages"], texts, strict=False):
                if message.get("content"):
                    message["content"] = text
        else:
            is_one = isinstance(row["context"], str)
            row["context"] = texts[0] if is_one else [text for text in texts if text]
        return row

    def with_sources(self, sources: Sequence[str]) -> Self:
        """With other texts in the places of its sources."""
        given = iter(sources)
        texts = [replace(text, words=[next(given) for _ in text.words]) for text in self.texts]
        return replace(self, texts=texts)

    def shortened(self, count: int) -> Self:
        """With only its first sources."""
        texts = []
        for text in self.texts:
            texts.append(replace(text, words=text.words[:count]))
            count -= len(texts[-1].words)
        return replace(self, texts=texts)


def with_usual_keys(row: Mapping[Any, Any]) -> dict[Any, Any]:
    """With "answer" for "Answer" or "ANSWER", as a spreadsheet may have it."""
    usual = {key: str(key).strip().lower() for key in row}
    renamed = {key: name for key, name in usual.items() if name in KEYS and name not in row}
    return {renamed.get(key, key): value for key, value in row.items()}


def _context(context: Any, unit: str) -> list[Split]:
    if isinstance(context, list) and context:
        return [Split([_text(passage, "passage")], [""], "") for passage in context]
    return [Split.of(_text(context or None, "context"), unit)]


def _conversation(
    row: Mapping[str, Any], answer: str | None, unit: str, fixed: str | None
) -> tuple[list[Split], Any, str | None]:
    """The earlier messages, the question and the answer, which may be the last message."""
    messages = row["messages"]
    if row.get("context") is not None or row.get("question") is not None:
        raise UsageError("has messages beside a context or a question; give one or the other")
    if not isinstance(messages, list) or not all(
        isinstance(message, Mapping) and "role" in message for message in messages
    ):
        raise UsageError("must have its messages as a list, each with a role and a content")
    roles = [message["role"] for message in messages]
    if roles[-2:] == ["user", "assistant"] and answer is None:
        answer = _text(messages[-1].get("content"), "answer")
        roles.pop()
    if roles[-1:] != ["user"]:
        raise UsageError("must end its messages with the user's question, or with one answer to it")
    texts = []
    for message in messages[: len(roles) - 1]:
        content = _text(message["content"], "message") if message.get("content") else ""
        texts.append(Split.of(content, None if message["role"] == fixed else unit))
    return texts, messages[len(roles) - 1].get("content"), answer


def _text(value: Any, what: str) -> str:
    if value is None:
        raise UsageError(f"has no {what}")
    if not isinstance(value, str):
        raise UsageError(f"has {_kind(value)} as its {what}, in place of a text")
    if not value.strip():
        fix = "; leave it out to have the model answer" if what == "answer" else ""
        raise UsageError(f"has an empty {what}{fix}")
    if value.encode(errors="replace").decode() != value:
        raise UsageError(f"has half of a surrogate pair in its {what}, which is no character")
    return value


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple | np.ndarray) else value


def _kind(value: Any) -> str:
    return f"a value of type {type(value).__name__}"
