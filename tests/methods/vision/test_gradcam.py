from dataclasses import replace

import pytest
import torch
from captum.attr import LayerAttribution, LayerGradCam
from torch import nn

import bench

TARGETS = [0, 1, 2]


def captum(model, layer, inputs, relu=True):
    maps = LayerGradCam(model, layer).attribute(inputs, TARGETS, relu_attributions=relu)
    assert maps.any()
    return LayerAttribution.interpolate(maps, inputs.shape[2:], "bilinear")[:, 0].detach()


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("name", ["ResNet", "ConvNext"])
@pytest.mark.parametrize("relu", [True, False])
def test_it_equals_captum_on_the_last_stage(build, run, name, relu):
    problem = build(name)
    stage = problem.model.net.base_model.encoder.stages[-1]
    found = run(f"gradcam[relu={relu}]", problem)
    same(found.values.sum(1), captum(problem.model, stage, problem.inputs.requires_grad_(), relu))
    assert found.notes == (f"reads 4 × 4 maps from layer net.{name.lower()}.encoder.stages.1",)


class OnGrid(nn.Module):
    """Passes a layer's tokens through a module that sees them as maps, for Captum to hook."""

    def __init__(self, layer, extra):
        super().__init__()
        self.layer, self.extra, self.maps = layer, extra, nn.Identity()

    def forward(self, states):
        tokens = self.layer(states)
        maps = self.maps(tokens[:, self.extra :].mT.unflatten(2, (4, 4)))
        return torch.cat([tokens[:, : self.extra], maps.flatten(2).mT], 1)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_on_a_vit_it_equals_captum_before_the_last_attention(build, run, attention):
    problem = build("ViT", attention)
    found = run("gradcam[relu=false]", problem).values.sum(1)
    block = [part for part in problem.model.modules() if hasattr(part, "layernorm_before")][-1]
    block.layernorm_before = grid = OnGrid(block.layernorm_before, 1)
    same(found, captum(problem.model, grid.maps, problem.inputs.requires_grad_(), relu=False))


def test_where_tokens_are_pooled_it_takes_the_last_normalisation(build, run):
    problem = build("Swin")
    found = run("gradcam[relu=false]", problem).values.sum(1)
    swin = problem.model.net.swin
    swin.layernorm = grid = OnGrid(swin.layernorm, 0)
    same(found, captum(problem.model, grid.maps, problem.inputs.requires_grad_(), relu=False))


@pytest.fixture
def small():
    torch.manual_seed(1)
    relu = nn.ReLU(inplace=True)
    layers = nn.Conv2d(3, 4, 3), relu, nn.Conv2d(4, 6, 3, stride=2), relu
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(6 * 3 * 5, 3)).eval()
    return bench.Problem(model, torch.randn(3, 3, 10, 14))


def test_a_named_layer_is_read_before_the_model_overwrites_it(small, run):
    expected = captum(small.model, small.model[0], small.inputs, relu=False)
    same(run("gradcam[layer=0,relu=false]", small).values.sum(1), expected)


def test_a_function_and_images_with_channels_last_give_the_same_map(small, run):
    expected = run("gradcam[relu=false]", small).values
    model = small.model
    turned = bench.Problem(lambda x: model(x.permute(0, 3, 1, 2)), small.inputs.permute(0, 2, 3, 1))
    same(run("gradcam[relu=false]", turned).values.permute(0, 3, 1, 2), expected)


def test_patches_get_their_pixels_sum_and_the_map_is_kept(small, run):
    pixels = run("gradcam[relu=false]", small).values
    found = run("gradcam[relu=false]", replace(small, groups=torch.arange(14) // 7))
    same(found.detail, pixels)
    same(found.values, pixels.unflatten(3, (2, 7)).sum((1, 2, 4)))


@pytest.mark.parametrize(
    ("spec", "model", "shape", "reason"),
    [
        ("gradcam", nn.Linear(4, 3), (4,), "needs images, signals or volumes"),
        ("gradcam", nn.Sequential(nn.Flatten(), nn.Linear(4, 3)), (1, 2, 2), "finds no module"),
        ("gradcam[layer=0]", nn.Sequential(nn.Flatten(), nn.Linear(4, 3)), (1, 2, 2), "that layer"),
        ("gradcam[layer=x]", nn.Sequential(nn.Flatten()), (1, 2, 2), "unknown layer 'x'"),
    ],
)
def test_it_skips_with_the_reason(run, spec, model, shape, reason):
    with pytest.raises(bench.Skip, match=reason):
        run(spec, bench.Problem(model, torch.ones(3, *shape)))
