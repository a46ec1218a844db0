"""The decision whether a value is an impulse, given the image's impulse densities.

A value is flagged when an impulse is more probable than a clean pixel with its prediction residual. Clean residuals
follow Student's t distribution, with separate local variances for luma and chroma.
"""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from l0defense.recovery.impulse_density import MIN_CONTRAST, compute_window_fraction, find_saturated
from l0defense.recovery.median import apply_median_filter
from l0defense.recovery.neighborhoods import get_neighbors, select_second_smallest, sum_windows
from l0defense.recovery.signals import apply_at_pixels
from l0defense.utils.tracing import is_readable

MIN_VARIANCE = 0.003**2  # Rounding to 8 bits, and compression noise.
DEGREES_OF_FREEDOM = 8
VARIANCE_WEIGHTS = (0.9, 0.1)  # Of the 5x5 and the 15x15 window. The latter preserves dots near other detail.
RANDOM_DENSITY_FACTOR = 4  # The estimate omits impulses of low contrast, and a false positive costs little.
CANDIDATE_DENSITY_FACTOR = 5
CLIPPING_PROBABILITY, CLIPPING_PROBABILITY_PER_NEIGHBOR = 0.003, 0.05


def merge_channels(mask: Tensor) -> Tensor:
    """Return ``mask.any(1, keepdim=True)``, which is several times slower on the CPU."""
    return reduce(torch.bitwise_or, mask.split(1, 1))


