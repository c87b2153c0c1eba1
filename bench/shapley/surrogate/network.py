"""A small network that imitates one output of a model on a table.

Each column has a piecewise linear embedding, and the embeddings are summed. So a step along an
order of the columns changes one term, and a whole order costs little more than one row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

WIDTHS = 64, 32
MOST_KNOTS = 32  # at a column's quantiles; half as many again are spread over its distinct values
ALL_KNOTS = 640  # in all columns; each keeps at least its two ends
BATCH = 512
EPOCHS = 12
LEAST_STEPS, MOST_STEPS = 150, 1000
MOST_WORK = 600_000  # steps × (pieces + 3 × columns), which holds a fit to a second or two
RATE, DECAY = 0.02, 0.15


@dataclass(frozen=True)
class Knots:
    """Where each column's embedding bends. A position counts knots, from 0 for a missing cell."""

    values: list[np.ndarray]

    @classmethod
    def of(cls, rows: np.ndarray) -> "Knots":
        count = int(np.clip(ALL_KNOTS // rows.shape[1], 2, MOST_KNOTS))
        values = []
        for column in rows.T:
            cells = np.sort(column[np.isfinite(column)]) if np.isfinite(column).any() else [0.0]
            both = [*_spaced(np.asarray(cells), count), *_spaced(np.unique(cells), count // 2)]
            values.append(np.unique(both))
        return cls(values)

    def positions(self, rows: np.ndarray) -> Tensor:
        """(rows, columns), from 1 at a column's first knot."""
        found = np.empty(rows.shape, np.float32)
        for at, knots in enumerate(self.values):
            found[:, at] = np.interp(rows[:, at], knots, np.arange(1, len(knots) + 1))
        found[np.isnan(rows)] = 0
        return torch.from_numpy(found)


def _spaced(ascending: np.ndarray, count: int) -> np.ndarray:
    return ascending[np.linspace(0, len(ascending) - 1, count).round().astype(int)]


@dataclass(frozen=True)
class Network:
    """Its margin is the logit of the output's place between the least and the greatest one seen.

    table: (knots of all columns, width), the embedding at each whole position.
    starts: (columns,), each column's first line in the table.
    """

    table: Tensor
    starts: Tensor
    layers: tuple[Tensor, ...]

    def embedded(self, positions: Tensor, columns: Tensor) -> Tensor:
        """(bags, width): the sum of the embeddings in each line of `positions` (bags, cells)."""
        below = positions.floor()
        lines, share = self.starts[columns] + below.long(), positions - below
        return functional.embedding_bag(
            torch.cat([lines, lines + 1], 1),
            self.table,
            mode="sum",
            per_sample_weights=torch.cat([1 - share, share], 1),
        )

    def sums(self, positions: Tensor) -> Tensor:
        """(rows, width), for whole rows."""
        return self.embedded(positions, torch.arange(len(self.starts)))

    def margins(self, sums: Tensor) -> Tensor:
        return _margins(sums, self.layers)

    def along(self, row: Tensor, others: Tensor, orders: Tensor) -> Tensor:
        """(orders, columns): the margin after each step from one of `others` to `row`."""
        own = self.embedded(row[:, None], torch.arange(len(row))[:, None])
        columns = orders.reshape(-1, 1)
        theirs = self.embedded(others.gather(1, orders).view(-1, 1), columns)
        steps = own.index_select(0, columns[:, 0]).sub_(theirs).view(*orders.shape, -1)
        steps[:, 0] += self.sums(others)
        return self.margins(steps.cumsum_(1).flatten(0, 1)).view(orders.shape)


def _margins(sums: Tensor, layers: tuple[Tensor, ...] | list[Tensor]) -> Tensor:
    first_bias, weights, second_bias, from_first, from_second, intercept = layers
    first = functional.silu(sums + first_bias)
    second = functional.silu(torch.addmm(second_bias, first, weights))
    return first @ from_first + second @ from_second + intercept


def fit(
    knots: Knots,
    population: Tensor,
    positions_of: Callable[[Tensor], Tensor],
    shares: Tensor,
    generator: torch.Generator,
) -> Network:
    """Fit to `shares` (examples,), which lie between 0 and 1.

    population: (n, columns), positions that set the scale of each column.
    positions_of: the numbers of some examples -> their positions.
    """
    pieces = _Pieces(knots, population)
    first, second = WIDTHS

    def normal(scale: float, *shape: int) -> Tensor:
        return scale * torch.randn(shape, generator=generator, dtype=torch.float32)

    initial = [
        normal(0.3 / math.sqrt(population.shape[1]), len(pieces.columns), first),
        normal(0.3, first),
        normal(1 / math.sqrt(first), first, second),
        normal(0, second),
        normal(0.1, first),
        normal(0.1, second),
        shares.mean().logit(),
    ]

    def loss(parameters: list[Tensor]) -> Tensor:
        examples = torch.randint(len(shares), (BATCH,), generator=generator)
        margins = _margins(pieces(positions_of(examples)) @ parameters[0], parameters[1:])
        return functional.binary_cross_entropy_with_logits(margins, shares[examples])

    affordable = MOST_WORK // (len(pieces.columns) + 3 * population.shape[1])
    steps = min(EPOCHS * len(shares) // BATCH, affordable, MOST_STEPS)
    slopes, *layers = _minimised(loss, initial, max(steps, LEAST_STEPS))
    return Network(*pieces.table(slopes), tuple(layers))


class _Pieces:
    """The straight pieces between knots, as inputs that each rise from 0 to 1 along their piece.

    They are centred, and each column's are scaled together, so that every column learns as fast.
    """

    def __init__(self, knots: Knots, population: Tensor) -> None:
        self.counts = [len(values) for values in knots.values]
        self.columns = torch.arange(len(self.counts)).repeat_interleave(torch.tensor(self.counts))
        self.lower = torch.cat([torch.arange(count) for count in self.counts]).float()
        rises = self._rises(population[: max(256, 2**21 // len(self.columns))])
        self.means = rises.mean(0)
        variances = torch.zeros_like(population[0]).index_add_(0, self.columns, rises.var(0))
        self.scales = variances.clamp(min=0.01).rsqrt()[self.columns]

    def _rises(self, positions: Tensor) -> Tensor:
        by_piece = positions.T.contiguous().index_select(0, self.columns)
        return by_piece.sub_(self.lower[:, None]).clamp_(0, 1).T

    def __call__(self, positions: Tensor) -> Tensor:
        return self._rises(positions).sub_(self.means).mul_(self.scales)

    def table(self, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """The same map as `self(positions) @ slopes`, as `Network` holds it."""
        lines = []
        scaled = (slopes * self.scales[:, None]).split(self.counts)
        for rises, means in zip(scaled, self.means.split(self.counts), strict=True):
            # The last knot has a line after it too, which is read with a weight of 0.
            lines.append(functional.pad(rises, (0, 0, 1, 1)).cumsum(0) - means @ rises)
        sizes = torch.tensor(self.counts) + 2
        return torch.cat(lines), sizes.cumsum(0) - sizes


def _minimised(
    loss: Callable[[list[Tensor]], Tensor], initial: list[Tensor], steps: int
) -> list[Tensor]:
    """AdamW with a falling rate. `torch.optim` takes seconds to import."""
    flat = torch.cat([part.flatten() for part in initial])
    pieces = flat.split([part.numel() for part in initial])
    parameters = [piece.view_as(part) for piece, part in zip(pieces, initial, strict=True)]
    mean, square = torch.zeros_like(flat), torch.zeros_like(flat)
    for step in range(1, steps + 1):
        with torch.enable_grad():
            leaves = [part.detach().requires_grad_() for part in parameters]
            gradients = torch.autograd.grad(loss(leaves), leaves)
        gradient = torch.cat([part.flatten() for part in gradients])
        mean.lerp_(gradient, 0.1)
        square.lerp_(gradient.square_(), 0.01)
        spread = (square / (1 - 0.99**step)).sqrt_().add_(1e-8)
        rate = RATE * min(1, step / 20, 1.5 * (1 - step / steps))
        flat.mul_(1 - rate * DECAY).addcdiv_(mean, spread, value=-rate / (1 - 0.9**step))
    return parameters
