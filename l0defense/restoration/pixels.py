"""A defence applied to the stored pixel values of an image."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from l0defense.transforms.blocks import split_into_strips

MAX_STRIP_VALUES = 1 << 21
TILE_SIDE, TILE_MARGIN = 512, 32  # Multiples of the DCT block side, so that all tiles have the image's block grid.
Region = tuple[slice, slice]
ChangeMask = tuple[Region, np.ndarray]


@runtime_checkable
class Blockwise(Protocol):
    """A defence that processes blocks of shape ``block`` independently, or the whole image if it is None."""

    block: Sequence[int] | None


@runtime_checkable
class Adaptive(Protocol):
    """A local filter for values in [0, 1] that depends on statistics of the whole image."""

    def compute_statistics(self, x: Tensor, region: Region) -> Tensor:
        """The statistics of ``region``. Those of disjoint regions can be added."""

    def apply_statistics(self, x: Tensor, statistics: Tensor) -> Tensor:
        """The filtered tile ``x``."""


def _infer_value_range(pixels: np.ndarray) -> tuple[float, float]:
    """The values that map to 0 and 1. They allow for 12-bit data in uint16, and for floats of any scale."""
    if pixels.dtype.kind == "u":
        return 0, max(255, 2 ** int(pixels.max()).bit_length() - 1)
    is_finite = np.isfinite(pixels)
    return float(pixels.min(initial=0, where=is_finite)), float(pixels.max(initial=1, where=is_finite))


def _load_batch(pixels: np.ndarray, low: float, high: float, device: torch.device) -> Tensor:
    x = torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32, order="C"))
    return x.to(device).sub_(low).div_(high - low)[None]


def _store_changes(pixels: np.ndarray, before: Tensor, after: Tensor, low: float, high: float) -> np.ndarray:
    """Write the values that differ between the ``(C, H, W)`` tensors, and return the mask of changed pixels."""
    changed = np.zeros(pixels.shape[:2], bool)
    for old, new, channel in zip(before, after, pixels.transpose(2, 0, 1), strict=True):
        indices = (old != new).cpu().numpy().nonzero()
        values = new.cpu().numpy()[indices].astype(np.float64) * (high - low) + low
        if pixels.dtype.kind in "iu":
            values = values.round().clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
        changed[indices] |= channel[indices] != values
        channel[indices] = values
    return changed


def _restore_strips(pixels: np.ndarray, defence: nn.Module, device: torch.device) -> Iterator[ChangeMask]:
    high = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
    block_height = defence.block[0] if isinstance(defence, Blockwise) and defence.block else len(pixels)
    for rows in split_into_strips(len(pixels), block_height, MAX_STRIP_VALUES // pixels[0].size):
        x = _load_batch(pixels[rows], 0, high, device)
        yield (rows, slice(None)), _store_changes(pixels[rows], x[0], defence(x)[0], 0, high)


def _split_with_margins(length: int) -> Iterator[tuple[slice, slice, slice]]:
    """Yield each tile of an axis, the tile with its margins, and the former relative to the latter."""
    for start in range(0, length, TILE_SIDE):
        end, margin = start + TILE_SIDE, min(start, TILE_MARGIN)
        yield slice(start, end), slice(start - margin, end + TILE_MARGIN), slice(margin, margin + TILE_SIDE)


def _restore_tiles(pixels: np.ndarray, defence: Adaptive, device: torch.device) -> Iterator[ChangeMask]:
    source, (low, high) = pixels.copy(), _infer_value_range(pixels)  # The margins must hold the original values.
    axes = product(*(_split_with_margins(length) for length in pixels.shape[:2]))
    tiles = [tuple(zip(rows, columns, strict=True)) for rows, columns in axes]
    statistics = torch.zeros((), dtype=torch.int64, device=device)
    for _, padded, interior in tiles:
        statistics = statistics + defence.compute_statistics(_load_batch(source[padded], low, high, device), interior)
    for tile, padded, (rows, columns) in tiles:
        x = _load_batch(source[padded], low, high, device)
        y = defence.apply_statistics(x, statistics)
        yield tile, _store_changes(pixels[tile], x[0, :, rows, columns], y[0, :, rows, columns], low, high)


@torch.no_grad()
def restore_in_place(pixels: np.ndarray, defence: nn.Module, device: torch.device) -> np.ndarray:
    """Apply ``defence`` to ``(H, W, C)`` integers or floats, and return the mask of changed pixels.

    The other pixels keep their exact values.
    """
    changed = np.zeros(pixels.shape[:2], bool)
    if isinstance(defence, Adaptive):
        results = _restore_tiles(pixels, defence, device)
    else:
        results = _restore_strips(pixels, defence, device)
    for region, mask in results:
        changed[region] = mask
    return changed