def split_luma(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the luma, which is the mean of the channels, and the chroma, which is the remainder."""
    luma = x.mean(1, keepdim=True)
    return luma, x - luma


def _compute_energies(residual: Tensor) -> Tensor:
    """The squared residual per degree of freedom, as a luma and a chroma channel."""
    (luma, chroma), channel_count = split_luma(residual), int(residual.shape[1])
    chroma_energy = chroma.square().sum(1, keepdim=True) / max(1, channel_count - 1)
    return torch.cat([luma.square() * channel_count, chroma_energy], 1)


def _sum_over_channels(x: Tensor, channel_count: int) -> Tensor:
    """Sum a luma and a chroma channel, which have 1 and ``channel_count - 1`` degrees of freedom."""
    return x[:, :1] + (channel_count - 1) * x[:, 1:]


def _compute_likelihood(squared_distance: Tensor, variance: Tensor, channel_count: int) -> Tensor:
    """The density of the multivariate t distribution at a squared Mahalanobis distance."""
    exponent = (DEGREES_OF_FREEDOM + channel_count) / 2
    constant = math.lgamma(exponent) - math.lgamma(DEGREES_OF_FREEDOM / 2)
    log_determinant = _sum_over_channels((variance * (math.pi * DEGREES_OF_FREEDOM)).log(), channel_count)
    return (constant - log_determinant / 2 - exponent * (1 + squared_distance / DEGREES_OF_FREEDOM).log()).exp()


def _compute_tail_probability(squared_distance: Tensor) -> Tensor:
    """The one-sided tail of the t distribution with 4 degrees of freedom, which has a closed form."""
    u = (squared_distance / (4 + squared_distance)).sqrt()
    return (1 - u).square() * (2 + u) / 4


def estimate_variances(residual: Tensor, mask: Tensor) -> list[Tensor]:
    """Return the luma and chroma variances of the other unflagged pixels in a 5x5 and in a 15x15 window."""
    is_clean = (~merge_channels(mask)).to(residual.dtype)
    terms = torch.cat([_compute_energies(residual) * is_clean, is_clean], 1)
    narrow = sum_windows(terms, 5)
    totals = (narrow - terms, sum_windows(narrow, 3, dilation=5) - terms)
    return [total[:, :2].clamp(min=0) / total[:, 2:].clamp(min=1) + MIN_VARIANCE for total in totals]


def _flag_saturated(
    x: Tensor, residual: Tensor, neighbor_count: Tensor, densities: Tensor, *variances: Tensor
) -> Tensor:
    """Return the masks of the black or white impulses, as one channel, and of the saturated ones, as the others."""
    channel_count, energies = int(x.shape[1]), _compute_energies(residual)
    pixel_tail = value_tail = torch.zeros_like(x[:, :1])
    for weight, variance in zip(VARIANCE_WEIGHTS, variances, strict=False):
        squared_distance = _sum_over_channels(energies / variance, channel_count)
        value_variance = _sum_over_channels(variance, channel_count) / channel_count
        pixel_tail = pixel_tail + weight * _compute_tail_probability(squared_distance)
        value_tail = value_tail + weight * _compute_tail_probability(residual.square() / value_variance)
    # A clean value is saturated when it is clipped, which is rare unless nearby values are clipped too.
    clipping = (CLIPPING_PROBABILITY + CLIPPING_PROBABILITY_PER_NEIGHBOR * neighbor_count.to(x.dtype)).clamp(max=1)
    is_saturated, is_black_or_white = find_saturated(x)
    is_corrupt_pixel = is_black_or_white & (pixel_tail * clipping[:, :1] < densities[:, :1])
    is_corrupt_value = is_saturated & (value_tail * clipping[:, 1:] < densities[:, 1:2] / channel_count)
    return torch.cat([is_corrupt_pixel, is_corrupt_value], 1)


def flag_impulses(x: Tensor, residual: Tensor, variances: Sequence[Tensor], densities: Tensor, mask: Tensor) -> Tensor:
    """Return the mask of the impulses in ``x``. ``mask`` is the previous estimate, and ``densities`` is ``(N, 3)``."""
    (is_saturated, is_black_or_white), densities = find_saturated(x), densities[..., None, None]
    is_clipped = (torch.cat([is_black_or_white, is_saturated], 1) & ~merge_channels(mask)).to(torch.uint8)
    inputs = [x, residual, sum_windows(is_clipped, 7) - is_clipped, densities, *variances]
    flags = apply_at_pixels(merge_channels(is_saturated), _flag_saturated, inputs, torch.zeros_like(is_clipped).bool())
    is_corrupt_pixel, is_corrupt_value = flags[:, :1], flags[:, 1:]
    _, saturated_density, random_density = densities.split(1, 1)
    if is_readable(densities) and not random_density.any():
        return is_corrupt_pixel | is_corrupt_value

    channel_count, energies, likelihood = int(x.shape[1]), _compute_energies(residual), torch.zeros_like(x[:, :1])
    for weight, variance in zip(VARIANCE_WEIGHTS, variances, strict=False):
        squared_distance = _sum_over_channels(energies / variance, channel_count)
        likelihood = likelihood + weight * _compute_likelihood(squared_distance, variance, channel_count)
    has_clean_channels = merge_channels(is_corrupt_value) & (saturated_density > random_density)
    is_random = (likelihood < RANDOM_DENSITY_FACTOR * random_density) & ~has_clean_channels
    return is_corrupt_pixel | is_corrupt_value | is_random


def flag_candidates(x: Tensor, densities: Tensor) -> Tensor:
    """Return the initial mask: the outliers from the 3x3 median, except those that may belong to a thin line."""
    residual = x - apply_median_filter(x)
    deviation = 2 * sum_windows(apply_median_filter(_compute_energies(residual).sqrt()), 3) / 9
    variance, has_contrast = deviation.square() + MIN_VARIANCE, residual.abs() > MIN_CONTRAST / 2
    is_outlier = flag_impulses(x, residual, [variance], CANDIDATE_DENSITY_FACTOR * densities, has_contrast)

    distance = select_second_smallest((x - neighbor).abs().amax(1, keepdim=True) for neighbor in get_neighbors(x))
    is_isolated = distance > residual.abs().amax(1, keepdim=True) / 4
    # Dense salt-and-pepper noise forms clusters. They are not lines if the noise explains all saturated values nearby.
    is_saturated = find_saturated(x)[0]
    max_fraction = 2 * densities[:, :2, None, None].sum(1, keepdim=True) + 0.02
    is_cluster = is_saturated & (compute_window_fraction(is_saturated) < max_fraction)
    return is_outlier & (is_isolated | is_cluster)
