"""``l0defense restore``, on image files and directories."""

import struct

import numpy as np
import pytest
import pyvips
import torch
from PIL import Image, ImageCms, ImageDraw, PngImagePlugin

import l0defense as l0
from l0defense.restoration import pixels


def create_images(bands=3, max_value=255, dtype=np.uint8):
    """A smooth 40x56 image, and the same with one pixel of each colour band set to the maximum."""
    rows, columns = np.mgrid[:40, :56]
    clean = np.stack([0.2 + rows / 200 + columns / (300 + 100 * n) for n in range(bands)], -1) * max_value
    corrupted = (clean := clean.astype(dtype)).copy()
    corrupted[10, 20, : 3 if bands > 2 else 1] = max_value
    return clean, corrupted


def read_pixels(path):
    return np.atleast_3d(pyvips.Image.new_from_buffer(path.read_bytes(), "").numpy())


@pytest.mark.parametrize("bands", [1, 2, 3, 4])
@pytest.mark.parametrize(("dtype", "max_value"), [(np.uint8, 255), (np.uint16, 65535)])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_depth_alpha_and_untouched_pixels_are_kept(cli, tmp_path, bands, dtype, max_value, suffix):
    clean, corrupted = create_images(bands, max_value, dtype)
    interpretation = [["b-w", "srgb"], ["grey16", "rgb16"]][max_value > 255][bands > 2]
    pyvips.Image.new_from_array(corrupted, interpretation=interpretation).write_to_file(tmp_path / f"a{suffix}")
    assert cli("restore", tmp_path / f"a{suffix}", "--output", tmp_path / "out", "--masks")[0] == 0
    restored, mask = read_pixels(tmp_path / "out" / f"a{suffix}"), read_pixels(tmp_path / "out" / "a.mask.png")[..., 0]
    assert (
        restored.dtype == dtype
        and restored.shape == corrupted.shape
        and np.abs(restored / max_value - clean / max_value).max() < 0.02
    )
    assert ((mask == 255) == (restored != corrupted).any(2)).all() and mask[10, 20] and (mask > 0).sum() == 1
    assert bands % 2 or (restored[..., -1] == corrupted[..., -1]).all()


def test_float_range_is_kept_and_nan_is_replaced(cli, tmp_path):
    clean, corrupted = create_images(1, 1000, np.float32)
    corrupted[5, 5] = np.nan
    Image.fromarray(corrupted[..., 0]).save(tmp_path / "a.tiff")
    assert cli("restore", tmp_path / "a.tiff", "--output", tmp_path / "out")[0] == 0
    assert np.abs(np.asarray(Image.open(tmp_path / "out" / "a.tif")) - clean[..., 0]).max() < 20


def test_directory_layout_and_image_metadata_are_kept(cli, tmp_path):
    directory, image = tmp_path / "[my] photos 📷", Image.fromarray(create_images()[1])
    (directory / "trip").mkdir(parents=True)
    exif, profile = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[0x0112] = 6
    image.save(directory / "trip" / "IMG.JPG", exif=exif, icc_profile=profile, dpi=(300, 300))
    image.save(directory / "trip" / "side.TIF", tiffinfo={0x0112: 6, 65000: "a scanner's private tag"})
    image.save(directory / "same.webp", lossless=True)
    image.resize((9, 3)).save(directory / "same.png")
    image.convert("CMYK").save(directory / "print.jpeg")
    image.convert("1").save(directory / "fax.png")
    image.quantize(200).save(directory / "palette.png", transparency=0)
    for stray in ("notes.txt", ".DS_Store", "._same.png"):
        (directory / stray).write_text("not an image")
    for _ in range(2):  # The second run must not take the first one's results for input.
        code, text, _ = cli("restore", directory, "--output", directory / "out", "--overwrite")
        assert code == 0 and "7 of 7" in text
    restored = {
        path.relative_to(directory / "out").as_posix(): Image.open(path) for path in (directory / "out").rglob("*.*")
    }
    assert {name: (x.mode, x.size) for name, x in restored.items()} == {
        "trip/IMG.png": ("RGB", (40, 56)),
        "trip/side.tif": ("RGB", (40, 56)),
        "same.webp.png": ("RGB", (56, 40)),
        "same.png.png": ("RGB", (9, 3)),
        "print.tif": ("CMYK", (56, 40)),
        "fax.png": ("L", (56, 40)),
        "palette.png": ("RGBA", (56, 40)),
    }
    photo = restored["trip/IMG.png"]
    assert photo.info["icc_profile"] == profile and round(photo.info["dpi"][0]) == 300
    assert photo.getexif().get(0x0112, 1) == 1
    assert np.abs(np.asarray(restored["trip/side.tif"]) - np.rot90(create_images()[0], -1).astype(int)).max() < 5


