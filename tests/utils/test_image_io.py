import numpy as np
import pytest
import pyvips
import torch
from PIL import Image
from torch.testing import assert_close

from l0defense.utils import image_io
from l0defense.utils.errors import InputError
from l0defense.utils.image_files import SUFFIXES_BY_FORMAT
from l0defense.utils.image_io import convert_to_tensor, decode_image, read_header

ROWS, COLUMNS = np.mgrid[:12, :16]
PIXELS = np.stack([60 + 2 * ROWS, 100 + COLUMNS, 150 + ROWS + COLUMNS], -1).astype(np.uint8)
DEEP_PIXELS = np.random.default_rng(0).integers(0, 65536, (12, 16, 4), dtype=np.uint16)


def read_tensor(path):
    return convert_to_tensor(decode_image(path), path)


@pytest.mark.parametrize(
    ("name", "suffix"), [(name, suffix) for name, suffixes in SUFFIXES_BY_FORMAT.items() for suffix in suffixes]
)
def test_every_listed_suffix_decodes(tmp_path, name, suffix):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(PIXELS).save(path, name, quality=100)
    assert read_header(path) == ((12, 16), False, True)
    assert np.abs(decode_image(path).pixels - PIXELS.astype(int)).max() <= 5


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_samples_are_exact(tmp_path, suffix, channels):
    path, expected = tmp_path / f"a{suffix}", DEEP_PIXELS[..., :channels]
    pyvips.Image.new_from_array(expected, interpretation="grey16" if channels < 3 else "rgb16").write_to_file(path)
    raster = decode_image(path)
    assert np.array_equal(raster.pixels, expected) and raster.has_alpha == (channels in (2, 4))
    assert read_header(path).is_grey == (channels < 3)


@pytest.mark.parametrize(("magic", "channels"), [("P2", 1), ("P3", 3), ("P5", 1), ("P6", 3)])
def test_16_bit_netpbm_samples_are_exact(tmp_path, magic, channels):
    expected = DEEP_PIXELS[..., :channels]
    body = " ".join(map(str, expected.ravel())).encode() if magic < "P5" else expected.astype(">u2").tobytes()
    (tmp_path / "a.pnm").write_bytes(f"{magic} 16 12 65535\n".encode() + body)
    assert np.array_equal(decode_image(tmp_path / "a.pnm").pixels, expected)


def test_16_bit_jpeg2000_is_exact_if_grey_and_otherwise_raises(tmp_path):
    Image.fromarray(DEEP_PIXELS[..., 0]).save(tmp_path / "grey.jp2")
    assert np.array_equal(decode_image(tmp_path / "grey.jp2").pixels, DEEP_PIXELS[..., :1])
    path = tmp_path / "color.j2k"
    Image.fromarray(PIXELS).save(path)
    content = bytearray(path.read_bytes())
    content[42:51:3] = [15] * 3  # The bit depth, minus 1, of each component.
    path.write_bytes(content)
    with pytest.raises(InputError, match="up to 8 bits"):
        decode_image(path)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [(mode, ".png") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")] + [(mode, ".jpg") for mode in ("RGB", "CMYK")],
)
def test_both_decoders_give_the_same_image(tmp_path, monkeypatch, mode, suffix):
    path, exif = tmp_path / f"a{suffix}", Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS).convert(mode).save(path, exif=exif, **({"transparency": 0} if mode == "P" else {}))
    expected, expected_header = read_tensor(path), read_header(path)
    monkeypatch.setattr(image_io, "_LIBVIPS_MIN_PIXELS", 0)
    assert expected.shape[1:] == expected_header.size == (16, 12) and read_header(path) == expected_header
    assert_close(read_tensor(path), expected, atol=1.5 / 255, rtol=0)


def test_cmyk_converts_to_rgb(tmp_path):
    Image.fromarray(PIXELS).convert("CMYK").save(tmp_path / "a.tif")
    assert_close(read_tensor(tmp_path / "a.tif"), torch.from_numpy(PIXELS).permute(2, 0, 1) / 255)


@pytest.mark.parametrize("suffix", [".png", ".gif", ".webp", ".avif", ".tif"])
def test_animation_raises(tmp_path, suffix):
    Image.fromarray(PIXELS).save(tmp_path / f"a{suffix}", save_all=True, append_images=[Image.fromarray(~PIXELS)])
    with pytest.raises(InputError, match="2 frames"):
        read_header(tmp_path / f"a{suffix}")


def test_jpeg_with_a_preview_frame_decodes_to_its_primary_image(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[Image.new("RGB", (4, 4))])
    assert decode_image(tmp_path / "a.jpg").pixels.shape == PIXELS.shape
