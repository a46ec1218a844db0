"""A JPEG encode and decode in torch, with the integer arithmetic of libjpeg.

Integers are held in float64, where every sum here is exact, so the result does not depend on the device or the batch.
Each rounding has a surrogate gradient. Entropy coding is lossless and is omitted.
"""

import io
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

BLOCK_SIDE = 8
# The left half of sqrt(8) times the DCT matrix, with 13 fractional bits. Row u has the symmetry (-1) ** u.
_DCT_HALF_ROWS = (
    (8192, 8192, 8192, 8192),
    (11363, 9633, 6437, 2260),
    (10703, 4433, -4433, -10703),
    (9633, -2259, -11362, -6436),
    (8192, -8192, -8192, 8192),
    (6437, -11362, 2261, 9633),
    (4433, -10704, 10704, -4433),
    (2260, -6436, 9633, -11363),
)
_DCT_MATRIX = [[*row, *(value * (-1) ** u for value in reversed(row))] for u, row in enumerate(_DCT_HALF_ROWS)]


def get_quantization_tables(quality: int) -> list[list[int]]:
    """Return libjpeg's luma and chroma tables for ``quality``, each in row-major order."""
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG", quality=quality)
    return [list(table) for table in Image.open(file, formats=["JPEG"]).quantization.values()]  # type: ignore[attr-defined]


def _shift_right(x: Tensor, bit_count: int, bias: float | Tensor | None = None) -> Tensor:
    """Return ``(x + bias) >> bit_count`` with the gradient of the division. The default bias rounds to nearest."""
    scaled = (x + (2 ** (bit_count - 1) if bias is None else bias)) / 2**bit_count
    return scaled.detach().floor() + (scaled - scaled.detach())


def _clamp_samples(x: Tensor) -> Tensor:
    """Clamp to 8 bits. The gradient passes through, because ringing saturates the background of many images."""
    return x.detach().clamp(0, 255) + (x - x.detach())


def _pad_to_multiple(x: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    return functional.pad(x, (0, -int(x.shape[3]) % column_multiple, 0, -int(x.shape[2]) % row_multiple), "replicate")


def _quantize_coefficients(x: Tensor) -> Tensor:
    """Round half away from zero.

    The gradient is that of ``round(x) + (x - round(x)) ** 3``, which is largest near a step, plus a constant, so that
    it does not vanish on a flat block.
    """
    rounded = x.detach().sign() * (x.detach().abs() + 0.5).floor()
    return rounded + (0.25 + 3 * (x.detach() - rounded).square()) * (x - x.detach())


def _compress_planes(samples: Tensor, table: Sequence[int]) -> Tensor:
    """Transform, quantize and reconstruct the 8x8 blocks of each channel."""
    dct, steps = samples.new_tensor(_DCT_MATRIX), samples.new_tensor(table).view(BLOCK_SIDE, BLOCK_SIDE)
    padded = _pad_to_multiple(samples - 128, BLOCK_SIDE, BLOCK_SIDE)
    blocks = padded.unflatten(3, (-1, BLOCK_SIDE)).unflatten(2, (-1, BLOCK_SIDE)).transpose(3, 4)
    coefficients = _shift_right(dct @ _shift_right(blocks @ dct.T, 11), 15)  # 8 times the orthonormal DCT.
    coefficients = _quantize_coefficients(coefficients / (8 * steps)) * steps
    blocks = _shift_right(_shift_right(dct.T @ coefficients, 11) @ dct, 18)
    return _clamp_samples(blocks.transpose(3, 4).reshape(padded.shape) + 128)[
        ..., : samples.shape[2], : samples.shape[3]
    ]


def _interpolate_rows(x: Tensor) -> Tensor:
    """Double the height with the triangle filter, without its division by 4."""
    padded = functional.pad(x, (0, 0, 1, 1), "replicate")
    return torch.stack([3 * x + padded[:, :, :-2], 3 * x + padded[:, :, 2:]], 3).flatten(2, 3)


def _compress_chroma(chroma: Tensor, table: Sequence[int]) -> Tensor:
    """Compress at half the resolution (4:2:0). The rounding biases alternate between columns."""
    height, width = int(chroma.shape[2]), int(chroma.shape[3])
    padded = _pad_to_multiple(chroma, 2, 2 * BLOCK_SIDE)
    parity = torch.arange(int(padded.shape[3]), device=chroma.device) % 2
    sums = padded.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).sum((3, 5))
    small = _compress_planes(_shift_right(sums, 2, 1 + parity[: sums.shape[3]]), table)[..., : (width + 1) // 2]
    if width <= 4:  # libjpeg does not interpolate a plane of one or two columns.
        return small.repeat_interleave(2, 2).repeat_interleave(2, 3)[..., :height, :width]
    large = _interpolate_rows(_interpolate_rows(small).mT).mT[..., :height, :width]
    return _shift_right(large, 4, 8 - parity[:width])


def apply_jpeg(x: Tensor, tables: Sequence[Sequence[int]]) -> Tensor:
    """Compress ``(N, C, H, W)`` images in [0, 1]. Three channels are RGB; otherwise each is a greyscale image."""
    samples = _clamp_samples(_shift_right(x.double() * 510, 1))
    if x.shape[1] != 3:
        return (_compress_planes(samples, tables[0]) / 255).to(x.dtype)
    red, green, blue = samples.split(1, 1)
    luma = _compress_planes(_shift_right(19595 * red + 38470 * green + 7471 * blue, 16), tables[0])
    chroma = torch.cat([32768 * blue - 11059 * red - 21709 * green, 32768 * red - 27439 * green - 5329 * blue], 1)
    cb, cr = (_compress_chroma(_shift_right(chroma, 16, 32767) + 128, tables[1]) - 128).split(1, 1)
    differences = _shift_right(torch.cat([91881 * cr, -22554 * cb - 46802 * cr, 116130 * cb], 1), 16)
    return (_clamp_samples(luma + differences) / 255).to(x.dtype)
