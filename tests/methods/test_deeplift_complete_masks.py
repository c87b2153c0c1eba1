"""deeplift-complete across masks that differ at the baseline, and its check on the sums."""

import math

import pytest
import torch
from torch import nn

import bench
from bench.core.calling import attribute
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one

RULES = ["deeplift-complete", "deeplift-complete[rule=revealcancel]"]
LEAST = torch.finfo(torch.float32).min
WEIGHTS = torch.tensor([1.0, -2, 3, 0.5])

MASKINGS = {
    "fill": lambda v, hidden, fill: v.masked_fill(hidden, fill),
    "where": lambda v, hidden, fill: torch.where(~hidden, v, fill),
    "add": lambda v, hidden, fill: v + torch.zeros_like(v).masked_fill(hidden, fill),
    "multiply": lambda v, hidden, fill: v + hidden.float() * max(fill, LEAST),
    "subtract": lambda v, hidden, fill: v - (1 - (~hidden).float()) * -max(fill, LEAST),
    "twice": lambda v, hidden, fill: v + (hidden * max(fill, LEAST) + hidden * max(fill, LEAST)),
    "log": lambda v, hidden, fill: v + (~hidden).float().log(),
    "clamp": lambda v, hidden, fill: v.masked_fill(hidden, fill).clamp(min=LEAST)[:, None][:, 0],
}
POOLINGS = {
    "softmax": lambda v: v.softmax(1) @ WEIGHTS,
    "log_softmax": lambda v: v.log_softmax(1)[:, 0],
    "logsumexp": lambda v: v.logsumexp(1),
    "max": lambda v: v.amax(1),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def explained(model, x, baseline, method=RULES[0]):
    values = bench.explain(model, x, method, baseline)
    assert torch.allclose(values.flatten(1).sum(1), model(x) - model(baseline), atol=2e-5)
    return values


def pooled(pooling, masking, fill):
    """Four scores, and four numbers that hide a score where they are below 0."""
    return lambda x: pooling(masking(x[:, :4], x[:, 4:] < 0, fill))


def ends():
    rows = torch.randn(2, 40, 8)
    rows[..., 4] = 1  # the first score is never hidden
    return rows


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("masking", MASKINGS)
def test_the_size_of_a_mask_changes_no_value(masking, pooling, method):
    x, baseline = ends()
    right = explained(pooled(POOLINGS[pooling], MASKINGS["fill"], -1e4), x, baseline, method)
    for fill in (-1e9, LEAST, -math.inf):
        model = pooled(POOLINGS[pooling], MASKINGS[masking], fill)
        assert torch.allclose(explained(model, x, baseline, method), right, atol=1e-2)


@pytest.mark.parametrize("pooling", ["softmax", "log_softmax", "logsumexp"])
def test_an_endless_mask_is_the_limit_of_the_plain_rules(pooling):
    x, baseline = ends()
    plain = pooled(lambda v: POOLINGS[pooling](v.float()), MASKINGS["add"], -4e3)
    right = bench.explain(plain, x, baseline=baseline)
    values = explained(pooled(POOLINGS[pooling], MASKINGS["add"], -math.inf), x, baseline)
    assert torch.allclose(values, right, atol=2e-2)


@pytest.mark.parametrize("fill", [-1e9, LEAST, -math.inf])
def test_a_softmax_written_out(fill):
    model = pooled(lambda v: v.exp() @ WEIGHTS / v.exp().sum(1), MASKINGS["fill"], fill)
    assert explained(model, *ends()).abs().max() < 100


@pytest.mark.parametrize("masking", ["fill", "add", "multiply"])
@pytest.mark.parametrize("fill", [-1e4, -1e9, LEAST])
def test_a_baseline_at_which_everything_is_masked(masking, fill):
    def model(x):
        return MASKINGS[masking](x, x == 0, fill).softmax(1) @ WEIGHTS

    x = torch.tensor([[1.0, 2, -1, 0], [0.5, 1, 3, -2]])
    values = explained(model, x, 0 * x)
    assert values.abs().max() < 3
    assert values[0, 3] == 0


def test_a_row_that_a_constant_mask_erases():
    mask = torch.tensor([[0, 0, LEAST, 0], [LEAST] * 4])
    explained(lambda x: ((x[:, None] + mask).softmax(2) @ WEIGHTS).sum(1), *torch.randn(2, 5, 4))


def test_a_softmax_of_nothing_is_named():
    with pytest.raises(bench.Skip, match="softmax gives NaN or infinity at the baseline"):
        run(lambda x: x.masked_fill(x == 0, -math.inf).softmax(1) @ WEIGHTS, torch.ones(2, 4))


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize("layers", [1, 2])
def test_a_padding_mask_taken_from_the_input(layers, method):
    block = nn.TransformerEncoderLayer(6, 2, 12, batch_first=True)
    encoder = nn.TransformerEncoder(block, layers, enable_nested_tensor=False).eval()

    def model(x):
        blank = x.abs().sum(2) == 0
        return encoder(x, src_key_padding_mask=blank & (torch.arange(5) > 0))[:, 0, 1]

    x = torch.randn(3, 5, 6)
    x[0, 3:], x[1, 2:] = 0, 0
    values = explained(model, x, 0 * x, method)
    assert not values[1, 2:].any()
    assert values[2].any(1).all()


def run(model, x, baseline=None, method=RULES[0]):
    """The method by itself, without the checks that `explain` makes on a model."""
    return attribute(resolve_one(METHODS, method), bench.Problem(model, x, baseline)).values


def interacting(x):
    return (x - x.mean(0)).tanh() @ WEIGHTS


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x - x.mean(0) + torch.tensor([0, 0, 0, -1e4])).softmax(1) @ WEIGHTS,
        lambda x: interacting(x) + 1e5,
        lambda x: interacting(x) + (x[:, 0] + 1e30).clamp(max=0),
        lambda x: interacting(x) / 1e4,
        # One row's large output does not excuse the others.
        lambda x: interacting(x) + 1e6 * (x[:, 0] - 5).relu(),
    ],
)
def test_no_large_number_hides_a_gap(model):
    x = torch.randn(6, 4)
    x[0, 0] = 9
    with pytest.raises(bench.Skip, match="other rows"):
        run(model, x)


