"""Quantization to a small set of intensity levels."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from l0defense.layers.base import Defence
from l0defense.recovery.signals import apply_batched, check_unit_range
from l0defense.utils.tracing import is_readable
from l0defense.utils.validation import validate_levels


class Quantize(Defence):
    """Rounds each value of an image in [0, 1] to the nearest level, and a tie to the lower one.

    It removes no corruption. It limits each pixel to so few values that a training attack can enumerate them,
    so it defends only a classifier that was trained with it. It uses the straight-through estimator, because the
    exact gradient is zero.

    Args:
        levels: Strictly increasing values in [0, 1], or a count of evenly spaced ones. At most 4,096.

    Shape:
        - Input: ``(N, C, H, W)`` or ``(C, H, W)``, with values in [0, 1].
        - Output: the shape and dtype of the input.

    >>> Quantize([0, 0.5, 1])(torch.tensor([[[0.1, 0.3, 0.75, 0.8]]]))
    tensor([[[0.0000, 0.5000, 0.5000, 1.0000]]])
    """

    def __init__(self, levels: int | Sequence[float]) -> None:
        super().__init__()
        self.levels = validate_levels(levels)

    def _round_to_levels(self, x: Tensor) -> list[Tensor]:
        x = check_unit_range(x, "Quantize")
        values = x.detach()
        rounded, scratch = torch.full_like(values, self.levels[0]), torch.empty_like(values)
        for low, high in pairwise(self.levels):  # On a batch, bucketize takes several times as long.
            rounded.clamp_min_(scratch.copy_(values).sub_((low + high) / 2).sign_().mul_(high))
        return [rounded + (x - values) if x.requires_grad or not is_readable(x) else rounded]

    def forward(self, x: Tensor) -> Tensor:
        return apply_batched(self._round_to_levels, x, dims=2)[0]
