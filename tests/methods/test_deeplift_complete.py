"""deeplift-complete against closed forms, Captum, and the paper's RevealCancel."""

import itertools
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from captum.attr import DeepLift
from torch import nn

import bench
from bench.core.calling import attribute
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one

RESCALE, REVEAL = "deeplift-complete", "deeplift-complete[rule=revealcancel]"
both_rules = pytest.mark.parametrize("method", [RESCALE, REVEAL])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def unchecked(model, x, method=RESCALE):
    """The method by itself, without the checks that `explain` makes on a model."""
    return attribute(resolve_one(METHODS, method), bench.Problem(model, x)).values


def at(model, *row, method=RESCALE, **rest):
    return bench.explain(model, torch.tensor([row], dtype=torch.float32), method, **rest)[
        0
    ].tolist()


def mlp(width=6):
    layers = nn.Linear(width, 9), nn.ReLU(), nn.Linear(9, 7), nn.ReLU(), nn.Linear(7, 1)
    return nn.Sequential(*layers)


RELU = nn.ReLU()


@both_rules
@pytest.mark.parametrize(
    ("model", "row", "right"),
    [
        (lambda x: F.relu(x - 1), [3], [2]),
        (lambda x: torch.clamp(x - 1, min=0), [3], [2]),
        (lambda x: (x - 1).relu_(), [3], [2]),
        (lambda x: torch.where(x > 1, x - 1, 0), [3], [2]),
        (lambda x: F.gelu(x - 1), [3], [2.113]),
        (lambda x: F.silu(x - 1), [3], [2.031]),
        (lambda x: nn.Sequential(nn.ReLU(), nn.Tanh())(x - 1), [3], [0.964]),
        (lambda x: (x - 1) + RELU(x - 1), [3], [5]),
        (lambda x: RELU(RELU(x - 1) - 1), [3], [1]),
        (lambda x: x[:, 0] * x[:, 1], [2, 3], [3, 3]),
        (lambda x: x[:, 0] * x[:, 1] * x[:, 2], [1, 1, 1], [0.25, 0.25, 0.5]),
        (lambda x: x[:, 0] / (1 + x[:, 1]), [4, 1], [3, -1]),
        (lambda x: torch.sigmoid(x[:, 0] - x[:, 1]), [1, 1 - 6e-8], [0.25, -0.25]),
        (lambda x: torch.sigmoid(x[:, 0] - x[:, 1]), [1, 1], [0.25, -0.25]),
    ],
)
def test_right_values(model, row, right, method):
    if method == REVEAL and row[0] == 1 and len(row) == 2:
        right = [0.231, -0.231]  # the Shapley values: each part moves the sigmoid by σ(1) − ½
    assert at(model, *row, method=method) == pytest.approx(right, abs=6e-4)


def test_a_kink_between_large_and_close_values_still_counts():
    assert at(lambda x: x.clamp(min=1e6 + 2), 1e6 + 5, baseline=[1e6]) == pytest.approx([3])


@pytest.mark.parametrize("function", [torch.sigmoid, torch.tanh, F.gelu, F.silu, F.softplus])
@pytest.mark.parametrize("offset", [-4.0, 0.0, 0.7, 30.0])
def test_nearly_cancelling_inputs_get_the_slope_and_not_rounding_noise(function, offset):
    x = torch.stack([torch.ones(40), 1 - torch.logspace(-7.3, -1, 40)], 1)

    def model(x):
        return function(x[:, 0] - x[:, 1] + offset)

    slope = (model(x.double()) - model(x.double() * 0)) / (
        x.double() @ x.new_tensor([1, -1]).double()
    )
    assert (unchecked(model, x)[:, 0] - slope).abs().max() < 2e-4


def test_softmax_sums_right_whatever_the_other_rows_or_a_shift_of_the_logits():
    x = torch.tensor([[2.0, 1, -1], [50, -70, 3]])
    alone = bench.explain(nn.Softmax(1), x[:1], target=0)
    assert alone.sum() == pytest.approx(0.372, abs=5e-4)
    assert torch.allclose(bench.explain(nn.Softmax(1), x, target=0)[:1], alone)
    shifted = torch.cat([x[:1], torch.tensor([[40.0]])], 1)
    values = bench.explain(lambda x: (x[:, :3] + x[:, 3:]).softmax(1), shifted, target=0)
    assert values[0].tolist() == pytest.approx([*alone[0].tolist(), 0], abs=1e-5)


