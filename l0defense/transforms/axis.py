"""Fast orthonormal transforms along the last axis, each with its inverse."""

import math
from collections.abc import Callable

import torch
import torch_dct
from torch import Tensor

SQRT_HALF = math.sqrt(0.5)


def apply_dct(x: Tensor) -> Tensor:
    return torch_dct.dct(x.contiguous(), norm="ortho")


def apply_inverse_dct(x: Tensor) -> Tensor:
    return torch_dct.idct(x.contiguous(), norm="ortho")


def _alternate_signs(x: Tensor) -> Tensor:
    return x * (1 - 2 * (torch.arange(x.shape[-1], device=x.device) % 2))


def apply_dst(x: Tensor) -> Tensor:
    """DST-II: the DCT-II of the signal with alternating signs, in reverse order."""
    return apply_dct(_alternate_signs(x)).flip(-1)


def apply_inverse_dst(x: Tensor) -> Tensor:
    return _alternate_signs(apply_inverse_dct(x.flip(-1)))


def _apply_butterfly(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return (a + b) * SQRT_HALF, (a - b) * SQRT_HALF


def apply_hadamard(x: Tensor) -> Tensor:
    """Walsh-Hadamard in Sylvester's order. It is its own inverse."""
    for _ in range(int(x.shape[-1]).bit_length() - 1):
        x = torch.cat(_apply_butterfly(x[..., 0::2], x[..., 1::2]), -1)
    return x


def apply_haar(x: Tensor) -> Tensor:
    """Haar wavelet, coarsest level first. An unpaired last sample moves up a level unchanged."""
    even_length = x.shape[-1] // 2 * 2
    if even_length == 0:
        return x
    approximation, detail = _apply_butterfly(x[..., 0:even_length:2], x[..., 1:even_length:2])
    return torch.cat([apply_haar(torch.cat([approximation, x[..., even_length:]], -1)), detail], -1)


def apply_inverse_haar(x: Tensor) -> Tensor:
    pair_count = x.shape[-1] // 2
    if pair_count == 0:
        return x
    approximation = apply_inverse_haar(x[..., :-pair_count])
    interleaved = torch.stack(_apply_butterfly(approximation[..., :pair_count], x[..., -pair_count:]), -1).flatten(-2)
    return torch.cat([interleaved, approximation[..., pair_count:]], -1)


AxisTransform = Callable[[Tensor], Tensor]
SEPARABLE_TRANSFORMS: dict[str, tuple[AxisTransform, AxisTransform]] = {
    "dct": (apply_dct, apply_inverse_dct),
    "dst": (apply_dst, apply_inverse_dst),
    "hadamard": (apply_hadamard, apply_hadamard),
    "haar": (apply_haar, apply_inverse_haar),
}
