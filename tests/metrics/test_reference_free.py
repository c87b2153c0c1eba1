"""The metrics that need no reference: against closed forms, Quantus, and the random control."""

import itertools
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import bench
from bench.core.calling import attribute
from bench.core.models import Output, RowCounter
from bench.registry.entries import METHODS, METRICS
from bench.registry.specs import resolve_one

FAITHFULNESS = ["faithfulness_estimate", "faithfulness_correlation", "infidelity"]
FAITHFULNESS += ["deletion", "insertion"]
ALL = [*FAITHFULNESS, "max_sensitivity", "model_randomisation", "sparseness", "complexity"]
ALL += ["relevance_mass", "relevance_rank"]
FEATURES = 12
MASK = torch.arange(FEATURES) < 5


def rows(count=40, features=FEATURES, seed=0):
    return torch.randn(count, features, generator=bench.generator(seed), dtype=torch.float64)


def network():
    """Uses only the features in MASK."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(FEATURES, 16), nn.Tanh(), nn.Linear(16, 1))
    net[1].weight.data *= 2 * MASK
    return net.double().eval().requires_grad_(False)


def by(spec):
    return lambda problem: attribute(resolve_one(METHODS, spec), problem).values


def evaluation(model, inputs, explain, mask=MASK, counter=None, seed=0, **details):
    model = Output(model, counter=counter)
    problem = bench.Problem(model, inputs, generator=bench.generator("metric", seed), **details)
    start = problem.outputs(problem.baseline).expand(len(inputs))
    case = bench.Case("case", problem, {"mask": bench.Reference(mask)})
    return bench.Evaluation(
        case, problem, explain(problem), model(inputs), start, start, "contributions", explain
    )


def score(spec, *arguments, **details):
    return by_row(spec, evaluation(*arguments, **details))


def by_row(spec, ready):
    metric = resolve_one(METRICS, spec)
    if not metric.entry.per_row:
        return torch.stack([metric(with_mask_on(ready, row)) for row in range(len(ready.output))])
    result = metric(ready)
    return result.values if isinstance(result, bench.Score) else result


def with_mask_on(ready, *some):
    mask = ready.case.references["mask"].values
    known = bench.Reference(mask.expand(len(some), *mask.shape), torch.tensor(some, dtype=int))
    return replace(ready, case=replace(ready.case, references={"mask": known}))


def zeros(problem):
    return torch.zeros_like(problem.inputs)


@pytest.mark.parametrize("name", ALL)
def test_prefers_a_real_method_to_the_random_control(name):
    real, control = (score(name, network(), rows(), by(m)) for m in ("perturbation", "random"))
    gain = real - control if METRICS[name].better == "higher" else control - real
    assert gain.shape == (40,)
    assert gain.mean() > 4 * gain.std() / math.sqrt(len(gain))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (2, 3, 20, 20)])
def test_is_finite_on_flat_models_zero_attributions_and_odd_shapes(name, shape):
    model = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape[1:]), 1)).requires_grad_(False)
    model[1].weight.zero_()
    values = score(name, model, torch.ones(shape), zeros, mask=torch.zeros(shape[1:]))
    assert values.shape == shape[:1]
    assert values.isfinite().all()


@pytest.mark.parametrize("constant", [0.0, 0.1])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("faithfulness_estimate", 0),
        ("faithfulness_estimate[steps=5]", 0),
        ("faithfulness_correlation", 0),
        ("max_sensitivity", 0),
        ("model_randomisation", 1),
        ("sparseness", 0),
        ("complexity", math.log(FEATURES)),
        ("relevance_mass", 5 / FEATURES),
        ("relevance_rank", 5 / FEATURES),
    ],
)
def test_constant_attributions_have_a_defined_score(name, expected, constant):
    values = score(name, network(), rows(), lambda problem: zeros(problem) + constant)
    assert values.tolist() == pytest.approx([expected] * 40, abs=1e-12)


@pytest.mark.parametrize("name", ["deletion", "insertion"])
def test_tied_attributions_do_not_win_by_index_order(name):
    weights = torch.tensor([8.0, 4, 2, 1, 0, 0])  # index order would be perfect
    areas = score(name, lambda x: x @ weights, torch.ones(4000, 6), zeros)
    assert areas.mean() == pytest.approx(15 / 2, abs=0.15)


def test_exact_attributions_of_a_linear_model_are_perfect():
    weights, baseline = rows(1, seed=1)[0], rows(seed=2)

    def run(name, scale=1):
        def exact(problem):
            return scale * (problem.inputs - baseline) * weights

        return score(name, lambda x: x @ weights + 3, rows(), exact, baseline=baseline)

    for name in ("faithfulness_estimate", "faithfulness_estimate[steps=5]"):
        assert run(name).min() == pytest.approx(1)
    assert run("faithfulness_correlation", scale=7).min() == pytest.approx(1)
    assert run("faithfulness_correlation", scale=-1).max() == pytest.approx(-1)
    assert run("infidelity").max() < 1e-20


def test_infidelity_is_the_mean_over_subsets_of_half_the_features():
    x, a = rows(1, 6), rows(1, 6, seed=1)

    def model(x):
        return x.prod(1) + x[:, 0] * x[:, 1]

    gaps = []
    for subset in map(list, itertools.combinations(range(6), 3)):
        without = x.clone()
        without[:, subset] = 0
        gaps.append(float(a[0, subset].sum() - (model(x) - model(without))) ** 2)
    found = score("infidelity", model, x.expand(500, -1), lambda _: a.expand(500, -1))
    assert found.mean() == pytest.approx(np.mean(gaps), rel=0.02)
    assert found.std() > 0, "rows must not share their subsets"


def test_curves_and_areas_by_hand():
    ready = evaluation(
        lambda x: x.sum(1), torch.tensor([[1.0, 4, -2]]), lambda problem: problem.inputs
    )
    deleted, inserted = (METRICS[name].function(ready) for name in ("deletion", "insertion"))
    assert deleted.curve.tolist() == [[3, -1, -2, 0]]
    assert inserted.curve.tolist() == [[0, 4, 5, 3]]
    assert (deleted.values.item(), inserted.values.item()) == pytest.approx((-0.5, 3.5))


@pytest.mark.parametrize(
    ("name", "cost"), list(zip(FAITHFULNESS, [256, 100, 100, 63, 63], strict=True))
)
def test_cost_does_not_grow_with_the_image(name, cost):
    counter = RowCounter()
    ready = evaluation(
        lambda x: x.sum((1, 2, 3)), torch.rand(2, 3, 50, 50), by("random"), counter=counter
    )
    counter.rows = 0
    METRICS[name].function(ready)
    assert counter.rows == 2 * cost


@pytest.mark.parametrize("name", ["faithfulness_estimate", "deletion", "insertion"])
def test_batch_size_does_not_change_the_score(name, monkeypatch):
    whole = score(name, network(), rows(), by("random"), baseline=rows(seed=3))
    monkeypatch.setattr("bench.core.problem.BATCH_ROWS", 7)
    parts = score(name, network(), rows(), by("random"), baseline=rows(seed=3))
    torch.testing.assert_close(parts, whole)


@pytest.mark.parametrize("background", [None, rows(50, seed=4), rows(200, seed=4).view(40, 5, -1)])
def test_sensitivity_does_not_depend_on_the_features_units(background):
    units, net = 10.0 ** torch.arange(-6, 6), network()
    plain = score("max_sensitivity", net, rows(), by("perturbation"), background=background)
    scaled = score(
        "max_sensitivity",
        lambda x: net(x / units),
        rows() * units,
        by("perturbation"),
        background=None if background is None else background * units,
    )
    torch.testing.assert_close(scaled, plain)
    assert plain.min() > 0


def test_sensitivity_leaves_absent_features_alone_where_only_players_count():
    seen = []
    ready = evaluation(network(), rows() * (rows() > 0), lambda p: seen.append(p) or p.inputs)
    METRICS["max_sensitivity"].function(replace(ready, case=replace(ready.case, players_only=True)))
    assert torch.equal(seen[-1].inputs != 0, (rows() > 0).repeat_interleave(10, 0))


@pytest.mark.parametrize("name", ["relevance_mass", "relevance_rank"])
def test_chance_is_among_the_players_where_only_they_count(name):
    ready = evaluation(network(), rows() * (torch.arange(FEATURES) < 8), zeros)
    found = METRICS[name].function(replace(ready, case=replace(ready.case, players_only=True)))
    assert found.item() == pytest.approx(5 / 8)


@pytest.mark.parametrize("name", ["relevance_mass", "relevance_rank"])
def test_localisation_is_the_mean_over_the_rows_that_have_a_mask(name):
    ready, metric = evaluation(network(), rows(), by("random")), METRICS[name].function
    each = by_row(name, ready)
    torch.testing.assert_close(metric(ready), each.mean())
    torch.testing.assert_close(metric(with_mask_on(ready, 3, 8)), each[[3, 8]].mean())
    with pytest.raises(bench.Skip, match="has a mask"):
        metric(with_mask_on(ready))


def test_randomisation_leaves_equal_attributions_tied_whatever_their_rounding():
    def rounded_by(size):
        def explain(problem):
            weight = next(problem.model.parameters())[0, :2].repeat_interleave(3)
            return weight * (1 + size * torch.randn(5, 6))

        return explain

    model, inputs = nn.Linear(6, 1), torch.ones(5, 6)
    exact, rough = (score("model_randomisation", model, inputs, rounded_by(s)) for s in (0, 3e-7))
    assert exact.abs().min() == pytest.approx(1)
    torch.testing.assert_close(rough, exact)


def test_randomisation_changes_a_copy_even_of_layers_that_cannot_reset_themselves():
    class HomeMade(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(rows(1)[0].mul(3).exp())

        def forward(self, x):
            return x @ self.weights

    model = HomeMade()
    assert score("model_randomisation", model, rows(), by("perturbation")).mean() < 0.7
    assert torch.equal(model.weights, rows(1)[0].mul(3).exp())
    assert score("model_randomisation", model, rows(), by("random")).min() == 1
    with pytest.raises(bench.Skip, match="has none"):
        score("model_randomisation", nn.AdaptiveMaxPool1d(1), rows(), zeros)


@cache
def peer():
    return pytest.importorskip("quantus")


def quantus(name, attributions, explain=None, **options):
    """Quantus' scores for `network()` on `rows()` in float32."""
    metric = getattr(peer(), name)(disable_warnings=True, return_aggregate=False, **options)
    if name.startswith("Faithfulness"):
        pytest.importorskip("scipy", "1.14", reason="Quantus's correlations need it")
    found = metric(
        model=network().float(),
        x_batch=rows().float().numpy()[:, None],
        y_batch=np.zeros(40, int),
        a_batch=attributions.numpy()[:, None].copy(),
        s_batch=MASK.expand(40, 1, -1).numpy().astype(float),
        explain_func=explain,
        channel_first=True,
        softmax=False,
        device="cpu",
    )
    return torch.tensor(np.array(found), dtype=torch.float64)