def test_invalid_files_are_reported_and_skipped(cli, tmp_path):
    directory, noise = (
        tmp_path / "in",
        Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)),
    )
    directory.mkdir()
    for name in ("good.png", "cut.jpg", "short.png"):
        noise.save(directory / name)
    for path in (directory / "cut.jpg", directory / "short.png"):
        path.write_bytes(path.read_bytes()[:1500])
    (directory / "empty.png").touch()
    noise.save(directory / "pages.tif", save_all=True, append_images=[noise])
    noise.save(directory / "animated.png", save_all=True, append_images=[noise.rotate(90)])
    Image.new("1", (20_000, 6000)).save(directory / "huge.png")
    code, _, log = cli("restore", directory, tmp_path / "missing.png", "--output", tmp_path / "out")
    causes = {"cut.jpg": "damaged", "short.png": "damaged", "empty.png": "damaged", "pages.tif": "2 frames"}
    causes |= {"huge.png": "--megapixels 100", "missing.png": "no such file", "animated.png": "2 frames"}
    assert code == 1 and len(log.splitlines()) == len(causes)
    assert all(any(name in line and cause in line for line in log.splitlines()) for name, cause in causes.items())
    assert [path.name for path in (tmp_path / "out").rglob("*.*")] == ["good.png"]


def test_inputs_are_never_overwritten_and_results_need_the_option(cli, tmp_path):
    source = tmp_path / "a.png"
    Image.fromarray(create_images()[1]).save(source)
    before = source.read_bytes()
    (tmp_path / "link").symlink_to(tmp_path)
    for output in (tmp_path, tmp_path / "link"):
        code, _, log = cli("restore", source, "--output", output, "--overwrite")
        assert code == 1 and "is an input" in log
        assert cli("restore", tmp_path, "--output", output, "--overwrite")[0] == 2
    command = ["restore", source, "--output", tmp_path / "out"]
    assert cli(*command)[0] == 0 and "--overwrite" in cli(*command)[2] and source.read_bytes() == before
    (tmp_path / "other").mkdir()
    Image.new("L", (8, 8)).save(tmp_path / "other" / "a.png")
    code, _, log = cli("restore", source, tmp_path / "other" / "a.png", "--output", tmp_path / "both", "--overwrite")
    assert code == 1 and "another input's result" in log


def test_a_patch_is_erased(cli, tmp_path):
    clean, _ = create_images()
    patched = clean.copy()
    patched[8:24, 30:46] = np.random.default_rng(0).integers(0, 255, (16, 16, 3))
    Image.fromarray(patched).save(tmp_path / "a.png")
    cli("restore", tmp_path / "a.png", "--output", tmp_path / "out", "--defence", "{name: PatchwiseIHT, size: 16}")
    assert np.abs(read_pixels(tmp_path / "out" / "a.png") - clean.astype(int)).max() < 12


@pytest.mark.parametrize("height", [5, 16, 23, 24, 64, 71, 73])
def test_strips_match_the_whole_image(monkeypatch, height):
    monkeypatch.setattr(pixels, "MAX_STRIP_VALUES", 1)
    image, layer = torch.rand(height, 20, 3), l0.Repair(20, 4, block=16)
    stored = image.numpy().copy()
    pixels.restore_in_place(stored, layer, torch.device("cpu"))
    torch.testing.assert_close(torch.from_numpy(stored), layer(image.permute(2, 0, 1)).permute(1, 2, 0))


