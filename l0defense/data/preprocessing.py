"""Channel conversion, resizing and cropping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from l0defense.utils.errors import InputError
from l0defense.utils.validation import format_shape, validate_choice, validate_integer, validate_number

MAX_SIDE = 4096
MAX_ASPECT_RATIO = 50  # Relative to that of ``size``. It bounds the memory of the resized image.


def flatten_alpha(images: Tensor) -> Tensor:
    """Composite ``(..., 2 or 4, H, W)`` images over white.

    If the visible pixels of an image are all black or all white, only its alpha channel has content and is returned.
    """
    color, alpha = images[..., :-1, :, :], images[..., -1:, :, :]
    black, white = (((color == value) | (alpha == 0)).flatten(-3).all(-1) for value in (0, 1))
    alpha_only = (black | white) & (alpha < 1).flatten(-3).any(-1)
    return torch.where(alpha_only[..., None, None, None], alpha, color * alpha + (1 - alpha))


@dataclass(frozen=True)
class Preprocessing:
    """The transform that is applied to an image before the model, or an attack, receives it.

    Args:
        size: The output height and width. Each image is resized to cover ``size / crop_fraction`` and
            centre-cropped. Default: no resizing.
        channels: Convert to grey (1) or RGB (3), flattening any alpha channel. Default: no conversion.
        crop_fraction: The fraction of the resized side that the crop keeps (timm's ``crop_pct``).
        interpolation: ``"bilinear"``, ``"bicubic"`` (both antialiased) or ``"nearest"``.
        crop_mode: ``"center"`` keeps the aspect ratio; ``"squash"`` resizes to exactly ``size / crop_fraction``.
    """

    size: Sequence[int] | None = None
    channels: int | None = None
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    crop_mode: str = "center"

    def __post_init__(self) -> None:
        validate_choice("channels", self.channels, (None, 1, 3))
        validate_choice("interpolation", self.interpolation, ("bilinear", "bicubic", "nearest"))
        validate_choice("crop_mode", self.crop_mode, ("center", "squash"))
        validate_number("crop_fraction", self.crop_fraction, 0.5, 1.5)
        if self.size is not None:
            validate_choice("the number of sides in size", len(self.size), (2,))
            if max(validate_integer("size", side, 1) for side in self.size) > MAX_SIDE:
                raise InputError(f"size={list(self.size)} exceeds the limit; choose sides <= {MAX_SIDE}")

    def compute_resized_size(self, image_size: Sequence[int]) -> tuple[int, int]:
        """The height and width before the crop, rounded down as in timm and torchvision."""
        height, width = image_size
        if self.size is None:
            return height, width
        # The offset keeps 224 / (224 / 232) from rounding down to 231.
        min_height, min_width = (max(1, math.floor(side / self.crop_fraction + 1e-6)) for side in self.size)
        if self.crop_mode == "squash":
            return min_height, min_width
        resized = max(min_height, min_width * height // width), max(min_width, min_height * width // height)
        if math.prod(resized) > MAX_ASPECT_RATIO * min_height * min_width:
            raise InputError(
                f"cropping a {format_shape(image_size)} image to size={list(self.size)} keeps less than "
                f"1/{MAX_ASPECT_RATIO} of it; remove the image, or choose a size with a similar aspect ratio"
            )
        return resized

    def __call__(self, images: Tensor) -> Tensor:
        """Transform ``(C, H, W)`` or ``(N, C, H, W)`` images with values in [0, 1]."""
        if self.channels is not None and images.shape[-3] > 4:
            raise InputError(f"channels={self.channels} cannot convert images with {images.shape[-3]} channels")
        if self.channels is not None and images.shape[-3] in (2, 4):
            images = flatten_alpha(images)
        if self.channels == 1 and images.shape[-3] == 3:
            from torchvision.transforms.v2.functional import rgb_to_grayscale

            images = rgb_to_grayscale(images)
        if self.size is not None:
            images = self._crop_center(self._resize(images), self.size)
        return images.expand(*images.shape[:-3], 3, -1, -1) if self.channels == 3 else images

    def _resize(self, images: Tensor) -> Tensor:
        size = self.compute_resized_size(images.shape[-2:])
        if size == images.shape[-2:]:
            return images
        smooth = self.interpolation != "nearest"
        batch = images if images.ndim == 4 else images[None]
        resized = functional.interpolate(
            batch, size, mode=self.interpolation if smooth else "nearest-exact", antialias=smooth
        )
        return resized.clamp_(0, 1).reshape(*images.shape[:-2], *size)

    @staticmethod
    def _crop_center(images: Tensor, size: Sequence[int]) -> Tensor:
        """Negative padding crops; a ``crop_fraction`` above 1 pads with zeros."""
        padding = []
        for side, target in zip(images.shape[:-3:-1], size[::-1], strict=True):
            before = -round((side - target) / 2) if side >= target else (target - side) // 2
            padding += [before, target - side - before]
        return functional.pad(images, padding)
