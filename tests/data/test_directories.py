import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from l0defense.data import Preprocessing, open_images
from l0defense.utils.errors import InputError


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(root / name)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Train", "Test"),
        ("training", "testing"),
        ("train", "valid"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/training_set", "archive/test_set"),
    ],
)
def test_split_directories_are_recognised(tmp_path, train, test):
    write_images(tmp_path, f"{train}/a/0.png", f"{train}/b/1.png", f"{train}/c/2.png", f"{test}/c/3.png")
    training_images, test_images = open_images(tmp_path, "train"), open_images(tmp_path, "test")
    assert training_images.names == ["a/0.png", "b/1.png", "c/2.png"]
    assert (test_images.names, test_images.labels.tolist(), test_images.classes) == (["c/3.png"], [2], list("abc"))


def test_labelled_test_directory_is_preferred_and_unused_ones_are_logged(tmp_path, caplog):
    write_images(tmp_path, "train/a/0.png", "val/a/1.png", "test/2.png")
    assert open_images(tmp_path, "test").names == ["a/1.png"]
    write_images(tmp_path, "test/a/3.png")
    assert open_images(tmp_path, "test").names == ["a/3.png"] and f"Ignored {tmp_path / 'val'}" in caplog.text


def test_classes_may_have_the_names_of_splits(tmp_path):
    write_images(tmp_path, "car/0.png", "test_tube/1.png", "train/2.png")
    assert open_images(tmp_path, "train").classes == ["car", "test_tube", "train"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [(("train/0.png", "test/1.png"), "no class directories"), (("train/steam/0.png", "car/1.png"), "split or a class")],
)
def test_ambiguous_layout_raises(tmp_path, names, cause):
    write_images(tmp_path, *names)
    with pytest.raises((InputError, FileNotFoundError), match=cause):
        open_images(tmp_path, "train")


def test_numeric_class_names_are_in_numeric_order(tmp_path):
    write_images(tmp_path, *(f"{label}/0.png" for label in range(12)))
    images = open_images(tmp_path, "test")
    assert images.labels.tolist() == [int(name.partition("/")[0]) for name in images.names]


def test_class_names_match_across_unicode_forms(tmp_path):
    write_images(tmp_path, "train/b/0.png", "train/caf\xe9/1.png", "test/cafe\u0301/2.png")
    images = open_images(tmp_path, "test")
    assert (images.classes, images.labels.tolist()) == (["b", "caf\xe9"], [1])


def test_symbolic_links_are_followed_without_cycles(tmp_path):
    write_images(tmp_path, "data/a/0.png", "data/b/1.png", "store/2.png")
    (tmp_path / "data/a/link").symlink_to(tmp_path / "store")
    (tmp_path / "data/a/cycle").symlink_to(tmp_path / "data")
    assert open_images(tmp_path / "data", "test").names == ["a/0.png", "a/link/2.png", "b/1.png"]


def test_ignored_files_and_classes_are_logged(tmp_path, caplog):
    write_images(tmp_path, "a/0.png", "unlabelled.png")
    (tmp_path / "phone").mkdir()
    for name in ("phone/IMG.heic", "a/.DS_Store"):
        (tmp_path / name).touch()
    assert open_images(tmp_path, "test").classes == ["a"]
    assert all(text in caplog.text for text in ("IMG.heic", "phone: no images", "unlabelled.png"))
    assert "DS_Store" not in caplog.text


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("f4", 255), ("i4", 255), ("i4", 65535), ("i4", 2**31 - 1)])
def test_float_and_32_bit_files_share_one_scale(tmp_path, dtype, white):
    (tmp_path / "a").mkdir()
    ramp = np.arange(256).reshape(16, 16) / 255
    expected = np.stack([ramp, (ramp > 0.5) / 255])
    for index, image in enumerate(expected * white):
        Image.fromarray((image.round() if dtype == "i4" else image).astype(dtype)).save(tmp_path / f"a/{index}.tif")
    assert_close(open_images(tmp_path, "test")[:], torch.from_numpy(expected).float()[:, None])


@pytest.mark.parametrize("value", [-1.0, 1.2, 700.0, float("nan")])
def test_float_file_with_an_ambiguous_scale_raises(tmp_path, value):
    (tmp_path / "a").mkdir()
    Image.new("F", (4, 4), value).save(tmp_path / "a/scan.tif")
    with pytest.raises(InputError, match=r"scan\.tif range from"):
        open_images(tmp_path, "test")


@pytest.mark.parametrize(("size", "cause"), [((13_000, 13_000), "100 megapixels"), ((60_000, 1), "1x60000")])
def test_oversized_image_raises_from_its_header(tmp_path, size, cause):
    write_images(tmp_path, "a/0.png")
    (tmp_path / "a/large.pgm").write_bytes(b"P5 %d %d 255\n" % size)
    with pytest.raises(InputError, match=rf"large\.pgm.*{cause}"):
        open_images(tmp_path, "test", preprocessing=Preprocessing([224, 224]))
