"""Sets of rectangular masks such that every patch lies inside at least one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def _cover_axis(length: int, patch_side: int, count: int, device: torch.device) -> Tensor:
    """At most ``count`` intervals, as a boolean ``(intervals, length)``. The last one ends at the border."""
    position_count = length - patch_side + 1
    stride = math.ceil(position_count / count)
    side = patch_side + stride - 1
    starts = torch.arange(0, position_count, stride, device=device).clamp(max=length - side)[:, None]
    positions = torch.arange(length, device=device)
    return (starts <= positions) & (positions < starts + side)


class MaskSet(NamedTuple):
    """Mask ``i`` is the outer product of ``rows[i // len(columns)]`` and ``columns[i % len(columns)]``."""

    rows: Tensor
    columns: Tensor

    @property
    def mask_count(self) -> int:
        return len(self.rows) * len(self.columns)

    def get_union(self, indices: Tensor) -> Tensor:
        """For ``(N, k)`` mask indices, the union of each row's masks as a boolean ``(N, 1, H, W)``."""
        rows, columns = self.rows[indices // len(self.columns)], self.columns[indices % len(self.columns)]
        return (rows[..., None] & columns[..., None, :]).any(1, keepdim=True)


def create_covering_masks(images: Tensor, patch_size: Sequence[int], masks_per_axis: int) -> MaskSet:
    """The smallest masks of which ``masks_per_axis`` along each axis cover a patch at any position."""
    axes = zip(images.shape[2:], patch_size, strict=True)
    return MaskSet(*(_cover_axis(length, side, masks_per_axis, images.device) for length, side in axes))
