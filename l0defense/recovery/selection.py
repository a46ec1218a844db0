"""Hard thresholding. NaN ranks as infinity, and ties go to the lowest row-major index."""

import numpy as np
import torch
from torch import Tensor

from l0defense.utils.tracing import is_readable


def _to_sort_keys(scores: Tensor) -> Tensor:
    return scores.detach().nan_to_num(nan=torch.inf, posinf=torch.inf)


def sort_ascending(x: Tensor) -> Tensor:
    """Sort along the last axis. On the CPU, NumPy's vectorised sort and selection are faster than torch's."""
    return torch.from_numpy(np.sort(x.numpy())) if is_readable(x) and not x.requires_grad else x.sort().values


def _select_nth_largest(keys: Tensor, n: int | Tensor) -> Tensor:
    if isinstance(n, Tensor):
        index = (keys.shape[2] - n.clamp(min=1)).view(-1, 1, 1).expand(-1, keys.shape[1], 1)
        return sort_ascending(keys).gather(-1, index)
    n = max(n, 1)
    if is_readable(keys):
        return torch.from_numpy(np.partition(keys.numpy(), -n)[..., -n, None].copy())
    return keys.topk(n, -1, sorted=False).values.amin(-1, keepdim=True)


def get_nth_largest(scores: Tensor, n: int | Tensor) -> Tensor:
    """Return the ``n``-th largest along the last axis of ``(N, C, length)``; a tensor gives one ``n`` per image."""
    return _select_nth_largest(_to_sort_keys(scores), n)


def mask_largest(scores: Tensor, count: int | Tensor) -> Tensor:
    """Return a mask of exactly ``count`` entries in each channel of ``scores``, shaped ``(N, C, *spatial)``."""
    flat = _to_sort_keys(scores).flatten(2)
    threshold = _select_nth_largest(flat, count)
    if is_readable(flat) and not isinstance(count, Tensor):
        mask = flat.numpy() >= threshold.numpy()
        if np.count_nonzero(mask) == count * threshold.numel():  # There is no tie to break.
            return torch.from_numpy(mask).view(scores.shape)
    above, tied = flat > threshold, flat == threshold
    counts = count.view(-1, 1, 1) if isinstance(count, Tensor) else count
    remaining_count = counts - above.sum(-1, keepdim=True, dtype=torch.int32)
    return (above | (tied & (tied.cumsum(-1, dtype=torch.int32) <= remaining_count))).view(scores.shape)


def keep_largest(coefficients: Tensor, k: int) -> Tensor:
    """Zero all but the ``k`` largest magnitudes of each channel."""
    return torch.where(mask_largest(coefficients.abs(), k), coefficients, 0)


def mask_largest_positions(residual: Tensor, t: int | Tensor, scale: Tensor) -> Tensor:
    """Return a mask of the ``t`` positions with the largest norm over channels, as ``(N, 1, *spatial)``.

    ``scale`` is a typical magnitude of each image, which keeps the squares within floating-point range.
    """
    if residual.shape[1] == 1:
        return mask_largest(residual.abs(), t)
    return mask_largest((residual.detach() / scale).square().sum(1, keepdim=True), t)
