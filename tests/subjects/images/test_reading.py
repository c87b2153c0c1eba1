import os

import numpy as np
import pytest
from PIL import Image

import bench
from bench.subjects.images import photo
from bench.subjects.images.finding import holds_images, photos_of


def read(path):
    (found,), _ = photos_of(path)
    image = found.read()
    assert (image.mode, image.size) == ("RGB", found.size)
    return np.asarray(image).astype(int)


def near(found, expected, within):
    assert found.shape == np.shape(expected)
    assert np.abs(found - np.asarray(expected)).mean() <= within


@pytest.mark.parametrize(
    ("name", "mode", "options", "within"),
    [
        ("a.png", "RGB", {}, 0),
        ("a.PNG", "RGBA", {}, 0),
        ("a.png", "P", {}, 0),
        ("a.JPG", "RGB", {"progressive": True, "quality": 95}, 3),
        ("a.jpeg", "CMYK", {"quality": 95}, 3),
        ("a.jpg", "RGB", {"format": "PNG"}, 0),
        ("a.jpg", "RGB", {"format": "WEBP", "lossless": True}, 0),
    ],
)
def test_a_colour_file_gives_the_picture(tmp_path, picture, name, mode, options, within):
    saved = picture().quantize() if mode == "P" else picture().convert(mode)
    saved.save(tmp_path / name, **options)
    near(read(tmp_path / name), saved.convert("RGB") if mode == "P" else picture(), within)


@pytest.mark.parametrize("mode", ["L", "LA", "I;16"])
def test_a_grey_file_gives_its_shades(tmp_path, picture, mode):
    grey = picture().convert("L")
    wide = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    (wide if mode == "I;16" else grey.convert(mode)).save(tmp_path / "a.png")
    near(read(tmp_path / "a.png"), grey.convert("RGB"), 0)


def test_what_is_transparent_shows_white(tmp_path):
    Image.fromarray(np.uint8([[[9, 9, 9, 0], [0, 100, 0, 51]]])).save(tmp_path / "a.png")
    assert read(tmp_path / "a.png").tolist() == [[[255, 255, 255], [204, 224, 204]]]
    palette = Image.fromarray(np.uint8([[0, 1]]))
    palette.putpalette([1, 2, 3, 4, 5, 6])
    palette.save(tmp_path / "b.png", transparency=0)
    assert read(tmp_path / "b.png").tolist() == [[[255, 255, 255], [4, 5, 6]]]


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_rotated_photo_is_set_upright(tmp_path, picture, name, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(picture(), turns)).save(tmp_path / name, exif=exif, quality=95)
    near(read(tmp_path / name), picture(), 3)
    with Image.open(tmp_path / name) as opened:
        near(read(opened), picture(), 3)


def test_a_folder_gives_its_images_in_order_and_names_the_rest(folder, picture):
    (folder / ".thumbnails").mkdir()
    picture().save(folder / ".thumbnails" / "1.png")
    (folder / "a" / "._1.jpg").write_bytes(b"\0\5\26\7")
    (folder / "b" / "up").symlink_to(folder)
    picture().save(folder / os.fsdecode(b"\xe9.png"))
    photos, (note,) = photos_of(folder)
    expected = ["a/1.jpg", "a/2.PNG", "a/3.JPEG", "b/4.png", "b/c/5.png", "z.png", "\ufffd.png"]
    assert [each.name for each in photos] == expected
    assert note.endswith("'.thumbnails', 'a/._1.jpg', 'labels.csv'")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: len(content) * 3 // 4], "cannot read .*a.jpg .*truncated"),
        (lambda content: b"", "a.jpg is not a JPEG, PNG or WebP image"),
        (lambda content: b"<html>Not found</html>", "a.jpg is not a JPEG"),
    ],
)
def test_a_broken_image_is_named(tmp_path, picture, damage, message):
    path = tmp_path / "a.jpg"
    picture(0, 300, 300).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(bench.UsageError, match=message):
        read(path)


def test_what_cannot_be_an_input_is_refused(tmp_path, picture, monkeypatch):
    def refused(data, message):
        with pytest.raises(bench.UsageError, match=message):
            [each.read() for each in photos_of(data)[0]]

    (tmp_path / "a.heic").touch()
    refused(tmp_path, "no JPEG or PNG files in .*, only 'a.heic'")
    refused(tmp_path / "b.png", "cannot read .*b.png .No such file")
    refused([picture(), 3], "image 1 .counting from 0. is of type int")
    refused(picture(0, 202, 2), "202 × 2 pixels")
    refused(picture().convert("F"), "floats of no known range")
    monkeypatch.setattr(photo, "MAX_PIXELS", 10**6)
    refused(picture(0, 1001, 1000), "over 1 megapixels")


def test_texts_and_tables_are_not_taken_for_images():
    assert holds_images(["cat.JPG"])
    assert not any(
        map(holds_images, [["see the file cat.jpg"], "rows.csv", [], [[1.0]], "a" * 9999])
    )
