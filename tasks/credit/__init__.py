"""A lender's table on boosted trees: categories, missing cells, and causes that act together."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field

import bench

TRAINING_ROWS = 4000
HELD_OUT = 1000
BLOCKS = 20


@bench.task(
    "credit",
    methods=("treeshap", "shapley-gp", "shapley-sampling", "perturbation"),
    metrics=("deletion", "shapley_error", "local_accuracy"),
    extra_metrics=("sparseness",),
    units="blocks of rows",
    seeds=1,
    shared_units=True,
)
def credit(
    seed: int,
    *,
    rows: Annotated[int, Field(ge=2, le=HELD_OUT)] = 100,
    split: Annotated[int, Field(ge=0)] = 0,
) -> Iterator[bench.Case]:
    """Boosted trees that predict default from 20 columns of generated loan applicants."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import roc_auc_score
    from threadpoolctl import threadpool_limits

    from bench.subjects import setup

    from .applicants import applicants

    table, defaults = applicants(HELD_OUT + TRAINING_ROWS, split)
    held_out, training = table[:HELD_OUT], table[HELD_OUT:]
    model = HistGradientBoostingClassifier(
        max_iter=30, learning_rate=0.2, max_leaf_nodes=24, categorical_features="from_dtype"
    )
    # Each worker fits the model again, which is quick, and on one thread gives the same trees.
    with threadpool_limits(1):
        model.fit(training, defaults[HELD_OUT:])
        subject = setup.subject_of(model, training, output="margin", defaults="0.2")
        case, _ = subject.aimed(held_out[:rows], target=True)
        area = roc_auc_score(defaults[:HELD_OUT], model.decision_function(held_out))
    yield replace(
        case,
        name="credit",
        blocks=torch.arange(rows) % BLOCKS,
        facts={"AUC": float(area)},
        notes=("explains the log-odds of default", f"the reference is {subject.removal.about}"),
        shapley=bench.ShapleyPlan(rows=BLOCKS, budget=2**13),
    )
