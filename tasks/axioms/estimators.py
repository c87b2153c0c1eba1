"""The problems on which `check` calls a method that takes none of its networks."""

import torch
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge

import bench
from bench.core.models import Output
from bench.subjects.tables.adapting import adapt

from .networks import FEATURES
from .probes import ROWS


def problems() -> dict[str, bench.Problem]:
    draws = bench.generator("check-forest")
    table = torch.randn(100, FEATURES, dtype=torch.float64, generator=draws)
    estimators = {
        "a forest": RandomForestRegressor(5, max_depth=4, random_state=0),
        "a linear model": Ridge(),
    }
    found = {}
    for name, estimator in estimators.items():
        estimator.fit(table.numpy(), (table[:, 0] * table[:, 1] + table[:, 2]).numpy())
        model = Output(adapt(estimator, table))
        found[name] = bench.Problem(
            model, table[:ROWS], background=table[-5:], averaged=True, population=table
        )
    return found
