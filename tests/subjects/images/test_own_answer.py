"""Over many architectures, the explained output is the model's own on the user's own images."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torchvision import models
from torchvision.transforms import v2

import bench

SIDE = 64
TORCHVISION = {
    "resnet": lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], 5),
    "mobilenet": lambda: models.mobilenet_v3_small(num_classes=5),
    "shufflenet": lambda: models.shufflenet_v2_x0_5(num_classes=5),
    "squeezenet": lambda: models.squeezenet1_1(num_classes=5),
    "densenet": lambda: models.DenseNet(4, (2, 2), 8, num_classes=5),
    "googlenet": lambda: models.GoogLeNet(5, aux_logits=False, init_weights=False),
    "vit": lambda: models.VisionTransformer(SIDE, 16, 1, 2, 16, 16, num_classes=5),
    "swin": lambda: models.SwinTransformer([4, 4], 8, [1, 1], [1, 2], [4, 4], num_classes=5),
}
TIMM = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},
    "test_nfnet": {},
    "test_byobnet": {},
    "tf_mobilenetv3_small_075": {},  # which pads as TensorFlow does
    "test_vit": {"img_size": SIDE, "reg_tokens": 2},
    "deit_tiny_distilled_patch16_224": {"img_size": SIDE, "depth": 1},
}
_VIT = {"image_size": SIDE, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
TRANSFORMERS = {
    "ViT": _VIT | {"num_attention_heads": 2},
    "DeiT": _VIT | {"num_attention_heads": 2},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "ConvNext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "Swin": {"image_size": SIDE, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4},
}
TRANSFORM = v2.Compose(
    [
        v2.Resize(72),
        v2.CenterCrop(SIDE),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4]),
    ]
)


def of_transformers(name, **more):
    config = getattr(transformers, f"{name}Config")(**TRANSFORMERS[name], num_labels=5, **more)
    return getattr(transformers, f"{name}ForImageClassification")(config)


def built(name, seed):
    """With weights and statistics under which the outputs depend on the image."""
    torch.manual_seed(seed)
    if name in TIMM:
        model = timm.create_model(name, num_classes=5, **TIMM[name])
    else:
        model = TORCHVISION[name]() if name in TORCHVISION else of_transformers(name)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        model(torch.randn(4, 3, SIDE, SIDE))
    return model


def logits(model, inputs):
    with torch.no_grad():
        answers = [model(one[None]) for one in inputs]
    return torch.cat([getattr(answer, "logits", answer) for answer in answers])


@pytest.mark.parametrize(("seed", "name"), list(enumerate([*TORCHVISION, *TIMM, *TRANSFORMERS])))
def test_the_output_is_the_models_own(seed, name, picture, tmp_path):
    model = built(name, seed)
    images = [picture(seed, 90, 70), picture(seed + 1, 66, 120), picture(seed + 2, 200, 200)]
    images[1] = images[1].convert("L")
    paths = [tmp_path / name for name in ("a.png", "b.png", "c.jpg")]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    output, target = [(None, 2), ("probability", None), ("margin", 1)][seed % 3]
    options = {"processor": TRANSFORM, "output": output, "target": target, "by": "patch:32"}
    explainer = bench.Explainer(model, method="perturbation", **options)
    assert model.training
    own = logits(model.eval(), [TRANSFORM(Image.open(path).convert("RGB")) for path in paths])
    rounding = 1e-4 * float(own.abs().max())
    assert own.std(0)[1:3].min() > 10 * rounding
    own = {None: own, "probability": own.softmax(1), "margin": own - own.mean(1, True)}[output]
    expected = own.amax(1) if target is None else own[:, target]
    found = np.concatenate([explainer(paths[:1]).output, explainer(paths[1:]).output])
    np.testing.assert_allclose(found, expected, atol=rounding)


@pytest.mark.parametrize("form", ["images", "dict"])
def test_a_model_of_several_labels_has_a_probability_for_each(form, picture):
    torch.manual_seed(0)
    model = of_transformers("ViT", problem_type="multi_label_classification", initializer_range=0.5)
    inputs = TRANSFORM(picture())[None].as_subclass(torch.Tensor)
    own = logits(model.eval(), inputs)[:, 3]
    rows, options = {"pixel_values": inputs}, {"method": "gradient", "target": 3}
    if form == "images":
        rows, options = [picture()], options | {"processor": TRANSFORM}
    for output, expected in (("probability", own.sigmoid()), ("margin", own)):
        found = bench.Explainer(model, output=output, **options)(rows).output
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_image_of_32_bit_integers_keeps_its_shades_or_is_refused(net, transform):
    shades = np.random.default_rng(0).integers(256, size=(50, 50), dtype=np.int32)
    explainer = bench.Explainer(net, processor=transform, target=0)
    expected = logits(net, [transform(Image.fromarray(shades).convert("RGB"))])[:, 0]
    np.testing.assert_allclose(explainer(Image.fromarray(shades)).output, expected, atol=1e-6)
    with pytest.raises(bench.UsageError, match="no known range"):
        explainer(Image.fromarray(shades * 5))
