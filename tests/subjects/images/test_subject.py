import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import nn

import bench
from bench.cli import main
from bench.core.removal import Blur
from bench.subjects.features import image_axes
from bench.subjects.models import hub
from tests import inner

METHOD = "gradient-x-input"


def by_patch(values):
    return values.view(-1, 3, 7, 6, 7, 6).sum((1, 3, 5)).flatten(1)


def blurred(images):
    shape = tuple(images.shape[1:])
    return Blur("", image_axes(shape), max(shape) / 14).blurred(images)


def test_every_form_of_the_images_gives_their_tensors_values_by_patch(net, transform, folder):
    paths = sorted(path for path in folder.rglob("*.*") if path.suffix != ".csv")
    images = [Image.open(path) for path in paths]
    expected = by_patch(bench.explain(net, torch.stack([transform(one) for one in images])))
    with pytest.warns(UserWarning, match="left out .* 'labels.csv'"):
        torch.testing.assert_close(bench.explain(net, folder, processor=transform), expected)
    for data in (paths, [str(path) for path in paths], images):
        torch.testing.assert_close(bench.explain(net, data, processor=transform), expected)
    for one in (images[0], paths[0], np.array(images[0])[None]):
        torch.testing.assert_close(bench.explain(net, one, processor=transform), expected[:1])


def test_by_sets_the_features_and_pixels_are_kept_for_display(net, transform, picture):
    def explained(by):
        return bench.Explainer(net, method=METHOD, processor=transform, by=by)([picture()])

    halves, pixels = explained("patch:21"), explained("pixel")
    quarters = pixels.values.reshape(2, 21, 2, 21).sum((1, 3)).ravel()
    np.testing.assert_allclose(halves.values[0], quarters, atol=1e-6)
    detail = halves.maps(finest=True).reshape(1, -1)
    np.testing.assert_allclose(detail, pixels.values, atol=1e-7)


@pytest.mark.parametrize("order", ["RGB", "BGR", "channels last"])
def test_an_image_is_shown_in_its_own_colours(transform, picture, order):
    def process(image):
        planes = transform(image)
        return {"RGB": planes, "BGR": planes.flip(0)}.get(order, planes.permute(1, 2, 0).numpy())

    explainer = bench.Explainer(lambda x: x.sum((1, 2, 3)), method=METHOD, processor=process)
    (shown,) = explainer(picture()).shown()
    assert np.array_equal(shown.pixels, picture().resize((42, 42)))
    assert len(shown.names) == 49


def test_the_notes_say_what_is_cropped(net, transform, picture):
    def notes(processor):
        images = [picture(0, 100, 90), picture(1, 200, 100)]
        return "\n".join(bench.Explainer(net, method=METHOD, processor=processor)(images).notes)

    assert "makes each image 42 × 42 pixels, and crops nothing" in notes(transform)
    cropped = notes(lambda image: transform(image.crop((0, 0, 50, image.height))))
    assert "sees 25% of the width and all of the height of image 1 (200 × 100)" in cropped


def test_blur_is_a_gaussian_mean_that_keeps_a_plain_image():
    images = torch.rand(2, 3, 42, 28, generator=torch.Generator().manual_seed(0))
    smooth = {"sigma": (0, 0, 3, 3), "mode": "constant", "truncate": 9}
    expected = gaussian_filter(images, **smooth) / gaussian_filter(np.ones(images.shape), **smooth)
    np.testing.assert_allclose(blurred(images), expected, atol=1e-5)
    np.testing.assert_allclose(blurred(images.movedim(1, 3)).movedim(3, 1), expected, atol=1e-5)


def test_each_baseline_is_the_tensor_that_it_stands_for(net, transform, picture):
    images = [picture(seed) for seed in range(3)]
    rows = torch.stack([transform(image) for image in images])
    grey = Image.new("RGB", (9, 9), "grey")
    baselines = [("blur", blurred(rows)), ("mean", rows.mean(0)), (grey, transform(grey)), ("1", 1)]
    for given, tensor in baselines:
        expected = by_patch(bench.explain(net, rows, METHOD, tensor))
        found = bench.explain(net, images, METHOD, given, processor=transform)
        torch.testing.assert_close(found, expected)
    on_tensors = bench.explain(net, rows, METHOD, "blur")
    torch.testing.assert_close(on_tensors, bench.explain(net, rows, METHOD, blurred(rows)))
    found = bench.Explainer(net, images[1:], METHOD, processor=transform)(images[0]).values
    expected = by_patch(bench.explain(net, rows[:1], METHOD, background=rows[1:]))
    np.testing.assert_allclose(found, expected, atol=1e-6)


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.maps = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Conv2d(2, 2, 3))

    def forward(self, images):
        return self.maps(images).view(len(images), -1)[:, :2]


