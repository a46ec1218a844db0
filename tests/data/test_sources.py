import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from l0defense.data import Preprocessing, open_images
from l0defense.data.arrays import from_arrays

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), dtype=np.uint8)
EXPECTED = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("pixels", [PIXELS, EXPECTED.numpy(), PIXELS.astype(np.uint16) * 257, PIXELS / 255])
@pytest.mark.parametrize("keys", [("images", "labels"), ("x_test", "y_test")])
def test_arrays_load_in_every_layout_and_dtype(tmp_path, pixels, keys):
    np.savez(tmp_path / "a.npz", **dict(zip(keys, (pixels, np.arange(6)[:, None]), strict=True)))
    images = open_images(tmp_path / "a.npz", "test")
    assert_close(images[:], EXPECTED)
    assert images.labels.tolist() == list(range(6))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": PIXELS * 1.0, "labels": np.arange(6)}, r"scale them to \[0, 1\]"),
        ({"images": PIXELS, "labels": np.arange(6) - 1}, "0 or more"),
        ({"images": PIXELS, "labels": np.arange(6), "classes": ["a", "b"]}, "out of range"),
        ({"images": PIXELS, "labels": [20240101, 1] * 3}, "20240101 exceeds the limit"),
        ({"images": PIXELS, "labels": np.arange(5)}, "5 labels for 6 images"),
        ({"pixels": PIXELS}, "it holds pixels"),
    ],
)
def test_invalid_arrays_raise_with_the_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=cause):
        open_images(tmp_path / "a.npz", "test")


def test_directory_with_mixed_formats_and_stray_files(tmp_path):
    directory, grey = tmp_path / "train", PIXELS[0, ..., 0]  # A class, not a split.
    (directory / ".thumbnails").mkdir(parents=True)
    Image.fromarray(grey).save(directory / "a.PNG")
    Image.fromarray(grey.astype(np.uint16) * 257).save(directory / "b.tif")
    Image.fromarray(PIXELS[1]).convert("RGBA").save(directory / "c.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS[2])).save(directory / "d.png", exif=exif)
    Image.fromarray(np.rot90(PIXELS[2])).save(directory / "e.tiff", exif=exif)
    for stray in ("notes.txt", "._a.png", ".thumbnails/e.png"):
        (directory / stray).write_text("not an image")
    images = open_images(tmp_path, "test")
    assert images.classes == ["train"]
    assert_close(
        images[:], torch.stack([EXPECTED[0, [0, 0, 0]], EXPECTED[0, [0, 0, 0]], EXPECTED[1], EXPECTED[2], EXPECTED[2]])
    )

    Image.new("RGB", (30, 9)).save(directory / "wide.png")
    with pytest.raises(ValueError, match=r"wide\.png is 9x30.*data\.size"):
        open_images(tmp_path, "test")
    assert open_images(tmp_path, "test", preprocessing=Preprocessing([6, 7], 1))[:].shape == (6, 1, 6, 7)
    (directory / "broken.jpg").write_text("not an image")
    with pytest.raises(ValueError, match=r"broken\.jpg"):
        open_images(tmp_path, "test")


def test_named_data_set_loads_from_a_directory_or_raises_with_a_hint(tmp_path, monkeypatch):
    from torchvision.datasets import MNIST

    def download_offline(self):
        if not self._check_exists():
            raise RuntimeError("no network")

    monkeypatch.setattr(MNIST, "download", download_offline)
    with pytest.raises(FileNotFoundError, match=r"data\.folder"):
        open_images("mnist", "test", tmp_path)
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 6, 8, 10) + PIXELS[..., 0].tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 6) + bytes(range(6)))
    images = open_images("mnist", "test", tmp_path)
    assert_close(images[:], EXPECTED[:, :1])
    assert images.classes == list("0123456789")


@pytest.mark.parametrize(("channels", "color_channels"), [(3, [0, 1, 2]), (1, [0, 0, 0])])
def test_opaque_rgba_arrays_convert_to_their_color_channels(tmp_path, channels, color_channels):
    rgba = np.concatenate([PIXELS[..., color_channels], np.full((6, 8, 10, 1), 255, np.uint8)], 3)
    np.savez(tmp_path / "a.npz", x=rgba, y=np.arange(6))
    images = open_images(tmp_path / "a.npz", "test", preprocessing=Preprocessing(channels=channels))
    assert_close(images[:], EXPECTED[:, :channels], atol=1e-3, rtol=0)


def test_string_labels_of_both_npz_splits_share_one_encoding(tmp_path):
    np.savez(tmp_path / "a.npz", X_train=PIXELS, y_train=list("abcabc"), X_val=PIXELS[:2], y_val=list("cb"))
    images = open_images(tmp_path / "a.npz", "test")
    assert (images.classes, images.labels.tolist(), images.has_splits) == (list("abc"), [2, 1], True)


def test_npz_over_the_size_limit_raises_before_decompression(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((6, 100, 100), np.uint8), y=np.arange(6))
    monkeypatch.setattr("l0defense.data.arrays.MAX_NPZ_BYTES", 10_000)
    with pytest.raises(ValueError, match="over the limit of 10000"):
        open_images(tmp_path / "a.npz", "test")


def test_content_hash_covers_pixels_labels_and_preprocessing():
    def compute_hash(pixels=PIXELS, labels=range(6), size=None):
        return from_arrays(pixels, np.array(labels), None, Preprocessing(size)).compute_content_hash()

    changed = PIXELS.copy()
    changed[5, 7, 9, 2] ^= 1
    assert compute_hash() == compute_hash(PIXELS / np.float32(255))
    assert len({compute_hash(), compute_hash(changed), compute_hash(labels=[0] * 6), compute_hash(size=[4, 4])}) == 4


def test_sample_draw_is_stable_across_releases():
    assert open_images("fashion-mnist-sample", "test").split(8)[0].indices.tolist() == [44, 57, 157, 64, 19, 74, 65, 10]
