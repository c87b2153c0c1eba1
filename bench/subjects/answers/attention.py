"""Reading and gating a language model's attention to its sources, whatever its code is like.

A gate g on a source adds log g to the attention scores of its tokens, as seen from outside it. That
is not deletion, so it serves methods and never metrics.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.autograd import grad
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bench.errors import Skip, describe

from .network import LanguageModel, Past, by_token
from .prompts import OUTSIDE
from .questions import Question

_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
_BLOCK = 1024  # tokens that are read at a time, since the gates take a number for each pair
_LEAK = 0.05  # the most of a source's effect that may pass its closed gate, in rough arithmetic


@dataclass(frozen=True)
class Context:
    """A question whose sources the model has read.

    owners: each attended token's source.
    past: up to the last source. Later passes run only the tokens after it, so they are quick, and
        their graphs are small. Without one, as for an encoder-decoder, they run everything.
    """

    network: LanguageModel
    prompt: list[int]
    answer: list[int]
    owners: Tensor
    sources: int
    past: Past | None = None

    @classmethod
    def of(cls, network: LanguageModel, question: Question, level: float = 1.0) -> Self:
        prompt, answer = network.prompts.ids(question), network.answer(question).ids
        owners = network.padded(network.prompts.owners(question), prompt, answer)
        if not network.prompts.apart:
            owners[0] = OUTSIDE  # heads park their spare attention there, whatever the token is
        return cls(network, prompt, answer, owners, len(question.sources)).read(level)

    @torch.no_grad()
    def read(self, level: float) -> Self:
        """With every source's gate at this level."""
        if not self.network.resumes:
            return self
        gates, past = torch.full((1, self.sources), level, device=self.owners.device), None
        end = max((self.owners != OUTSIDE).nonzero()[:, 0].tolist(), default=0) + 1
        for start in range(0, end, _BLOCK):
            owners = self.owners[: min(start + _BLOCK, end)]
            with _Attention(len(owners), partial(_shifts, gates, owners, start)):
                _, past = self.network.run(self.prompt[: len(owners)], [], past, keep=True)
        return replace(self, past=past)

    def gated(self, gates: Tensor) -> Tensor:
        """(settings, answer's tokens): their log-probabilities under gates (settings, sources)."""
        with _Attention(len(self.owners), partial(_shifts, gates, self.owners, 0)):
            values, _ = self.network.run(self.prompt, self.answer, self.past, copies=len(gates))
        return values.view(len(gates), -1)

    def slopes(self, levels: Sequence[float], parts: Sequence[slice]) -> Tensor:
        """(levels, parts, sources): of each part of the answer, with all gates at each level."""
        if len(levels) > 1 and len(self.owners) > _BLOCK:  # one graph at a time, for memory
            return torch.cat([self.slopes([level], parts) for level in levels])
        gates = torch.tensor(levels, device=self.owners.device)[:, None].repeat(1, self.sources)
        values = self.gated(gates.requires_grad_())
        totals = (values[:, tokens].sum() for tokens in parts)
        return torch.stack([grad(total, gates, retain_graph=True)[0] for total in totals], 1)

    @torch.no_grad()
    def attention(self) -> Tensor:
        """(answer's tokens, sources): their attention to each, averaged over heads and layers."""
        layers: list[Tensor] = []

        def keep(scores: Tensor) -> None:
            if not (self.network.prompts.apart and scores.shape[2] == len(self.owners)):
                own = scores[0, :, self.network.predicting(self.answer)]
                layers.append(own.float().softmax(2).mean(0))

        with _Attention(len(self.owners), lambda queries: 0.0, keep):
            self.network.run(self.prompt, self.answer, self.past)
        mean = torch.stack(layers).mean(0)
        totals = mean.new_zeros(len(mean), self.sources + 1)
        return totals.index_add_(1, self.owners - OUTSIDE, mean)[:, 1:]


def _shifts(gates: Tensor, owners: Tensor, start: int, queries: int) -> Tensor:
    """(settings, 1, queries or 1, keys). Queries other than those from `start` are in no source."""
    shifts = by_token(gates.log(), owners, 0.0)[:, None, None]
    if queries != len(owners) - start:
        return shifts
    return shifts.where(owners[start:, None] != owners, 0.0)


def why_not_gated(network: LanguageModel, question: Question) -> str | None:
    """None if an open gate gives the model's own answer, and a closed one hides its source.

    The question has one source.
    """
    try:
        context = Context.of(network, question)
        inside = (context.owners != OUTSIDE).tolist()
        pairs = zip(context.prompt, inside, strict=False)
        changed = [context.answer[-1] if is_source else token for token, is_source in pairs]
        own, _ = network.run(context.prompt, context.answer)
        own_changed, _ = network.run(changed, context.answer)
        with torch.enable_grad():
            gate = torch.ones(2, 1, device=network.device, requires_grad=True)
            opened = context.gated(gate)
            if not opened.requires_grad:
                return "its attention is not computed by torch's softmax or fused attention"
            grad(opened.sum(), gate)
        other = replace(context, prompt=changed).read(1.0)
        closed, closed_changed = (one.gated(torch.zeros_like(gate[:1])) for one in (context, other))
    except Skip as reason:
        return str(reason)
    except Exception as error:
        return f"it fails under a gate ({describe(error)})"
    if not network.agree(opened.detach(), own.expand(2, -1)):
        return "an open gate changes its answer"
    leak, effect = (closed - closed_changed).abs().max(), (own - own_changed).abs().max()
    if not (network.agree(closed, closed_changed) and leak <= _LEAK * effect + 1e-6):
        return "a source still reaches the answer through a closed gate"
    return None


class _Attention(TorchFunctionMode):
    """Within `with`, it changes all attention to so many `keys`, whether fused or by a softmax.

    shifts: the number of queries -> what is added to their scores.
    watch: is shown each layer's scores, (1, heads, queries, keys).
    """

    def __init__(
        self,
        keys: int,
        shifts: Callable[[int], Tensor | float],
        watch: Callable[[Tensor], None] | None = None,
    ) -> None:
        super().__init__()
        self.keys = keys
        self.shifts = cache(shifts)
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            if (args[1] if len(args) > 1 else kwargs["key"]).shape[-2] == self.keys:
                return self._fused(*args, **kwargs)
        elif func in _SOFTMAXES and args[0].ndim == 4 and args[0].shape[3] == self.keys:
            scores = (args[0] + self.shifts(args[0].shape[2])).to(args[0].dtype)
            if self.watch is not None:
                self.watch(scores)
            args = (scores, *args[1:])
        return func(*args, **kwargs)

    def _fused(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **others: Any,
    ) -> Tensor:
        mask = torch.zeros(query.shape[2], self.keys, device=query.device)
        if is_causal:
            attn_mask = torch.ones_like(mask, dtype=torch.bool).tril()
        if attn_mask is not None:
            is_flags = attn_mask.dtype == torch.bool
            mask = mask.where(attn_mask, -math.inf) if is_flags else attn_mask
        mask = (mask + self.shifts(query.shape[2])).to(query.dtype)
        if self.watch is not None:
            keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
            self.watch(query @ keys.mT * (others.get("scale") or query.shape[3] ** -0.5) + mask)
        return functional.scaled_dot_product_attention(query, key, value, mask, **others)
