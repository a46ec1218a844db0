"""Partitioning of signals into blocks, and reassembly of the per-block results."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

BlockFunction = Callable[[Tensor], Sequence[Tensor]]


def compute_block_runs(length: int, block: int) -> list[tuple[int, int]]:
    """Partition an axis into runs of equal blocks, each given as ``(count, side)``.

    A remainder of half a block or more is a separate block. A shorter one is merged into the last block, because
    it has too few samples to distinguish a corruption from the signal. Nothing is padded or repeated.

    >>> compute_block_runs(32, 8), compute_block_runs(28, 8), compute_block_runs(25, 8)
    ([(4, 8)], [(3, 8), (1, 4)], [(2, 8), (1, 9)])
    """
    count, remainder = length // block, length % block
    if count and 0 < 2 * remainder < block:
        count, remainder = count - 1, remainder + block
    return [(n, side) for n, side in ((count, block), (1, remainder)) if n and side]


def split_into_strips(length: int, block: int, strip_length: int) -> list[slice]:
    """Split an axis into slices of about ``strip_length`` samples that preserve its partition into blocks.

    The last block is never a slice by itself: a short one would be treated as a whole signal, not as an edge block.

    >>> split_into_strips(36, 8, 16)
    [slice(0, 16, None), slice(16, 36, None)]
    """
    block_count = sum(count for count, _ in compute_block_runs(length, block))
    starts = list(range(0, max(1, block_count - 1) * block, max(1, strip_length // block) * block))
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], length], strict=True)]


def apply_blockwise(function: BlockFunction, x: Tensor, block: Sequence[int]) -> list[Tensor]:
    """Apply ``function`` to every block of ``x``, shaped ``(N, C, *spatial)``.

    ``function`` takes equal blocks as a batch ``(N * blocks, C, *sides)``, ordered by image, and returns
    tensors of that batch and spatial size. Each is reassembled to ``(N, channels, *spatial)``.
    """
    return _apply_by_axis(function, x, block, [])


def _apply_by_axis(
    function: BlockFunction, x: Tensor, block: Sequence[int], grid: list[tuple[int, int]]
) -> list[Tensor]:
    if len(grid) == len(block):
        return _apply_on_grid(function, x, grid)
    axis = 2 + len(grid)
    runs = compute_block_runs(x.shape[axis], block[len(grid)])
    segments = x.split([count * side for count, side in runs], axis)
    results = [
        _apply_by_axis(function, segment, block, [*grid, run]) for segment, run in zip(segments, runs, strict=True)
    ]
    return results[0] if len(results) == 1 else [torch.cat(parts, axis) for parts in zip(*results, strict=True)]


def _apply_on_grid(function: BlockFunction, x: Tensor, grid: list[tuple[int, int]]) -> list[Tensor]:
    batch_size, channel_count, dims = x.shape[0], x.shape[1], len(grid)
    counts, sides = [run[0] for run in grid], [run[1] for run in grid]
    order = [0, *range(2, 2 + 2 * dims, 2), 1, *range(3, 3 + 2 * dims, 2)]
    inverse_order = [order.index(axis) for axis in range(len(order))]
    blocks = x.reshape(batch_size, channel_count, *[n for run in grid for n in run]).permute(order)
    return [
        y.reshape(batch_size, *counts, y.shape[1], *sides)
        .permute(inverse_order)
        .reshape(batch_size, y.shape[1], *x.shape[2:])
        for y in function(blocks.reshape(batch_size * math.prod(counts), channel_count, *sides))
    ]
