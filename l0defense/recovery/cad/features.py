"""Statistics of an image and its residual, which the feedback rules take as input."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from l0defense.recovery.selection import sort_ascending
from l0defense.utils.errors import InputError
from l0defense.utils.precision import get_matmul_dtype
from l0defense.utils.validation import format_shape

TAIL_RANKS = (0, 1, 3, 7, 15, 31, 63)
ROUGHNESS_QUANTILES = (50, 10, 4, 2)  # As divisors of the pixel count.


def fit_gaussian(residuals: Tensor, rank: int = 64) -> dict[str, Tensor]:
    """Fit a Gaussian to each channel of ``(N, C, *spatial)``: ``rank`` principal axes plus isotropic noise."""
    mean = residuals.mean(0)
    centred = (residuals - mean).flatten(2).transpose(0, 1) / math.sqrt(len(residuals) - 1)
    position_count = centred.shape[2]
    rank = min(rank, len(residuals) // 4, position_count // 2)
    _, singular_values, axes = torch.linalg.svd(centred, full_matrices=False)
    noise_variance = singular_values[:, rank:].square().sum(1, keepdim=True) / (position_count - rank) + 1e-8
    return {
        "mean": mean,
        "axes": axes[:, :rank].clone(),
        "variances": singular_values[:, :rank].square().maximum(noise_variance),
        "rest": noise_variance[:, 0],
    }


def compute_mahalanobis_distance(residuals: Tensor, gaussian: Mapping[str, Tensor]) -> Tensor:
    """Equation 12, as ``(N, C)``. The distance is infinite if ``gaussian`` is empty."""
    if not gaussian:
        return residuals.new_full(residuals.shape[:2], torch.inf)
    if gaussian["mean"].shape != residuals.shape[1:]:
        raise InputError(
            f"this CAD was fitted on {format_shape(gaussian['mean'].shape)} images and got "
            f"{format_shape(residuals.shape[1:])}; call fit on images of that size"
        )
    centred = (residuals - gaussian["mean"]).flatten(2).to(get_matmul_dtype(residuals))
    projections = (centred.transpose(0, 1) @ gaussian["axes"].to(centred).mT).transpose(0, 1).square()
    remainder = (centred.square().sum(2) - projections.sum(2)).clamp(min=0)
    return ((projections / gaussian["variances"]).sum(2) + remainder / gaussian["rest"]).sqrt().to(residuals.dtype)


def _compute_local_statistics(images: Tensor) -> list[Tensor]:
    """Return maps of shape ``(N, H, W)``: four measures of local extrema, then three that are at most 0.

    Those are the negated second differences, the same without black pixels, and the negated distance to white.
    """
    height, width = images.shape[2:]
    neighbours = functional.pad(images, (1, 1, 1, 1), mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    differences = images[:, :, None] - neighbours.flatten(2, 3)
    # The two neighbours on each of four lines: diagonal, vertical, antidiagonal and horizontal.
    preceding, following = differences[:, :, :4], differences[:, :, 5:].flip(2)
    ridges = torch.maximum(preceding.minimum(following), preceding.maximum(following).neg_()).relu_()
    roughness, brightness = (preceding + following).abs_().mean((1, 2)), images.mean(1)
    return [
        ridges.amin(2).amax(1),
        ridges.mean(2).amax(1),
        differences.abs().amax((1, 2)),
        ridges[:, :, 1::2].amax((1, 2)),
        -roughness,
        -roughness.masked_fill(brightness <= 0, 1),
        brightness.clamp(max=1) - 1,
    ]


def compute_features(images: Tensor, residuals: Tensor, gaussian: Mapping[str, Tensor]) -> Tensor:
    """Return the input of the fitted rules: log statistics with shape ``(N, feature_count)``.

    The paper's three norms overlap between attack types. These statistics separate them: the upper tail of the
    residual, local extrema, the noise level of the smoothest regions, and the constant regions that clipping leaves.
    New features go last, because stored rules read as many leading features as they were fitted with.
    """
    maps = torch.stack([residuals.abs().amax(1), *_compute_local_statistics(images)], 1).flatten(2)
    area = maps.shape[2]
    ranks = (*TAIL_RANKS, *(area // divisor for divisor in ROUGHNESS_QUANTILES))
    indices = torch.tensor([max(0, area - 1 - rank) for rank in ranks], device=maps.device)
    # For each map: its mean, then its elements at the descending ranks.
    statistics = torch.cat([maps.mean(2, keepdim=True), sort_ascending(maps).index_select(2, indices)], 2)
    features = [
        compute_mahalanobis_distance(residuals, gaussian).mean(1, keepdim=True),
        torch.linalg.vector_norm(residuals.flatten(1), dim=1, keepdim=True),
        statistics[:, :5, : 1 + len(TAIL_RANKS)].flatten(1),
        -statistics[:, 5, :1],
        -statistics[:, 5, 1 + len(TAIL_RANKS) :],
        -statistics[:, 6:].flatten(1),
    ]
    return torch.cat(features, 1).add_(1e-3).log_()
