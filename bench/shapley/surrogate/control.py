"""The control variate for one output: a fitted network's marginal contributions, and their mean."""

import numpy as np
import torch
from torch import Tensor

from . import means, network
from .survey import Survey

MARGIN = 0.002  # of the outputs' range, at each end, so that every logit is finite
HELD_STEPS = 2**12  # so many stay in the processor's cache


class Control:
    """It sees only the columns that the model was seen to read, and gives the rest exactly 0."""

    def __init__(self, survey: Survey, output: int, generator: torch.Generator) -> None:
        self._count = len(survey.read)
        self._columns = survey.read[survey.features, output].nonzero()[:, 0]
        self._features = survey.features[self._columns]
        cells = self._cells(survey.rows)
        self._knots = network.Knots.of(cells)
        self._population = self._knots.positions(cells)

        outputs = survey.mixed_outputs[:, output].double()
        usable = outputs.isfinite().nonzero()[:, 0]
        low, high = torch.cat([outputs[usable], survey.outputs[:, output]]).aminmax()
        self._range = float(high - low) * (1 + 2 * MARGIN)
        shares = (outputs[usable] - low) / self._range + MARGIN

        def positions_of(examples: Tensor) -> Tensor:
            return survey.mixes.cells(self._population, self._features, usable[examples])

        self._network = network.fit(
            self._knots, self._population, positions_of, shares.float(), generator
        )
        sums = self._network.sums(self._population)
        self._margins = self._network.margins(sums).double()
        self._outputs = self._scaled(self._margins)
        # The best linear reading of the sums splits the margin into one term for each column.
        sums = self._network.sums(positions_of(torch.arange(min(len(usable), 4096))))
        centred = (sums - sums.mean(0)).double()
        gram = centred.T @ centred
        gram.diagonal().add_(1e-2 * gram.diagonal().mean() + 1e-12)
        margins = self._network.margins(sums).double()
        direction = torch.linalg.solve(gram, centred.T @ margins).float()
        self._linear = network.Network(
            self._network.table @ direction[:, None], self._network.starts, ()
        )
        self._terms = self._terms_of(self._population)

    def _cells(self, rows: Tensor) -> np.ndarray:
        return rows.cpu()[:, self._columns].double().numpy()

    def _scaled(self, margins: Tensor) -> Tensor:
        return margins.double().sigmoid() * self._range

    def _by_feature(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(values), self._count).index_add_(1, self._features, values)

    def _terms_of(self, positions: Tensor) -> Tensor:
        columns = torch.arange(positions.shape[1]).repeat(len(positions))
        return self._linear.embedded(positions.view(-1, 1), columns[:, None]).view_as(positions)

    def positions(self, row: Tensor) -> Tensor:
        """A row (1, columns) of the table, as the other methods take it."""
        return self._knots.positions(self._cells(row))[0]

    def marginals(self, row: Tensor, others: Tensor, places: Tensor) -> Tensor:
        """(orders, features): what each feature adds on the way from a population's row to `row`.

        others: (orders,), row numbers. places: (orders, features), each one's place in the order.
        """
        orders = places[:, self._features].argsort(dim=1, stable=True)
        starts, size = self._population[others], max(1, HELD_STEPS // len(row))
        parts = zip(starts.split(size), orders.split(size), strict=True)
        reached = self._scaled(torch.cat([self._network.along(row, *part) for part in parts]))
        gains = reached.diff(prepend=self._outputs[others, None])
        by_column = torch.empty_like(gains).scatter_(1, orders, gains)
        return self._by_feature(by_column * (starts != row))

    def shapley(self, row: Tensor, pairs: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The network's Shapley values and their variances, from orders and their reverses.

        Most of their spread comes from the population's rows. The rescale rule on the margin's
        terms follows that, and its mean over the whole population is one product.
        """
        others, places = means.draw(len(self._population), self._count, pairs, rng)
        both = self.marginals(row, others.repeat(2), torch.cat([places, -places]))
        samples = both.view(2, pairs, -1).mean(0)

        margin = self._network.margins(self._network.sums(row[None])).double()
        output, distances = self._scaled(margin), margin - self._margins
        slopes = (output - self._outputs) / distances
        tangent = output * (1 - margin.sigmoid())
        slopes = slopes.where(distances.abs() > 1e-6, tangent) / self._range
        terms = self._terms_of(row[None])
        rescaled = slopes[others, None] * (terms - self._terms[others])
        expected = slopes.mean() * terms - (slopes.float() @ self._terms) / len(slopes)
        varied = (self._population[others] != row).any(0)
        rescaled = self._by_feature((rescaled - expected) * varied)

        weights = means.slopes_without(samples, rescaled, pooled=False)
        samples = samples - weights * rescaled
        return samples.mean(0), samples.var(0) / pairs
