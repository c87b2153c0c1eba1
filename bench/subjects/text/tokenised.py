"""A network with a tokenizer."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.core import batching
from bench.core.case import Case
from bench.core.models import Model, WithArguments, weights
from bench.core.problem import Problem
from bench.core.removal import Filling, Removal
from bench.core.seeding import content_digest
from bench.errors import UsageError, describe
from bench.subjects.models import embeddings, networks
from bench.subjects.models.estimators import estimator_of
from bench.subjects.models.scales import EVIDENCE_ROWS, in_precision, telling_outputs
from bench.subjects.options import Options
from bench.subjects.subject import Recipe

from . import tokens, words
from .network import DELETED, InRowsType, Network
from .outputs import scaled
from .texts import Texts, baseline_of, is_pipeline, text_case, unit_of

_PIPELINES = ("text-classification", "sentiment-analysis", "text-generation")
_NO_LIMIT = 10**9
_OPENING = 4  # words


class Tokenised(Texts):
    """Explained through its embeddings where words are masked, and otherwise through its ids."""

    @classmethod
    def recognises(cls, model: Any, data: Any, options: Options) -> bool:
        has_ids = (
            options.tokenizer is not None or isinstance(model, nn.Module) or is_pipeline(model)
        )
        return has_ids and super().recognises(model, data, options)

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        texts, options = recipe.sample.rows, recipe.options
        model, tokenizer = _with_tokenizer(recipe.loaded.model, options.tokenizer)
        self._bases: dict[str, Tensor] = {}
        self.tokenizer = tokenizer = tokens.usable(tokenizer)
        self.unit = unit_of(options)
        self.deleting = baseline_of(options, "mask") == "delete"
        self.filler = tokens.filler(tokenizer)
        self.batch = options.batch
        self.pass_tokens: int | None = None
        model = networks.private(model, options.device) if isinstance(model, nn.Module) else model
        self.device = next((part.device for part in weights(model)), options.device or "cpu")
        self.limit, self.longest_taken = _limit(model, tokenizer), 0
        start = _first_id(tokenizer.bos_token_id, tokenizer.eos_token_id, self.filler)
        self.network = Network(model, _padding(model, tokenizer), start)
        cut = np.vectorize(words.opening, otypes=[object])
        openings = cut(texts[np.arange(EVIDENCE_ROWS) % len(texts)], _OPENING)
        with torch.no_grad():
            answer = self._learn(max(openings, key=lambda parts: min(map(len, parts))))
            evidence = partial(self._evidence, openings)
            on_scale, self.outputs = scaled(self.network, answer, evidence, tokenizer, options)
        self.model = in_precision(InRowsType(on_scale), options.precision)

    def removal_of(self, options: Options) -> Removal:
        if self.deleting:
            return Filling("the text with its words deleted", DELETED)
        about = f"the text with {self.tokenizer.decode([self.filler])!r} for each token"
        return Filling(about, self.filler)

    def under(self, options: Options) -> Any:
        return replace(self.recipe, options=options).build()

    def own_answer(self, rows: np.ndarray) -> Tensor:
        return torch.cat([self.answer(rows[[at]], torch.tensor([at])) for at in range(len(rows))])

    def base_values(self, case: Case) -> Tensor:
        """Without their words, texts of one length are mostly the same, so their value is kept."""
        model = case.problem.model
        if len(case.problem.inputs) > 1 or not isinstance(model, WithArguments):
            return super().base_values(case)
        targets = [] if case.targets is None else [case.targets]
        key = content_digest([case.problem.baseline, *model.arguments.values(), *targets])
        if key not in self._bases:
            self._bases[key] = super().base_values(case)
        return self._bases[key]

    def case(self, rows: np.ndarray, positions: Tensor | None = None) -> Case:
        found = self._tokens(rows)
        self._require_fit(found, rows, positions)
        problem = self._problem(self.model, found)
        batch = self._batch(problem, found.lengths)
        return text_case(replace(problem, batch=batch, batch_fitted=not self.batch), found.names)

    def _problem(self, model: Model, found: tokens.Tokens) -> Problem:
        removed = found.without_words(DELETED if self.deleting else self.filler)
        if not self.network.lookups:
            model = WithArguments(model, **found.arguments)
            return Problem(model, found.ids, removed, groups=found.groups, codes=["the tokens"])
        vectors = partial(embeddings.vectors_of, self.network.model, self.network.lookups)
        model = WithArguments(model, ids=removed, **found.arguments)
        return Problem(model, vectors(found.ids), vectors(removed), groups=found.groups[..., None])

    def _evidence(self, texts: np.ndarray) -> Tensor:
        problem = self._problem(self.network, self._tokens(texts))
        return telling_outputs(problem.model, problem.inputs)

    def _tokens(self, texts: np.ndarray) -> tokens.Tokens:
        return tokens.tokenised(self.tokenizer, texts, self.unit, self.network.pad, self.device)

    def _require_fit(self, found: tokens.Tokens, rows: np.ndarray, places: Tensor | None) -> None:
        def text(row: int) -> str:
            return words.quoted(rows[row, 0], row if places is None else int(places[row]))

        if [] in found.names:
            empty = text(found.names.index([]))
            raise UsageError(f"{empty} holds nothing that the tokenizer keeps; remove it")
        row, length = int(found.lengths.argmax()), int(found.lengths.max())
        if fault := self._failure(found, row):
            raise UsageError(
                f"{text(row)} has {length:,} tokens, and the model {fault}; shorten or split it"
            )

    def _failure(self, found: tokens.Tokens, row: int) -> str | None:
        """What the model makes of the longest row. One that states no limit may still have one."""
        if found.lengths[row] > self.limit:
            return f"takes at most {self.limit:,}"
        if self.limit == _NO_LIMIT and found.lengths[row] > self.longest_taken:
            own = {name: values[row, None] for name, values in found.arguments.items()}
            try:
                with torch.no_grad():
                    self.network.answer(found.ids[row, None], **own)
            except (IndexError, RuntimeError, AssertionError, ValueError) as error:
                return f"fails on it ({describe(error)})"
            self.longest_taken = int(found.lengths[row])
        return None

    def _batch(self, problem: Problem, lengths: Tensor) -> int:
        """Measured once, in tokens, since later texts may be of other lengths."""
        longest = int(lengths.max())
        if self.batch is None and self.pass_tokens is None:
            widest = problem.take(lengths.argmax()[None])
            self.pass_tokens = batching.fitted(widest).batch_rows * longest
        return self.batch or max(1, (self.pass_tokens or 0) // longest)

    def _learn(self, text: np.ndarray) -> Tensor:
        """Find the quickest way to call the model that gives its own answer, and return that."""
        network = self.network
        probe = np.array([text, [f"{part} {part}" for part in text]], dtype=object)
        alone, both = self._tokens(probe[:1]), self._tokens(probe)
        try:
            run = partial(network.answer, alone.ids, **alone.arguments)
            lookups = embeddings.lookups_of(network.model, run, alone.ids)
            answer = run()
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"the model fails on the tokenizer's ids ({describe(error)}); it must take them "
                "first, and may take attention_mask and token_type_ids by those names"
            ) from error
        expected = answer[0, -1] if answer.ndim == 3 else answer.reshape(-1)
        ways = [lookups, []] if lookups and not self.deleting else [[]]
        for way, ignores_padding in product(ways, (True, False)):
            network.lookups, network.ignores_padding = way, ignores_padding
            with suppress(Exception):  # the last way needs nothing that `run` did not
                problem = self._problem(network, both)
                if embeddings.agree(problem.model(problem.inputs)[0], expected):
                    break
        if not network.lookups and not self.deleting:
            self.notes.append(
                "the model does not read its words through embedding layers alone, so it gives no "
                "gradients"
            )
        return answer


def _with_tokenizer(model: Any, tokenizer: Any) -> tuple[Any, Any]:
    tokenizer = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
    if is_pipeline(model):
        if model.task not in _PIPELINES:
            raise UsageError(
                f"a pipeline for {model.task} cannot be explained as it is; wrap it in a function "
                "from a list of texts to their scores"
            )
        model = model.model
    if tokenizer is None:
        raise UsageError("a torch module needs its tokenizer to take texts: give tokenizer=...")
    if estimator_of(model) is not None or not callable(model):
        raise UsageError("a tokenizer goes with a torch module, or a function of its ids")
    return model, tokenizer


def _first_id(*ids: Any) -> int:
    return next(token for token in ids if isinstance(token, int))


def _padding(model: Any, tokenizer: Any) -> int:
    config: Any = getattr(model, "config", None)
    own = getattr(config, "pad_token_id", None)
    pad = _first_id(own if own != -1 else None, tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    if isinstance(model, nn.Module) and own is None and hasattr(config, "pad_token_id"):
        config.pad_token_id = pad  # without one, a classifier on GPT-2 takes one row at a time
    return pad


def _limit(model: Any, tokenizer: Any) -> int:
    """The most tokens that the model takes."""
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    known = [positions, tokenizer.model_max_length, _NO_LIMIT]
    return min(limit for limit in known if isinstance(limit, int) and limit > 0)
