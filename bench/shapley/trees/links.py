"""From the sum of the trees (the margin) to the model's output, and how a change is passed on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

# Between margins closer than this, a difference quotient would be mostly rounding error.
CLOSE = 1e-6


@dataclass(frozen=True)
class Elementwise:
    """Each output is a function of its own margin."""

    function: Callable[[np.ndarray], np.ndarray]

    def __call__(self, margins: np.ndarray) -> np.ndarray:
        return self.function(margins)

    def slopes(self, start: np.ndarray, end: np.ndarray, output: int) -> dict[int, np.ndarray]:
        """By margin, factors such that Δoutput = Σ factor · Δmargin. Margins are the last axis."""
        low, high = np.broadcast_arrays(start[..., output], end[..., output])
        close = np.abs(high - low) < CLOSE
        low, high = np.where(close, low - CLOSE, low), np.where(close, high + CLOSE, high)
        return {output: (self.function(high) - self.function(low)) / (high - low)}


class Softmax:
    def __call__(self, margins: np.ndarray) -> np.ndarray:
        return special.softmax(margins, axis=-1)

    def slopes(self, start: np.ndarray, end: np.ndarray, output: int) -> dict[int, np.ndarray]:
        """The softmax's gradient, with each p replaced by its logarithmic mean L = Δp / Δlog p.

        Δlog p = Δmargin − Δlog Z and ΣΔp = 0, so Δlog Z is the L-weighted mean of the Δmargins.
        With two classes this is Δp / Δlog-odds.
        """
        first, second = (special.log_softmax(m, axis=-1) for m in (start, end))
        means = np.exp(np.maximum(first, second)) * special.exprel(-np.abs(second - first))
        slopes = -means[..., output, None] * means / means.sum(-1, keepdims=True)
        slopes[..., output] += means[..., output]
        return {margin: slopes[..., margin] for margin in range(slopes.shape[-1])}


Link = Elementwise | Softmax

IDENTITY = Elementwise(np.asarray)
EXPONENTIAL = Elementwise(np.exp)
SIGMOID = Elementwise(special.expit)
SOFTMAX = Softmax()


def centred(logits: np.ndarray) -> np.ndarray:
    """Along the last axis: the log-odds of two classes, or among more each logit less the mean."""
    return logits - (logits[..., ::-1] if logits.shape[-1] == 2 else logits.mean(-1, keepdims=True))
