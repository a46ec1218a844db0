"""The image decoder of every command.

libvips decodes what Pillow would truncate to 8 bits, and large files, for which it needs less memory. Pillow decodes
the rest: it has the formats that the libvips wheel lacks, and less overhead for each small file.
"""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from l0defense.utils.errors import InputError
from l0defense.utils.image_files import SUFFIXES_BY_FORMAT

MAX_MEGAPIXELS = 100
ICC_PROFILE_FIELD = "icc-profile-data"
_LIBVIPS_MIN_PIXELS = 1 << 22
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_WHITE_LEVELS = (1, 255, 65535, 2**31 - 1, 2**32 - 1)
_MAX_WHITE_TO_PEAK_RATIO = 20  # Admits 12-bit data on a 16-bit scale.


class ImageTooLargeError(InputError):
    """An image exceeds ``max_megapixels``."""


class ImageHeader(NamedTuple):
    size: tuple[int, int]
    """The height and width after EXIF rotation."""
    is_grey: bool
    has_white_level: bool = True
    """False for float, signed and 32-bit samples, whose type does not say which value is white."""


@dataclass
class Raster:
    """A decoded image at its own bit depth."""

    pixels: np.ndarray
    """``(H, W, channels)``, after EXIF rotation. An alpha channel is last."""
    has_alpha: bool = False
    interpretation: str = "b-w"
    """The colour space, as libvips names it."""
    icc_profile: bytes | None = None
    pixels_per_millimeter: tuple[float, float] = (1.0, 1.0)
    metadata: dict[Any, Any] = field(default_factory=dict)
    """Text chunks and other metadata that Pillow found."""

    @property
    def color(self) -> np.ndarray:
        """A view of ``pixels`` without alpha."""
        return self.pixels[..., : self.pixels.shape[2] - self.has_alpha]


def _check_single_frame(frame_count: int) -> None:
    if frame_count > 1:
        raise InputError(f"it has {frame_count} frames or pages; save each as a separate file")


class _PillowDecoder:
    def __init__(self, path: Path, image: Any) -> None:
        self.path, self.image = path, image
        # Reading the EXIF data of a PNG through its own getexif would decode the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        size = image.size if orientation in _TRANSPOSING_ORIENTATIONS else image.size[::-1]
        self.header = ImageHeader(size, Image.getmodebase(image.mode) == "L" and image.mode != "P", image.mode != "F")

    def _read_pixels(self) -> tuple[np.ndarray, str]:
        """The samples and their Pillow mode."""
        image = self.image
        if image.mode[0] in "IF":
            return np.array(image, np.float32 if image.mode == "F" else np.uint16), "L"
        if image.format == "PPM" and image.tile[0][0] != "raw" and image.mode == "RGB" and image.tile[0][3][1] > 255:
            return _read_16_bit_ppm(self.path, image), "RGB"
        if image.format == "JPEG2000" and _read_jpeg2000_bit_depth(self.path) > 8:
            raise InputError("JPEG 2000 with several channels is supported up to 8 bits; convert it to PNG or TIFF")
        ImageOps.exif_transpose(image, in_place=True)
        mode = ("L" if self.header.is_grey else "RGB") + "A" * image.has_transparency_data
        mode = "CMYK" if image.mode == "CMYK" else mode
        return np.array(image if image.mode == mode else image.convert(mode)), mode

    def decode(self) -> Raster:
        pixels, mode = self._read_pixels()
        names = ("grey16", "rgb16") if pixels.dtype == np.uint16 else ("b-w", "srgb")
        metadata = self.image.info
        x_dpi, y_dpi = metadata.get("dpi", (72, 72))
        return Raster(
            np.atleast_3d(pixels),
            mode.endswith("A"),
            "cmyk" if mode == "CMYK" else names[mode.startswith("RGB")],
            metadata.get("icc_profile"),
            (float(x_dpi) / 25.4, float(y_dpi) / 25.4),
            metadata,
        )


def _read_16_bit_ppm(path: Path, image: Any) -> np.ndarray:
    codec, _, offset, (_, max_value) = image.tile[0]
    content = path.read_bytes()[offset:]
    samples = np.array(content.split(), np.uint16) if codec == "ppm_plain" else np.frombuffer(content, ">u2")
    return (samples.reshape(image.height, image.width, 3) * (65535 / max_value)).round().astype(np.uint16)


