"""Inpainting of a known mask by IHT with a fixed corruption support."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from l0defense.recovery.solver import project_top_k


def get_coefficient_count(x: Tensor, keep_fraction: float) -> int:
    """Return ``keep_fraction`` of the DCT coefficients of one channel of ``x``, rounded up to at least 1."""
    return max(1, math.ceil(keep_fraction * int(x.shape[2]) * int(x.shape[3])))


def fill_from_pyramid(x: Tensor, known: Tensor) -> Tensor:
    """Interpolate unknown pixels from a pyramid of averages of the known ones. With none known, return 0.5.

    ``known`` is ``(N, 1, H, W)``, with weights in [0, 1]. Where it is 0, ``x`` is ignored, even if it is not finite.
    """
    weighted = torch.where(known > 0, x, 0) * known
    if max(x.shape[2:]) == 1:
        return weighted + (1 - known) / 2
    padding = (0, x.shape[3] % 2, 0, x.shape[2] % 2)
    pooled = functional.avg_pool2d(functional.pad(torch.cat([weighted, known], 1), padding), 2)
    values, weights = pooled[:, :-1], pooled[:, -1:]
    coarse = fill_from_pyramid(values / weights.clamp(min=1e-6), (4 * weights).clamp(max=1))
    return weighted + (1 - known) * functional.interpolate(coarse, x.shape[2:], mode="bilinear")


def reflect_into_mask(x: Tensor, mask: Tensor) -> Tensor:
    """At each masked pixel, a mean of its mirror images in the mask's nearest border in each of four directions.

    The weights fall with the fourth power of the distance to that border. A mirror image that is masked or outside
    ``x`` is left out, and the result is 0 if none remains.
    """
    x, weighted_sum, weight_sum = x.masked_fill(mask, 0), torch.zeros_like(x), torch.zeros_like(mask, dtype=x.dtype)
    for dim in (2, 3):
        length = x.shape[dim]
        positions = torch.arange(length, device=x.device).view(-1, *[1] * (3 - dim))
        before = torch.where(mask, -length, positions).cummax(dim).values
        after = torch.where(mask, 2 * length, positions).flip(dim).cummin(dim).values.flip(dim)
        for border, offset in ((before, 1), (after, -1)):
            mirrored = 2 * border - positions + offset
            sources = mirrored.clamp(0, length - 1)
            distances = (positions - border).abs().clamp_(min=1).to(x.dtype)
            weights = ((sources == mirrored) & ~mask.gather(dim, sources)) / distances.square().square()
            weighted_sum.addcmul_(x.gather(dim, sources.expand_as(x)), weights)
            weight_sum += weights
    return weighted_sum / weight_sum.clamp(min=torch.finfo(x.dtype).tiny)


def inpaint(observed: Tensor, mask: Tensor, keep_fraction: float, iterations: int, add_texture: bool = False) -> Tensor:
    """Replace the pixels where ``mask`` is True. The result does not depend on their values.

    This is Algorithm 1 of Bafna et al., with the corruption projected on ``mask`` instead of on its largest entries.
    It starts from :func:`fill_from_pyramid`, because a start from ``observed`` retains the patch's low frequencies.
    The sparse signal is smooth; ``add_texture`` adds its residual, reflected from the unmasked pixels.
    """
    signal = fill_from_pyramid(observed, (~mask).to(observed.dtype))
    for _ in range(iterations):
        signal = project_top_k(torch.where(mask, signal, observed), get_coefficient_count(observed, keep_fraction))
    if add_texture:
        signal = signal + reflect_into_mask(observed - signal, mask)
    return torch.where(mask, signal.clamp(0, 1), observed)
