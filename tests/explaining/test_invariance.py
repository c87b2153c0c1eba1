"""A row gets the same attributions alone, in any batch and in any order."""

import numpy as np
import pytest
import torch
from sklearn.ensemble import GradientBoostingRegressor

import bench
from bench.running import own
from tests.inner import explained

ESTIMATORS = (
    "shapley-gp[budget=256,adaptive=false]",
    "shapley-gp[budget=256,adaptive=true]",
    "shapley-sampling[permutations=4]",
    "shapley-gradient",
    "kernelshap",
    "lime",
)
DEFAULTS = {
    "network": {"deeplift-complete", "shapley-gp", "ig"},
    "trees": {"treeshap", "shapley-gp"},
    "text": {"deeplift-complete", "shapley-gp", "libragrad", "partitionshap"},
    "strings": {"shapley-gp", "partitionshap"},
    "cnn": {"gradcam", "guided-backprop", "rise[budget=128]"},
    "vit": {"attention-rollout", "libragrad"},
}


@pytest.fixture(params=DEFAULTS)
def kind(request):
    return request.param


@pytest.fixture
def subject(kind, request, mlp, texts, photos, cnn):
    """A model, its options and four rows."""
    wide = np.random.default_rng(0).normal(size=(120, 40)).astype(np.float32)
    wide[-4:][np.arange(40) < 7 * np.arange(4)[:, None]] = 0  # rows with fewer players
    wide[:3, :21] = 0
    if kind == "network":
        return mlp(40), {"background": wide[:3]}, wide[-4:]
    if kind == "trees":
        labels = np.sin(wide.sum(1)) + wide[:, 30] * wide[:, 31]
        model = GradientBoostingRegressor(n_estimators=20, max_depth=4, random_state=0)
        return model.fit(wide, labels), {"background": wide[:3]}, wide[-4:]
    if kind == "text":
        model, tokenizer = request.getfixturevalue("bert")
        return model, {"tokenizer": tokenizer}, texts
    if kind == "strings":
        return (lambda given: np.sin([len(text) / 9 for text in given])), {}, texts
    model = cnn[0] if kind == "cnn" else request.getfixturevalue("vit")
    return model, {"processor": cnn[1]}, photos


def gap(explainer, rows):
    """The largest change in any row's values, over the largest value."""
    together = explainer(rows)
    changes = []
    for order in ([3, 2, 1, 0], [2, 0, 2], [0], [3]):
        some = rows[order] if isinstance(rows, np.ndarray) else [rows[at] for at in order]
        for at, one in zip(order, explainer(some), strict=True):
            changes.append(np.abs(one.values - together[at].values).max())
    return max(changes) / np.abs(together.values).max()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_row_does_not_depend_on_its_company(kind, subject):
    model, options, rows = subject
    call = explained(bench.Explainer(model, method="random", **options), rows)
    defaults = [one.label for one in own.default_methods(call.subject, call.case.scored_problem)]
    assert DEFAULTS[kind] <= set(defaults)
    has_gradients = "deeplift-complete" in defaults
    estimators = [spec for spec in ESTIMATORS if has_gradients or spec != "shapley-gradient"]
    gaps = {
        spec: gap(bench.Explainer(model, method=spec, **options), rows)
        for spec in (*defaults, *estimators)
    }
    assert {spec: size for spec, size in gaps.items() if not size < 1e-4} == {}


def test_the_measure_sees_a_method_that_draws_for_each_row(mlp):
    rows = torch.randn(4, 5, generator=bench.generator("rows")).numpy()
    assert gap(bench.Explainer(mlp(5), method="random", baseline=0), rows) > 0.1


def test_nor_on_the_rows_that_the_explainer_saw_first(pipeline, loans):
    first, second = (bench.Explainer(pipeline, loans, "shapley-gp[budget=512]") for _ in range(2))
    second(loans[100:103])
    assert np.allclose(first(loans[:3]).values, second(loans[:3]).values, atol=1e-9)