def _read_jpeg2000_bit_depth(path: Path) -> int:
    """The bit depth of the first component, from the SIZ marker that starts the codestream."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return (content[content.find(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1


class _LibvipsDecoder:
    def __init__(self, image: Any, metadata: dict[Any, Any]) -> None:
        _check_single_frame(image.get_n_pages())
        self.image, self.metadata = image, metadata
        orientation = image.get("orientation") if image.get_typeof("orientation") else None
        size = (image.width, image.height) if orientation in _TRANSPOSING_ORIENTATIONS else (image.height, image.width)
        self.header = ImageHeader(size, image.bands < 3, image.format in ("uchar", "ushort"))

    def decode(self) -> Raster:
        image = self.image.autorot()
        return Raster(
            image.numpy().reshape(image.height, image.width, image.bands),
            bool(image.hasalpha()),
            image.interpretation,
            image.get(ICC_PROFILE_FIELD) if image.get_typeof(ICC_PROFILE_FIELD) else None,
            (image.xres, image.yres),
            self.metadata,
        )


@contextmanager
def _open_with_libvips(path: Path, metadata: dict[Any, Any]) -> Iterator[_LibvipsDecoder]:
    import pyvips

    pyvips.cache_set_max(0)  # The operation cache would keep earlier images in memory.
    try:
        source = pyvips.Source.new_from_file(str(path))
        yield _LibvipsDecoder(pyvips.Image.new_from_source(source, "", fail_on="error"), metadata)
    except pyvips.Error as error:
        raise OSError(str(error)) from error


def _open_with_pillow(file: Any) -> Image.Image:
    """Parse the header without Pillow's own pixel limit, which ``max_megapixels`` replaces."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        return Image.open(file, formats=[name.upper() for name in SUFFIXES_BY_FORMAT])
    finally:
        Image.MAX_IMAGE_PIXELS = limit


@contextmanager
def _select_decoder(path: Path) -> Iterator[_PillowDecoder | _LibvipsDecoder]:
    """Choose by the file's content, whatever its suffix."""
    with path.open("rb") as file:
        signature, metadata = file.read(25), {}
        if not signature.startswith(_TIFF_SIGNATURES):
            image = _open_with_pillow(file)
            if image.format != "MPO":  # The further frames of a camera's JPEG are previews and gain maps.
                _check_single_frame(getattr(image, "n_frames", 1))
            has_high_depth = image.format == "AVIF" or (image.format == "PNG" and signature[24] == 16)
            is_large = image.format in ("PNG", "JPEG", "MPO") and image.width * image.height >= _LIBVIPS_MIN_PIXELS
            if not has_high_depth and not is_large:
                yield _PillowDecoder(path, image)
                return
            metadata = image.info
    with _open_with_libvips(path, metadata) as decoder:
        yield decoder


@contextmanager
def _open_decoder(path: Path, max_megapixels: float) -> Iterator[_PillowDecoder | _LibvipsDecoder]:
    """A decoder whose header has been checked. Every failure becomes an ``InputError`` that names ``path``."""
    try:
        with _select_decoder(path) as decoder:
            height, width = decoder.header.size
            if height * width > max_megapixels * 1e6:
                raise ImageTooLargeError(
                    f"it is {height}x{width}, over the limit of {max_megapixels:g} megapixels; downscale it"
                )
            yield decoder
    except InputError as error:
        raise type(error)(f"cannot read {path}: {error}") from error
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"cannot read {path}: {str(error.strerror).lower()}") from error
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, Image.DecompressionBombError) as error:
        detail = "" if isinstance(error, Image.UnidentifiedImageError) else f" ({' '.join(str(error).split())})"
        raise InputError(
            f"cannot read {path}: it is damaged, or not one of {', '.join(SUFFIXES_BY_FORMAT)}{detail}"
        ) from error


def read_header(path: Path) -> ImageHeader:
    with _open_decoder(path, MAX_MEGAPIXELS) as decoder:
        return decoder.header


def decode_image(path: Path, max_megapixels: float = MAX_MEGAPIXELS) -> Raster:
    """Decode a single-frame image. ``max_megapixels`` is checked before any pixel is decoded."""
    with _open_decoder(path, max_megapixels) as decoder:
        return decoder.decode()


def infer_white_level(pixels: np.ndarray, name: object) -> int:
    """The value of white: the maximum of uint8 and uint16, otherwise the smallest usual scale that holds ``pixels``."""
    if pixels.dtype in (np.uint8, np.uint16):
        return int(np.iinfo(pixels.dtype).max)
    low, peak = pixels.min().item(), pixels.max().item()
    level = next((level for level in _WHITE_LEVELS if peak <= level), 0)
    if not low >= 0 or not level or (level > 1 and level > _MAX_WHITE_TO_PEAK_RATIO * peak):
        raise InputError(
            f"the {pixels.dtype} values of {name} range from {low:g} to {peak:g}, which is no usual scale; "
            "scale them to [0, 1], or store them as uint8 or uint16"
        )
    return level


def convert_to_tensor(raster: Raster, path: Path, white_level: int | None = None) -> Tensor:
    """``raster`` as grey, grey and alpha, RGB or RGBA, with shape ``(C, H, W)`` and values in [0, 1].

    ``white_level`` applies to sample types that have none of their own. By default it is inferred from the values.
    """
    pixels = raster.pixels
    channel_counts = (4,) if raster.interpretation == "cmyk" else (1, 3)
    if raster.color.shape[2] not in channel_counts or raster.interpretation.startswith("lab"):
        raise InputError(
            f"{path} has {pixels.shape[2]} channels in the colour space {raster.interpretation!r}; "
            "convert it to grey or RGB"
        )
    if white_level is None or pixels.dtype in (np.uint8, np.uint16):
        white_level = infer_white_level(pixels, path)
    image = torch.from_numpy(pixels.astype(np.float32)).div_(white_level).permute(2, 0, 1)
    if raster.interpretation == "cmyk":
        return torch.cat([(1 - image[:3]) * (1 - image[3:4]), image[4:]])
    return image
