"""The layer and the grid, against maps that the tests lay out by hand."""

import pickle
from dataclasses import replace

import pytest
import timm
import torch
import transformers
from captum.attr import LayerAttribution, LayerGradCam
from torch import nn
from torch.nn import functional
from torchvision import models
from torchvision.models.convnext import CNBlockConfig

import bench
from bench.core.calling import attribute
from bench.core.models import RowCounter
from bench.registry.entries import METHODS
from bench.registry.specs import resolve_one
from bench.shapley.setups import Setups

SIGNED = "gradcam[relu=false]"
ON_TOKENS = ["attention-rollout", "libragrad"]
TARGETS = [0, 1, 2]


class Net(nn.Module):
    """`net`, with something done to its input."""

    def __init__(self, net, before=lambda images: images, **arguments):
        super().__init__()
        self.net, self.before, self.arguments = net, before, arguments

    def forward(self, images):
        output = self.net(self.before(images), **self.arguments)
        return getattr(output, "logits", output)


def ready(model):
    model = model.eval().requires_grad_(False)
    for weights in model.parameters():  # or else heads and layer scales start at 0
        weights.add_(0.1 * torch.randn_like(weights))
    return model


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def same(found, expected):
    assert expected.any()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))


def by_hand(model, layer, images, as_maps):
    seen = []
    with layer.register_forward_hook(lambda *given: seen.append(given[2])):
        output = model(images.clone().requires_grad_()).trace()
    maps, gradients = as_maps(seen[-1]), as_maps(torch.autograd.grad(output, seen[-1])[0])
    heat = (maps * gradients.mean((2, 3), keepdim=True)).sum(1, keepdim=True)
    return functional.interpolate(heat, images.shape[2:], mode="bilinear")[:, 0].detach()


def as_they_are(_):
    return lambda maps: maps


def channels_last(_):
    return lambda maps: maps.permute(0, 3, 1, 2)


