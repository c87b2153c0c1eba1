"""Networks that reuse one ReLU module and add skips in place, as torchvision's ResNets do."""

import copy
import warnings

import captum.attr
import pytest
import torch
from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification

import bench
from bench.core.calling import attribute
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def run(spec, model, x, background=None):
    return attribute(resolve_one(METHODS, spec), bench.Problem(model, x, None, background))


def normed(before, after, size, stride=1):
    conv = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after))


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = 1 if before == after else 2
        self.first, self.second = normed(before, after, 3, stride), normed(after, after, 3)
        self.skip = nn.Identity() if before == after else normed(before, after, 1, stride)
        self.relu = self.last_relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        out += self.skip(x)
        return self.last_relu(out)


def resnet(*, biases=True):
    widths = 6, 6, 8, 8
    stem = normed(3, widths[0], 3), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1, bias=biases)
    model = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head).requires_grad_(False)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.uniform_(-1, 3)  # trained networks have some below 0 too
            norm.bias.uniform_(-0.2, 0.2).mul_(biases)
    return model.eval()


@pytest.mark.parametrize("stock", ["false", "true"])
@pytest.mark.parametrize("kind", ["DeepLift", "DeepLiftShap"])
def test_deeplift_equals_captum_on_a_copy_with_a_relu_for_each_use(kind, stock):
    model, x, background = resnet(), torch.randn(3, 3, 12, 12), torch.randn(2, 3, 12, 12)
    apart = copy.deepcopy(model)
    for block in apart[3:6]:
        block.last_relu = nn.ReLU()
    with warnings.catch_warnings(action="ignore"):
        captums = getattr(captum.attr, kind)(apart)
        right = captums.attribute(x.clone(), background if kind == "DeepLiftShap" else None)
    result = run(f"{kind.lower()}[stock={stock}]", model, x, background)
    assert torch.allclose(result.values, right, atol=1e-6)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("stock", ["false", "true"])
def test_lrp_is_gradient_times_input(stock):
    model, x = resnet().double(), torch.randn(3, 3, 12, 12, dtype=torch.float64)
    (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    values = run(f"lrp[epsilon=1e-14,stock={stock}]", model, x.detach()).values
    assert torch.allclose(values, gradient * x, atol=1e-8)


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_deep_taylor_conserves_the_output_and_its_sign(draw):
    model, x = resnet(biases=False), draw(4, 3, 12, 12)
    values = run("deep-taylor", model, x).values.flatten(1)
    assert torch.allclose(values.sum(1), model(x)[:, 0], rtol=1e-4)
    assert (values * model(x) >= 0).all()


def test_deep_taylor_is_unchanged_by_folding_batch_normalisation_into_the_layers():
    model, x = resnet(), torch.rand(4, 3, 12, 12)
    folded = copy.deepcopy(model)
    for pair in list(folded.modules()):
        if isinstance(pair, nn.Sequential) and len(pair) == 2:
            pair[0], pair[1] = nn.utils.fuse_conv_bn_eval(*pair), nn.Identity()
    right = run("deep-taylor", folded, x).values
    assert torch.allclose(run("deep-taylor", model, x).values, right, atol=1e-6)


def test_a_sum_shares_relevance_between_its_terms():
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch, self.head = nn.Linear(2, 1, bias=False), nn.Linear(1, 1, bias=False)
            self.branch.weight.data, self.head.weight.data = torch.eye(2)[1:] * 3, torch.ones(1, 1)

        def forward(self, x):
            return self.head(torch.sub(x[:, :1], self.branch(x), alpha=2).relu())

    x = torch.tensor([[10.0, 1]])
    assert run("lrp", Skipping(), x).values[0].tolist() == pytest.approx([10, -6])
    assert run("deep-taylor", Skipping(), x).values[0].tolist() == pytest.approx([4, 0])


class Logit(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x).logits[:, 0]


@pytest.mark.parametrize("layers", ["basic", "bottleneck"])
def test_the_resnet_of_transformers(layers):
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 1], layer_type=layers)
    model, x = Logit(ResNetForImageClassification(config)).eval(), torch.randn(2, 3, 32, 32)
    (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    x, output = x.detach(), model(x).detach()
    assert torch.allclose(run("lrp", model, x).values, gradient * x, atol=1e-5)
    assert torch.allclose(run("deep-taylor", model, x).values.sum((1, 2, 3)), output, rtol=1e-3)
    one = run("deeplift", model, x).values
    assert torch.allclose(run("deepliftshap", model, x).values, one, atol=1e-6)
    assert one.any()
