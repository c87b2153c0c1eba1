"""The two subjects of answers: a language model of transformers, and a function of rows."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.core.case import Case, Shown
from bench.core.problem import Problem
from bench.core.removal import Filling
from bench.errors import UsageError, describe
from bench.subjects import lineups
from bench.subjects.files.source import Source
from bench.subjects.models.estimators import Predictor, estimator_of
from bench.subjects.options import Options, is_path
from bench.subjects.rows import listing
from bench.subjects.subject import Recipe, Subject
from bench.subjects.targets import Outputs
from bench.subjects.text import calls, functions

from . import attention
from .network import MOST_NEW_TOKENS, LanguageModel, log_probabilities
from .prompts import Prompts
from .questions import KEYS, Question
from .reading import holds_questions, is_json_lines, open_questions
from .scoring import WHOLE, Scorer

_JUDGED_SOURCES = 3  # of a row, in the checks at set-up, which a long context would make slow
_CUT = (
    f"a generated answer is explained up to {MOST_NEW_TOKENS} tokens or the model's length, and "
    "some had not ended there; give the rows their answers to explain more"
)


class Answers(Subject):
    """Rows are `Question`s (rows, 1), in an array or a DataFrame."""

    judged_rows = 1
    checked_rows = 2
    most_in_call = 64

    @classmethod
    def open(cls, model: Any, data: Any, options: Options) -> AbstractContextManager[Source]:
        return open_questions(data, options)

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        unfit = "background", "shape", "group", "groups", "processor", "output", "as_text"
        self.options.refuse("answers", *unfit)

    @property
    def lineup(self) -> lineups.Lineup:
        return lineups.ANSWERS

    def removal_of(self, options: Options) -> Filling:
        if options.baseline is not None and options.word != "delete":
            raise UsageError("a removed source is deleted, so the baseline of answers is delete")
        return Filling("the prompt with its sources deleted", 0)

    def prepared(self, rows: Any) -> Any:
        options = self.options
        if not is_path(rows) and not hasattr(rows, "columns"):
            first = rows[0] if isinstance(rows, list | tuple) and rows else rows
            has_id = isinstance(first, dict) and options.id_column in first
            options = options if has_id else replace(options, id=None)
        return self.whole(self.recipe.loaded.model, rows, options)

    def targets(self, case: Case) -> np.ndarray:
        assert case.show is not None
        rows = range(len(case.problem.inputs))
        return np.array([case.show(row).answer for row in rows], dtype=object)

    def _case(
        self, problem: Problem, questions: list[Question], answer: Callable[[Question], str]
    ) -> Case:
        show = partial(_shown, questions, answer)
        return Case("answers", self.removal.applied(problem), players_only=True, show=show)


class AnsweringNetwork(Answers):
    """A causal model or an encoder-decoder, with its tokenizer."""

    @classmethod
    def recognises(cls, model: Any, data: Any, options: Options) -> bool:
        network = model.model if calls.is_pipeline(model) else model
        generates = hasattr(network, "can_generate") and network.can_generate()
        if not isinstance(network, nn.Module) or not generates:
            return False
        return options.prompt is not None or holds_questions(data, options)

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        options = self.options
        options.refuse("a language model's answers, which take one pass each", "batch")
        own = calls.call_of(recipe.loaded.model, options)
        prompts = Prompts(own.tokenizer, options.prompt, apart=own.model.config.is_encoder_decoder)
        halved = options.precision == "bfloat16"
        self.network = network = LanguageModel(own.model, prompts, own.limit(), halved=halved)
        self.outputs = Outputs((1,), "the answer's log-probability")
        first = _questions(recipe.sample.rows)[0]
        self._require_fit(first)
        try:
            short = self._shortened(first)
            network.try_resuming(prompts.ids(short), network.answer(short).ids)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"the model fails on {first.where}: {describe(error)}") from error
        if unread := [key for key in first.row if key not in (*KEYS, options.id_column)]:
            self.notes.append(f"the model is not shown the rows' {listing(unread)}")
        network.not_gated = attention.why_not_gated(network, short.shortened(1))
        if network.not_gated is not None:
            self.notes.append(f"the model's attention cannot be gated: {network.not_gated}")

    def case(self, rows: Any, positions: Tensor | None = None) -> Case:
        questions = _questions(rows)
        for question in questions:
            self._require_fit(question)
        width = max(len(question.sources) for question in questions)
        every = torch.arange(len(questions))
        scorer = Scorer(self.network, questions)
        problem = scorer.problem(every, torch.full_like(every, WHOLE), width)
        return self._case(problem, questions, lambda one: self.network.answer(one).text)

    def aimed(
        self, rows: Any, target: Any, positions: Tensor | None = None, known: Any = None
    ) -> tuple[Case, Tensor]:
        if target is not None:
            raise UsageError('the target does not apply to answers; give the row an "answer"')
        case, outputs = super().aimed(rows, target, positions, known)
        is_cut = any(self.network.answer(question).is_cut for question in _questions(rows))
        return replace(case, notes=(_CUT,) if is_cut else ()), outputs

    def answer(self, rows: Any, positions: Tensor) -> Tensor:
        short = [[self._shortened(question)] for question in _questions(rows)]
        return super().answer(np.array(short, dtype=object), positions)

    def own_answer(self, rows: Any) -> Tensor:
        return torch.stack([self._own(self._shortened(question)) for question in _questions(rows)])

    def parts(self, case: Case, row: int) -> tuple[list[str], Problem | None]:
        scorer = case.problem.adapter
        sentences = [text for text, _ in self.network.answer(scorer.questions[row]).sentences]
        if len(sentences) == 1:
            return sentences, None
        each = torch.arange(len(sentences))
        return sentences, scorer.problem(torch.full_like(each, row), each, case.problem.features)

    def _require_fit(self, question: Question) -> None:
        if question.is_conversation and self.options.prompt is not None:
            raise UsageError(f"{question.where} has messages, to which the prompt does not apply")
        self.network.require_room(question)

    def _shortened(self, question: Question) -> Question:
        """With its first few sources, and the answer that it has with all of them."""
        answer = self.network.answer(question).text
        return replace(question.shortened(_JUDGED_SOURCES), answer=answer)

    def _own(self, question: Question) -> Tensor:
        """By the library's own template, and one plain call."""
        prompts, model = self.network.prompts, self.network.model
        if prompts.is_chat:
            settings = {"add_generation_prompt": True, "return_dict": True}
            encoded = prompts.own.apply_chat_template(prompts.messages(question), **settings)
        else:
            encoded = prompts.own(prompts.text(question))
        prompt, answer = list(encoded["input_ids"]), self.network.answer(question).ids
        as_ids = partial(torch.tensor, device=self.network.device)
        if prompts.apart:
            logits = model(input_ids=as_ids([prompt]), labels=as_ids([answer])).logits[0]
        else:
            logits = model(input_ids=as_ids([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return log_probabilities(logits, answer).sum()[None]


class AnsweringFunction(Answers):
    """A function from a list of rows, each without some of its sources, to their scores."""

    asked: functions.Asked
    travels = False  # a worker would not know what has been asked

    @classmethod
    def recognises(cls, model: Any, data: Any, options: Options) -> bool:
        """With `by="word"`, a table's contexts and questions are pairs of texts."""
        is_plain = not isinstance(model, nn.Module) and not calls.is_pipeline(model)
        if not is_plain or estimator_of(model) is not None or options.tokenizer is not None:
            return False
        is_table = hasattr(data, "columns") or (is_path(data) and not is_json_lines(data))
        return not (is_table and options.by == "word") and holds_questions(data, options)

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.options.refuse("a function of rows", "prompt", "precision")
        self.options.refuse_gpu("a function of rows")
        self.asked = functions.Asked(recipe.loaded.model)
        self.predictor = Predictor(self.asked)
        try:
            count = self.own_answer(recipe.sample.first(1)[0]).shape[1]
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"the function fails on a list of rows: {describe(error)}") from error
        if count != 1:
            raise UsageError(f"the function must return one score for each row, not {count}")
        self.outputs = Outputs((1,), "the function's score")

    def case(self, rows: Any, positions: Tensor | None = None) -> Case:
        questions = _questions(rows)
        writers = [question.keeping for question in questions]
        rewriting = functions.Rewriting(self.asked.function, self.predictor, writers)
        names = [question.sources for question in questions]
        problem = rewriting.problem(names, self.options.batch or functions.BATCH)
        return self._case(problem, questions, lambda question: question.answer or "")

    def own_answer(self, rows: Any) -> Tensor:
        return functions.answer(self.predictor, [dict(one.row) for one in _questions(rows)])

    def errors(self, case: Case) -> Tensor:
        return functions.errors(case)

    def parts(self, case: Case, row: int) -> tuple[list[str], None]:
        """It gives one score, so the answer is cited as a whole."""
        assert case.show is not None
        return [case.show(row).answer or ""], None


def _questions(rows: Any) -> list[Question]:
    return list(np.asarray(rows, dtype=object)[:, 0])


def _shown(questions: list[Question], answer: Callable[[Question], str], row: int) -> Shown:
    one = questions[row]
    return Shown(one.sources, question=one.question, answer=answer(one))
