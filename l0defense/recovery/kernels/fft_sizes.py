"""The 1-D signals that the numba kernel transforms with its FFT. Backend selection reads this without loading numba."""

import functools
import itertools
from collections.abc import Sequence

RADICES = (4, 2, 3, 5, 7)
MIN_FFT_LENGTH, MIN_CHIRP_LENGTH, MAX_FFT_LENGTH = 224, 600, 1 << 23
MAX_FIRST_RADIX = 96
# The first stage is a matrix product, whose cost per point grows with the radix and with its padding to whole vectors.
_FIRST_RADICES = sorted(range(2, MAX_FIRST_RADIX + 1), key=lambda radix: (radix + -radix % 8) * (1 + 32 / radix))


def is_fft_supported(transform: str, size: Sequence[int]) -> bool:
    return len(size) == 1 and transform in ("dct", "dst", "dft") and MIN_FFT_LENGTH <= size[0] <= MAX_FFT_LENGTH


def _factorize(point_count: int, first_radices: Sequence[int]) -> tuple[int, ...]:
    for first_radix in (radix for radix in first_radices if point_count % radix == 0):
        radices, remainder = [first_radix], point_count // first_radix
        for radix in RADICES:
            while remainder % radix == 0:
                radices.append(radix)
                remainder //= radix
        if remainder == 1:
            return tuple(radices)
    return ()


@functools.lru_cache(maxsize=256)
def select_radices(length: int) -> tuple[int, ...]:
    """Return the radix of each stage of the FFT for ``length`` samples, or ``()`` if a matrix product is faster.

    The FFT has ``length / 2`` points if that has small factors, and otherwise enough for a convolution with a chirp.
    """
    radices = () if length % 2 else _factorize(length // 2, _FIRST_RADICES)
    if radices or length < MIN_CHIRP_LENGTH:
        return radices
    return next(filter(None, (_factorize(16 * count, (8,)) for count in itertools.count(-(-length // 8)))))
