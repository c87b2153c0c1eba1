import numpy as np
import pytest
import torch
from PIL import Image

import bench
from bench.tasks.pretrained import photos

pytest.importorskip("skimage")


def processor(image):
    return torch.from_numpy(np.array(image.resize((28, 28)))).permute(2, 0, 1) / 255


@pytest.fixture
def colours(monkeypatch, tmp_path):
    """Plain colours in place of the photos, (8, 3)."""
    corners = torch.cartesian_prod(*[torch.tensor([0, 255])] * 3)
    for at, colour in enumerate(corners.tolist()):
        Image.new("RGB", (40, 30), tuple(colour)).save(tmp_path / f"{at}.png")
    monkeypatch.setattr(
        photos, "PHOTOS", [("bench", tmp_path / f"{at}.png", "") for at in range(8)]
    )
    monkeypatch.setattr(photos, "LIKELIEST", 4)
    monkeypatch.setenv("BENCH_CACHE_DIR", str(tmp_path / "cache"))
    return corners / 255


def test_the_mask_is_the_quarter_that_shows_the_target(colours):
    def model(images):
        """The share of each colour, before four classes that stand for none."""
        gaps = (images[:, None] - colours[:, :, None, None]).abs().amax(2)
        shares = (gaps < 0.1).float().mean((2, 3))
        return torch.cat([shares, torch.full((len(images), 4), 0.01)], 1)

    case = photos.planted("colours", model, processor, 12, 7)
    middles = case.problem.inputs[:, :, 3::7, 3::7].flatten(2)
    shows_target = (middles - colours[case.targets, :, None]).abs().amax(1) < 0.1
    assert torch.equal(case.references["mask"].values, shows_target)
    assert shows_target.sum(1).tolist() == [4] * 12
    assert len(shows_target.unique(dim=0)) == 4


def test_a_model_that_sees_one_class_everywhere_has_no_known_answer(colours):
    def model(images):
        return torch.arange(9.0).expand(len(images), -1)

    with pytest.raises(bench.Skip, match="in 0 of 16 grids"):
        photos.planted("blind", model, processor, 2, 7)


def test_the_photos_are_installed():
    assert all(min(photo.size) > 2 * photos.TILE for photo in photos.originals())
