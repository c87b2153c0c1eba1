"""An estimator or a function that takes a list of strings. A word is removed by deleting it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bench.core.case import Case
from bench.core.models import WithArguments, call
from bench.core.problem import Problem
from bench.core.removal import Filling, Removal
from bench.errors import UsageError, describe
from bench.subjects.models.estimators import Predictor, own_margin, predictor_of
from bench.subjects.models.wrappers import as_outputs
from bench.subjects.options import Options
from bench.subjects.subject import Recipe
from bench.subjects.targets import Outputs

from . import words
from .texts import Texts, baseline_of, text_case, unit_of

ESTIMATOR_BATCH = 1024
FUNCTION_BATCH = 64  # a function may hide a large network
_ONLY_WORDS = (
    "a model that takes strings has no tokens and no mask token, so its features are words and its "
    "baseline is delete"
)


class Strings(Texts):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        model, texts, options = recipe.loaded.model, recipe.sample.rows[:3], recipe.options
        options.refuse("a model that takes strings", "precision")
        options.refuse_gpu("a model that takes strings")
        if unit_of(options) != "word":
            raise UsageError(_ONLY_WORDS)
        self.original = model
        given = [row[0] if len(row) == 1 else tuple(row) for row in texts]

        def answer(predictor: Predictor) -> Tensor:
            return _answer(predictor, given)

        predictor = predictor_of(model, options.output)
        is_method = model is not predictor.owner
        if options.output is None and predictor.output == "probability" and not is_method:
            predictor = predictor_of(model, "margin")
        try:
            with torch.no_grad():
                self.predictor = predictor = own_margin(predictor, answer)
                count = answer(predictor).shape[1]
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"the model fails on a list of texts: {describe(error)}") from error
        is_function = predictor.method is None
        self.outputs = Outputs((count,), predictor.about, predictor.classes, predictor.default)
        self.batch = options.batch or (FUNCTION_BATCH if is_function else ESTIMATOR_BATCH)

    def removal_of(self, options: Options) -> Removal:
        if baseline_of(options, "delete") != "delete":
            raise UsageError(_ONLY_WORDS)
        return Filling("the text with its words deleted", 0)

    def own_answer(self, rows: np.ndarray) -> Tensor:
        return _answer(self.predictor, [row[0] if len(row) == 1 else tuple(row) for row in rows])

    def case(self, rows: np.ndarray, positions: Tensor | None = None) -> Case:
        split = [[Split.of(text) for text in row] for row in rows]
        names = [list(chain.from_iterable(text.words for text in row)) for row in split]
        # Any number but 0 says that a word is there. These also tell one text from another.
        codes = [[1.0 + crc32(word.encode(errors="replace")) for word in row] for row in names]
        inputs = pad_sequence([torch.tensor(row, dtype=torch.float64) for row in codes], True)
        model = WithArguments(
            Rewriting(self.original, self.predictor, split), texts=torch.arange(len(rows))
        )
        problem = Problem(model, inputs, codes=["the words"], batch=self.batch)
        return text_case(self.removal.applied(problem), names)


@dataclass(frozen=True)
class Split:
    """A text as its words, the white space before each, and that after the last."""

    words: list[str]
    gaps: list[str]
    end: str

    @classmethod
    def of(cls, text: str) -> "Split":
        spans = words.spans(text)
        ends = [0, *(end for _, end in spans)]
        gaps = [text[end:start] for end, (start, _) in zip(ends, spans, strict=False)]
        return cls([text[start:end] for start, end in spans], gaps, text[ends[-1] :])

    def keeping(self, present: Sequence[bool]) -> str:
        pieces: list[str] = []
        for at, word in enumerate(self.words):
            if not present[at]:
                continue
            gap = self.gaps[at] if pieces else self.gaps[0]
            # Without its comma, "good,bad" must not become one word.
            if pieces and not gap and not present[at - 1]:
                gap = " " * (len(words.spans(pieces[-1] + word)) == 1)
            pieces += [gap, word]
        return "".join(pieces) + self.end


@dataclass(frozen=True)
class Rewriting:
    """Rows that say which words of their `texts` are left -> (rows, outputs)."""

    original: Any
    predictor: Predictor
    split: list[list[Split]]

    def __call__(self, rows: Tensor, texts: Tensor) -> Tensor:
        given: list[Any] = []
        for present, at in zip((rows != 0).tolist(), texts.tolist(), strict=True):
            first, *others = self.split[at]
            text = first.keeping(present)
            rest = present[len(first.words) :]
            given.append((text, others[0].keeping(rest)) if others else text)
        return _answer(self.predictor, given).to(rows)


def _answer(predictor: Predictor, texts: list[Any]) -> Tensor:
    like = torch.empty(len(texts), dtype=torch.float64)
    return predictor.finished(as_outputs(call(lambda _: predictor(texts), like), like))