def test_weights_go_channels_last_only_in_a_copy_that_allows_it(net, transform, picture):
    def is_last(model):
        explained = inner.explained(bench.Explainer(model, processor=transform), picture())
        weight = next(explained.case.problem.model.parameters())
        assert next(model.parameters()).is_contiguous()
        return not weight.is_contiguous()

    assert is_last(net)
    assert not is_last(Viewing())


@pytest.mark.filterwarnings("ignore:.*in bfloat16")
def test_bfloat16_is_near_float32_and_not_the_same(net, transform, picture):
    exact, quick = (
        bench.explain(net, picture(), processor=transform, precision=precision)
        for precision in (None, "bfloat16")
    )
    assert 0 < (quick - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"processor": None}, "images need a processor"),
        ({"processor": lambda image: image}, "must return a tensor or an array, not Image"),
        ({"processor": lambda image: image.shape}, "processor fails on image 0: AttributeError"),
        ({"processor": lambda image: torch.rand(3, 8, 8)}, "at random, as in training"),
        ({"processor": lambda image: torch.ones(8)}, r"not shape \(8,\)"),
        ({"processor": lambda image: torch.ones(3, *image.size)}, "all images to one size"),
        ({"processor": lambda image: torch.ones(1, 9, 9)}, "the model fails"),
        ({"baseline": "blurr"}, "did you mean 'blur'"),
        ({"background": torch.ones(2, 5)}, "must be images too"),
        ({"by": "word"}, "patch:N or pixel"),
        ({"drop": "label"}, "does not apply to images"),
    ],
)
def test_bad_input_gets_a_clear_line(net, transform, picture, options, message):
    with pytest.raises(bench.UsageError, match=message):
        bench.explain(net, [picture(), picture(1, 70)], **{"processor": transform} | options)


def test_a_hub_folder_brings_its_processor_and_its_classes(saved_vit, picture):
    explainer = bench.Explainer(saved_vit)
    found = hub.load(saved_vit.removeprefix("hf:"))
    inputs = found.preparer(picture(), return_tensors="pt")["pixel_values"]
    logits = found.model(inputs).logits[0].tolist()
    for target, column in [("Tabby Cat", 0), ("egyptian cat", 3), ("2", 2)]:
        one = explainer(picture(), target)[0]
        assert one.output == pytest.approx(logits[column], abs=1e-5)
        assert one.values.sum() + one.base_value == pytest.approx(one.output, abs=1e-4)
    assert bench.Explainer(saved_vit)(inputs, "tabby")[0].target == "tabby, tabby cat"
    with pytest.raises(bench.UsageError, match="1 for 'crane' or 2 for 'crane'"):
        explainer(picture(), "crane")
    with pytest.raises(bench.UsageError, match="did you mean 'tabby, tabby cat', 'Egyptian cat'"):
        explainer(picture(), "cat")


def test_a_run_on_a_folder_compares_the_methods_for_images(saved_vit, folder, tmp_path, capsys):
    methods = ["gradcam", "rise[budget=8]", "attention-rollout", "libragrad", "deeplift-complete"]
    words = ["run", "--model", saved_vit, "--data", str(folder), "--baseline", "blur"]
    words += ["--methods", ",".join(methods), "--metrics", "deletion[steps=4]", "--jobs", "0"]
    assert main([*words, "--out", str(tmp_path / "run")]) == 0
    frame = bench.load(tmp_path / "run").frame
    assert set(frame[frame.metric == "deletion[steps=4]"].method) >= set(methods)
    printed = " ".join(capsys.readouterr().out.split())
    assert "'labels.csv'" in printed
    assert "of the height of z.png (100 × 48)" in printed


SOURCE = """
import numpy as np, torch
model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 8, 8), torch.nn.Flatten())
def processor(image):
    return torch.tensor(np.array(image.resize((8, 8))) / 255).permute(2, 0, 1).float()
"""


def test_a_worker_needs_no_files_and_a_models_file_names_its_processor(folder, tmp_path):
    import cloudpickle

    from bench.running.study import Study
    from bench.subjects.options import Options

    (tmp_path / "net.py").write_text(SOURCE)
    (made,) = Study.of(f"{tmp_path / 'net.py'}:model", folder, Options()).tasks(6)
    sent = cloudpickle.dumps(made.entry.function)
    shutil.rmtree(folder)
    (case,) = cloudpickle.loads(sent)(0)
    assert case.problem.features == 64
    assert case.take(torch.tensor([1, 5])).row_names.tolist() == ["a/2.PNG", "z.png"]
