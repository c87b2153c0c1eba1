"""deeplift-complete sums to f(x) − f(baseline), in float32, on all that it supports."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bench
from bench.tasks.auction.setting import Setting
from bench.tasks.auction.tasks import bidder

RULES = ["deeplift-complete", "deeplift-complete[rule=revealcancel]"]
WIDTH = 8


def violation(model, x, baseline, method):
    """The largest, as a share of the output's scale."""
    values = bench.explain(model, x, method, baseline)
    with torch.no_grad():
        y, base = (model(end.expand_as(x).clone()).flatten() for end in (x, baseline))
    return (values.flatten(1).sum(1) - (y - base)).abs().max() / torch.cat([y, base]).abs().max()


class Then(nn.Module):
    """`function(rows, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, rows):
        return self.function(rows, *self.layers)


def image(h):
    return h.reshape(-1, 2, 2, 2)


def tokens(h):
    return h.reshape(-1, 2, 4)


def overwrite_columns(h):
    kept, h = h * 2, h.clone()
    alias = h.view(-1, 2, 4)
    h[:, 0] = h[:, 1].tanh()
    h[:, 2:4].abs_()
    h[:, 5] = 1
    h[h < -0.5] = 0
    return alias.flatten(1) + kept


def fill_a_buffer(h):
    out, scale = torch.empty(h.shape, dtype=h.dtype), torch.ones(WIDTH)
    for column in range(WIDTH):
        out[:, column] = (h + scale)[:, -column].relu()
        scale *= 1.1
    return out


def in_place(h):
    h = h + 1
    h *= h.tanh()
    return h.clamp_(-1, 2).pow_(2).unsqueeze_(1).transpose_(1, 2).squeeze_(2)


def straight_through(h):
    soft = h.softmax(1)
    hard = torch.zeros_like(h).scatter_(1, h.detach().argmax(1, keepdim=True), 1.0)
    return (hard + (soft - soft.detach())) * h + h


TABLE = torch.linspace(-1, 1, WIDTH * WIDTH).reshape(WIDTH, WIDTH).sin()
ACTIVATIONS = """ReLU ReLU6 LeakyReLU PReLU ELU SELU CELU GELU SiLU Mish Softplus Sigmoid Tanh
    Hardtanh Hardswish Hardsigmoid LogSigmoid Softsign Tanhshrink Softshrink Hardshrink"""
FUNCTIONS = {
    "in place": in_place,
    "columns": overwrite_columns,
    "buffer": fill_a_buffer,
    "straight through": straight_through,
    "gate": lambda h: h * h.flip(1).sigmoid(),
    "glu": lambda h: F.glu(h).repeat(1, 2),
    "ratio": lambda h: h / (1 + h.roll(1, 1) ** 2),
    "functions": lambda h: (h.sin().exp() + 1).log().sqrt() + h.erf() - 2 / (h.abs() + 1),
    "steps": lambda h: h + (h * 2).floor() / 2 + h.sign() + (h * 3).long() / 3,
    "clamp": lambda h: h.clamp(-0.5, 0.5) + h.clamp(h.flip(1) - 1, h.roll(1, 1)),
    "maximum": lambda h: torch.maximum(h, h.flip(1)) - torch.minimum(h, h.roll(1, 1)) / 2,
    "max": lambda h: h - h.max(1, keepdim=True).values + image(h).amin((1, 3)).repeat(1, 4),
    "table": lambda h: h + TABLE[h.argmax(1)] + TABLE[:, h.argmin(1)].T,
    "embedding": lambda h: h + F.embedding(h.argmax(1), TABLE) * TABLE.index_select(0, h.argmin(1)),
    "pick": lambda h: h + tokens(h)[torch.arange(len(h)), :, h[:, :4].argmax(1)].repeat(1, 4),
    "gather": lambda h: h + h.flip(1).gather(1, h.argmax(1, keepdim=True)),
    "one hot": lambda h: h + F.one_hot(h.argmax(1), WIDTH) * h,
    "where": lambda h: torch.where((h > 0) & ~(h.flip(1) > h) | (h < -1), h.tanh(), h / 2),
    "any": lambda h: h + h * (h > 1).any(1, keepdim=True) + (h > 0).sum(1, keepdim=True) / 8,
    "masked": lambda h: h.masked_fill(h.flip(1) > 1, -1e4).softmax(1) + h,
    "softmax": lambda h: (3 * h).softmax(1) * 4 + h.log_softmax(1) / 2,
    "logsumexp": lambda h: torch.logaddexp(h, h.flip(1)) - h.logsumexp(1, keepdim=True),
    "moments": lambda h: (h - h.mean(1, True)) / (h.std(1, keepdim=True) + 0.1) + h.var(1)[:, None],
    "norm": lambda h: F.normalize(h, dim=1) + h.norm(1, dim=1, keepdim=True) / 8,
    "prod": lambda h: h + h[:, :5].tanh().prod(1, keepdim=True),
    "mix": lambda h: torch.lerp(h, h.flip(1), h.sigmoid()).addcmul(h.tanh(), h, value=0.5),
    "vector": lambda h: h + (h @ TABLE[0].to(h))[:, None] + h.addmm(h, TABLE.to(h), alpha=0.1),
    "einsum": lambda h: torch.einsum("bij,bik->bjk", tokens(h), tokens(h).tanh())[:, :2],
    "split": lambda h: torch.cat([*h.split([3, 5], 1)[::-1]], 1) + torch.stack(h.unbind(1), 1),
    "cumsum": lambda h: F.pad(h.cumsum(1), (1, -1), value=2.0) / 2,
    "double": lambda h: h.double().tanh().to(h),
    "max pool": lambda h: F.max_pool2d(image(h), 2, 1, 1)[..., 1:, 1:],
    "pools": lambda h: F.adaptive_max_pool2d(image(h), 1) + F.avg_pool2d(image(h), 3, 1, 1),
    "resize": lambda h: F.adaptive_avg_pool2d(F.interpolate(image(h), 5, mode="bilinear"), 2),
    "causal": lambda h: F.scaled_dot_product_attention(*[tokens(h)] * 3, is_causal=True),
}
BLOCKS = {
    **{name: getattr(nn, name) for name in ACTIVATIONS.split()},
    **{name: lambda f=function: Then(f) for name, function in FUNCTIONS.items()},
    "skip": lambda: Then(lambda h, f, g: h + f(g(f(h))), nn.ReLU(), nn.Linear(WIDTH, WIDTH)),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "rms norm": lambda: nn.RMSNorm(WIDTH),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "group norm": lambda: Then(lambda h, f: f(image(h)), nn.GroupNorm(1, 2)),
    "instance norm": lambda: Then(lambda h, f: f(image(h)), nn.InstanceNorm2d(2, affine=True)),
    "conv": lambda: Then(
        lambda h, f: f(tokens(h)), nn.Conv1d(2, 2, 3, 1, 1, 1, 2, True, "reflect")
    ),
    "deconv": lambda: Then(lambda h, f: f(image(h)), nn.ConvTranspose2d(2, 2, 3, padding=1)),
    "attention": lambda: Then(
        lambda h, f: f(*[tokens(h)] * 3)[0], nn.MultiheadAttention(4, 2, batch_first=True)
    ),
    **{
        kind.__name__: lambda k=kind: Then(lambda h, f: f(tokens(h))[0], k(4, 4, batch_first=True))
        for kind in (nn.RNN, nn.GRU, nn.LSTM)
    },
}


def chain(names):
    layers = [
        layer for n in names for layer in (nn.Linear(WIDTH, WIDTH), BLOCKS[n](), nn.Flatten())
    ]
    return unsettled(nn.Sequential(*layers, nn.Linear(WIDTH, 1)))


def unsettled(model):
    """With normalisation layers that no longer have their neutral starting values."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and not name.endswith("bias"):
            tensor.uniform_(0.5, 1.5)
    return model.eval()


