"""Random transforms of a ``(N, C, H, W)`` batch. Each samples per image, on the device of the batch."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from l0defense.utils.indexing import gather_pixels, scatter_pixels

if TYPE_CHECKING:
    from l0defense.training.config import Recipe

type Augmentation = Callable[[Tensor], Tensor]

WARP_GRID_SIZE = 4


def _sample_uniform(images: Tensor) -> Tensor:
    """One value in [0, 1) per image, broadcastable to ``images``."""
    return torch.rand(len(images), *[1] * (images.ndim - 1), device=images.device)


def apply_randomly(images: Tensor, augmentation: Augmentation, probability: float) -> Tensor:
    return torch.where(_sample_uniform(images) < probability, augmentation(images), images)


def flip_images(images: Tensor) -> Tensor:
    """Mirror each image horizontally with probability 0.5."""
    return apply_randomly(images, partial(torch.flip, dims=[-1]), 0.5)


def shift_images(images: Tensor, max_shift: int) -> Tensor:
    """Translate by up to ``max_shift`` pixels along each axis, with zero padding."""
    count, _, height, width = images.shape
    windows = functional.pad(images, [max_shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
    row_offsets, column_offsets = torch.randint(2 * max_shift + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), :, row_offsets, column_offsets]


def zoom_images(images: Tensor, max_reduction: float) -> Tensor:
    """Enlarge a random crop whose sides are shorter by a fraction of up to ``max_reduction``, by nearest neighbour."""
    count, _, height, width = images.shape
    reductions = max_reduction * torch.rand(count, 1, device=images.device)

    def sample_positions(length: int) -> Tensor:
        starts = length * reductions * torch.rand_like(reductions)
        return (starts + (1 - reductions) * torch.arange(length, device=images.device)).long().clamp_(max=length - 1)

    rows, columns = sample_positions(height), sample_positions(width)
    return gather_pixels(images, (rows[:, :, None] * width + columns[:, None]).flatten(1)).view(images.shape)


def warp_images(images: Tensor, std: float) -> Tensor:
    """Resample along a smooth displacement field whose control points have a standard deviation of ``std`` pixels.

    Sampling is nearest-neighbour, because interpolation would create grey levels that the data does not have.
    """
    count, _, height, width = images.shape
    control_points = std * torch.randn(count, 2, WARP_GRID_SIZE, WARP_GRID_SIZE, device=images.device)
    identity = torch.eye(WARP_GRID_SIZE, device=images.device)[None, None]
    row_weights, column_weights = (
        functional.interpolate(identity, (size, WARP_GRID_SIZE), mode="bicubic", align_corners=True)[0, 0]
        for size in (height, width)
    )
    offsets = (row_weights @ control_points @ column_weights.T).round_().long()
    rows = (offsets[:, 0] + torch.arange(height, device=images.device)[:, None]).clamp_(0, height - 1)
    columns = (offsets[:, 1] + torch.arange(width, device=images.device)).clamp_(0, width - 1)
    return gather_pixels(images, (rows * width + columns).flatten(1)).view(images.shape)


def erase_squares(images: Tensor, side: int) -> Tensor:
    """Set one square of each image to 0.5 (DeVries and Taylor 2017). Its centre is uniform over the image."""

    def sample_interval(length: int) -> Tensor:
        starts = torch.randint(length, (len(images), 1, 1), device=images.device) - side // 2
        positions = torch.arange(length, device=images.device)
        return (starts <= positions) & (positions < starts + side)

    rows, columns = map(sample_interval, images.shape[2:])
    return images.masked_fill(rows[..., None] & columns[..., None, :], 0.5)


def add_gaussian_noise(images: Tensor, max_std: float) -> Tensor:
    """Add noise with a standard deviation that is uniform in [0, ``max_std``]. The result is not clamped."""
    return images + max_std * _sample_uniform(images) * torch.randn_like(images)


def add_haze(images: Tensor, max_strength: float) -> Tensor:
    """With equal probability, add Gaussian noise or raise the black level, by up to ``max_strength``."""
    strengths = max_strength * (2 * _sample_uniform(images) - 1)
    return (images + strengths * torch.where(strengths > 0, 1 - images, torch.randn_like(images))).clamp_(0, 1)


def add_sparse_noise(images: Tensor, max_pixels: int) -> Tensor:
    """Set up to ``max_pixels`` random pixels to corners of the colour cube."""
    if not max_pixels:
        return images
    indices = torch.randint(images.shape[2:].numel(), (len(images), max_pixels), device=images.device)
    active = torch.arange(max_pixels, device=images.device) < torch.randint_like(indices[:, :1], max_pixels + 1)
    colours = gather_pixels(images, indices)
    return scatter_pixels(images, indices, torch.where(active[:, None], torch.rand_like(colours).round(), colours))


def build_augmentations(recipe: "Recipe") -> list[Augmentation]:
    """The augmentations that ``recipe`` enables, in order. Sparse noise and the attack follow them."""
    haze = partial(add_haze, max_strength=recipe.haze)
    candidates: list[tuple[float, Augmentation]] = [
        (recipe.flip, flip_images),
        (recipe.shift, partial(shift_images, max_shift=recipe.shift)),
        (recipe.zoom, partial(zoom_images, max_reduction=recipe.zoom)),
        (recipe.warp, partial(warp_images, std=recipe.warp)),
        (recipe.cutout, partial(erase_squares, side=recipe.cutout)),
        (recipe.haze, partial(apply_randomly, augmentation=haze, probability=recipe.haze_share)),
    ]
    return [augmentation for strength, augmentation in candidates if strength]
