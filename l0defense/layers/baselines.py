"""Lossy compression as a defence. These are baselines for comparison, like ``Median``."""

from torch import Tensor

from l0defense.layers.base import Defence
from l0defense.recovery.jpeg import apply_jpeg, get_quantization_tables
from l0defense.recovery.signals import apply_batched, apply_straight_through, check_unit_range
from l0defense.utils.validation import validate_integer


class JPEG(Defence):
    """The image after it is saved as a JPEG file and loaded again, as Pillow does with ``quality``.

    Three channels are RGB, with 4:2:0 chroma subsampling. Otherwise each channel is a greyscale image. The exact
    gradient is zero, so the layer has that of a smooth approximation of rounding.

    Args:
        quality: 1 to 100.

    Shape:
        - Input: ``(N, C, H, W)`` or ``(C, H, W)``, with values in [0, 1].
        - Output: the shape and dtype of the input.
    """

    def __init__(self, quality: int) -> None:
        super().__init__()
        self.quality = validate_integer("quality", quality, 1, 100)
        self._tables = get_quantization_tables(self.quality)

    def _compress(self, x: Tensor) -> list[Tensor]:
        x = check_unit_range(x, "JPEG")
        return [apply_jpeg(x, self._tables)]

    def forward(self, x: Tensor) -> Tensor:
        return apply_batched(self._compress, x, dims=2)[0]


class BitDepth(Defence):
    """Rounds each value to ``2 ** bits`` evenly spaced levels, with the straight-through estimator as its gradient.

    Unlike behind :class:`Quantize`, ``train`` adds no thermometer code to the classifier.

    Args:
        bits: 1 to 16.

    Shape:
        - Input: ``(N, C, H, W)`` or ``(C, H, W)``, with values in [0, 1].
        - Output: the shape and dtype of the input.

    >>> import torch
    >>> BitDepth(2)(torch.tensor([[[0.1, 0.3, 0.75, 0.9]]]))
    tensor([[[0.0000, 0.3333, 0.6667, 1.0000]]])
    """

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = validate_integer("bits", bits, 1, 16)

    def _round_to_levels(self, x: Tensor) -> list[Tensor]:
        x = check_unit_range(x, "BitDepth")
        max_level = 2**self.bits - 1
        return [apply_straight_through((x.clamp(0, 1) * max_level).round() / max_level, x)]

    def forward(self, x: Tensor) -> Tensor:
        return apply_batched(self._round_to_levels, x, dims=2)[0]
