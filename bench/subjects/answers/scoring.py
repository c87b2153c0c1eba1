"""The model of a problem of answers, and what methods can ask of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from bench.core.models import Output, WithArguments
from bench.core.problem import Problem
from bench.errors import Skip
from bench.subjects.models.wrappers import Around

from .attention import Context
from .network import LanguageModel
from .questions import Question

WHOLE = -1  # in place of a sentence of the answer


class _Scores(dict[tuple[int, bytes], Tensor]):
    """By question and sources present. A copy is empty, so that each method pays for itself."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class Questions(tuple[Question, ...]):
    """Copies of a model share them."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Questions":
        return self


class Scorer(Around):
    """(rows, sources) -> (rows, 1), the log-probability of each answer, or of one sentence of it.

    A source whose number is 0 is deleted from the text. Any other number multiplies its tokens'
    embeddings, so gradient methods work from zero embeddings, and sum within each source.
    """

    model: LanguageModel

    def __init__(self, network: LanguageModel, questions: Sequence[Question]) -> None:
        super().__init__(network)
        self.questions = Questions(questions)
        self.scores = _Scores()

    def forward(self, rows: Tensor, questions: Tensor, sentences: Tensor) -> Tensor:
        each = zip(rows, questions.tolist(), sentences.tolist(), strict=True)
        found = [self._of_tokens(row, at)[self.tokens(at, part)].sum() for row, at, part in each]
        return torch.stack(found)[:, None].to(rows)

    def tokens(self, at: int, sentence: int) -> slice:
        if sentence == WHOLE:
            return slice(None)
        return self.model.answer(self.questions[at]).sentences[sentence][1]

    def _of_tokens(self, row: Tensor, at: int) -> Tensor:
        question = self.questions[at]
        scales = row[: len(question.sources)]
        if (scales.requires_grad and torch.is_grad_enabled()) or (scales * (scales - 1)).any():
            return self.model.scaling(question, scales)
        present = (scales != 0).tolist()
        if (key := (at, bytes(present))) not in self.scores:
            self.scores[key] = self.model.deleting(question, present)
        return self.scores[key]

    def problem(self, questions: Tensor, sentences: Tensor, width: int) -> Problem:
        """With a row for each of these questions, and for these sentences of their answers."""
        counts = torch.tensor([len(self.questions[at].sources) for at in questions.tolist()])
        inputs = (torch.arange(width) < counts[:, None]).float()
        model = WithArguments(self, questions=questions, sentences=sentences)
        return Problem(model, inputs.to(self.model.device), batch=1, kind="text")


@dataclass(frozen=True)
class Row:
    """One row of a problem of answers. tokens: those of the answer that are explained."""

    network: LanguageModel
    question: Question
    tokens: slice

    @property
    def length(self) -> int:
        return len(self.network.answer(self.question).ids[self.tokens])


def is_scored(problem: Problem) -> bool:
    """Whether its outputs are the log-probabilities of a network's answers."""
    return isinstance(problem.adapter, Scorer)


def has_gates(problem: Problem) -> bool:
    return is_scored(problem) and problem.adapter.model.not_gated is None


def rows_of(problem: Problem) -> list[Row]:
    if not is_scored(problem):
        raise Skip("needs a language model of transformers, and rows with a context and a question")
    scorer, count = problem.adapter, len(problem.inputs)
    model: Any = problem.model.model if isinstance(problem.model, Output) else problem.model
    each = (model.arguments[name].expand(count).tolist() for name in ("questions", "sentences"))
    return [
        Row(scorer.model, scorer.questions[at], scorer.tokens(at, sentence))
        for at, sentence in zip(*each, strict=True)
    ]


def contexts_of(
    problem: Problem, passes: int, level: float = 1.0
) -> Iterator[tuple[Context, dict[int, slice]]]:
    """Each context, read with its gates at `level`, and by row the tokens that are explained.

    A row counts as so many `passes`. The sentences of one answer share a context.
    """
    every = rows_of(problem)
    for question, group in groupby(range(len(every)), lambda at: every[at].question):
        rows, network = {at: every[at].tokens for at in group}, every[0].network
        if (cause := network.not_gated) is not None:
            raise Skip(f"cannot reach this model's attention: {cause}")
        Output.of(problem.model, None).count(passes * len(rows))
        yield Context.of(network, question, level), rows
