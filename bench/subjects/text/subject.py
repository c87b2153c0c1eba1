"""The two subjects of text: a network with its tokenizer, and a model that takes strings."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, SupportsInt

import numpy as np
import torch
from torch import Tensor, nn

from bench.core import batching
from bench.core.case import Case, Shown
from bench.core.models import Model, WithArguments, call
from bench.core.problem import Problem
from bench.core.removal import Filling
from bench.core.seeding import content_digest
from bench.errors import UsageError, describe
from bench.subjects import checks, lineups
from bench.subjects.files.sample import Sample, Size
from bench.subjects.files.source import Source
from bench.subjects.models import embeddings
from bench.subjects.models.estimators import estimator_of, own_margin, predictor_of
from bench.subjects.models.scales import EVIDENCE_ROWS, in_precision, telling_outputs
from bench.subjects.options import Options
from bench.subjects.rows import listing, names_of
from bench.subjects.subject import Recipe, Subject
from bench.subjects.targets import Outputs

from . import calls, functions, words
from .network import DELETED, Network, generates
from .outputs import NextToken, scaled
from .reading import holds_texts, names_file, open_texts
from .tokens import Tokens

ESTIMATOR_BATCH = 1024
_UNITS = ("token", *words.UNITS)
_IN_CALL = 64  # texts; a call holds their embeddings, and later ones may be longer
_DELETION = "the text with its words deleted"
_NO_GRADIENTS = (
    "the model does not read its words through embedding layers alone, so it gives no gradients"
)
_CUT = "the model's own settings cut long texts, and the words that are cut off get 0"
_NO_PAIRS = "fixed names one text of a pair, and these texts are not pairs"
_CHAT = "in a chat prompt only the user's turns are features, and the rest stays fixed"


class Texts(Subject):
    """Rows are strings (rows, 1), or (rows, 2) for pairs, in an array or a DataFrame."""

    most_in_call = _IN_CALL
    removal: Filling

    @classmethod
    def recognises(cls, model: Any, data: Any, options: Options) -> bool:
        if isinstance(data, Tensor) or (isinstance(data, np.ndarray) and data.dtype.kind == "f"):
            return False  # whatever the options say, which are then refused
        if options.tokenizer is not None or (options.by or "").strip().lower() in _UNITS:
            return True
        if calls.is_pipeline(model) or calls.is_cross_encoder(model):
            return model.tokenizer is not None
        if (estimator := estimator_of(model)) is not None and _vectorises(estimator):
            return True
        return (estimator is None or not _is_table(data)) and holds_texts(data, options)

    @classmethod
    def open(cls, model: Any, data: Any, options: Options) -> AbstractContextManager[Source]:
        return open_texts(data, options, pairs=calls.is_cross_encoder(model))

    @classmethod
    def sampled(
        cls, model: Any, data: Any, options: Options, size: Size, stack: ExitStack
    ) -> tuple[Source, Sample]:
        """For a command, a string always names a file."""
        data = Path(data) if isinstance(data, str) else data
        return super().sampled(model, data, options, size, stack)

    @classmethod
    def whole(cls, model: Any, data: Any, options: Options) -> Any:
        with cls.open(model, data, options) as source:
            rows = source.whole("texts")
        for note in source.notes:
            warnings.warn(note, stacklevel=4)
        return rows

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        options = recipe.options
        options.refuse("texts", "background", "shape", "group", "groups", "processor", "prompt")
        self.unit = (options.by or "word").strip().lower()
        if self.unit not in _UNITS:
            raise UsageError(
                f"by must be word or token, sentence or paragraph for texts, not {options.by!r}"
            )
        self.fixed = _fixed(options.fixed, recipe.sample.rows)

    @property
    def lineup(self) -> lineups.Lineup:
        return lineups.TEXT

    def prepared(self, rows: Any) -> Any:
        options = self.options
        if not names_file(rows) and not hasattr(rows, "columns"):
            options = replace(options, drop=(), id=None, as_text=())
        rows = self.whole(self.recipe.loaded.model, rows, options)
        if self.fixed is not None and rows.shape[1] != 2:
            raise UsageError(_NO_PAIRS)
        return rows


class Tokenised(Texts):
    """Explained through its embeddings where words are masked, and otherwise through its ids.

    own: the judge. network: the same model, on batches.
    longest: the most tokens that the model has been seen to take.
    padded: the ranges of lengths in which the effect of padding has been tried.
    bases: cached outputs on the reference.
    """

    @classmethod
    def recognises(cls, model: Any, data: Any, options: Options) -> bool:
        is_network = isinstance(model, nn.Module) or calls.is_cross_encoder(model)
        has_ids = is_network or calls.is_pipeline(model) or options.tokenizer is not None
        suits = has_ids and not calls.needs_predict(model)
        return suits and super().recognises(model, data, options)

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.own = own = calls.call_of(recipe.loaded.model, self.options)
        if getattr(own.model, "can_generate", bool)() and not generates(own.model):
            raise UsageError(
                "an encoder-decoder is explained by its answers, so give it rows with a context "
                "and a question"
            )
        self.tokenizer = tokenizer = own.tokenizer
        self.network = network = Network(own.model, tokenizer.own, tokenizer.filler)
        self.limit = own.limit()
        self.longest = 0
        self.pass_tokens = 0
        self.padded: list[tuple[int, int]] = []
        self.bases: dict[str, Tensor] = {}
        # The shortest of some real texts shows how the model is to be called.
        rows, positions = recipe.sample.first(_IN_CALL)
        texts = _cells(rows)
        found = self._tokens(texts, positions)
        short = found.lengths.argsort(stable=True)[:EVIDENCE_ROWS].tolist()
        one = self._tokens(texts[short[:1]], positions[short])
        answer = self._own_logits(texts[short[0]], positions[short[0]], one.lengths[0])
        self.longest = int(one.lengths[0])
        network.find_lookups(one.ids, self._beside_vectors(one), one.arguments(), _last(answer))
        evidence = partial(self._evidence, texts[short], positions[short])
        self.scaled, self.outputs = scaled(network, own, answer, evidence, self.options)
        self.model = in_precision(self.scaled, self.options.precision)
        self._check_lengths(found, texts, positions, _baseline(self.options) == "delete")

    def removal_of(self, options: Options) -> Filling:
        if _baseline(options) == "delete":
            return Filling(_DELETION, DELETED)
        if not self.network.lookups and _NO_GRADIENTS not in self.notes:
            self.notes.append(_NO_GRADIENTS)
        filler = self.tokenizer.filler
        text = self.tokenizer.own.decode([filler])
        return Filling(f"the text with {text!r} for each token", filler)

    def own_answer(self, rows: Any) -> Tensor:
        if self.scaled.is_own and self.own.has_scores:
            return torch.cat([self.own.answer(row, scores=True) for row in _cells(rows)])
        logits = torch.cat([_last(self.own.answer(row)) for row in _cells(rows)])
        values: Tensor = self.scaled.scale(logits)
        return values

    def case(self, rows: Any, positions: Tensor | None = None) -> Case:
        texts = _cells(rows)
        positions = torch.arange(len(texts)) if positions is None else positions
        found = self._tokens(texts, positions)
        self._check_lengths(found, texts, positions, self.removal.code == DELETED)
        problem = self._problem(self.model, found, self.removal.code)
        batch = self.options.batch or self._batch(problem, found.lengths)
        if _CHAT not in self.notes and any(map(self.tokenizer.turns, texts)):
            self.notes.append(_CHAT)
        problem = replace(problem, batch=batch, batch_fitted=not self.options.batch)
        return _case(problem, found.names, [_CUT] if found.is_cut else [])

    def aimed(
        self, rows: Any, target: Any, positions: Tensor | None = None, known: Any = None
    ) -> tuple[Case, Tensor]:
        """A language model's next word is spelt as it would follow each text."""
        if isinstance(self.outputs, NextToken) and target is not None:
            named = np.ravel(target.cpu() if isinstance(target, Tensor) else target)
            if len(named) in (1, len(rows)):
                gaps = [self.tokenizer.gap_after(row[-1]) for row in _cells(rows)]
                target = list(map(self.outputs.column, np.resize(named, len(rows)).tolist(), gaps))
        return super().aimed(rows, target, positions, known)

    def content(self, rows: Any) -> Tensor:
        return self._tokens(_cells(rows), self.recipe.sample.positions).ids

    @property
    def second_baseline(self) -> str:
        return "mask" if self.removal.code == DELETED else "delete"

    def base_values(self, case: Case) -> Tensor:
        """Without their words, texts of one length are mostly the same, so their value is kept."""
        model = case.problem.model
        if len(case.problem.inputs) > 1 or not isinstance(model, WithArguments):
            return super().base_values(case)
        targets = [] if case.targets is None else [case.targets]
        key = content_digest([case.problem.baseline, *model.arguments.values(), *targets])
        if key not in self.bases:
            self.bases[key] = super().base_values(case)
        return self.bases[key]

    def _tokens(self, texts: np.ndarray, positions: Tensor) -> Tokens:
        pad, device = self.network.pad, self.own.device
        found = self.tokenizer.tokenised(texts, self.unit, self.fixed, pad, device)
        if [] in found.names:
            row = found.names.index([])
            text = words.quoted(texts[row, 0], positions[row])
            raise UsageError(f"{text} holds nothing that the tokenizer keeps; remove it")
        row, length = int(found.lengths.argmax()), int(found.lengths.max())
        if length > self.limit:
            raise UsageError(
                f"{words.quoted(texts[row, 0], positions[row])} has {length:,} tokens, and the "
                f"model takes at most {self.limit:,}; shorten or split it"
            )
        return found

    def _own_logits(self, texts: Sequence[str], position: Tensor, length: SupportsInt) -> Tensor:
        try:
            return self.own.answer(texts)
        except UsageError:
            raise
        except Exception as error:
            fix = "it must take the ids first, and may take attention_mask and token_type_ids"
            raise UsageError(
                f"{words.quoted(texts[0], position)} has {int(length):,} tokens, and the model "
                f"fails on it ({describe(error)}); {'change its length' if self.longest else fix}"
            ) from error

    def _check_lengths(
        self, found: Tokens, texts: np.ndarray, positions: Tensor, deleting: bool
    ) -> None:
        """Try each wider range of lengths: the model may have a limit, and padding may matter."""
        network, width = self.network, found.ids.shape[1]
        if self.limit == calls.NO_LIMIT and width > self.longest:
            row = int(found.lengths.argmax())
            self._own_logits(texts[row], positions[row], width)
            self.longest = width
        shortest = 0 if deleting else int(found.lengths.min())
        library_pads = bool(self.tokenizer.settings.get("padding"))
        if any(low <= shortest and width <= high for low, high in self.padded):
            return
        if shortest == width and not library_pads:
            return
        row = int(found.lengths.argmin())
        own = _last(self._own_logits(texts[row], positions[row], found.lengths[row]))
        if library_pads:  # which we leave out, as it takes time and should change nothing
            ours = network(found.ids[[row]], **found.arguments([row])).cpu()
            checks.require_own_answer(ours, lambda: own, positions[[row]], network.model, None)
        # Also with one token less, since models that pool tokens see padding at every other length.
        whole, emptied = found.ids[row], found.without_words(DELETED)[row]
        shorter = whole.index_fill(0, found.groups[row].argmax()[None], DELETED)
        rows = torch.stack([whole, shorter, emptied] if deleting else [whole, shorter])
        network.check_padding(rows, found.arguments([row] * len(rows)), own)
        if deleting:
            try:
                network(emptied[None], **found.arguments([row]))
            except Exception as error:
                raise UsageError(f"the model fails on {_DELETION}: {describe(error)}") from error
        self.padded.append((shortest, width))

    def _beside_vectors(self, found: Tokens) -> Tensor:
        """The ids that go with embeddings. A classifier finds a text's end by those of padding."""
        masked = found.without_words(self.tokenizer.filler)
        return masked.where(found.ids != self.network.pad, found.ids)

    def _problem(self, model: Model, found: Tokens, code: int) -> Problem:
        removed = found.without_words(code)
        # Words that were cut off are features too, although they have no tokens.
        problem = partial(Problem, group_count=max(map(len, found.names)))
        if code == DELETED or not self.network.lookups:
            model = WithArguments(model, **found.arguments())
            return problem(model, found.ids, removed, groups=found.groups, codes=["the tokens"])
        vectors = partial(embeddings.vectors_of, self.network.model, self.network.lookups)
        model = WithArguments(model, ids=self._beside_vectors(found), **found.arguments())
        return problem(model, vectors(found.ids), vectors(removed), groups=found.groups[..., None])

    def _evidence(self, texts: np.ndarray, positions: Tensor) -> Tensor:
        problem = self._problem(self.network, self._tokens(texts, positions), self.tokenizer.filler)
        problem = problem.take(torch.arange(EVIDENCE_ROWS) % len(texts))
        return telling_outputs(problem.model, problem.inputs)

    def _batch(self, problem: Problem, lengths: Tensor) -> int:
        """Measured once, in tokens, since later texts may be of other lengths."""
        longest = int(lengths.max())
        if not self.pass_tokens:
            widest = problem.take(lengths.argmax()[None])
            self.pass_tokens = batching.fitted(widest).batch_rows * longest
        return max(1, self.pass_tokens // longest)


class Strings(Texts):
    """An estimator or a function that takes a list of strings. A word is removed by deleting it."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        model, options = recipe.loaded.model, recipe.options
        options.refuse("a model that takes strings", "precision")
        options.refuse_gpu("a model that takes strings")
        if calls.is_cross_encoder(model):
            model = partial(model.predict, show_progress_bar=False)
        self.original = model
        if estimator_of(model) is None:
            self.asked = model = functions.Asked(model)
            self.travels = False  # a worker would not know what has been asked
        answer = partial(functions.answer, texts=_as_given(recipe.sample.first(3)[0]))
        predictor = predictor_of(model, options.output)
        is_method = model is not predictor.owner
        if options.output is None and predictor.output == "probability" and not is_method:
            predictor = predictor_of(model, "margin")
        try:
            self.predictor = predictor = own_margin(predictor, answer)
            count = answer(predictor).shape[1]
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"the model fails on a list of texts: {describe(error)}") from error
        self.outputs = Outputs((count,), predictor.about, predictor.classes, predictor.default)
        self.batch = options.batch or (ESTIMATOR_BATCH if predictor.method else functions.BATCH)

    def removal_of(self, options: Options) -> Filling:
        if self.unit == "token" or _baseline(options) == "mask":
            raise UsageError(
                "a model that takes strings has no tokens and no mask token, so its features are "
                "words, sentences or paragraphs, and its baseline is delete"
            )
        return Filling(_DELETION, 0)

    def own_answer(self, rows: Any) -> Tensor:
        own: Tensor = call(lambda _: self.predictor.own(_as_given(rows)), torch.empty(0))
        return own

    def case(self, rows: Any, positions: Tensor | None = None) -> Case:
        units = [None if part == self.fixed else self.unit for part in range(rows.shape[1])]
        split = [list(map(words.Split.of, row, units)) for row in _cells(rows)]
        names = [list(chain.from_iterable(text.words for text in row)) for row in split]
        writers = [partial(_keeping, row) for row in split]
        rewriting = functions.Rewriting(self.original, self.predictor, writers)
        return _case(self.removal.applied(rewriting.problem(names, self.batch)), names)

    def errors(self, case: Case) -> Tensor | None:
        return None if self.asked is None else functions.errors(case)


def _keeping(texts: list[words.Split], present: Sequence[bool]) -> str | tuple[str, ...]:
    kept = words.keeping(texts, present)
    return kept[0] if len(kept) == 1 else tuple(kept)


def _fixed(given: Any, rows: Any) -> int | None:
    """The position in a pair that a column's name or a number stands for."""
    if given is None:
        return None
    if rows.shape[1] != 2:
        raise UsageError(_NO_PAIRS)
    known = [*(names_of(rows) or ()), "0", "1"]
    if str(given) not in known:
        raise UsageError(f"fixed must be one of {listing(known)}, not {given!r}")
    return known.index(str(given)) % 2


def _cells(rows: Any) -> np.ndarray:
    return np.asarray(rows, dtype=object)


def _as_given(rows: Any) -> list[Any]:
    return [row[0] if len(row) == 1 else tuple(row) for row in _cells(rows)]


def _last(answer: Tensor) -> Tensor:
    """(1, outputs) of a model's answer for one text. A language model's is for its last token."""
    return answer[:, -1] if answer.ndim == 3 else answer.reshape(1, -1)


def _baseline(options: Options) -> str | None:
    if options.baseline is not None and options.word not in ("mask", "delete"):
        given = options.word or type(options.baseline).__name__
        raise UsageError(f"the baseline must be mask or delete for texts, not {given!r}")
    return options.word


def _case(problem: Problem, names: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> Case:
    """names: of each row's features."""
    problem, show = replace(problem, kind="text"), partial(_shown, names)
    return Case("texts", problem, notes=tuple(notes), players_only=True, show=show)


def _shown(names: Sequence[Sequence[str]], row: int) -> Shown:
    return Shown(names[row])


def _is_table(data: Any) -> bool:
    """Rows of several cells, which for an estimator are never pairs of texts."""
    if isinstance(data, list | tuple):
        return any(not isinstance(row, str) for row in data[:1])
    return getattr(data, "ndim", 0) > 1


def _vectorises(estimator: Any) -> bool:
    """Whether it holds one of scikit-learn's vectorisers, and was not fitted on columns."""
    if hasattr(estimator, "n_features_in_") or hasattr(estimator, "feature_names_in_"):
        return False
    with suppress(AttributeError, TypeError):
        steps = estimator.get_params().values()
        on_columns = any(hasattr(step, "remainder") for step in steps)  # a ColumnTransformer
        return any(hasattr(step, "build_analyzer") for step in steps) and not on_columns
    return False