def agree(ours, theirs):
    torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=1e-5)


def noisy(problem):
    """Attributions without ties, on which Quantus' order is defined."""
    return by("perturbation")(problem) + 0.02 * by("random")(problem)


@pytest.fixture
def shared():
    return evaluation(network().float(), rows().float(), noisy)


REMOVE = {"perturb_baseline": 0.0, "normalise": False}


@pytest.mark.parametrize(
    ("spec", "name", "options"),
    [
        ("faithfulness_estimate", "FaithfulnessEstimate", REMOVE),
        (
            "faithfulness_estimate[steps=4]",
            "FaithfulnessEstimate",
            REMOVE | {"features_in_step": 3},
        ),
        ("sparseness", "Sparseness", {}),
        ("complexity", "Complexity", {}),
        ("relevance_mass", "RelevanceMassAccuracy", {"abs": True}),
        ("relevance_rank", "RelevanceRankAccuracy", {"abs": True}),
    ],
)
def test_agrees_with_quantus(shared, spec, name, options):
    agree(by_row(spec, shared), quantus(name, shared.attributions, **options))


@pytest.mark.parametrize("step", [1, 3])
def test_curves_agree_with_quantus_pixel_flipping(shared, step):
    options = REMOVE | {"features_in_step": step}
    deleted = METRICS["deletion"].function(shared, steps=FEATURES // step)
    agree(deleted.curve[:, 1:], quantus("PixelFlipping", shared.attributions, **options))
    # Inserting the largest first passes through the same rows as deleting the smallest first.
    inserted = METRICS["insertion"].function(shared, steps=FEATURES // step)
    agree(inserted.curve.flip(1)[:, 1:], quantus("PixelFlipping", -shared.attributions, **options))


def test_correlation_agrees_with_quantus_on_the_same_subsets(shared, monkeypatch):
    seen = []
    shared.problem.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    ours = METRICS["faithfulness_correlation"].function(shared, subsets=20)
    removed = (torch.cat(seen) == 0).view(40, 20, FEATURES).transpose(0, 1).flatten(0, 1)
    draws = (mask.nonzero()[:, 0].numpy() for mask in removed)
    peer()
    monkeypatch.setattr(np.random, "choice", lambda *_, **__: next(draws))
    options = REMOVE | {"nr_runs": 20, "subset_size": FEATURES // 2}
    agree(ours, quantus("FaithfulnessCorrelation", shared.attributions, **options))


def test_sensitivity_agrees_with_quantus_on_the_same_noise():
    seen, method = [], by("perturbation")
    ready = evaluation(network().float(), rows().float(), lambda p: seen.append(p) or method(p))
    ours = METRICS["max_sensitivity"].function(ready, draws=5)
    draws = iter(seen[-1].inputs.view(40, 5, FEATURES).transpose(0, 1).numpy())

    def explain(model, inputs, targets, **_):
        return method(bench.Problem(model, inputs)).numpy()

    options = {"nr_samples": 5, "perturb_func": lambda **_: next(draws)}
    agree(ours, quantus("MaxSensitivity", ready.attributions, explain, **options))
