"""Sparse recovery of single pixels by iteratively reweighted least squares on overlapping DCT blocks.

The objective is the sum of ``log(energy + NOISE_FLOOR ** 2)`` over the coefficients, a smooth relaxation of their
count. One iteration replaces it by a weighted sum of squares, and minimises that for each pixel separately.
"""

import torch
from torch import Tensor

from l0defense.recovery.neighborhoods import pad_symmetrically
from l0defense.transforms import get_axis_matrix
from l0defense.utils.precision import get_matmul_dtype

BLOCK_SIDE = 8
GRID_OFFSETS = tuple((index, 3 * index % BLOCK_SIDE) for index in range(BLOCK_SIDE))
NOISE_FLOOR = 0.008
ENERGY_SMOOTHING = 0.5  # The weight of each adjacent frequency in a coefficient's energy.


def _multiply_blocks(matrix: Tensor, blocks: Tensor) -> Tensor:
    """Apply ``matrix`` along the first two axes of ``(BLOCK_SIDE, BLOCK_SIDE, ...)``, which are those of a block."""
    y = matrix @ blocks.to(matrix.dtype).flatten(1)
    return (matrix @ y.unflatten(1, (BLOCK_SIDE, -1))).view(blocks.shape).to(blocks.dtype)


def _split_into_blocks(x: Tensor) -> Tensor:
    """Return ``(N, C, H, W)`` as ``(BLOCK_SIDE, BLOCK_SIDE, N, C, block rows, block columns)``.

    In this layout, each product is a few long matrix products instead of one for every block.
    """
    return x.unflatten(3, (-1, BLOCK_SIDE)).unflatten(2, (-1, BLOCK_SIDE)).permute(3, 5, 0, 1, 2, 4).contiguous()


def _merge_blocks(blocks: Tensor) -> Tensor:
    return blocks.permute(2, 3, 4, 0, 5, 1).flatten(4).flatten(2, 3)


def compute_sparsity_residual(x: Tensor) -> Tensor:
    """Return each value minus its optimum while all other values are fixed."""
    height, width = int(x.shape[2]), int(x.shape[3])
    dct = get_axis_matrix("dct", BLOCK_SIDE, get_matmul_dtype(x), x.device)
    frequencies = torch.arange(BLOCK_SIDE, dtype=dct.dtype, device=x.device)
    distances = (frequencies - frequencies[:, None]).abs()
    smoothing = (1 - distances).clamp(min=0) + ENERGY_SMOOTHING * (distances == 1)
    padded = pad_symmetrically(x, BLOCK_SIDE)
    gradient = curvature = torch.zeros_like(x)
    for top, left in GRID_OFFSETS:
        rows = slice(BLOCK_SIDE - top, BLOCK_SIDE + height + -(top + height) % BLOCK_SIDE)
        columns = slice(BLOCK_SIDE - left, BLOCK_SIDE + width + -(left + width) % BLOCK_SIDE)
        coefficients = _multiply_blocks(dct, _split_into_blocks(padded[..., rows, columns]))
        weights = _multiply_blocks(smoothing, coefficients.square()).add_(NOISE_FLOOR**2).reciprocal_()
        crop = (..., slice(top, top + height), slice(left, left + width))
        gradient = gradient + _merge_blocks(_multiply_blocks(dct.T, coefficients * weights))[crop]
        curvature = curvature + _merge_blocks(_multiply_blocks(dct.T.square(), weights))[crop]
    return gradient / curvature
