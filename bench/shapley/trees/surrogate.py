"""Shallow trees that were fitted to another model, with their exact Shapley values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import readers
from .layout import Layout
from .tables import COUNTED_ROWS, Tables, fitting


class Surrogate:
    """A regressor of plain numbers, explained against `population` (n, columns).

    features: (columns,), each column's feature, numbered from 0.
    mean: of its outputs on the population.
    """

    def __init__(self, regressor: Any, population: Tensor, features: Tensor, count: int) -> None:
        """`count` is the number of features."""
        reader = readers.reader_for(regressor)
        assert reader is not None
        forest, players = reader(regressor), features.numpy(force=True)
        self._count = count
        self._layout = Layout(
            forest, players if forest.origins is None else players[forest.origins]
        )
        assert fitting(self._layout.trees).all(), "the trees are too deep"
        background = map(self._numbers, population.split(COUNTED_ROWS))
        self._tables = Tables(self._layout, self._layout.trees, background)
        self.mean = float(self._layout.intercept[0] + self._tables.means[0])
        self.nbytes = self._tables.tables.nbytes + self._layout.edges.nbytes

    def outputs(self, rows: Tensor) -> Tensor:
        """(rows,), in float64 on the CPU."""
        return torch.from_numpy(self._layout.margins(self._numbers(rows))[:, 0])

    def values(self, rows: Tensor) -> Tensor:
        """(rows, features), in float64 on the CPU. A feature that no tree reads gets 0."""
        found = np.zeros((len(rows), self._count))
        found[:, self._layout.players] = self._tables.values(self._numbers(rows), 0).T
        return torch.from_numpy(found)

    def _numbers(self, rows: Tensor) -> np.ndarray:
        return self._layout.numbers(rows.numpy(force=True))
