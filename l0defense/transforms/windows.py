"""Rectangular windows of ``(N, C, H, W)`` images, at a different position in each image."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


def sum_windows(x: Tensor, side: int) -> Tensor:
    """Return the sum of every square window, indexed by its top left corner. ``side`` is clamped to the image."""
    for _ in range(2):
        cumulative_sum, length = functional.pad(x.cumsum(-1), (1, 0)), min(side, x.shape[-1])
        x = (cumulative_sum[..., length:] - cumulative_sum[..., :-length]).mT
    return x


class Windows(NamedTuple):
    """One window in each image, as the flat indices ``(N, 1, height, width)`` of its pixels."""

    indices: Tensor

    @classmethod
    def from_corners(cls, top: Tensor, left: Tensor, side: int, images: Tensor) -> "Windows":
        """Create windows at ``top`` and ``left``, shifted and cropped to lie inside ``images``."""
        rows, columns = (
            start.clamp(0, max(0, length - side))[:, None] + torch.arange(min(side, length), device=start.device)
            for start, length in zip((top, left), images.shape[2:], strict=True)
        )
        return cls((rows[:, :, None] * images.shape[3] + columns[:, None])[:, None])

    def _expand_indices(self, images: Tensor) -> Tensor:
        return self.indices.flatten(2).expand(-1, images.shape[1], -1)

    def gather(self, images: Tensor) -> Tensor:
        """Return the window contents, with shape ``(N, C, height, width)``."""
        return images.flatten(2).gather(2, self._expand_indices(images)).unflatten(2, self.indices.shape[2:])

    def scatter(self, images: Tensor, contents: Tensor) -> Tensor:
        """Return a copy of ``images`` with ``contents`` in the windows."""
        return (
            images.flatten(2)
            .scatter(2, self._expand_indices(images), contents.flatten(2))
            .unflatten(2, images.shape[2:])
        )
