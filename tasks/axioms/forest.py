"""The problem on which `check` calls a method that takes none of its networks."""

import torch
from sklearn.ensemble import RandomForestRegressor

import bench
from bench.core.models import Output
from bench.subjects.tables.adapting import adapt

from .networks import FEATURES
from .probes import ROWS


def problem() -> bench.Problem:
    draws = bench.generator("check-forest")
    table = torch.randn(100, FEATURES, dtype=torch.float64, generator=draws)
    forest = RandomForestRegressor(5, max_depth=4, random_state=0)
    forest.fit(table.numpy(), (table[:, 0] * table[:, 1] + table[:, 2]).numpy())
    model = Output(adapt(forest, table))
    return bench.Problem(model, table[:ROWS], background=table[-5:], averaged=True)