@pytest.mark.parametrize("suffix", [".bmp", ".ppm", ".jp2", ".avif", ".jfif"])
def test_every_listed_format_is_restored(cli, tmp_path, suffix):
    (tmp_path / "in").mkdir()
    clean, _ = create_images()
    Image.fromarray(clean).save(tmp_path / "in" / f"a{suffix}")
    assert cli("restore", tmp_path / "in", "--output", tmp_path / "out", "--defence", "{name: none}")[0] == 0
    assert np.abs(read_pixels(tmp_path / "out" / "a.png") - clean.astype(int)).max() <= 8


def test_default_leaves_clean_text_unchanged_and_prints_the_changes(cli, tmp_path):
    scan = Image.new("1", (320, 32), 1)
    ImageDraw.Draw(scan).text((6, 8), "Dose: 1.5 mg, 2.25 ml; total 10.75", fill=0, font_size=12)
    scan.save(tmp_path / "scan.png")
    Image.fromarray(create_images()[1]).save(tmp_path / "photo.png")
    code, text, _ = cli("restore", tmp_path / "scan.png", tmp_path / "photo.png", "--output", tmp_path / "out")
    assert code == 0 and text.splitlines()[:2] == [
        f"{tmp_path / 'scan.png'} -> {tmp_path / 'out' / 'scan.png'}: unchanged",
        f"{tmp_path / 'photo.png'} -> {tmp_path / 'out' / 'photo.png'}: changed 1 of 2,240 pixels (0.0446%)",
    ]
    assert np.array_equal(read_pixels(tmp_path / "out" / "scan.png")[..., 0] > 0, np.asarray(scan))


def test_tiles_use_the_estimate_of_the_whole_image(monkeypatch):
    """The tile with the dot has no other outlier, so its own estimate would be zero."""
    monkeypatch.setattr(pixels, "TILE_SIDE", 48)
    image, layer = torch.full((150, 101, 3), 0.5), l0.ImpulseRepair()
    image[90:] += 0.05 * torch.rand(60, 101, 3)
    image[84:][torch.rand(66, 101) < 0.004] = 1
    image[10, 10] = image[47, 96] = image[48, 96] = 0
    stored, x = image.numpy().copy(), image.permute(2, 0, 1)
    changed = pixels.restore_in_place(stored, layer, torch.device("cpu"))
    assert changed[10, 10] and torch.equal(layer(x[:, :80, :80]), x[:, :80, :80])
    torch.testing.assert_close(torch.from_numpy(stored), layer(x).permute(1, 2, 0))


@pytest.mark.parametrize(("dtype", "low", "high"), [(np.uint16, 0, 4095), (np.int16, -1000, 3000)])
def test_default_adapts_to_the_value_range(dtype, low, high):
    clean, corrupted = (image + dtype(low) for image in create_images(1, high - low, dtype))
    changed = pixels.restore_in_place(corrupted, l0.ImpulseRepair(), torch.device("cpu"))
    assert np.argwhere(changed).tolist() == [[10, 20]] and np.abs(corrupted - clean.astype(int)).max() < 10


@pytest.mark.parametrize("decoder", ["pillow", "libvips"])
def test_png_gamma_and_chromaticities_are_kept(cli, tmp_path, decoder):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 45455))
    chunks.add(b"cHRM", struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000))
    chunks.add(b"sRGB", b"\0")
    samples = create_images(1)[1][..., 0].astype(np.uint8 if decoder == "pillow" else np.uint16)
    Image.fromarray(samples).save(tmp_path / "a.png", pnginfo=chunks)
    assert cli("restore", tmp_path / "a.png", "--output", tmp_path / "out")[0] == 0
    source, result = Image.open(tmp_path / "a.png"), Image.open(tmp_path / "out" / "a.png")
    result.verify()
    assert all(result.info[key] == source.info[key] for key in ("gamma", "chromaticity", "srgb"))


def test_png_text_is_not_taken_for_gamma(cli, tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("gamma", "high")
    Image.new("L", (8, 8)).save(tmp_path / "a.png", pnginfo=chunks)
    assert cli("restore", tmp_path / "a.png", "--output", tmp_path / "out")[0] == 0
    assert "gamma" not in Image.open(tmp_path / "out" / "a.png").info
