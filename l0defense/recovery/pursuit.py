"""Basis pursuit in an orthonormal basis, where it has a closed form.

Minimising the L1 norm within an L2 ball around the coefficients gives a soft threshold, at the threshold where
the norm of the residual equals the radius. CoSaMP's closed form is plain ``keep_largest``.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from l0defense.recovery.selection import sort_ascending


def solve_basis_pursuit(coefficients: Tensor, radii: Sequence[float | Tensor]) -> list[Tensor]:
    """Return the exact basis pursuit solution of each channel of ``(N, C, *spatial)``, for each radius."""
    flat = coefficients.flatten(2)
    length = flat.shape[2]
    # Relative to the maximum, the squares neither overflow nor underflow.
    scale = flat.detach().abs().amax(2, keepdim=True).clamp(min=torch.finfo(flat.dtype).tiny)
    squares = sort_ascending((flat / scale).square())
    prefix_sums = squares.cumsum(2) - squares
    squared_residuals = prefix_sums + squares * torch.arange(length, 0, -1, device=flat.device)
    solutions = []
    for radius in radii:
        squared_radius = (radius / scale).square().clamp(max=2 * length)
        zero_count = (squared_residuals <= squared_radius).sum(2, keepdim=True).clamp(max=length - 1)
        squared_threshold = (squared_radius - prefix_sums.gather(2, zero_count)) / (length - zero_count)
        is_positive = squared_threshold > 0  # The square root has an infinite derivative at 0.
        threshold = torch.where(is_positive, torch.where(is_positive, squared_threshold, 1).sqrt(), 0) * scale
        solutions.append((flat.sign() * (flat.abs() - threshold).relu()).view(coefficients.shape))
    return solutions
