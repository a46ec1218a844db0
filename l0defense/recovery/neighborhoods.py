"""Statistics of the neighbourhood of each pixel, for ``(N, C, H, W)`` tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional


def pad_symmetrically(x: Tensor, width: int) -> Tensor:
    """Pad each side by reflection, or by replication if the image is too small to reflect."""
    can_reflect = min(int(x.shape[2]), int(x.shape[3])) > width
    return functional.pad(x, [width] * 4, mode="reflect" if can_reflect else "replicate")


def get_neighbors(x: Tensor) -> list[Tensor]:
    """Return the 8 neighbours of each pixel, in row-major order."""
    x = pad_symmetrically(x, 1)
    shifts = (slice(0, -2), slice(1, -1), slice(2, None))
    return [x[..., shifts[row], shifts[column]] for row in range(3) for column in range(3) if (row, column) != (1, 1)]


def select_second_smallest(tensors: Iterable[Tensor]) -> Tensor:
    """Return the elementwise second smallest of two or more tensors."""
    first, second, *others = tensors
    smallest, result = torch.minimum(first, second), torch.maximum(first, second)
    for x in others:
        smallest, result = torch.minimum(smallest, x), torch.minimum(result, torch.maximum(smallest, x))
    return result


def sum_windows(x: Tensor, side: int, dilation: int = 1) -> Tensor:
    """Sum the centred window of ``side`` x ``side`` samples, which are ``dilation`` apart. The padding is zero."""
    span, (height, width) = (side - 1) * dilation, x.shape[2:]
    x = functional.pad(x, [span // 2] * 4)
    for axis, length in ((2, height), (3, width)):
        terms = [x.narrow(axis, start, length) for start in range(0, span + 1, dilation)]
        x = terms[0] + terms[1]
        for term in terms[2:]:
            x += term
    return x


def apply_laplacian(x: Tensor) -> Tensor:
    _, up, _, left, right, _, down, _ = get_neighbors(x)
    return (up + left).add_(right).add_(down).sub_(x, alpha=4)
