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
_HELD = 2**17  # pairs of a query and a key in one graph, over all its settings, for memory
_LEAST_SHARE = 1e-4  # of a head's attention, below which rounding would be magnified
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
        """(settings, answer's tokens): their log-probabilities under gates (settings, sources).

        Its gradient is no slope, but the effect of opening a closed gate: see `_Weights`.
        """
        shifts = partial(_shifts, gates.detach(), self.owners, 0)

        def weigh(scores: Tensor) -> Tensor:
            return _Weights.apply(scores, gates, self.owners)

        with _Attention(len(self.owners), shifts, weigh, self.known):
            values, _ = self.network.run(self.prompt, self.answer, self.past, copies=len(gates))
        return values.view(len(gates), -1)

    @property
    def known(self) -> int:
        """How many tokens a pass takes from the past."""
        return self.past.shared_with(self.prompt[:-1]) if self.past else 0

    def effects(self, gates: Tensor, parts: Sequence[slice]) -> Tensor:
        """(parts, sources): on each part of the answer, averaged over the gates' settings."""
        found = torch.zeros(len(parts), self.sources, device=gates.device)
        keys = len(self.owners)
        for some in gates.split(max(1, _HELD // (keys * (keys - self.known)))):
            values = self.gated(some := some.clone().requires_grad_())
            for at, tokens in enumerate(parts):
                is_last = at == len(parts) - 1
                found[at] += grad(values[:, tokens].sum(), some, retain_graph=not is_last)[0].sum(0)
        return found / len(gates)

    @torch.no_grad()
    def attention(self) -> Tensor:
        """(answer's tokens, sources): their attention to each, averaged over heads and layers."""
        layers: list[Tensor] = []

        def keep(scores: Tensor) -> Tensor:
            weights = scores.float().softmax(3)
            if not (self.network.prompts.apart and scores.shape[2] == len(self.owners)):
                layers.append(weights[0, :, self.network.predicting(self.answer)].mean(0))
            return weights

        with _Attention(len(self.owners), lambda queries: 0.0, keep):
            self.network.run(self.prompt, self.answer, self.past)
        return _by_source(torch.stack(layers).mean(0), self.owners, self.sources)


class _Weights(torch.autograd.Function):
    """The softmax of gated scores. To a gate it passes back its effect from closed to open.

    A slope would vanish where a head looks at one source alone, as it does to copy a word. So each
    head's change is exact, and only the layers after it are taken as linear, as in AtP* (Kramár et
    al. 2024). If a source has the share a of a head's attention at the gate g, that change is the
    slope in log g, divided by (1 - a) (g (1 - a) + a).
    """

    @staticmethod
    def forward(ctx: Any, scores: Tensor, gates: Tensor, owners: Tensor) -> Tensor:
        weights = scores.float().softmax(3)
        ctx.save_for_backward(weights, gates, owners)
        return weights

    @staticmethod
    def backward(ctx: Any, on_weights: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, gates, owners = ctx.saved_tensors
        on_scores = weights * on_weights
        on_scores.addcmul_(weights, on_scores.sum(3, keepdim=True), value=-1)
        shares, slopes = (_by_source(one, owners, gates.shape[1]) for one in (weights, on_scores))
        rest = (1 - shares).clamp(min=_LEAST_SHARE)
        effects = (slopes / (rest * (gates[:, None, None] * rest + shares))).sum(1)
        if weights.shape[2] == len(owners):  # a source's own tokens are not behind its gate
            effects *= owners[:, None] != torch.arange(gates.shape[1], device=owners.device)
        return on_scores, effects.sum(1), None


def _by_source(values: Tensor, owners: Tensor, sources: int) -> Tensor:
    """(..., tokens) -> (..., sources): the sum over each one's tokens."""
    totals = values.new_zeros(*values.shape[:-1], sources + 1)
    return totals.scatter_add_(-1, (owners - OUTSIDE).expand_as(values), values)[..., 1:]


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
    weigh: takes the softmax's place, on each layer's scores (settings, heads, queries, keys).
    known: how many of the keys come from a past.
    """

    def __init__(
        self,
        keys: int,
        shifts: Callable[[int], Tensor | float],
        weigh: Callable[[Tensor], Tensor] | None = None,
        known: int = 0,
    ) -> None:
        super().__init__()
        self.keys = keys
        self.shifts = cache(shifts)
        self.weigh = weigh
        self.known = known

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            if (args[1] if len(args) > 1 else kwargs["key"]).shape[-2] == self.keys:
                return self._fused(*args, **kwargs)
        elif func in _SOFTMAXES and args[0].ndim == 4 and args[0].shape[3] == self.keys:
            scores = (args[0] + self.shifts(args[0].shape[2])).to(args[0].dtype)
            if self.weigh is not None:
                return self.weigh(scores).to(kwargs.get("dtype") or scores.dtype)
            args = (scores, *args[1:])
        elif func is functional.linear and args:
            # A slice of several copies, as for the logits, would read the weights once for each.
            args = (args[0].contiguous(), *args[1:])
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
        if self.weigh is None:
            return functional.scaled_dot_product_attention(query, key, value, mask, **others)
        query = query * (others.get("scale") or query.shape[3] ** -0.5)
        (old_keys, keys), (old_values, values) = (self._apart(one, query) for one in (key, value))
        scores = torch.cat([_by_group(query, old_keys.mT), query @ keys.mT], 3)
        weights = self.weigh(scores.add_(mask)).to(value.dtype)
        old_weights, weights = weights.split([self.known, self.keys - self.known], 3)
        return _by_group(old_weights, old_values) + weights @ values

    def _apart(self, vectors: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Keys or values: the known ones, once for all settings, and each head's others."""
        old, new = vectors.detach()[0, :, : self.known], vectors[:, :, self.known :]
        return _unrepeated(old), new.repeat_interleave(query.shape[1] // vectors.shape[1], 1)


def _unrepeated(vectors: Tensor) -> Tensor:
    """A copy of (heads, tokens, width), less the heads that are repeated for grouped queries."""
    for size in range(len(vectors), 1, -1):
        if len(vectors) % size == 0:
            groups = vectors.unflatten(0, (-1, size))
            if torch.equal(groups, groups[:, :1].expand_as(groups)):
                return groups[:, 0].clone()
    return vectors.clone()


def _by_group(rows: Tensor, matrices: Tensor) -> Tensor:
    """The product of (settings, heads, queries, i) and (groups of heads, i, j)."""
    grouped = rows.unflatten(1, (len(matrices), -1))
    return torch.einsum("sghqi,gij->sghqj", grouped, matrices).flatten(1, 2)
