"""The methods that run through Captum, against closed forms and against Captum as shipped."""

import copy
import gc
import warnings
import weakref

import captum.attr
import pytest
import torch
import torch.nn.functional as F
from captum.attr._utils.lrp_rules import Alpha1_Beta0_Rule
from torch import Tensor, nn

import bench
from bench.core import problem as problems
from bench.core.calling import attribute
from bench.core.models import RowCounter
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.tasks.connect_four.masking import explained_model
from bench.tasks.connect_four.network import build

EXACT = ["deeplift", "deepliftshap", "ig", "gradient", "gradient-x-input", "guided-backprop"]
EXACT += ["lrp", "deep-taylor"]
CAPTUM = [*EXACT, "smoothgrad", "gradientshap"]
ALL = [*CAPTUM, "deeplift-complete"]

EDGES = torch.tensor([0.5, 1.5])

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def run(spec, model, x, baseline=None, background=None, **rest):
    problem = bench.Problem(model, x, baseline, background)
    return attribute(resolve_one(METHODS, spec), problem, **rest)


def shipped(kind, model, *args, **kwargs):
    with warnings.catch_warnings(action="ignore"):
        return getattr(captum.attr, kind)(copy.deepcopy(model)).attribute(*args, **kwargs)


class Net(nn.Module):
    """`function(rows, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, rows):
        return self.function(rows, *self.layers)


def dense(*rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False)
    layer.weight.data = torch.tensor(rows, dtype=torch.float32)
    return layer


def mlp(bias=True):
    sizes = [(4, 8), (8, 8), (8, 1)]
    first, second, last = (nn.Linear(*size, bias=bias) for size in sizes)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)


@pytest.mark.parametrize(
    ("name", "right"),
    [(name, [2, -3]) for name in ("gradient", "smoothgrad")]
    + [(name, [8, -3]) for name in ("gradient-x-input", "ig", "deeplift", "deepliftshap")]
    + [("gradientshap", [8, -3]), ("lrp", [10, -6]), ("deep-taylor", [4, 0])],
)
@pytest.mark.parametrize("stock", ["false", "true"])
def test_a_linear_model(name, right, stock):
    values = bench.explain(dense([2, -3]), [[5, 2]], f"{name}[stock={stock}]", baseline=[1, 1])
    assert values[0].tolist() == pytest.approx(right, rel=1e-5)


@pytest.mark.parametrize("name", ["ig", "deeplift"])
def test_logistic_regression_matches_the_closed_form(name):
    layer, (x, baseline) = nn.Linear(5, 1).requires_grad_(False), torch.randn(2, 30, 5)
    z, z0 = layer(x), layer(baseline)
    right = layer.weight * (x - baseline) * (z.sigmoid() - z0.sigmoid()) / (z - z0)
    values = bench.explain(nn.Sequential(layer, nn.Sigmoid()), x, name, baseline)
    assert torch.allclose(values, right, atol=1e-5)


@pytest.mark.parametrize("name", [*EXACT, "deeplift-complete[baselines=9]"])
@pytest.mark.parametrize("per_row", [False, True])
def test_batches_change_no_value(name, per_row, monkeypatch):
    model, x = mlp(), torch.randn(23, 4)
    others = torch.randn(23 if per_row else 1, 4), torch.randn(*[23] * per_row, 9, 4)
    whole = run(f"{name}[stock=true]" if name in EXACT else name, model, x, *others)
    monkeypatch.setattr(problems, "BATCH_ROWS", 10)
    parts = run(name, model, x, *others)
    assert torch.allclose(parts.values, whole.values, atol=1e-5)
    assert parts.base_value is None or torch.allclose(parts.base_value, whole.base_value, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("deeplift", "DeepLift"),
        ("ig", "IntegratedGradients"),
        ("lrp", "LRP"),
        ("guided-backprop", "GuidedBackprop"),
        ("gradient-x-input", "InputXGradient"),
    ],
)
def test_equals_a_direct_call_of_captum(name, kind):
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(3, 4, 1)
    model = Net(lambda x, f, g: g(f(x).flatten(1)), nn.Sequential(*layers), mlp()).eval()
    x = torch.randn(6, 2, 4, 4)
    right = shipped(kind, model, x.clone())
    assert torch.allclose(bench.explain(model, x, name), right, atol=1e-6)


def test_deepliftshap_equals_captums_and_starts_from_the_mean_output():
    model, x, background = mlp(), torch.randn(6, 4), torch.randn(5, 4)
    result = run("deepliftshap", model, x, background=background)
    assert torch.allclose(result.values, shipped("DeepLiftShap", model, x, background), atol=1e-6)
    assert torch.allclose(result.base_value, model(background).mean())


@pytest.mark.parametrize("stock", ["false", "true"])
@pytest.mark.parametrize("per_row", [False, True])
def test_gradientshap_tends_to_the_mean_change_over_the_background(stock, per_row):
    x, background = torch.randn(3, 2), torch.randn(*[3] * per_row, 4, 2) + 1
    spec = f"gradientshap[samples=10000,stock={stock}]"
    result = run(spec, lambda x: x.square().sum(1), x, background=background)
    assert torch.allclose(result.values, x**2 - background.square().mean(-2), atol=0.35)
    assert torch.allclose(result.base_value, background.square().sum(-1).mean(-1))


def smoothing(x, background=None, stock="false"):
    """The deviation of smoothgrad's noise: the mean gradient of (z − x)³ is 3σ²."""
    spec = f"smoothgrad[samples=6000,noise=0.5,stock={stock}]"
    values = run(spec, lambda z: (z - x[0]).pow(3).flatten(1).sum(1), x, None, background).values
    return (values[0] / 3).sqrt()


