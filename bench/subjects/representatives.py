"""Choosing a few real rows that stand for the data.

A reference enters every result through means of the model's output on rows that mix it with an
input. So the rows are chosen to match the data in just that: on a set of such mixtures, their mean
output is as near as can be to the mean over all the candidates.
"""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.core import limits
from bench.core.models import call
from bench.core.problem import Problem
from bench.core.seeding import generator

from .rows import Names, is_pandas, is_sparse

ROWS = 16
CANDIDATES = 512
MIXTURES = 128
_BATCHES = 16  # at most so many are spent, since a small batch means a costly model
_OUTPUTS = 8  # beyond this many, only the one that is largest on the input counts


def by_content(rows: Any) -> Tensor:
    """The rows' positions in an order that depends on neither their own nor the columns'."""
    return torch.from_numpy(_hashes(rows).argsort(kind="stable"))


def candidates(order: Tensor) -> Tensor:
    """The positions of the rows to choose among, from all of them `by_content`."""
    # Evenly through that order and not its start, so that repeated rows keep their share.
    return order[torch.linspace(0, len(order) - 1, min(CANDIDATES, len(order))).round().long()]


def _hashes(rows: Any) -> np.ndarray:
    from pandas.util import hash_array, hash_pandas_object

    if is_pandas(rows):
        columns = [c.astype(float) if c.dtype.kind in "iuf" else c for _, c in rows.items()]
        return reduce(np.add, (hash_pandas_object(c, index=False).to_numpy() for c in columns))
    if is_sparse(rows):
        return np.asarray(rows.sum(1)).ravel()
    array = rows.double().numpy(force=True) if isinstance(rows, Tensor) else np.asarray(rows)
    flat = array.reshape(len(array), -1)
    flat = flat[:, :: max(1, flat.shape[1] // 1024)]
    flat = flat.astype(float) if flat.dtype.kind in "biuf" else flat.astype(object)
    return reduce(np.add, (hash_array(np.ascontiguousarray(column)) for column in flat.T))


def choose(pool: Problem, names: Names | None) -> Tensor:
    """The positions of ROWS of the pool's inputs. Its model returns all its outputs."""
    count = len(pool.inputs)
    mixtures = max(8, min(MIXTURES, _BATCHES * pool.batch_rows // count))
    limits.require_time(mixtures * count, lambda rows: pool.outputs(pool.inputs[:rows]), count)
    outputs = _on_mixtures(pool, names, mixtures).nan_to_num(0, 0, 0)
    return _matching(outputs - outputs.mean(0), min(ROWS, count))


def _on_mixtures(pool: Problem, names: Names | None, mixtures: int) -> Tensor:
    """(candidates, measurements): the outputs where each candidate is the baseline."""
    inputs, draws = pool.inputs, generator("reference")
    chance = torch.rand(mixtures, pool.width, generator=draws)
    if names:
        chance = chance[:, np.argsort(np.argsort(names))]
    # From no feature present, which gives the base value, to nearly all.
    present = chance < torch.arange(mixtures)[:, None] / mixtures
    present = present.view(mixtures, *inputs.shape[1:]).to(inputs.device)
    explained = inputs[torch.randint(len(inputs), (mixtures,), generator=draws)]
    every = replace(pool, model=lambda rows: call(pool.model, rows).reshape(len(rows), -1))
    step, found = max(1, pool.batch_rows // len(inputs)), []
    for some, rows in zip(present.split(step), explained.split(step), strict=True):
        mixed = torch.where(some[:, None], rows[:, None], inputs).flatten(0, 1)
        outputs = every.outputs(mixed).unflatten(0, (len(some), -1))
        if outputs.shape[2] > _OUTPUTS:
            largest = every.outputs(rows).argmax(1)[:, None, None]
            outputs = outputs.gather(2, largest.expand(-1, len(inputs), 1))
        found.append(outputs.double().cpu())
    measured = torch.cat(found)
    measured[0] *= 3  # the base value is in every row's sum
    return measured.transpose(0, 1).flatten(1)


def _matching(deviations: Tensor, size: int) -> Tensor:
    """`size` distinct rows whose sum is near zero: added greedily, then swapped while it helps."""
    products = (deviations @ deviations.T).numpy()
    own, tolerance = products.diagonal(), 1e-9 * products.max()
    chosen: list[int] = []

    def best_beside(others: list[int]) -> int:
        added = own + 2 * products[others].sum(0)
        added[others] = np.inf
        # The first of those that are equal but for rounding, which differs between machines.
        return int(np.argmax(added <= added.min() + tolerance))

    for _ in range(size):
        chosen.append(best_beside(chosen))
    for _ in range(20):
        before = list(chosen)
        for at in range(size):
            chosen[at] = best_beside(chosen[:at] + chosen[at + 1 :])
        if chosen == before:
            break
    return torch.tensor(chosen)
