"""Recovery of a whole image from one lattice of its pixels, ``image[..., a::stride_h, b::stride_w]``."""

import torch
from torch import Tensor


def _evaluate_cubic_kernel(distance: Tensor) -> Tensor:
    """The Catmull-Rom kernel, which is zero for ``distance >= 2``."""
    inner = (1.5 * distance - 2.5) * distance**2 + 1
    outer = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return torch.where(distance < 1, inner, outer * (distance < 2))


def compute_axis_recovery(offsets: Tensor, length: int, stride: int, output_length: int) -> tuple[Tensor, Tensor]:
    """The bicubic interpolation of one axis from the positions ``offset::stride``, for each of ``offsets``.

    Returns the positions ``(V, n)`` and the weights ``(V, output_length, n)``, with ``n = ceil(length / stride)``.
    Samples keep their true coordinates, so all views are aligned. A lattice with fewer than ``n`` samples repeats
    its own last position: a zero weight on a position of another lattice would propagate that lattice's NaN.
    """
    offsets = offsets[:, None]
    last_samples = (length - 1 - offsets) // stride
    samples = torch.arange((length + stride - 1) // stride, device=offsets.device)
    positions = offsets + stride * samples.minimum(last_samples)
    centres = (torch.arange(output_length, device=offsets.device) + 0.5) * (length / output_length) - 0.5
    coordinates = ((centres - offsets) / stride).clamp_min(0).minimum(last_samples)
    kernel_scale = max(1.0, length / stride / output_length)  # A wider kernel antialiases when downsampling.
    weights = _evaluate_cubic_kernel((coordinates[..., None] - samples).abs() / kernel_scale)
    return positions, weights / weights.sum(-1, keepdim=True)


def recover_views(images: Tensor, lattices: Tensor, stride: tuple[int, int], size: tuple[int, int]) -> Tensor:
    """Recover views of ``size``. Each is a function of the pixels of one lattice only.

    ``lattices`` holds indices ``a * stride[1] + b``, as ``(N, V)``, or as ``(1, V)`` for the same ones in each image.

    Shape:
        ``(N, C, H, W)`` to ``(N, V, C, *size)``.
    """
    rows, row_weights = compute_axis_recovery(lattices.flatten() // stride[1], images.shape[2], stride[0], size[0])
    columns, column_weights = compute_axis_recovery(lattices.flatten() % stride[1], images.shape[3], stride[1], size[1])
    positions = (rows[:, :, None] * images.shape[3] + columns[:, None, :]).view(lattices.shape[0], 1, -1)
    pixels = images.flatten(2).gather(2, positions.expand(images.shape[0], images.shape[1], -1))
    pixels = pixels.unflatten(2, (lattices.shape[1], rows.shape[1], columns.shape[1])).transpose(1, 2)
    row_weights, column_weights = (
        weights.to(images.dtype).unflatten(0, (*lattices.shape, 1)) for weights in (row_weights, column_weights)
    )
    return row_weights @ pixels @ column_weights.mT
