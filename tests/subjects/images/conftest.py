import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn


@pytest.fixture
def picture():
    """(seed, width, height) -> smooth random colours, which JPEG keeps well."""

    def make(seed=0, width=60, height=48):
        coarse = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)
        return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)

    return make


@pytest.fixture
def folder(tmp_path, picture):
    """Six photos of different sizes in two subfolders, and a file that is none."""
    root = tmp_path / "photos"
    for at, name in enumerate(["a/1.jpg", "a/2.PNG", "a/3.JPEG", "b/4.png", "b/c/5.png", "z.png"]):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(at, 50 + 10 * at).save(root / name)
    (root / "labels.csv").write_text("a,b\n")
    return root


@pytest.fixture
def transform():
    """As torchvision's: resize, to a tensor, normalise."""

    def process(image):
        pixels = torch.from_numpy(np.array(image.resize((42, 42))))
        return (pixels.permute(2, 0, 1) / 255 - 0.4) / torch.tensor([0.2, 0.3, 0.4])[:, None, None]

    return process


@pytest.fixture
def net():
    torch.manual_seed(0)
    maps = nn.Conv2d(3, 4, 3, stride=2), nn.ReLU(), nn.Conv2d(4, 6, 3, stride=2), nn.ReLU()
    return nn.Sequential(*maps, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))


@pytest.fixture
def saved_vit(tmp_path):
    """The address of a tiny ViT with random weights, saved with a processor that crops."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    labels = ["tabby, tabby cat", "crane", "crane", "Egyptian cat"]
    config = transformers.ViTConfig(
        **{"image_size": 42, "patch_size": 6, "hidden_size": 8, "intermediate_size": 8},
        **{"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3},
        id2label=dict(enumerate(labels)),
    )
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    # The one that needs no torchvision. Early releases of transformers 5 gave it the plain name.
    on_pillow = getattr(transformers, "ConvNextImageProcessorPil", None)
    processor = (on_pillow or transformers.ConvNextImageProcessor)(
        size={"shortest_edge": 42}, crop_pct=0.75
    )
    processor.save_pretrained(tmp_path / "vit")
    return f"hf:{tmp_path / 'vit'}"
