"""Gather and scatter of pixels at per-image flat indices."""

import torch
from torch import Tensor


def gather_pixels(images: Tensor, indices: Tensor) -> Tensor:
    """Return the pixels at the flat ``indices`` ``(N, count)``, with shape ``(N, C, count)``."""
    return images.flatten(2).gather(2, indices[:, None].expand(-1, images.shape[1], -1))


def scatter_pixels(images: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """Return a copy of ``images`` with ``values`` at ``indices``. For a duplicate index the last value wins."""
    if not images.is_cpu:  # Writes to a duplicate index race on accelerators, so give them all one value.
        write_order = torch.arange(indices.shape[1], device=indices.device).expand_as(indices)
        last_write = indices.new_zeros(len(indices), images.shape[2:].numel()).scatter_reduce_(
            1, indices, write_order, "amax"
        )
        values = gather_pixels(values, last_write.gather(1, indices))
    return images.flatten(2).scatter(2, indices[:, None].expand_as(values), values).view(images.shape)
