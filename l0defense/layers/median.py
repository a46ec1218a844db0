"""The classical baseline against impulse noise."""

from torch import Tensor

from l0defense.layers.base import Defence
from l0defense.recovery.median import apply_median_filter
from l0defense.recovery.signals import apply_batched


class Median(Defence):
    """A 3x3 median filter with replicate padding.

    Shape:
        - Input: ``(N, C, H, W)`` or ``(C, H, W)``.
        - Output: the shape and dtype of the input.
    """

    def forward(self, x: Tensor) -> Tensor:
        return apply_batched(lambda batch: [apply_median_filter(batch)], x, dims=2)[0]
