"""A language model of transformers, as the log-probabilities of an answer's tokens."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import takewhile
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.core.models import call
from bench.errors import UsageError
from bench.subjects.models import embeddings
from bench.subjects.models.wrappers import Around
from bench.subjects.text.network import arguments_of

from .prompts import OUTSIDE, Answer, Prompts
from .questions import Question

MOST_NEW_TOKENS = 256
_REMEMBERED = 10_000  # answers


@dataclass(frozen=True)
class Past:
    """Each layer's keys and values, (1, heads, tokens, width), after a causal model read `ids`."""

    ids: list[int]
    layers: list[tuple[Tensor, Tensor]]

    def shared_with(self, ids: Sequence[int]) -> int:
        pairs = zip(self.ids, ids, strict=False)
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


class Latest(dict[Question, Past]):
    """The latest pass, which the next on the same question starts from.

    A copy is empty, so that each method pays for itself.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class KnownAnswers(dict[bytes, Answer]):
    """The latest answers, by a hash of their rows. Copies of a model share them."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class LanguageModel(Around):
    """One prompt in each pass, so that nothing is padded.

    limit: the most tokens that it takes. halved: it runs in bfloat16.
    resumes: it is seen to give the same answer when it starts from a `Past`.
    not_gated: why its attention cannot be gated or read, if that is so.
    """

    def __init__(self, model: Any, prompts: Prompts, limit: int, *, halved: bool) -> None:
        super().__init__(model)
        self.prompts = prompts
        self.limit = limit
        self.halved = halved
        self.takes = arguments_of(model)
        self.resumes = False
        self.not_gated: str | None = None
        self.latest = Latest()
        self.answers = KnownAnswers()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def require_room(self, question: Question) -> None:
        prompt = len(self.prompts.ids(question))
        answer = 1 if question.answer is None else len(self.answer(question).ids)
        length = max(prompt, answer) if self.prompts.apart else prompt + answer
        if length > self.limit:
            raise UsageError(
                f"{question.where} has {length:,} tokens with its prompt and answer, and the model "
                f"takes at most {self.limit:,}; shorten its context"
            )

    def answer(self, question: Question) -> Answer:
        """The row's own, or else the model's greedy one."""
        key = blake2b(ascii((self.prompts.text(question), question.answer)).encode()).digest()
        if key not in self.answers:
            if len(self.answers) >= _REMEMBERED:
                del self.answers[next(iter(self.answers))]
            find = self._generate if question.answer is None else self.prompts.given_answer
            self.answers[key] = find(question)
        return self.answers[key]

    def _generate(self, question: Question) -> Answer:
        prompt = self.prompts.ids(question)
        ends = self.model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), self.prompts.own.eos_token_id]
        ends = [token for token in ends if token is not None]
        start = 1 if self.prompts.apart else len(prompt)
        ids = self._tensor(prompt)
        with torch.no_grad(), self._precision():
            made = self.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                num_beams=1,
                max_new_tokens=min(MOST_NEW_TOKENS, self.limit - start),
                eos_token_id=ends or None,
                pad_token_id=ends[0] if ends else 0,
                output_logits=True,
                return_dict_in_generate=True,
            )
        tokens = made.sequences[0, start:].tolist()
        has_ended = tokens[-1] in ends
        tokens = tokens[:-1] if has_ended else tokens
        answer = self.prompts.answer(tokens, question)
        values = log_probabilities(torch.cat(made.logits[: len(tokens)]), tokens).cpu()
        return replace(answer, is_cut=not has_ended, log_probabilities=values)

    def deleting(self, question: Question, present: Sequence[bool]) -> Tensor:
        """(answer's tokens,): their log-probabilities, with only the `present` sources."""
        prompt, answer = self.prompts.ids(question, present), self.answer(question)
        if all(present) and answer.log_probabilities is not None:
            return answer.log_probabilities.to(self.device)
        with torch.no_grad():
            values, past = self.run(prompt, answer.ids, self.latest.get(question), keep=True)
        self.latest = Latest({} if past is None else {question: past})
        return values

    def scaling(self, question: Question, scales: Tensor) -> Tensor:
        """The same, with each source's embeddings multiplied by its scale. 0 deletes it."""
        present = (scales != 0).tolist()
        prompt, answer = self.prompts.ids(question, present), self.answer(question).ids
        owners = self.prompts.owners(question, present) if any(present) else []
        factors = by_token(scales, self.padded(owners, prompt, answer), 1.0)[:, None]
        reader = self.model.get_encoder() if self.prompts.apart else self.model

        def scale(_: nn.Module, __: Any, vectors: Tensor) -> Tensor:
            return vectors * factors.to(vectors) if vectors.shape[1] == len(factors) else vectors

        with reader.get_input_embeddings().register_forward_hook(scale):
            return self.run(prompt, answer)[0]

    def padded(self, owners: list[int], prompt: list[int], answer: list[int]) -> Tensor:
        """A prompt's owners, for all the tokens that the answer can attend to in one sequence."""
        length = len(prompt) + (0 if self.prompts.apart else len(answer))
        return self._tensor(owners + [OUTSIDE] * (length - len(owners)))[0]

    def predicting(self, answer: list[int]) -> slice:
        """The positions, among those that a pass runs, which predict the answer's tokens."""
        return slice(len(answer)) if self.prompts.apart else slice(-len(answer) - 1, -1)

    def run(
        self,
        prompt: list[int],
        answer: list[int],
        past: Past | None = None,
        *,
        most: int | None = None,
        keep: bool = False,
        copies: int = 1,
    ) -> tuple[Tensor, Past | None]:
        """One pass. It leaves out the first tokens that `past` has read, but no more than `most`.

        keep: also return this pass's own past, if the model can start from one.
        copies: of the sequence, in a batch. With several, the values are (copies, tokens).
        """
        given: dict[str, Any] = {"use_cache": False} if "use_cache" in self.takes else {}
        ids, start, cache = prompt, 0, None
        if self.prompts.apart:
            # The decoder's length must differ from the encoder's, to tell their attention apart.
            labels = answer + answer[-1:] * (len(answer) == len(prompt))
            given["labels"] = self._tensor(labels, copies)
        else:
            ids = prompt + answer
            if "logits_to_keep" in self.takes:
                given["logits_to_keep"] = len(answer) + 1
        if self.resumes and (keep or past is not None):
            start = 0 if past is None else past.shared_with(prompt[:-1][:most])
            cache = _cache_of(past, start, copies)
            given |= {"cache" if "cache" in self.takes else "past_key_values": cache}
            given["use_cache"] = True
        mask = self._tensor([1] * len(ids), copies)
        with self._precision():
            found = call(
                self.model, self._tensor(ids[start:], copies), attention_mask=mask, **given
            )
        values = log_probabilities(found.logits[:, self.predicting(answer)].squeeze(0), answer)
        if cache is None or not keep:
            return values, None
        return values, Past(ids, [(layer.keys, layer.values) for layer in cache.layers])

    def try_resuming(self, prompt: list[int], answer: list[int]) -> None:
        """Start passes from a past only if that is seen to change nothing."""
        # LongRoPE turns every position another way once a sequence is long.
        rope = getattr(self.model.config.get_text_config(), "rope_parameters", None)
        if self.prompts.apart or "longrope" in str(rope):
            return
        own, agrees = self.run(prompt, answer)[0], False
        self.resumes = True
        with suppress(Exception):  # such as a model with recurrent layers
            _, past = self.run(prompt, answer, keep=True)
            resumed, _ = self.run(prompt, answer, past, most=len(prompt) * 3 // 4)
            agrees = self.agree(resumed, own)
        self.resumes = agrees

    def agree(self, found: Tensor, expected: Tensor) -> bool:
        """Whether two passes' log-probabilities differ by no more than rounding."""
        is_rough = self.halved or next(self.parameters()).itemsize < 4
        kind = torch.bfloat16 if is_rough else torch.float32
        # Less 1, since the logits' rounding does not vanish where the model is sure.
        return embeddings.agree((found - 1).to(kind), (expected - 1).to(kind))

    def _precision(self) -> Any:
        return torch.autocast(self.device.type, torch.bfloat16) if self.halved else ExitStack()

    def _tensor(self, ids: list[int], copies: int = 1) -> Tensor:
        return torch.tensor([ids] * copies, dtype=torch.long, device=self.device)


def log_probabilities(logits: Tensor, answer: list[int]) -> Tensor:
    """logits: (..., answer's tokens, vocabulary)."""
    ids = torch.tensor(answer, dtype=torch.long, device=logits.device)
    return (
        logits.float().log_softmax(-1).gather(-1, ids.expand(logits.shape[:-1])[..., None])[..., 0]
    )


def by_token(values: Tensor, owners: Tensor, outside: float) -> Tensor:
    """(..., sources) -> (..., tokens): each source's value on its tokens."""
    return functional.pad(values, (0, 1), value=outside)[..., owners]  # OUTSIDE is the last


def _cache_of(past: Past | None, count: int, copies: int) -> Any:
    """Without a configuration it keeps every key, and a sliding window is left to the mask."""
    from transformers import DynamicCache

    cache = DynamicCache()
    for layer, both in enumerate(past.layers if past and count else ()):
        keys, values = (part[..., :count, :].expand(copies, -1, -1, -1) for part in both)
        cache.update(keys, values, layer)
    return cache