@pytest.mark.parametrize(
    "largest",
    [
        lambda w: w.max(1).values,
        lambda w: w.amax(1),
        lambda w: torch.maximum(w[:, 0], w[:, 1]),
        lambda w: -(-w).min(1).values,
        lambda w: F.max_pool1d(w[:, None], 2),
        lambda w: w.gather(1, w.argmax(1, keepdim=True)),
        lambda w: w[torch.arange(len(w)), w.argmax(1)],
        lambda w: torch.where(w[:, 0] > w[:, 1], w[:, 0], w[:, 1]),
    ],
)
def test_max_shares_by_the_lead_of_the_new_winner(largest):
    # u goes from −1 to 3, so λ = ¾.
    assert at(largest, 5, 2, baseline=[0, 1]) == pytest.approx([5 * 0.75, 1 * 0.25])
    assert at(largest, 5, 2, baseline=[1, 0]) == pytest.approx([4, 0])


def test_a_constant_picked_by_argmax_is_a_step_in_the_lead():
    prices = torch.tensor([10.0, 2, 7])
    # The price rises by 8 as u = w₀ − w₁ rises by 4.
    assert at(lambda w: prices[w.argmax(1)] + 0 * w[:, 0], 5, 2, 1, baseline=[0, 1, 0]) == [
        10,
        -2,
        0,
    ]


@pytest.mark.parametrize(
    "smaller",
    [
        lambda x: x[:, 0] - F.relu(x[:, 0] - x[:, 1]),
        lambda x: torch.minimum(x[:, 0], x[:, 1]),
        lambda x: x.amin(1),
    ],
)
def test_revealcancel_gives_each_half_of_a_minimum(smaller):
    assert at(smaller, 3, 1, method=REVEAL) == pytest.approx([0.5, 0.5])
    assert at(smaller, 1, 3, method=REVEAL) == pytest.approx([0.5, 0.5])
    assert at(smaller, 3, 1) == pytest.approx([0, 1])


def papers_revealcancel(layers, x, baseline):
    """The Linear and RevealCancel rules as matrices of multipliers, for one row."""
    jacobian = torch.eye(len(x), dtype=x.dtype)
    for layer, activation in itertools.zip_longest(layers[::2], layers[1::2]):
        if activation is None:
            return layer.weight @ jacobian
        terms, z = layer.weight * (x - baseline), layer(baseline)
        rise, fall = terms.clamp(min=0).sum(1), terms.clamp(max=0).sum(1)
        f, both = activation, z + rise + fall
        up = (f(z + rise) - f(z) + f(both) - f(z + fall)) / 2 / rise
        down = (f(z + fall) - f(z) + f(both) - f(z + rise)) / 2 / fall
        jacobian = (layer.weight * torch.where(terms > 0, up[:, None], down[:, None])) @ jacobian
        x, baseline = f(layer(x)), f(z)


def test_revealcancel_equals_the_papers_formulas():
    layers = [nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 7), nn.ReLU(), nn.Linear(7, 1)]
    model = nn.Sequential(*layers).double().requires_grad_(False)
    x, baseline = torch.randn(2, 5, 6, dtype=torch.float64)
    right = [
        papers_revealcancel(layers, a, b)[0] * (a - b) for a, b in zip(x, baseline, strict=True)
    ]
    assert torch.allclose(bench.explain(model, x, REVEAL, baseline), torch.stack(right))


@both_rules
def test_a_convolution_equals_the_dense_layer_that_it_is(method):
    conv, dense, head = nn.Conv2d(2, 3, 3, padding=1, stride=2), nn.Linear(32, 12), mlp(12)
    with torch.no_grad():
        dense.bias.copy_(conv(torch.zeros(2, 4, 4)).flatten())
        dense.weight.copy_((conv(torch.eye(32).reshape(32, 2, 4, 4)).flatten(1) - dense.bias).T)
    x = torch.randn(5, 2, 4, 4)
    ours = bench.explain(nn.Sequential(conv, nn.ReLU(), nn.Flatten(), head), x, method)
    same = bench.explain(nn.Sequential(nn.Flatten(), dense, nn.ReLU(), head), x, method)
    assert torch.allclose(ours, same, atol=1e-6)