@pytest.mark.parametrize("name", BLOCKS)
def test_each_operation(name):
    torch.manual_seed(0)
    model, (x, baseline) = chain([name]), 2 * torch.randn(2, 32, WIDTH)
    for method in RULES:
        assert violation(model, x, baseline, method) < 1e-5


@pytest.mark.parametrize("name", [name for name in BLOCKS if name != "straight through"])
def test_multipliers_tend_to_the_gradient_as_the_baseline_nears(name):
    """A sum can be right while its terms are wrong."""
    torch.manual_seed(0)
    model, (x, step) = chain([name]).double(), torch.randn(2, 8, WIDTH, dtype=torch.float64)
    (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    for method in RULES:
        values = bench.explain(model, x.detach(), method, x.detach() - 1e-7 * step)
        assert torch.allclose(values / (1e-7 * step), gradient, atol=1e-5)


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize(
    ("model", "right"),
    [
        (lambda x: (x[:, :1] / x[:, 1:] ** torch.tensor([1.0, 2.0])).sum(1), [2.75, -2.5]),
        (lambda x: torch.addmv(x[:, 0], torch.ones(len(x), 2), torch.ones(2)), [2.0, 0.0]),
    ],
    ids=["an exponent for each channel", "addmv with constant factors"],
)
def test_constant_tensors_as_operands(model, right, method):
    values = bench.explain(model, [[3.0, 2.0]], method, [1.0, 1.0])
    assert values[0].tolist() == pytest.approx(right)


@pytest.mark.parametrize("seed", range(40))
def test_random_compositions(seed):
    torch.manual_seed(seed)
    names = random.Random(seed).choices(list(BLOCKS), k=2 + seed % 5)
    model, (x, baseline) = chain(names), 2 * torch.randn(2, 32, WIDTH)
    for method in RULES:
        assert violation(model, x, baseline * (seed % 2), method) < 1e-4, names


def residual(h, first, norm, second, relu):
    out = second(relu(norm(first(h))))
    out += h
    return relu(out)


def residual_cnn():
    def block():
        first, second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        return Then(residual, first, nn.BatchNorm2d(8), second, nn.ReLU(inplace=True))

    stem = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1)
    return nn.Sequential(*stem, block(), block(), *head), torch.randn(8, 3, 16, 16)


def channels_last_cnn():
    model, x = residual_cnn()
    return model.to(memory_format=torch.channels_last), x


def transformer(norm_first=False):
    block = nn.TransformerEncoderLayer(32, 4, 64, 0.1, "gelu", 1e-5, True, norm_first)
    return nn.Sequential(block, nn.Flatten(), nn.Linear(320, 1)), torch.randn(16, 10, 32)


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize("blank", [True, False])
@pytest.mark.parametrize(
    "build", [residual_cnn, channels_last_cnn, transformer, lambda: transformer(norm_first=True)]
)
def test_whole_networks(build, blank, method):
    torch.manual_seed(0)
    model, x = build()
    assert violation(unsettled(model), x, x.flip(0) * (not blank), method) < 1e-4


@pytest.mark.parametrize("method", RULES)
@pytest.mark.parametrize("relaxation", ["max", "softmax"])
def test_the_trained_bidder(relaxation, method):
    setting = Setting(dim=10, iterations=3, rounds=2000)
    for case in bidder(0, setting=setting, relaxation=relaxation, reference_rows=100):
        problem = case.problem
        assert violation(problem.model, problem.inputs, problem.baseline, method) < 1e-5
