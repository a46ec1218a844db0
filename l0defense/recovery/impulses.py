"""Removal of impulses whose densities are known.

As in IHT, the iteration alternates between the signal and the support of the corruption, but the support has no fixed
size. It is selected with a linear predictor, because an adaptive one would fit an impulse that is not yet flagged.
The flagged values are then filled by sparse recovery.
"""

import torch
from torch import Tensor

from l0defense.recovery.impulse_detection import (
    estimate_variances,
    flag_candidates,
    flag_impulses,
    merge_channels,
    split_luma,
)
from l0defense.recovery.inpainting import fill_from_pyramid
from l0defense.recovery.neighborhoods import apply_laplacian, sum_windows
from l0defense.recovery.reweighting import compute_sparsity_residual
from l0defense.recovery.signals import apply_at_pixels

DAMPING = 0.05  # For each flagged neighbour. Adjacent values are updated simultaneously, and would overshoot.


def _compute_smoothness_residual(x: Tensor) -> Tensor:
    """Each value minus its biharmonic interpolation from the others."""
    return apply_laplacian(apply_laplacian(x)) / 20


def _step_pixels(
    x: Tensor, signal: Tensor, residual: Tensor, variance: Tensor, mask: Tensor, window_count: Tensor
) -> Tensor:
    """Change the values in ``mask`` to minimise the luma and chroma of ``residual``, each divided by its variance.

    A pixel's unflagged channels thereby determine most of its flagged ones. ``window_count`` is the number of flagged
    values of each channel in the 3x3 window.
    """
    (luma, chroma), ratio, is_free = split_luma(residual), variance[:, 1:] / variance[:, :1], mask.to(x.dtype)
    gradient, free_fraction = (ratio * luma + chroma) * is_free, is_free.mean(1, keepdim=True)
    # The Hessian is the identity plus a matrix of rank one, which the Sherman-Morrison formula inverts.
    coupling = (ratio - 1) / (1 - free_fraction + ratio * free_fraction)
    step = gradient - coupling * gradient.mean(1, keepdim=True)
    damping = 1 + DAMPING * (window_count.to(x.dtype).mean(1, keepdim=True) - free_fraction)
    return torch.where(mask, (signal - step / damping).clamp(0, 1), x)


def _update_signal(x: Tensor, signal: Tensor, residual: Tensor, variance: Tensor, mask: Tensor) -> Tensor:
    inputs = [x, signal, residual, variance, mask, sum_windows(mask.to(torch.uint8), 3)]
    return apply_at_pixels(merge_channels(mask), _step_pixels, inputs, x)


def remove_impulses(x: Tensor, is_missing: Tensor, densities: Tensor, iterations: int) -> Tensor:
    """Replace the impulses of finite images in [0, 1], and the values where ``is_missing`` is True."""
    mask = flag_candidates(x, densities) | is_missing
    signal = fill_from_pyramid(x, (~merge_channels(mask)).to(x.dtype))
    signal = torch.where(mask, signal, x)
    for iteration in range(iterations):
        residual = _compute_smoothness_residual(signal)
        variances = estimate_variances(residual, mask)
        if iteration:
            mask = flag_impulses(x, x - (signal - residual).clamp(0, 1), variances, densities, mask) | is_missing
        signal = _update_signal(x, signal, residual, variances[0], mask)
    for _ in range(iterations):
        luma, chroma = split_luma(signal)
        residual = compute_sparsity_residual(luma) + _compute_smoothness_residual(chroma)
        signal = _update_signal(x, signal, residual, variances[0], mask)
    return signal