@pytest.mark.parametrize("stock", ["false", "true"])
def test_smoothgrad_draws_noise_on_each_features_own_scale(stock):
    x = torch.tensor([[2000.0, 0.01, 7], [2010, 0.03, 7]])
    # The last column never varies, so it goes by its distance from the baseline.
    assert smoothing(x, stock=stock).tolist() == pytest.approx([5, 0.01, 3.5], rel=0.05)
    background = torch.tensor([[1900.0, 0, 0], [2100, 1, 2]])
    for given in (background, background.expand(2, 2, 3)):
        assert smoothing(x, given, stock).tolist() == pytest.approx([100, 0.5, 1], rel=0.05)


def test_smoothgrad_gives_the_pixels_of_a_channel_one_scale():
    image = torch.tensor([[[0.0, 1], [2, 0]], [[0, 100], [50, 0]]])
    right = torch.tensor([1.0, 50])[:, None, None].expand(2, 2, 2)
    assert torch.allclose(smoothing(image[None]), right, rtol=0.05)


def test_smoothgrad_finds_the_channels_where_they_come_last():
    image = torch.linspace(0, 1, 10).view(5, 2, 1) * torch.tensor([2.0, 100])
    right = torch.tensor([1.0, 50]).expand(5, 2, 2)
    assert torch.allclose(smoothing(image[None]), right, rtol=0.05)


@pytest.mark.parametrize("name", ["gradientshap", "smoothgrad", "deepliftshap"])
@pytest.mark.parametrize("stock", ["false", "true"])
def test_the_seed_alone_decides_the_draws(name, stock):
    model, x, background = mlp(), torch.randn(6, 4), torch.randn(40, 4)
    one, again, other = (
        run(f"{name}[stock={stock}]", model, x, None, background, seed=seed).values
        for seed in (1, 1, 2)
    )
    assert torch.equal(one, again)
    assert not torch.equal(one, other)


@pytest.mark.parametrize("name", ALL)
def test_a_model_in_train_mode_is_explained_in_eval_mode_and_left_alone(name):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(), mlp())
    x, before = torch.randn(6, 4), copy.deepcopy(model)
    values = bench.explain(model, x, name)
    assert model.training
    assert all(map(torch.equal, model.state_dict().values(), before.state_dict().values()))
    assert torch.equal(values, bench.explain(before.eval(), x, name))