def tokens(extra, grid=lambda size: (size[0] // 8, size[1] // 8)):
    return lambda size: lambda states: states[:, extra:].mT.unflatten(2, grid(size))


def resized(images):
    return functional.interpolate(images, (32, 32), mode="bilinear", antialias=True)


def hub(name, head="ForImageClassification", **options):
    config = getattr(transformers, f"{name}Config")(num_labels=3, **options)
    return getattr(transformers, name + head)(config)


def hub_vit(name, head="ForImageClassification", **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 32, "patch_size": 8}
    return hub(name, head, num_hidden_layers=2, num_attention_heads=2, **sizes, **options)


def timm_vit(size, kind=timm.models.VisionTransformer, **options):
    sizes = {"patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 3}
    return kind(img_size=size, **sizes, **options)


def torchvision_vit():
    return models.VisionTransformer(32, 8, 2, 2, 16, 16, num_classes=3)


def last(model, ending):
    return [module for name, module in model.named_modules() if name.endswith(ending)][-1]


ANY_SIZE = {"interpolate_pos_encoding": True}
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2]}
STAGES = {"hidden_sizes": [4, 6], "depths": [1, 1]}
FOUR_BY_FOUR = tokens(1, lambda _: (4, 4))
# For an image's size: the model. Then how the right layer's name ends, and how its output lies.
ARCHITECTURES = {
    "torchvision resnet": (
        lambda _: models.ResNet(models.resnet.BasicBlock, [1] * 4, num_classes=3),
        "layer4",
        as_they_are,
    ),
    "torchvision convnext": (
        lambda _: models.ConvNeXt(
            [CNBlockConfig(4, 6, 1), CNBlockConfig(6, None, 1)], num_classes=3
        ),
        "features",
        as_they_are,
    ),
    "torchvision vit, resizing": (lambda _: Net(torchvision_vit(), resized), "ln_1", FOUR_BY_FOUR),
    "torchvision swin": (
        lambda _: models.SwinTransformer([4, 4], window_size=[4, 4], num_classes=3, **SWIN),
        "norm",
        channels_last,
    ),
    "timm resnet": (
        lambda _: timm.create_model("test_resnet", num_classes=3),
        "layer4",
        as_they_are,
    ),
    "timm convnext": (
        lambda _: timm.models.ConvNeXt(depths=[1] * 4, dims=[4] * 4, num_classes=3, use_grn=True),
        "stages",
        as_they_are,
    ),
    "timm vit": (timm_vit, "norm1", tokens(1)),
    "timm vit, 12 registers": (lambda size: timm_vit(size, reg_tokens=12), "norm1", tokens(13)),
    "timm vit, normalised keys": (lambda size: timm_vit(size, qk_norm=True), "norm1", tokens(1)),
    "timm vit, pooled": (lambda size: timm_vit(size, global_pool="avg"), "blocks", tokens(1)),
    "timm deit": (
        lambda size: timm_vit(size, timm.models.VisionTransformerDistilled),
        "norm1",
        tokens(2),
    ),
    "timm swin": (
        lambda size: timm.models.SwinTransformer(size, window_size=4, num_classes=3, **SWIN),
        "norm",
        channels_last,
    ),
    "timm mixer": (
        lambda size: timm.models.MlpMixer(3, size, patch_size=8, num_blocks=2, embed_dim=8),
        "norm",
        tokens(0),
    ),
    "hub resnet": (
        lambda _: Net(hub("ResNet", embedding_size=4, layer_type="basic", **STAGES)),
        "stages.1",
        as_they_are,
    ),
    "hub convnext": (
        lambda _: Net(hub("ConvNext", num_stages=2, **STAGES)),
        "stages.1",
        as_they_are,
    ),
    "hub vit": (lambda _: Net(hub_vit("ViT"), **ANY_SIZE), "layernorm_before", tokens(1)),
    "hub vit, resizing": (lambda _: Net(hub_vit("ViT"), resized), "layernorm_before", FOUR_BY_FOUR),
    "hub deit": (
        lambda _: Net(hub_vit("DeiT", "ForImageClassificationWithTeacher"), **ANY_SIZE),
        "layernorm_before",
        tokens(2),
    ),
    "hub dinov2, registers": (
        lambda _: Net(hub_vit("Dinov2WithRegisters", num_register_tokens=4)),
        "layernorm",
        tokens(5),
    ),
    "hub swin": (
        lambda _: Net(hub("Swin", window_size=4, **SWIN)),
        "swin.layernorm",
        tokens(0, lambda size: (-(-size[0] // 8), -(-size[1] // 8))),
    ),
}


@pytest.mark.parametrize("size", [(64, 64), (68, 100)], ids=str)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradcam_is_the_map_of_the_right_layer(run, name, size):
    make, ending, lying = ARCHITECTURES[name]
    model, images = ready(make(size)), torch.randn(3, 3, *size)
    expected = by_hand(model, last(model, ending), images, lying(size))
    same(run(SIGNED, bench.Problem(model, images)).values.sum(1), expected)


def head(channels, rank):
    return getattr(nn, f"AdaptiveAvgPool{rank}d")(1), nn.Flatten(), nn.Linear(channels, 3)


@pytest.mark.parametrize("padding", ["zeros", "reflect", "circular"])
@pytest.mark.parametrize("shape", [(21,), (2, 9), (7, 10), (6, 9, 5)], ids=str)
def test_gradcam_equals_captum_on_signals_images_and_volumes(run, shape, padding):
    conv, options = getattr(nn, f"Conv{len(shape)}d"), {"padding": 1, "padding_mode": padding}
    layers = conv(2, 8, 3, **options), nn.GLU(1), conv(4, 5, 3, stride=2, **options), nn.Tanh()
    model, inputs = nn.Sequential(*layers, *head(5, len(shape))), torch.randn(3, 2, *shape)
    maps = LayerGradCam(model, model[3]).attribute(inputs, TARGETS)
    mode = ["linear", "bilinear", "trilinear"][len(shape) - 1]
    expected = LayerAttribution.interpolate(maps, shape, mode)[:, 0].detach()
    same(run(SIGNED, bench.Problem(model, inputs)).values.sum(1), expected)


def test_gradcam_finds_a_signals_channels_where_they_come_last(run):
    model, signals = nn.Sequential(nn.Conv1d(6, 4, 3), nn.Tanh(), *head(4, 1)), torch.randn(3, 6, 6)
    found = run(SIGNED, bench.Problem(lambda x: model(x.mT), signals.mT)).values
    same(found.mT, run(SIGNED, bench.Problem(model, signals)).values)


def test_gradcam_follows_frames_that_the_model_folds_into_its_batch(run):
    frames = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), *head(4, 2))
    clips = torch.randn(3, 5, 2, 6, 7)
    problem = bench.Problem(lambda x: frames(x.flatten(0, 1)).unflatten(0, (-1, 5)).mean(1), clips)
    found = run(SIGNED, problem).values.sum(2)
    for step in range(5):
        alone = run(SIGNED, bench.Problem(frames, clips[:, step])).values.sum(1)
        same(found[:, step], alone / 5)


class Patches(nn.Module):
    """A vision transformer with no convolution, whose tokens `order` arranges."""

    def __init__(self, order=lambda patches, extra: torch.cat([extra, patches], 1)):
        super().__init__()
        self.embed, self.order = nn.Linear(3 * 4 * 4, 8), order
        self.extra = nn.Parameter(torch.randn(1, 9, 8))
        block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
        self.head = nn.Linear(8, 3)

    def forward(self, images):
        patches = self.embed(functional.unfold(images, 4, stride=4).mT)
        states = self.order(patches, self.extra.expand(len(images), -1, -1))
        return self.head(self.blocks(states).mean(1))


@pytest.mark.parametrize("spec", [SIGNED, *ON_TOKENS])
def test_the_tokens_may_come_in_any_order(run, spec):
    """Without position embeddings, their order changes nothing that the model computes."""
    model, images = ready(Patches()), torch.randn(3, 3, 12, 16)
    expected, shuffle = run(spec, bench.Problem(model, images)).values, torch.randperm(12 + 9)
    model.order = lambda patches, extra: torch.cat([patches, extra], 1)[:, shuffle]
    same(run(spec, bench.Problem(model, images)).values, expected)


@pytest.mark.parametrize("spec", [SIGNED, *ON_TOKENS])
@pytest.mark.parametrize(
    "order",
    [
        lambda patches, _: patches.gather(1, patches.argsort(1)[..., :1].expand_as(patches)),
        lambda patches, _: patches[:, torch.randperm(12)],
        lambda patches, _: patches[:, [0, 1, 5]],
    ],
    ids=["by content", "by chance", "off the grid"],
)
def test_tokens_with_no_fixed_grid_are_a_skip(run, spec, order):
    with pytest.raises(bench.Skip, match="cannot tell where"):
        run(spec, bench.Problem(ready(Patches(order)), torch.randn(3, 3, 12, 16)))


@pytest.mark.parametrize("spec", [SIGNED, *ON_TOKENS])
@pytest.mark.parametrize(
    ("inside", "back"),
    [
        (lambda x: x.mT, lambda x: x.mT),
        (lambda x: x.flip(3), lambda x: x.flip(3)),
        (lambda x: x[..., 3:35, 8:], lambda x: functional.pad(x, (8, 0, 3, 5))),
    ],
    ids=["turns", "mirrors", "crops"],
)
def test_the_map_lies_on_the_image_as_it_was_given(run, spec, inside, back):
    images = torch.randn(3, 3, 40, 40)
    model = ready(timm_vit(inside(images).shape[2]))
    expected = back(run(spec, bench.Problem(model, inside(images))).values)
    same(run(spec, bench.Problem(Net(model, inside), images)).values, expected)


def by_patch(values):
    return values.unflatten(3, (4, -1)).unflatten(2, (4, -1)).sum((1, 3, 5))


@pytest.mark.parametrize("spec", ON_TOKENS)
@pytest.mark.parametrize("options", [{}, {"reg_tokens": 12}, {"qk_norm": True}], ids=str)
def test_a_patch_keeps_its_value_where_the_model_resizes(run, spec, options):
    model, images = ready(timm_vit(32, **options)), torch.randn(3, 3, 24, 56)
    found = run(spec, bench.Problem(Net(model, resized), images)).values
    same(by_patch(found), by_patch(run(spec, bench.Problem(model, resized(images))).values))


def test_rollout_leaves_out_registers(run):
    net = hub_vit("Dinov2WithRegisters", num_register_tokens=12, attn_implementation="eager")
    model, images = ready(Net(net)), torch.randn(3, 3, 32, 32)
    first, second = (
        (weights.mean(1) + torch.eye(29)) / 2
        for weights in net(images, output_attentions=True).attentions
    )
    read = [0, *range(13, 29)]  # its head takes the class token and the patches
    expected = (second @ first)[:, read, 13:].mean(1)
    same(
        by_patch(run("attention-rollout", bench.Problem(model, images)).values).flatten(1), expected
    )


def test_libragrad_leaves_out_registers(run):
    model, images = ready(timm_vit(32, reg_tokens=12, global_pool="avg")), torch.randn(3, 3, 32, 32)
    images[:, :, :, 8:] = 0
    for name, weights in model.named_parameters():
        if "bias" in name or "pos_embed" in name or "attn.proj" in name:
            weights.zero_()  # so an empty patch's token stays 0
    found = by_patch(run("libragrad", bench.Problem(model, images)).values)
    assert found[:, :, 0].all()
    assert not found[:, :, 1:].any()


def test_a_layer_that_cannot_reach_the_output_is_a_skip(run):
    problem = bench.Problem(ready(torchvision_vit()), torch.randn(3, 3, 32, 32))
    with pytest.raises(bench.Skip, match="cannot reach the output"):
        run("gradcam[layer=encoder.layers.encoder_layer_1.ln_2]", problem)
    assert run("gradcam[layer=encoder.layers.encoder_layer_0.ln_2]", problem).values.any()


@pytest.mark.parametrize("spec", [SIGNED, "gradcam[layer=0]"])
def test_an_output_with_no_gradient_gets_zeros(run, spec):
    model = nn.Sequential(nn.Conv2d(1, 2, 2), *head(2, 2), nn.Threshold(100, 0))
    assert not run(spec, bench.Problem(model, torch.randn(3, 1, 4, 4))).values.any()


@pytest.mark.parametrize("spec", [SIGNED, *ON_TOKENS])
def test_the_grid_is_found_once_for_each_size(spec):
    method, setups, model = resolve_one(METHODS, spec), Setups(), ready(Patches())

    def passes(size):
        counter, problem = RowCounter(), bench.Problem(model, torch.randn(3, 3, *size), batch=2)
        with setups.in_use():
            found = attribute(method, problem, targets=torch.arange(3), counter=counter).values
        same(found, attribute(method, replace(problem, batch=3), targets=torch.arange(3)).values)
        return counter.rows

    assert [passes((8, 12)), passes((8, 12)), passes((12, 8))] == [4, 3, 4]
    setups = pickle.loads(pickle.dumps(setups))
    assert passes((8, 12)) == 3
