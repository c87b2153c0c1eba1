"""Where a text's words lie. It does not depend on the tokenizer, so models can be compared."""

import re
import unicodedata
from functools import cache

Span = tuple[int, int]

# On the letters that `_kind` gives: a word, with any apostrophes inside it, or one other sign.
_WORD = re.compile(r"w[wm]*(?:'w[wm]*)*|[^ ]m*")


def spans(text: str) -> list[Span]:
    """Each word's start and end. "Don't stop!" has three words: "Don't", "stop" and "!"."""
    return [match.span() for match in _WORD.finditer("".join(map(_kind, text)))]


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


def opening(text: str, words: int) -> str:
    """The text up to the end of so many words."""
    found = spans(text[:400])[:words]
    return text[: found[-1][1]] if found else text[:400]


def quoted(text: str, position: int) -> str:
    """A text as messages name it."""
    start = opening(text, 6)[:60]
    return f"text {position} (counting from 0), {start + '...' * (start != text)!r},"