@pytest.mark.parametrize("name", ALL)
def test_twice_on_the_very_same_module_is_equal_and_leaves_no_trace(name):
    def attachments():
        return [(set(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model]

    model, x = mlp(), torch.randn(6, 4)
    before = attachments()
    assert torch.equal(run(name, model, x).values, run(name, model, x).values)
    assert attachments() == before


@pytest.mark.parametrize("name", [*ALL, "deeplift-complete[rule=revealcancel,baselines=2]"])
def test_no_batch_is_larger_for_more_rows_or_outlives_its_turn(name, monkeypatch):
    def model(x, inner):
        # A batch in a reference cycle would stay, as the collector is off.
        seen.append(weakref.ref(hidden := inner[0](x)))
        peaks.append((len(x), sum(batch() is not None for batch in seen)))
        return inner[1:](hidden)

    monkeypatch.setattr(problems, "BATCH_ROWS", 100)
    seen, peaks, rows = [], [], 20 if "shap" in name or name in ("ig", "smoothgrad") else 1000
    gc.disable()
    try:
        run(name, Net(model, mlp()), torch.randn(rows, 4), background=torch.randn(60, 4))
    finally:
        gc.enable()
    assert len(peaks) >= 4
    assert max(size for size, _ in peaks) <= 100
    assert max(alive for _, alive in peaks) <= 3


@pytest.mark.parametrize("name", ALL)
def test_a_model_that_overwrites_its_input(name):
    inner, x = mlp(), torch.randn(6, 4)
    values = bench.explain(Net(lambda x, f: f(x.mul_(2)), inner), x, name)
    assert torch.allclose(values, bench.explain(Net(lambda x, f: f(x * 2), inner), x, name))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("output", ["logit", "policy", "value"])
def test_runs_on_a_connect_four_agent(name, output):
    boards = (torch.rand(2, 3, 6, 7) < 0.2).float()
    background = boards[:, None] * (torch.rand(2, 2, 3, 6, 7) < 0.5)
    model, targets = explained_model(build(), output), torch.tensor([2, 3])
    spec = name + {"ig": "[steps=4]", "smoothgrad": "[samples=4]"}.get(name, "")
    result = run(spec, model, boards, background[:, 0], background, targets=targets)
    assert result.values.flatten(1).any(1).all()


@pytest.mark.parametrize(("name", "rows"), [("deeplift", 2), ("deepliftshap", 6), ("ig", 50)])
def test_watching_the_model_costs_no_model_rows(name, rows):
    counter = RowCounter()
    run(name, mlp(), torch.randn(7, 4), background=torch.randn(3, 4), counter=counter)
    assert counter.rows == 7 * rows


@pytest.mark.parametrize("name", ["ig[steps=5000", "smoothgrad[samples=5000"])
def test_as_shipped_is_skipped_where_it_would_exhaust_memory(name):
    with pytest.raises(bench.Skip, match=r"500,000,000 model rows .* the limit is [\d.,]+ GiB"):
        bench.explain(dense([1.0] * 100), torch.zeros(100_000, 100), f"{name},stock=true]")


@pytest.mark.parametrize(
    ("model", "row", "captums", "note"),
    [
        (lambda x: F.relu(x - 1), [3], [3], "plain gradient for relu$"),
        (lambda x: (x - 1).clamp(min=0), [3], [3], "plain gradient for clamp$"),
        (Net(lambda x, f: f(x - 1), nn.GELU()), [3], [3.256], "plain gradient for gelu$"),
        (Net(lambda x, f: f(x - 1), nn.SiLU()), [3], [3.272], "plain gradient for silu$"),
        (lambda x: x[:, 0] * x[:, 1], [2, 3], [6, 6], "plain gradient for mul$"),
        (lambda x: torch.where(x > 1, x - 1, 0), [3], [3], "plain gradient for where$"),
        (lambda x: (x - 1).view(-1).relu_(), [3], [3], "plain gradient for an in-place write"),
        (lambda x: x + (x > 1), [3], [3], "misses part of the change"),
        (Net(lambda x, f, g: g(f(x - 1)), nn.ReLU(), nn.Tanh()), [3], [0.141], "ReLU and a Tanh"),
        (Net(lambda x, f: (h := x - 1) + f(h), nn.ReLU()), [3], [2], "other uses of its input"),
    ],
)
def test_deeplift_keeps_captums_values_and_says_why_they_are_off(model, row, captums, note):
    with pytest.warns(UserWarning, match=note):
        assert bench.explain(model, [row], "deeplift")[0].tolist() == pytest.approx(captums, 5e-3)


def test_deeplift_says_that_captums_softmax_does_not_add_up():
    with pytest.warns(UserWarning, match="does not add up$"):
        values = bench.explain(nn.Softmax(1), [[2, 1, -1]], "deeplift", target=0)
    assert values.sum() == pytest.approx(0.248, abs=1e-3)
    with pytest.warns(UserWarning, match="other rows"):
        bench.explain(nn.Softmax(1), [[2, 1, -1]], "deeplift[stock=true]", target=0)


def test_deeplift_gives_each_row_what_captum_gives_it_alone():
    # The first layer's terms cancel on the last row, where Captum reads the first row's gradient.
    layers = nn.Unflatten(1, (1, 4)), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(2, 3), nn.Softmax(1)
    model = nn.Sequential(dense([1, -1], [1, 2], [-1, 1], [-2, -1]), *layers)
    x = torch.cat([torch.randn(4, 2), -torch.ones(1, 2)])
    right = torch.cat([shipped("DeepLift", model, row[None].clone(), target=1) for row in x])
    assert not torch.allclose(shipped("DeepLift", model, x.clone(), target=1), right, atol=1e-3)
    values = run("deeplift", model, x, targets=torch.ones(5, dtype=torch.long)).values
    assert torch.allclose(values, right, atol=1e-6)


def test_deeplift_names_what_an_exported_model_hides_from_captum():
    model, x = mlp(), torch.randn(6, 4)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert run("deeplift", program.module(), x).notes[0].endswith("plain gradient for relu")
    right = bench.explain(model, x, "guided-backprop")
    assert torch.equal(run("guided-backprop", program.module(), x).values, right)


def test_deeplift_has_no_note_on_a_product_with_a_number():
    found = run("deeplift", lambda x: torch.ops.aten.mul.Scalar(x, 2).sum(1), [[3.0]])
    assert found.values.tolist() == [[6.0]] and not found.notes


def test_deeplift_has_no_note_on_products_with_a_closures_parameters():
    layer = nn.Linear(4, 1)
    assert not run("deeplift", lambda x: layer(x) * layer.bias.exp(), torch.randn(3, 4)).notes


@pytest.mark.parametrize(
    ("name", "model", "named"),
    [
        ("deeplift", Net(lambda x, f: x * f(torch.ones(1)), nn.Tanh()), "Tanh whose input"),
        ("guided-backprop", lambda x: (x + 1).view(-1).relu_(), "in-place write to a view"),
        ("guided-backprop", nn.GELU(), "gelu"),
        ("guided-backprop", lambda x: x.clamp(min=0), "clamp"),
        ("guided-backprop[stock=true]", F.relu, "relu called as a function"),
        ("guided-backprop[stock=true]", Net(lambda x, f: x + f(x), nn.ReLU()), "other uses"),
        ("deep-taylor", Net(lambda x, f: x + f(x), dense([2])), "add of two values after the last"),
        ("lrp", Net(lambda x, f: f(f(x)), dense([2])), "Linear module that is used twice"),
        ("lrp", Net(lambda x, f: f(x).mean(1), dense([2], [3])), "mean"),
        ("lrp", nn.Sequential(dense([2], [3]), nn.LayerNorm(2), dense([1, 2])), "layer_norm"),
        ("lrp", nn.Sequential(dense([2]), nn.Sigmoid(), dense([2])), "sigmoid between layers"),
        ("deep-taylor", Net(lambda x, f: f(x) * x, dense([2])), "mul of two values"),
        ("deep-taylor", Net(lambda x, f: -2 * f(x), dense([2])), "mul that turns a sign"),
    ],
)
def test_skips_with_the_operation_named(name, model, named):
    with pytest.raises(bench.Skip, match=named):
        bench.explain(model, torch.ones(3, 1), name)


@pytest.mark.parametrize("relu", [nn.ReLU(), nn.ReLU(inplace=True), Net(F.relu), Net(torch.relu_)])
def test_guided_backprop_guides_every_relu_and_no_skip(relu):
    # The ReLUs get gradients of 2 and −3, and the skips −5 and 7.
    def model(x, relu, top, skip):
        return skip(x) + top(relu(relu(x * 1) * 1))

    net = Net(model, relu, dense([2, -3]), dense([-5, 7]))
    assert bench.explain(net, [[1, 1]], "guided-backprop")[0].tolist() == [2 - 5, 7]


def test_guided_backprop_skips_code_that_could_hide_a_relu():
    class Fused(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.relu())
        backward = staticmethod(lambda _, gradient: gradient)

    with pytest.raises(bench.Skip, match="fused"):
        bench.explain(Fused.apply, torch.ones(3, 1), "guided-backprop")


def by_the_formulas(layers, x, share):
    """Each dense unit's relevance goes to its terms w·x in proportion to `share`."""
    activations = [x]
    for layer in layers:
        activations.append(layer(activations[-1]))
    relevance = activations.pop()
    for layer, below in zip(layers[::-1], activations[::-1], strict=True):
        if isinstance(layer, nn.Linear):
            relevance = (share(layer, layer.weight * below[:, None]) * relevance[..., None]).sum(1)
    return relevance


@pytest.mark.parametrize(
    "between", [[nn.ELU()], [nn.ReLU(), nn.Tanh()], [Net(F.gelu)], [nn.ReLU(), nn.Dropout()]]
)
def test_lrp_follows_the_epsilon_rule_whatever_the_activation(between):
    def share(layer, terms):
        z = terms.sum(2, keepdim=True) + layer.bias[:, None]
        return terms / (z + 0.1 * z.sign())

    layers, x = [nn.Linear(4, 8), *between, nn.Linear(8, 1), nn.Tanh()], torch.randn(6, 4)
    values = bench.explain(nn.Sequential(*layers).eval(), x, "lrp[epsilon=0.1]")
    assert torch.allclose(values, by_the_formulas(layers, x, share), atol=1e-6)


@pytest.mark.parametrize("head", [nn.Sigmoid(), nn.Softmax(1), Net(lambda z: 3 - 2 * z)])
@pytest.mark.parametrize("stock", ["false", "true"])
def test_lrp_stays_bounded_where_a_final_offset_meets_a_logit_near_zero(head, stock):
    model, x = nn.Sequential(dense([1, -1], [1, 2]), head), [[1, 1 - 1e-3], [1, 2], [3, 1]]
    with pytest.warns(UserWarning, match="by its gradient"):
        values = bench.explain(model, x, f"lrp[stock={stock}]", target=0)
    assert torch.allclose(values, bench.explain(model, x, "gradient-x-input", target=0), atol=1e-5)


def test_lrp_adds_up_the_branches_that_share_a_value():
    def branches(x, first, relu, left, last):
        h = relu(first(x))
        return last(torch.cat([left(h), h.relu(), F.max_pool1d(h[:, None], 2)[:, 0]], 1))

    model = Net(branches, nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2), nn.Linear(8, 1))
    x = torch.randn(6, 4)  # with ReLUs and ε near 0, relevance is gradient × input
    right = bench.explain(model, x, "gradient-x-input")
    assert torch.allclose(bench.explain(model, x, "lrp"), right, atol=1e-5)


INPUT_RULES = {
    "z⁺": ("", torch.rand, lambda weight, terms: terms.relu()),
    "w²": ("", torch.randn, lambda weight, terms: weight.square().expand_as(terms)),
    "zᴮ": (
        "[low=-4,high=5]",
        torch.randn,
        lambda weight, terms: terms + 4 * weight.relu() - 5 * weight.clamp(max=0),
    ),
}


@pytest.mark.parametrize("rule", INPUT_RULES)
def test_deep_taylor_shares_the_output_by_the_published_rules(rule):
    options, draw, first = INPUT_RULES[rule]

    def share(layer, terms):
        terms = terms * model(x).sign()[..., None] if layer is model[-1] else terms
        terms = first(layer.weight, terms) if layer is model[0] else terms.relu()
        return (terms / terms.sum(2, keepdim=True)).nan_to_num()

    model, x = mlp(bias=False), draw(200, 4)
    model[-1].weight.data -= model[-1].weight.data.mean()
    assert model(x).min() < 0 < model(x).max()
    values = run(f"deep-taylor{options}", model, x).values
    assert torch.allclose(values, by_the_formulas(list(model), x, share), atol=1e-6)
    assert torch.allclose(values.sum(1), model(x)[:, 0], atol=1e-6)


def test_deep_taylor_sees_inputs_that_the_model_centres_itself():
    model = Net(lambda x, f: f(x - 3), dense([1, -2]))
    assert run("deep-taylor", model, [[8, 1]]).values[0].tolist() == pytest.approx([9 / 5, 36 / 5])


@pytest.mark.parametrize(
    ("options", "named"), [("low=0,high=1", "is given: values from 0 to 2"), ("low=0", "both")]
)
def test_deep_taylor_refuses_bounds_that_do_not_hold_the_inputs(options, named):
    with pytest.raises(bench.UsageError, match=named):
        run(f"deep-taylor[{options}]", dense([1, 1]), [[0, 2]])


@pytest.mark.parametrize(
    "name", [*CAPTUM, "frank-wolfe", "ig[stock=true]", "smoothgrad[stock=true]"]
)
@pytest.mark.parametrize(
    "cast",
    [Tensor.long, lambda c: c.detach().to(torch.int), lambda c: torch.bucketize(c * 1, EDGES)],
)
def test_a_column_that_the_model_makes_an_integer_is_named(name, cast):
    def model(x, table, head):
        return head(torch.cat([table(cast(x[:, 2])), x[:, :1]], 1))

    # The second column is unused, and the third is a category.
    net = Net(model, nn.Embedding.from_pretrained(torch.tensor([[0.0], [4], [9]])), dense([1, 3]))
    x = torch.tensor([[1.0, 5, 0], [2, 6, 2]])
    with pytest.raises(bench.Skip, match="reads column 2 only through a step"):
        run(name, net, x)
    assert run("deeplift-complete", net, x).values.tolist() == [[3, 0, 0], [6, 0, 9]]


@pytest.mark.parametrize("step", [lambda c: c == 2, lambda c: c > 1, torch.round])
def test_a_column_that_the_model_only_compares_or_rounds_is_named(step):
    with pytest.raises(bench.Skip, match="column 1 only through a step"):
        run("ig", lambda x: x[:, 0] + 5 * step(x[:, 1]), [[1, 2]])


def test_a_gradient_that_is_only_zero_at_the_input_is_kept():
    values = run("gradient", lambda x: torch.where(x > 1, x, 0).sum(1), [[0, 2]], [3, 0]).values
    assert values.tolist() == [[0, 1]]


def test_a_cast_that_only_finds_a_segment_keeps_its_gradient():
    def calibrated(x):
        knots, at = torch.tensor([0.0, 1, 5, 6]), x[:, 0].long()
        return knots[at].lerp(knots[at + 1], x[:, 0] - at)

    assert run("gradient", calibrated, [[1.5, 2]]).values.tolist() == [[4, 0]]


def test_deep_taylor_equals_captums_alpha1_beta0_on_positive_inputs_and_outputs():
    layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 1, 2)
    model, x = Net(lambda x, f: f(x).flatten(1), nn.Sequential(*layers)), torch.rand(5, 1, 6, 6)
    layers[-1].bias.data += 5
    values = bench.explain(model, x, "deep-taylor")
    for layer in layers[::3]:
        layer.rule = Alpha1_Beta0_Rule(set_bias_to_zero=True)
    assert torch.allclose(values, shipped("LRP", model, x), atol=1e-5)


