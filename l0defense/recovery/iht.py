"""Iterative hard thresholding (Bafna, Murtagh and Vyas 2018, Algorithm 1) in batched torch.

This is the specification of the fused kernels, and the path for any device, dtype or export.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from l0defense.recovery.selection import get_nth_largest, keep_largest, mask_largest, mask_largest_positions
from l0defense.transforms import Basis
from l0defense.utils.tracing import is_readable

OUTLIER_RATIO = 8  # A stroke of a standardised MNIST digit has 6.7 times the magnitude of its background.
MAX_PIXEL_VALUE = 65535


class Recovery(NamedTuple):
    """The result of a layer's ``recover`` method."""

    signal: Tensor
    """The output of the layer's ``forward``."""
    coefficients: Tensor
    """The sparse coefficients, with the signal's shape. A block's coefficients are stored at that block's indices."""
    mask: Tensor
    """True at flagged positions, with one channel."""


def _compute_position_magnitudes(observed: Tensor) -> Tensor:
    return observed.detach().abs().nan_to_num(nan=torch.inf, posinf=torch.inf).amax(1, keepdim=True)


def compute_clip_threshold(observed: Tensor, t: int | Tensor) -> Tensor:
    """Return each image's (t+1)-th largest magnitude, which ``t`` corruptions cannot raise above the true maximum."""
    magnitudes = _compute_position_magnitudes(observed)
    return get_nth_largest(magnitudes.flatten(2), t + 1).view(-1, *[1] * (observed.ndim - 1))


def compute_differentiable_threshold(x: Tensor, t: int | Tensor) -> Tensor:
    """Return :func:`compute_clip_threshold` with a gradient to the first element of ``x`` that has that magnitude."""
    threshold = compute_clip_threshold(x, t)
    pivot_index = (x.detach().abs() == threshold).flatten(1).to(torch.uint8).argmax(1, keepdim=True)
    return x.flatten(1).gather(1, pivot_index).abs().view(threshold.shape)


def _replace_above(observed: Tensor, limit: Tensor, magnitude: Tensor) -> Tensor:
    """Give the values above ``limit`` the ``magnitude``, with their own sign. NaN becomes zero."""
    return torch.where(observed.abs() <= limit, observed, observed.detach().nan_to_num(0.0).sign() * magnitude)


def _has_no_outliers(values: Tensor, t: int | Tensor) -> bool:
    """A sufficient condition, without a selection, for :func:`_clip_outliers` to change nothing."""
    if not values.numel():
        return True
    low, high = map(float, values.aminmax())
    if -1 <= low <= high <= 1:
        return True
    magnitudes = np.abs(values.flatten(2).numpy())
    peaks = magnitudes.max((1, 2))
    large_counts = np.count_nonzero(magnitudes[:, 0] >= peaks[:, None] / OUTLIER_RATIO, axis=1)
    return math.isfinite(high - low) and bool(
        ((peaks <= 1) | (large_counts > (t if isinstance(t, int) else t.numpy()))).all()
    )


def _clip_outliers(observed: Tensor, t: int | Tensor) -> Tensor:
    """The ``"auto"`` start: clip only the values that are outside [-1, 1] and far above the image's own scale.

    The scale is the (t+1)-th largest magnitude. That is zero for a sparse image, so the rank is limited to the median
    of the non-zero magnitudes that a 16-bit image can have.
    """
    values = observed.detach()
    if is_readable(values) and _has_no_outliers(values, t):
        return observed
    magnitudes = _compute_position_magnitudes(values).flatten(1)
    median_rank = ((magnitudes > 0).sum(1) + (magnitudes > MAX_PIXEL_VALUE).sum(1)) // 2
    scale = compute_differentiable_threshold(observed, median_rank.clamp(max=t))
    return _replace_above(observed, (OUTLIER_RATIO * scale).clamp(1.0, torch.finfo(scale.dtype).max), scale)


def initialize_estimate(observed: Tensor, t: int | Tensor, start: str, generator: torch.Generator | None) -> Tensor:
    """Return ``observed`` minus the initial estimate of the corruption."""
    if start == "zero":
        return observed
    if start == "auto":
        return _clip_outliers(observed, t)
    threshold = compute_differentiable_threshold(observed, t)
    clipped = _replace_above(observed, threshold, threshold)
    if start == "clipped":
        return clipped
    device = observed.device if generator is None else generator.device
    samples = torch.rand((2, *observed.shape), generator=generator, device=device).to(observed)
    return torch.where(mask_largest(samples[0, :, :1], t), (2 * samples[1] - 1) * threshold, clipped)


def clip_residuals(observed: Tensor, signal: Tensor, t: int | Tensor) -> tuple[Tensor, Tensor]:
    """The soft update: clip the ``t`` largest residuals to the (t+1)-th. Return the mask and the new estimate."""
    residual = observed - signal
    threshold = compute_differentiable_threshold(residual, t)
    is_unclipped = residual.abs() <= threshold
    return ~is_unclipped.all(1, keepdim=True), torch.where(
        is_unclipped, observed, signal + torch.where(residual < 0, -threshold, threshold)
    )


class IHTConfig(NamedTuple):
    """The parameters of the IHT loop."""

    transform: str
    k: int
    iterations: int
    soft: bool = False
    repair: bool = False
    """Whether the result is the observation with the flagged positions replaced, instead of the sparse signal."""


def run_iht(observed: Tensor, estimate: Tensor, t: int | Tensor, config: IHTConfig) -> Recovery:
    """Alternate between the k-sparse signal and the t-sparse corruption, starting from ``estimate``."""
    basis = Basis(config.transform, observed.ndim - 2)
    threshold = (
        compute_clip_threshold(observed, t) if observed.shape[1] > 1 and not config.soft else observed.new_ones(())
    )
    scale = torch.where(threshold > 0, threshold, 1)
    for _ in range(config.iterations):
        coefficients = keep_largest(basis.forward(estimate), config.k)
        signal = basis.inverse(coefficients)
        if config.soft:
            mask, estimate = clip_residuals(observed, signal, t)
        else:
            mask = mask_largest_positions(observed - signal, t, scale)
            estimate = torch.where(mask, signal, observed)
    return Recovery(estimate if config.repair else signal, coefficients, mask)
