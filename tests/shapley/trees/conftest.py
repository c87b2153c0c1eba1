import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch

import bench
from bench.core.models import Output
from bench.subjects.tables.adapting import adapt


@dataclass(frozen=True)
class Data:
    """Five columns in three forms, and what to learn from them."""

    plain: np.ndarray
    holed: np.ndarray
    frame: pd.DataFrame
    amount: np.ndarray

    @property
    def positive(self):
        return np.exp(self.amount / 3)

    @property
    def two(self):
        return (self.amount > np.median(self.amount)).astype(int)

    @property
    def three(self):
        return np.digitize(self.amount, np.quantile(self.amount, [0.3, 0.7]))

    @property
    def both(self):
        return np.column_stack([self.amount, self.plain[:, 0] * self.plain[:, 2]])


@pytest.fixture(scope="session")
def data():
    draw, count = np.random.default_rng(0), 600
    # Tenths recur, so rows lie on the thresholds, and float32 rounds them either way.
    plain = draw.normal(size=(count, 5)).round(1)
    holed = np.where(draw.random(plain.shape) < 0.15, np.nan, plain)
    town, size = draw.integers(40, size=count), draw.integers(4, size=count)
    frame = pd.DataFrame(
        {
            "age": holed[:, 0],
            "town": pd.Categorical([f"town {number}" for number in town]),
            "debt": plain[:, 1],
            "size": pd.Categorical(10 * size + 5),
            "owner": pd.Categorical(np.where(plain[:, 2] > 0, "yes", "no")),
        }
    )
    amount = plain[:, 0] * plain[:, 1] + np.sin(2 * plain[:, 2]) + plain[:, 3] * (plain[:, 4] > 0)
    amount += np.isnan(holed[:, 0]) + (town % 3 == size % 2) * (1 + (plain[:, 2] > 0)) + size / 2
    return Data(plain, holed, frame, amount)


@pytest.fixture
def problem_of():
    """The first six rows against the next five, with every output as some row's target."""

    def make(model, table, output=None, rows=6, others=5, **options):
        adapter = adapt(model, table, output)
        cells = adapter.encode(table)
        outputs = adapter(cells[:1]).shape[1]
        options = {"background": cells[rows : rows + others], "averaged": True} | options
        return bench.Problem(Output(adapter, torch.arange(rows) % outputs), cells[:rows], **options)

    return make


@pytest.fixture
def shapley_of():
    """(..., 2 ** players) worths, by the coalition's bits -> (..., players), by the definition."""

    def values(worths):
        players = int(math.log2(worths.shape[-1]))
        found = np.zeros((*worths.shape[:-1], players))
        for coalition in range(2**players):
            for player in range(players):
                if not coalition >> player & 1:
                    gain = worths[..., coalition | 1 << player] - worths[..., coalition]
                    found[..., player] += (
                        gain / players / math.comb(players - 1, coalition.bit_count())
                    )
        return found

    return values


@pytest.fixture
def brute_force(shapley_of):
    """Shapley values from the real model's output on every coalition."""

    def values(problem):
        rows, width = problem.inputs.shape
        groups = torch.arange(width) if problem.groups is None else problem.groups
        coalitions = torch.arange(2**problem.features)[:, None, None]
        present = coalitions >> groups.expand(rows, width).clamp(min=0) & 1 == 1
        mixed = torch.where(present[:, :, None], problem.inputs[:, None], problem.reference)
        outputs = problem.adapter(mixed.reshape(-1, width)).view(*mixed.shape[:3], -1).mean(2)
        return shapley_of(outputs[:, torch.arange(rows), problem.targets].T.numpy())

    return values
