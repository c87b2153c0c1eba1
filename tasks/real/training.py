"""Small networks on the data sets that scikit-learn ships, trained once and cached."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import bench
from bench.core.seeding import seeded, stream

HELD_OUT = 200
BATCH = 64


@dataclass(frozen=True)
class Recipe:
    """A data set, and how a network is trained on it.

    data: what follows `load_` in the name of scikit-learn's function.
    classes: None for a regression.
    """

    data: str
    network: Callable[[], nn.Sequential]
    classes: int | None
    steps: int
    rate: float
    decay: float = 0.0
    image: tuple[int, ...] | None = None


def _mlp(features: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, outputs)
    )


def _cnn() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 4 * 4, 10),
    )


BREAST_CANCER = Recipe("breast_cancer", lambda: _mlp(30, 2), 2, steps=300, rate=0.01, decay=0.01)
DIABETES = Recipe("diabetes", lambda: _mlp(10, 1), None, steps=300, rate=0.01, decay=0.03)
DIGITS = Recipe("digits", _cnn, 10, steps=500, rate=0.02, decay=1e-4, image=(1, 8, 8))


@dataclass(frozen=True)
class Trained:
    """A trained network with its data. Tables are standardised.

    inputs, labels: the held-out rows.
    background: some of the training rows.
    """

    model: nn.Sequential
    inputs: Tensor
    labels: Tensor
    background: Tensor
    row_numbers: Tensor
    names: list[str]


def trained(recipe: Recipe, split: int) -> Trained:
    stored = bench.cached(
        "real-data", [recipe.data, split], lambda: _train(recipe, split), sources=[__file__]
    )
    with seeded(0):
        model = recipe.network()
    model.load_state_dict({name: stored.pop(name) for name in model.state_dict()})
    names = json.loads(stored.pop("names").numpy().tobytes())
    return Trained(model.eval().requires_grad_(False), names=names, **stored)


def _train(recipe: Recipe, split: int) -> dict[str, Tensor]:
    from sklearn import datasets

    data = getattr(datasets, f"load_{recipe.data}")()
    rows, labels = torch.tensor(data.data).float(), torch.tensor(data.target)
    with seeded(stream("real-data", recipe.data, split)), torch.enable_grad():
        order = torch.randperm(len(rows))
        held, fit = order[:HELD_OUT], order[HELD_OUT:]
        # A pixel of the digits counts the inked points of a 4 × 4 patch.
        rows = rows.view(-1, *recipe.image) / 16 if recipe.image else _standardised(rows, fit)
        if recipe.classes is None:
            labels = _standardised(labels.float()[:, None], fit)
        loss = nn.MSELoss() if recipe.classes is None else nn.CrossEntropyLoss()
        model = recipe.network()
        optimiser = torch.optim.Adam(model.parameters(), weight_decay=recipe.decay, fused=True)
        for step in range(recipe.steps):
            optimiser.param_groups[0]["lr"] = recipe.rate * (1 - step / recipe.steps)
            batch = fit[torch.randint(len(fit), (BATCH,))]
            optimiser.zero_grad()
            loss(model(rows[batch]), labels[batch]).backward()
            optimiser.step()
    # Weight decay leaves dead units' weights so near zero that arithmetic on them is very slow.
    weights = {name: value * (value.abs() > 1e-8) for name, value in model.state_dict().items()}
    names = json.dumps([str(name) for name in data.feature_names]).encode()
    return weights | {
        "inputs": rows[held],
        "labels": labels[held],
        "background": rows[fit[:100]],
        "row_numbers": held,
        "names": torch.tensor(list(names), dtype=torch.uint8),
    }


def _standardised(values: Tensor, fit: Tensor) -> Tensor:
    return (values - values[fit].mean(0)) / values[fit].std(0)
