"""Keeping torch from the fused kernels that have no rule."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.core.torch_names import UNFUSED_ATTENTION

from .._shared.watching import Call, Watcher

FUSED = ("_scaled_dot_product", "_cudnn_rnn")
"""How the names of those kernels begin."""


class Unfused(Watcher):
    """Attention as simple operations, on this thread. Under a mode, torch's layers do not fuse."""

    def __init__(self) -> None:
        super().__init__()
        self.causal_masks: dict[tuple[Any, ...], Tensor] = {}  # one for all the layers

    def run(self, call: Call) -> Any:
        if call.name == "scaled_dot_product_attention":
            return self._attention(*call.args, **call.kwargs)
        return call()

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **named: Any,
    ) -> Any:
        if is_causal and attn_mask is None:
            shape, is_causal = (query.shape[-2], key.shape[-2]), False
            if (kind := (shape, query.dtype, query.device)) not in self.causal_masks:
                self.causal_masks[kind] = query.new_full(shape, -torch.inf).triu_(1)
            attn_mask = self.causal_masks[kind]
        elif attn_mask is not None and attn_mask.dtype is torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
        return UNFUSED_ATTENTION(query, key, value, attn_mask, dropout_p, is_causal, **named)[0]


@contextmanager
def without_fused_kernels() -> Iterator[None]:
    """For what `Unfused` cannot reach: attention in TorchScript, and cuDNN's recurrent layers.

    torch has these switches only for the whole process.
    """
    backends: Any = torch.backends
    with sdpa_kernel(SDPBackend.MATH):
        before, backends.cudnn.enabled = backends.cudnn.enabled, False
        try:
            yield
        finally:
            backends.cudnn.enabled = before
