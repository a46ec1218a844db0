"""A universal patch: pasting it on images, and storing it as a PNG."""

import io
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import msgspec
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from torch.nn import functional

from l0defense.threats import PatchThreat
from l0defense.utils.errors import InputError
from l0defense.utils.files import PathLike, check_format_version, check_overwrite, write_atomically
from l0defense.utils.image_io import convert_to_tensor, decode_image
from l0defense.utils.validation import format_shape, validate_choice, validate_integer

FORMAT_VERSION = 1
MAX_ROTATION_DEGREES = 22.5
_TEXT_CHUNK = "l0defense"


class _Version(msgspec.Struct):
    format_version: int


class _Header(_Version):
    """The JSON in the PNG's text chunk."""

    target: int | None = None
    adaptive: bool | None = None
    image_hashes: str | None = None


def _parse_header(text: str | None, path: Path) -> _Header:
    if text is None:
        return _Header(FORMAT_VERSION)
    try:
        check_format_version(path, msgspec.json.decode(str(text), type=_Version).format_version, FORMAT_VERSION)
        return msgspec.json.decode(str(text), type=_Header)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} has an invalid {_TEXT_CHUNK!r} text chunk: {error}") from error


def create_patch_mask(size: int, shape: str) -> Tensor:
    """The ``(1, size, size)`` mask of a ``"round"`` or ``"square"`` patch."""
    validate_choice("shape", shape, ("round", "square"))
    offsets = (torch.arange(validate_integer("size", size, 1)) - (size - 1) / 2).square()
    return (offsets[:, None] + offsets <= (size * size / 4 if shape == "round" else math.inf))[None]


@dataclass(frozen=True, eq=False)
class Patch:
    """An image to paste over others (Brown et al. 2017).

    Args:
        pixels: ``(C, size, size)`` in [0, 1].
        mask: ``(1, size, size)``, true where the patch is opaque.
        target: The class that it targets, if known.
        adaptive: Whether it was trained through the defence, if known.
        name: Its name in reports.
        image_hashes: The encoded content hashes of its training images, if known.
    """

    pixels: Tensor = field(repr=False)
    mask: Tensor = field(repr=False)
    target: int | None = None
    adaptive: bool | None = None
    name: str = "patch"
    image_hashes: str | None = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return self.pixels.shape[-1]

    def check(self, images: Tensor) -> None:
        """Raise unless the patch can be pasted on these images."""
        PatchThreat(self.size).check_images(images)
        if len(self.pixels) not in (1, images.shape[1]):
            raise InputError(f"{self.name} has {len(self.pixels)} channels and the images have {images.shape[1]}")

    def paste(self, images: Tensor, *, rotation: float = MAX_ROTATION_DEGREES, min_scale: float = 1.0) -> Tensor:
        """A copy of ``images``, in [0, 1], with the patch at a random position, angle and scale in each.

        The angle is within ``rotation`` degrees and the scale within ``[min_scale, 1]``. The result is clipped to an
        axis-aligned window of the patch's size, which lies inside the image.
        """
        self.check(images)
        if not len(images):
            return images.clone()
        angle_sample, scale_sample, *position_samples = torch.rand(4, len(images))
        angle, scale = (2 * angle_sample - 1) * math.radians(rotation), 1 - scale_sample * (1 - min_scale)
        cos, sin, zero = angle.cos() / scale, angle.sin() / scale, torch.zeros_like(angle)
        matrices = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3).to(images.device)
        grid = functional.affine_grid(matrices, [len(images), 1, self.size, self.size], align_corners=False)

        def warp_image(x: Tensor, mode: str, padding: str) -> Tensor:
            return functional.grid_sample(x.to(grid).expand(len(images), -1, -1, -1), grid, mode, padding, False)

        pixels = warp_image(self.pixels, "bilinear", "border").clamp(0, 1).to(images.dtype)
        masks, patched = warp_image(self.mask, "nearest", "zeros") > 0, images.clone()
        tops, lefts = (
            (sample * (side - self.size + 1)).long().tolist()
            for sample, side in zip(position_samples, images.shape[2:], strict=True)
        )
        for index, (top, left) in enumerate(zip(tops, lefts, strict=True)):
            window = (index, slice(None), slice(top, top + self.size), slice(left, left + self.size))
            patched[window] = torch.where(masks[index], pixels[index], images[window])
        return patched

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a PNG whose alpha channel is the mask, with the other attributes in a text chunk."""
        check_overwrite(path, overwrite)
        validate_choice("the number of channels in a PNG", len(self.pixels), (1, 3))
        channels = torch.cat([self.pixels.detach().cpu(), self.mask.cpu()]).mul(255).round().byte()
        chunks, file = PngInfo(), io.BytesIO()
        header = _Header(FORMAT_VERSION, self.target, self.adaptive, self.image_hashes)
        chunks.add_text(_TEXT_CHUNK, msgspec.json.encode(header).decode())
        Image.fromarray(channels.permute(1, 2, 0).numpy()).save(file, "PNG", pnginfo=chunks)
        write_atomically(path, file.getvalue())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read any square image as a patch. It is opaque where its alpha is at least 0.5."""
        path = Path(path).expanduser()
        raster = decode_image(path)
        if raster.pixels.shape[0] != raster.pixels.shape[1]:
            raise InputError(f"{path} is {format_shape(raster.pixels.shape[:2])}; pad it to a square with transparency")
        header, image = _parse_header(raster.metadata.get(_TEXT_CHUNK), path), convert_to_tensor(raster, path)
        pixels, alpha = (image[:-1], image[-1:]) if raster.has_alpha else (image, torch.ones_like(image[:1]))
        return cls(pixels, alpha >= 0.5, header.target, header.adaptive, path.name, header.image_hashes)
