"""A 3x3 median filter as a sorting network."""

import torch
from torch import Tensor
from torch.nn import functional


def _select_median(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))


def apply_median_filter(x: Tensor) -> Tensor:
    """Sort each column of a 3x3 window. The window's median is the median of three candidates from the columns."""
    padded = functional.pad(x, (1, 1, 1, 1), mode="replicate")
    a, b, c = padded[..., :-2, :], padded[..., 1:-1, :], padded[..., 2:, :]
    low, middle, high = (
        (column[..., :-2], column[..., 1:-1], column[..., 2:])
        for column in (a.minimum(b).minimum(c), _select_median(a, b, c), a.maximum(b).maximum(c))
    )
    return _select_median(
        low[0].maximum(low[1]).maximum(low[2]), _select_median(*middle), high[0].minimum(high[1]).minimum(high[2])
    )
