"""Tasks on real data. Each has one model, so its units are blocks of held-out rows.

A run's seed changes only the methods' and metrics' draws; the option `split` gives another model.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

import bench
from bench.core.case import ShapleyPlan

from . import training
from .training import HELD_OUT, Trained, trained

BLOCKS = 20
Rows = Annotated[int, Field(ge=2, le=HELD_OUT)]
Split = Annotated[int, Field(ge=0)]
_CHEAP = ("infidelity", "sparseness")
_task = partial(
    bench.task,
    metrics=("deletion", "shapley_error", "local_accuracy"),
    extra_metrics=(*_CHEAP, "max_sensitivity", "model_randomisation"),
    units="blocks of rows",
    seeds=1,
    shared_units=True,
)


@_task("breast-cancer")
def breast_cancer(seed: int, *, rows: Rows = HELD_OUT, split: Split = 0) -> Iterator[bench.Case]:
    """An MLP that tells malignant from benign by 30 measurements of cell nuclei."""
    yield _case("breast-cancer", trained(training.BREAST_CANCER, split), rows)


@_task("diabetes")
def diabetes(seed: int, *, rows: Rows = HELD_OUT, split: Split = 0) -> Iterator[bench.Case]:
    """An MLP that predicts a year's progression of diabetes from 10 measurements."""
    yield _case("diabetes", trained(training.DIABETES, split), rows)


# Without the metrics that run each method again, which would take most of its time.
@_task("digits", extra_metrics=_CHEAP)
def digits(seed: int, *, rows: Rows = HELD_OUT, split: Split = 0) -> Iterator[bench.Case]:
    """A CNN that reads handwritten digits of 8 × 8 pixels."""
    yield _case("digits", trained(training.DIGITS, split), rows)


@_task(
    "breast-cancer-decoys",
    metrics=("deletion", "shapley_error", "relevance_mass"),
    extra_metrics=("relevance_rank", "dummy_mass", "local_accuracy"),
)
def breast_cancer_decoys(
    seed: int,
    *,
    decoys: Annotated[int, Field(ge=1, le=1000)] = 30,
    rows: Rows = HELD_OUT,
    split: Split = 0,
) -> Iterator[bench.Case]:
    """The breast-cancer MLP, with shuffled copies of its columns that it is known to ignore."""
    real = trained(training.BREAST_CANCER, split)
    generator, features = bench.generator("decoys", split), len(real.names)
    copied = [decoy % features for decoy in range(decoys)]
    # Mixed in among the real columns, so that no method gains by favouring the first.
    order = torch.randperm(features + decoys, generator=generator)

    def widened(table: Tensor) -> Tensor:
        shuffles = torch.rand(len(table), decoys, generator=generator).argsort(0)
        return torch.cat([table, table[:, copied].gather(0, shuffles)], 1)[:, order]

    # A network trained with decoys learns to use them a little, and the mask would then be wrong.
    first = real.model[0]
    assert isinstance(first, nn.Linear)
    first.weight.data = nn.functional.pad(first.weight, (0, decoys))[:, order]
    first.in_features += decoys
    names = [*real.names, *(f"decoy {n + 1} ({real.names[at]})" for n, at in enumerate(copied))]
    wide = replace(
        real,
        inputs=widened(real.inputs),
        background=widened(real.background),
        names=[names[at] for at in order],
    )
    mask = order < features
    yield replace(
        _case("breast-cancer-decoys", wide, rows),
        references={"mask": bench.Reference(mask), "dummies": bench.Reference(~mask)},
    )


def _case(name: str, ready: Trained, rows: int) -> bench.Case:
    """The baseline is zero: the training mean of a standardised table, or a blank image."""
    outputs, labels = ready.model(ready.inputs), ready.labels
    if outputs.shape[1] == 1:
        targets = None
        facts = {"R²": 1 - float((outputs - labels).square().mean() / labels.var(correction=0))}
    else:
        targets = outputs.argmax(1)[:rows]
        facts = {"accuracy": float((outputs.argmax(1) == labels).double().mean())}
    return bench.Case(
        name,
        bench.Problem(ready.model, ready.inputs[:rows], background=ready.background),
        targets=targets,
        blocks=torch.arange(rows) % BLOCKS,
        feature_names=ready.names,
        row_numbers=ready.row_numbers[:rows],
        facts=facts,
        shapley=ShapleyPlan(rows=BLOCKS, budget=2**13),
    )
