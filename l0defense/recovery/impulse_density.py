"""Estimation of the density of impulse noise from the image itself.

A site is a pixel whose 8 neighbours are similar to each other. An outlier at a site is either an impulse or image
detail, such as a decimal point. Impulses are independent of their surroundings, and detail occurs near other detail.
So sites are counted separately for each context count: the number of other high-contrast pixels in a 15x15 window.
"""

from functools import reduce

import torch
from torch import Tensor

from l0defense.recovery.median import apply_median_filter
from l0defense.recovery.neighborhoods import get_neighbors, sum_windows

MIN_CONTRAST = 0.2
WINDOW_AREA = 15 * 15
# The classes of a pixel are: no site, a site with constant neighbours, another site, and the three kinds of outlier.
CONSTANT_CLASS, FIRST_OUTLIER_CLASS, CLASS_COUNT = 1, 3, 6
HISTOGRAM_SHAPE = (WINDOW_AREA, 2, CLASS_COUNT)  # Context count, contrast within 3 pixels or not, and class.
MAX_CONTEXT_RATIO = 1.5  # Of a site's context count to the one that the noise alone would produce.
MIN_SITE_FRACTION = 0.05  # An estimate must rest on this fraction of all sites.
MAX_RATE_RATIO = 4  # The visibility of impulses depends on the background, so their rate may vary by this factor.
GRAPHIC_CONSTANT_FRACTION = 0.25  # An image in which more sites are constant is treated as text or a drawing,
GRAPHIC_DOT_COUNT, GRAPHIC_DOT_DENSITY = 4, 1e-4  # in which this many isolated dots are content.


def find_saturated(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the masks of the values that are 0 or 1, and of the pixels that are black or white."""
    return (x <= 0) | (x >= 1), (x.amax(1, keepdim=True) <= 0) | (x.amin(1, keepdim=True) >= 1)


def compute_window_fraction(mask: Tensor) -> Tensor:
    """Return the fraction of True among the other pixels of the image in each 15x15 window."""
    count, area = (
        sum_windows(sum_windows(x, 5), 3, dilation=5) - x
        for x in (mask.float(), mask.new_ones(1, 1, *mask.shape[2:], dtype=torch.float32))
    )
    return count / area.clamp(min=1)


def classify_pixels(x: Tensor) -> Tensor:
    """Return each pixel's flat index into ``HISTOGRAM_SHAPE``, as ``(N, 1, H, W)``."""
    neighbors = get_neighbors(x)
    low, high = reduce(torch.minimum, neighbors), reduce(torch.maximum, neighbors)
    spread, excess = (high - low).amax(1, keepdim=True), torch.maximum(x - high, low - x)
    is_saturated, is_black_or_white = find_saturated(x)
    is_random = (excess * ~is_saturated).amax(1, keepdim=True) > MIN_CONTRAST
    outlier_class = FIRST_OUTLIER_CLASS + (~is_black_or_white).int() + is_random.int()
    is_outlier = excess.amax(1, keepdim=True) > MIN_CONTRAST
    pixel_class = torch.where(is_outlier, outlier_class, CONSTANT_CLASS + (spread > 0).int()) * (spread < MIN_CONTRAST)

    has_contrast = (x - apply_median_filter(x)).abs().amax(1, keepdim=True) > MIN_CONTRAST
    context_count = (compute_window_fraction(has_contrast) * (WINDOW_AREA - 1) + 0.499).int()
    is_near_contrast = sum_windows(has_contrast.int(), 7) > has_contrast.int()
    return (context_count * 2 + is_near_contrast.int()) * CLASS_COUNT + pixel_class


def count_pixel_classes(indices: Tensor) -> Tensor:
    """Return the histogram of :func:`classify_pixels`. The histograms of the tiles of an image can be added."""
    indices = indices.flatten(1).long()
    histogram = indices.new_zeros(indices.shape[0], WINDOW_AREA * 2 * CLASS_COUNT)
    return histogram.scatter_add(1, indices, torch.ones_like(indices)).unflatten(1, HISTOGRAM_SHAPE)


def _count_sites_and_outliers(counts: Tensor) -> tuple[Tensor, Tensor]:
    return counts[..., CONSTANT_CLASS:].sum(-1), counts[..., FIRST_OUTLIER_CLASS:].sum(-1)


def _has_deficit(strata: Tensor, rate: Tensor) -> Tensor:
    """Whether any stratum has too few outliers for noise of this rate, beyond the Poisson variation."""
    site_counts, outlier_counts = _count_sites_and_outliers(strata)
    return (site_counts * rate / MAX_RATE_RATIO > outlier_counts + 3 * outlier_counts.sqrt() + 4).any(1, keepdim=True)


def estimate_densities(histogram: Tensor) -> Tensor:
    """Return the ``(N, 3)`` densities of visible impulses: black or white, saturated in some channels, and random."""
    by_context, by_proximity = histogram.sum(2).float(), histogram.sum(1).float()
    cumulative, context_counts = by_context.cumsum(1), torch.arange(WINDOW_AREA, device=histogram.device)
    site_counts, outlier_counts = _count_sites_and_outliers(cumulative)
    total_site_count = site_counts[:, -1:]
    # Use the sites up to the largest context count that their own outlier rate explains.
    is_explained = context_counts * site_counts <= MAX_CONTEXT_RATIO * WINDOW_AREA * outlier_counts
    limit = (context_counts * (is_explained & (outlier_counts > 0))).amax(1, keepdim=True)
    counts = (cumulative * (context_counts == limit)[..., None]).sum(1, keepdim=True)
    site_count, outlier_count = _count_sites_and_outliers(counts)
    densities = counts[:, 0, FIRST_OUTLIER_CLASS:] / site_count.clamp(min=1)

    # The dots of a dither pattern or a grid keep their distance from each other, and impulses do not.
    rate = densities.sum(1, keepdim=True)
    is_regular = _has_deficit(torch.cat([by_context, by_proximity], 1), rate)
    context_sum = (_count_sites_and_outliers(by_context)[0] * context_counts).sum(1, keepdim=True)
    is_regular = is_regular | (2 * context_sum < rate * WINDOW_AREA * total_site_count)
    is_graphic = cumulative[:, -1:, CONSTANT_CLASS] > GRAPHIC_CONSTANT_FRACTION * total_site_count
    is_content = is_graphic & (outlier_count <= GRAPHIC_DOT_COUNT + GRAPHIC_DOT_DENSITY * site_count)
    return densities * ~(is_regular | is_content | (site_count < MIN_SITE_FRACTION * total_site_count))
