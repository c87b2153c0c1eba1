"""Where a text's words, sentences and paragraphs lie.

It does not depend on the tokenizer, so models can be compared.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, compress, pairwise
from typing import SupportsInt

Span = tuple[int, int]

# On the letters that `_kind` gives: a word, with any apostrophes inside it, or one other sign.
_WORD = re.compile(r"w[wm]*(?:'w[wm]*)*|[^ ]m*")
_EMPTY_LINE = re.compile(r"\n[^\S\n]*\n")
_TRIMMED = re.compile(r"\S(?:.*\S)?", re.DOTALL)
UNITS = ("word", "sentence", "paragraph")


def spans(text: str, unit: str = "word") -> list[Span]:
    """Each unit's start and end. "Don't stop!" has three words: "Don't", "stop" and "!"."""
    if unit == "word":
        return [match.span() for match in _WORD.finditer("".join(map(_kind, text)))]
    if unit == "paragraph":
        ends = [match.start() for match in _EMPTY_LINE.finditer(text)]
    else:
        from sentencex import get_sentence_boundaries

        valid = text.encode(errors="replace").decode()  # it refuses half of a surrogate pair
        ends = [sentence["end_index"] for sentence in get_sentence_boundaries("en", valid)]
    found = (_TRIMMED.search(text, *part) for part in pairwise([0, *ends, len(text)]))
    return [match.span() for match in found if match]


@cache
def _kind(character: str) -> str:
    """w for a letter or digit, m for a mark on one, and s for a sign that stands alone."""
    category = unicodedata.category(character)
    if character.isspace():
        return " "
    if character in "'’":
        return "'"
    if category[0] == "M" or category == "Cf":
        return "m"
    # Chinese and Japanese put no spaces between words, so each character counts as one.
    unspaced = unicodedata.name(character, "").startswith(("CJK", "HIRAGANA", "KATAKANA"))
    return "w" if (category[0] in "LN" or character == "_") and not unspaced else "s"


@dataclass(frozen=True)
class Split:
    """A text as its words or larger units, the white space before each, and that after the last."""

    words: list[str]
    gaps: list[str]
    end: str

    @classmethod
    def of(cls, text: str, unit: str | None = "word") -> "Split":
        """Without a unit, no part of the text can be removed."""
        found = [] if unit is None else spans(text, unit)
        ends = [0, *(end for _, end in found)]
        gaps = [text[end:start] for end, (start, _) in zip(ends, found, strict=False)]
        return cls([text[start:end] for start, end in found], gaps, text[ends[-1] :])

    def keeping(self, present: Sequence[bool]) -> str:
        """It runs for every coalition of a long text, so it has no loop over all the words."""
        flags, pieces = bytes(present[: len(self.words)]), self._pieces.copy()
        if (first := flags.find(True)) < 0:
            return self.end
        pieces[first] = self.gaps[0] + self.words[first]
        for at in self._joinable:  # without its comma, "good,bad" must not become one word
            if at > first and flags[at] and not flags[at - 1]:
                before = self.words[flags.rfind(True, 0, at)]
                pieces[at] = " " * (len(spans(before + pieces[at])) == 1) + pieces[at]
        return "".join(compress(pieces, flags)) + self.end

    @cached_property
    def _pieces(self) -> list[str]:
        return [gap + word for gap, word in zip(self.gaps, self.words, strict=False)]

    @cached_property
    def _joinable(self) -> list[int]:
        """The words that start with neither white space nor a sign that stands alone."""
        return [at for at, piece in enumerate(self._pieces) if _kind(piece[0]) not in " s"]


def keeping(texts: Sequence[Split], present: Sequence[bool]) -> list[str]:
    """`present` runs through the units of all the texts in turn."""
    starts = accumulate((len(text.words) for text in texts), initial=0)
    return [text.keeping(present[start:]) for text, start in zip(texts, starts, strict=False)]


def quoted(text: str, position: SupportsInt) -> str:
    """A text as messages name it: by its first six words."""
    start = text[: max((end for _, end in spans(text[:60])[:6]), default=60)]
    return f"text {int(position)} (counting from 0), {start + '...' * (start != text)!r},"