def test_an_output_that_ends_where_it_began_is_no_gap():
    x = torch.rand(200, 2) * 1e4
    values = run(lambda x: x[:, 0] * 0.3 + x[:, 1] * 0.7, x, x + torch.tensor([7e3, -3e3]))
    assert torch.allclose(values, torch.tensor([-2100.0, 2100]))


def test_a_log_probability_near_zero_is_no_gap():
    x, baseline = torch.randn(2, 200, 3) + torch.tensor([15.0, 0, 0])
    values = run(lambda x: x.log_softmax(1)[:, 0], x, baseline)
    right = (x.double().log_softmax(1) - baseline.double().log_softmax(1))[:, 0]
    assert torch.allclose(values.sum(1).double(), right, atol=2e-6)


def test_revealcancel_is_skipped_where_its_terms_grow_with_each_layer_and_cancel():
    def deep(x):
        weights, shifts = torch.tensor([[9.0, -8], [-8, 9]]), torch.tensor([1.0, 5])
        for _ in range(12):
            x = (x @ weights + shifts).relu() - shifts
        return x.sum(1).clamp(max=10)

    assert run(deep, torch.ones(1, 2)).tolist() == [[1, 1]]
    with pytest.raises(bench.Skip, match=r"terms of total size .* that cancel"):
        run(deep, torch.ones(1, 2), method=RULES[1])


def test_a_models_own_rounding_is_no_gap():
    x = torch.randn(2000, 12)
    values = run(lambda x: (x * 1e3 + 5e4).sum(1) / 1e3 - 600, x)
    assert torch.allclose(values, x)


def test_a_step_between_close_rows_adds_up():
    offsets = torch.rand(300, 1) * 3e-5 + 1e-5
    x, baseline = (torch.cat([1 + sign * offsets, 0 * offsets], 1) for sign in (1, -1))
    values = run(lambda x: 5 * (x[:, 0] * 0.7 + 1.3 > 2).float() + x[:, 1], x, baseline)
    assert torch.allclose(values, torch.tensor([5.0, 0]), rtol=1.1e-3)