@pytest.mark.parametrize("shape", [(6,), (2, 4, 4)])
def test_equals_captum_on_plain_relu_networks(shape):
    front = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten()] * (len(shape) > 1)
    model = nn.Sequential(*front, mlp(12 if front else 6)).eval()
    x, baseline = torch.randn(2, 50, *shape)
    with warnings.catch_warnings(action="ignore"):
        right = DeepLift(model).attribute(x.clone(), baseline)
    assert torch.allclose(bench.explain(model, x, baseline=baseline), right, atol=1e-6)


@both_rules
def test_an_exported_model_is_explained_as_the_original(method, tmp_path):
    attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.Sequential(attention, nn.GELU(), nn.Flatten(), nn.BatchNorm1d(12), mlp(12)).eval()
    x = torch.randn(5, 3, 4)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    right = bench.explain(model, x, method)
    assert torch.allclose(bench.explain(loaded, x, method), right, atol=1e-6)


@pytest.mark.parametrize("per_row", [False, True])
def test_averages_over_a_background(per_row):
    model, x = mlp(), torch.randn(4, 6)
    background = torch.randn(4, 3, 6) if per_row else torch.randn(3, 6)
    problem = bench.Problem(model, x, background=background)
    result = attribute(resolve_one(METHODS, "deeplift-complete[baselines=3]"), problem)
    each = [bench.explain(model, x, baseline=one) for one in background.unbind(-2)]
    assert torch.allclose(result.values, sum(each) / 3, atol=1e-6)
    assert torch.allclose(result.base_value, model(background).mean(-2)[..., 0], atol=1e-6)


def test_normalising_a_blank_baseline_gives_no_huge_terms_that_cancel():
    x = torch.randn(20, 8)
    for norm in (nn.LayerNorm(8), nn.RMSNorm(8), lambda x: F.normalize(x, dim=1)):
        assert bench.explain(norm, x, target=0).abs().max() < 2 * math.sqrt(8)


def test_noise_inside_the_model_is_the_same_at_both_ends():
    x = torch.randn(9000, 2)
    values = unchecked(lambda x: (x.sum(1) + 100 * torch.randn(len(x))).abs(), x)
    assert (values.abs() <= x.abs() * 1.001).all()
    assert abs((values / x).mean()) < 0.05


def through_numpy(x):
    return x.sum(1) + torch.from_numpy(x.detach().numpy() ** 2).sum(1)


@both_rules
@pytest.mark.parametrize(
    ("model", "named"),
    [
        (lambda x: x.sort(1).values[:, 0], "sort"),
        (lambda x: x.topk(2).values.sum(1), "topk"),
        (lambda x: torch.sparse.mm(torch.eye(3).to_sparse(), x.T).sum(0), "sparse"),
        (lambda x: x.cumprod(1)[:, -1], "cumprod"),
        (lambda x: torch.fft.rfft(x).abs().sum(1), "fft"),
        (lambda x: (x[:, 0].abs() + 1) ** x[:, 1], "pow"),
        (lambda x: (x * x.detach()).sum(1), "detach"),
        (lambda x: (x * x.data).sum(1), "detach"),
        (through_numpy, "NumPy"),
        (lambda x: x.sum(1) * x.detach().max().item(), "item"),
        (lambda x: x.sum(1) if x.any() else x.mean(1), "control flow"),
        (lambda x: x.sum(1) + x[x > 0].sum(), "index with a shape"),
        (lambda x: x.abs().log().sum(1), "log gives NaN or infinity at the baseline"),
        (lambda x: (x - x.mean(0)).tanh().sum(1), "other rows"),
    ],
)
def test_refuses_by_name(model, named, method):
    with pytest.raises(bench.Skip, match=named):
        unchecked(model, torch.randn(4, 3), method)


def test_leaves_torchs_settings_as_it_found_them_after_an_error():
    def fails_at_zero(x):
        return x.sum(1) if x.any() else [][0]

    with pytest.raises(IndexError):
        unchecked(fails_at_zero, torch.ones(2, 2))
    assert torch.backends.mkldnn.enabled
    assert torch.backends.mha.get_fastpath_enabled()
