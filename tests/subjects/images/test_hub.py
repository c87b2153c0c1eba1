"""On the real ResNet-18, where the hub answers."""

import re
from importlib.resources import files

import pytest

import bench


@pytest.fixture(scope="module")
def cat():
    pytest.importorskip("skimage")
    return str(files("skimage") / "data" / "chelsea.png")


def explainer(method, name="microsoft/resnet-18"):
    try:
        return bench.Explainer(f"hf:{name}", method=method)
    except bench.UsageError as error:
        pytest.skip(str(error))


def test_resnet_sees_a_cat_and_the_values_add_up(cat):
    explanation = explainer("deeplift-complete")(cat)
    one = explanation[0]
    assert "cat" in one.target
    assert one.values.shape == (49,)
    assert one.values.sum() + one.base_value == pytest.approx(one.output, abs=1e-3)
    # 224 of 384 × 256 pixels is 58.3% and 87.5%, measured in 256 shades.
    assert re.search("5[89]% of the width and 8[78]% of the height", " ".join(explanation.notes))


def test_gradcam_points_at_the_half_that_shows_the_target(cat):
    from PIL import Image

    pair = Image.new("RGB", (256, 256), "grey")
    pair.paste(Image.open(cat).resize((128, 128)), (0, 64))
    pair.paste(Image.open(cat.replace("chelsea", "coffee")).resize((128, 128)), (128, 64))
    with pytest.warns(UserWarning, match="7 × 7 maps from layer resnet.encoder.stages.3"):
        maps = explainer("gradcam")([pair, pair], ["tabby", "espresso"]).values
    left, right = maps.argmax(1) % 7
    assert left < 3 < right


def test_timms_resnet_gives_timms_own_answer_and_shows_gradcam_its_layers(cat):
    import timm
    from PIL import Image

    name = "timm/resnet18.a1_in1k"
    with pytest.warns(UserWarning, match="7 × 7 maps from layer layer4"):
        one = explainer("gradcam", name)(cat)[0]
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    logits = model(transform(Image.open(cat).convert("RGB"))[None])[0]
    assert "cat" in one.target
    assert one.output == pytest.approx(logits.max().item(), abs=1e-4)