@pytest.mark.parametrize(
    "method",
    ["gradient", "guided-backprop", "smoothgrad[noise=0]", "smoothgrad[noise=0,stock=true]"],
)
def test_on_text_a_token_gets_the_length_of_its_gradient(method):
    """Behind a layer normalisation, the gradient's entries sum to 0."""
    torch.manual_seed(0)
    layers = nn.LayerNorm(6), nn.Linear(6, 1), nn.Tanh(), nn.Flatten(), nn.Linear(4, 1)
    model, ids = nn.Sequential(nn.Embedding(9, 6), *layers), torch.randint(1, 9, (3, 4))
    with torch.no_grad():
        layers[-1].weight[0, 3] = 0  # the last token has no gradient
    vectors = model[0](ids)
    (gradient,) = torch.autograd.grad(model[1:](vectors).sum(), vectors)
    with warnings.catch_warnings(action="ignore"):  # that there is no ReLU to guide
        torch.testing.assert_close(bench.explain(model, ids, method), gradient.norm(dim=2))


@pytest.mark.parametrize("output", [None, "probability"])
def test_beside_other_inputs_an_id_gets_the_length_of_its_gradient(output):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(9, 6), nn.Linear(26, 2)

        def on_vectors(self, numbers, vectors):
            normalised = nn.functional.layer_norm(vectors, (6,)).flatten(1)
            return self.head(torch.cat([numbers, normalised], 1))

        def forward(self, numbers, ids):
            return self.on_vectors(numbers, self.table(ids))

    torch.manual_seed(0)
    model, numbers, ids = Mixed(), torch.randn(3, 2), torch.randint(1, 9, (3, 4))
    leaves = numbers.clone().requires_grad_(), model.table(ids)
    logits = model.on_vectors(*leaves)
    explained = logits if output is None else logits.softmax(1)
    of_numbers, of_vectors = torch.autograd.grad(explained[:, 1].sum(), leaves)
    found = bench.explain(model, (numbers, ids), "gradient", target=1, output=output)
    torch.testing.assert_close(found, (of_numbers, of_vectors.norm(dim=2)))
