"""Patch localisation without one recovery per window: the patch is the region with the largest sparse-DCT residual."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from l0defense.recovery.solver import project_top_k
from l0defense.transforms.blocks import split_into_strips
from l0defense.transforms.windows import Windows, sum_windows

BLOCK_SIDE = 8  # Small blocks confine a patch's residual to its neighbourhood.
COEFFICIENT_COUNT = 6
STRIP_HEIGHT = 512
LUMINANCE_WEIGHT = 0.4  # Unlike patches, photographs have far more detail in luminance than in chrominance.
RELATIVE_THRESHOLD = 0.3  # A pixel is evidence of the patch above this fraction of the seed window's roughness.
MASK_DILATION = 2
# (angle in degrees, weight of negative evidence) of each slab. The first weights are low, because the smooth
# background of a small patch would otherwise outweigh it in every row and column.
SLAB_SCHEDULE: list[tuple[float, float]] = [(angle, weight) for weight in (0.1, 0.3) for angle in (0, 90)]
SLAB_SCHEDULE += [(angle, 1.0) for angle in (45, 135, 22.5, 112.5, 67.5, 157.5, 0, 90)]


def compute_roughness(x: Tensor) -> Tensor:
    """Return each pixel's distance from its block's sparse approximation, as ``(N, 1, H, W)``."""

    def compute_strip_roughness(strip: Tensor) -> Tensor:
        residual = strip - project_top_k(strip, COEFFICIENT_COUNT, (BLOCK_SIDE, BLOCK_SIDE))
        luminance = residual.mean(1, keepdim=True)
        return ((residual - luminance).square().mean(1, keepdim=True) + (LUMINANCE_WEIGHT * luminance).square()).sqrt()

    strips = split_into_strips(x.shape[2], BLOCK_SIDE, STRIP_HEIGHT)
    return torch.cat([compute_strip_roughness(x.detach()[:, :, rows]) for rows in strips], 2)


class SeedWindow(NamedTuple):
    """The small square window with the highest mean roughness in each image."""

    score: Tensor
    """The mean roughness."""
    top: Tensor
    left: Tensor


def _find_argmax_2d(sums: Tensor) -> tuple[Tensor, Tensor]:
    flat_index = sums.flatten(1).argmax(1)
    return flat_index // sums.shape[3], flat_index % sums.shape[3]


def _get_seed_side(size: int) -> int:
    return max(size // 4, min(size, 12))


def find_seed_window(roughness: Tensor, size: int) -> SeedWindow:
    side = _get_seed_side(size)
    sums, area = sum_windows(roughness, side), min(side, roughness.shape[2]) * min(side, roughness.shape[3])
    return SeedWindow(sums.amax((1, 2, 3)) / area, *_find_argmax_2d(sums))


def _fit_convex_mask(evidence: Tensor) -> Tensor:
    """Approximate the convex region of maximum ``evidence`` by coordinate ascent over an intersection of slabs."""
    height, width = evidence.shape[2:]
    rows, columns = (torch.arange(side, device=evidence.device) - (side - 1) / 2 for side in (height, width))
    half_diagonal, flat = math.ceil(math.hypot(height, width) / 2) + 1, evidence.flatten(1)
    bins = torch.arange(2 * half_diagonal + 1, device=flat.device)
    slabs: dict[float, Tensor] = {}
    order_penalty = torch.where(bins[:, None] < bins, 0, -math.inf)
    for degrees, weight in SLAB_SCHEDULE:
        cos, sin = round(math.cos(math.radians(degrees)), 6), round(math.sin(math.radians(degrees)), 6)
        bin_indices = (rows[:, None] * cos + columns * sin + (half_diagonal + 0.25)).long().flatten()
        weighted = functional.leaky_relu(flat, weight)
        for other_degrees, slab in slabs.items():
            weighted = weighted if other_degrees == degrees else weighted * slab
        cumulative_sum = (
            flat.new_zeros(flat.shape[0], len(bins)).scatter_add(1, bin_indices.expand_as(flat), weighted).cumsum(1)
        )
        lower_bin, upper_bin = _find_argmax_2d(
            (cumulative_sum[:, None, :] - cumulative_sum[:, :, None] + order_penalty)[:, None]
        )
        slabs[degrees] = (bin_indices > lower_bin[:, None]) & (bin_indices <= upper_bin[:, None])
    return torch.stack(list(slabs.values())).all(0).view_as(evidence)


def locate_patch(roughness: Tensor, seed: SeedWindow, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the top and left of each image's most probable window, and the patch mask within that window.

    The candidates are the windows that contain ``seed``. The mask is fitted in the one with the most evidence.
    """
    side = size + 2 * MASK_DILATION
    max_offset = side - _get_seed_side(size)
    search_region = Windows.from_corners(seed.top - max_offset, seed.left - max_offset, side + max_offset, roughness)
    threshold = (RELATIVE_THRESHOLD * seed.score).clamp(min=1e-6).view(-1, 1, 1, 1)
    evidence = (search_region.gather(roughness) / threshold).clamp(max=2) - 1
    centre_offsets = [min(_get_seed_side(size), length) // 2 for length in roughness.shape[2:]]
    centre = (seed.top + centre_offsets[0]) * roughness.shape[3] + seed.left + centre_offsets[1]
    # The seed's centre outweighs all other pixels, so every slab contains it.
    evidence = evidence.masked_fill(search_region.indices == centre.view(-1, 1, 1, 1), side * side)
    top, left = _find_argmax_2d(sum_windows(evidence.relu(), side))
    mask = _fit_convex_mask(Windows.from_corners(top, left, side, evidence).gather(evidence))
    dilated_mask = functional.max_pool2d(mask.to(roughness.dtype), 2 * MASK_DILATION + 1, 1, MASK_DILATION) > 0
    origin = search_region.indices[:, 0, 0, 0]
    return origin // roughness.shape[3] + top, origin % roughness.shape[3] + left, dilated_mask
