"""The reference-free metrics against Quantus on the same work, and against bare model passes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import bench
from bench.core.evaluation import Shared
from bench.core.models import Output
from bench.registry.entries import METRICS

REMOVE = {"perturb_baseline": 0.0, "normalise": False}


def mlp(features, width=32):
    torch.manual_seed(0)
    layers = [nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(width, 1)).eval().requires_grad_(False)


def cnn(channels, stride):
    first, second = nn.Conv2d(3, channels, 3, stride), nn.Conv2d(channels, 16, 3, 2)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 1)]
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), *head).eval().requires_grad_(False)


def gradient_x_input(model, inputs):
    rows = torch.as_tensor(inputs).clone().requires_grad_()
    return torch.autograd.grad(model(rows).sum(), rows)[0] * rows.detach()


def evaluation(model, *shape):
    problem = bench.Problem(Output(model), torch.randn(shape))
    start = problem.outputs(problem.baseline).expand(shape[0])

    def explain(problem):
        return gradient_x_input(problem.model, problem.inputs)

    case, output = bench.Case("case", problem), problem.outputs(problem.inputs)
    attributions = torch.cat([explain(part) for part in problem.chunks()])
    return bench.Evaluation(
        case, problem, attributions, output, start, start, "contributions", explain
    )


def score(name, ready):
    """Without the outputs that an earlier call has left for other methods to share."""
    return METRICS[name].function(replace(ready, shared=Shared()))


@pytest.mark.parametrize(
    ("name", "peer", "options", "faster"),
    [
        ("faithfulness_estimate", "FaithfulnessEstimate", REMOVE, 20),
        ("faithfulness_correlation", "FaithfulnessCorrelation", REMOVE | {"subset_size": 15}, 20),
        ("deletion", "PixelFlipping", REMOVE, 20),
        ("insertion", "PixelFlipping", REMOVE, 20),
        ("max_sensitivity", "MaxSensitivity", {"nr_samples": 10}, 3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_against_quantus(race, name, peer, options, faster):
    import quantus

    model = mlp(30)
    ready = evaluation(model, 500, 30)
    metric = getattr(quantus, peer)(disable_warnings=True, **options)

    def theirs():
        return metric(
            model=model,
            x_batch=ready.problem.inputs.numpy()[:, None],
            y_batch=np.zeros(500, int),
            a_batch=ready.attributions.numpy()[:, None],
            explain_func=lambda model, inputs, **_: gradient_x_input(model, inputs).numpy(),
            channel_first=True,
            softmax=False,
            device="cpu",
            batch_size=500,  # its fastest: all rows at once
        )

    race(lambda: score(name, ready), theirs, faster=faster)


@pytest.mark.parametrize("name", ["faithfulness_estimate", "faithfulness_correlation", "deletion"])
@pytest.mark.parametrize(
    ("model", "shape", "within"),
    [
        (lambda: mlp(7, 64), (5000, 7), 2),
        (lambda: mlp(300, 128), (300, 300), 2),
        (lambda: cnn(16, 1), (8, 3, 64, 64), 2),
        # This one spends about as long on a pixel as it takes to mask it.
        (lambda: cnn(8, 2), (8, 3, 64, 64), 4.5),
    ],
    ids=["7 features", "300 features", "images", "images, tiny CNN"],
)
def test_against_the_models_own_passes(race, name, model, shape, within):
    ready = evaluation(model(), *shape)
    problem, counter = ready.problem, ready.problem.model.counter
    counter.rows = 0
    score(name, ready)
    total, batch = counter.rows, torch.randn(problem.batch_rows, *shape[1:])

    def passes():
        for start in range(0, total, len(batch)):
            problem.model(batch[: total - start])

    race(lambda: score(name, ready), passes, within=within, rounds=5)
