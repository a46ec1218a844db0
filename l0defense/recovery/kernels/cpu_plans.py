"""The constant tables of the numba kernel, computed once for each transform, size and dtype."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from l0defense.recovery.kernels.cpu_columns import ColumnPlan, create_column_plan
from l0defense.recovery.kernels.fft_sizes import is_fft_supported, select_radices
from l0defense.recovery.kernels.simd import SENTINEL_INDEX, UNROLL_COUNT, VECTOR_BYTES
from l0defense.transforms import get_axis_matrix
from l0defense.transforms.fourier import compute_phase_factors, compute_separable_terms

CPU = torch.device("cpu")
PLANE_GAP = 80  # Elements between the real and the imaginary plane, which then map to different cache sets.


class Layout(NamedTuple):
    """How one channel is stored: flat, with rows padded to whole vectors."""

    row_count: int
    width: int
    stride: int
    scratch_size: int
    padded_indices: np.ndarray
    """The index list of all positions."""
    flat_indices: np.ndarray
    """The inverse of ``padded_indices``."""
    padding: np.ndarray
    """-1 at padding and 0 elsewhere, as keys."""


class MatrixPlan(NamedTuple):
    """One matrix product per axis. Each array of matrices is indexed by ``[inverse, input * stride + output]``."""

    depth: int
    height: int
    width: int
    stride: int
    columns: ColumnPlan
    depth_matrices: np.ndarray
    height_matrices: np.ndarray
    width_matrices: np.ndarray
    all_indices: np.ndarray
    row_indices: np.ndarray
    """The row of each vector within its plane."""
    term_indices: np.ndarray
    """For the DFT of several axes, the separable coefficients that each coefficient combines. Otherwise empty."""
    term_weights: np.ndarray


class FFTPlan(NamedTuple):
    """A transform of ``2 * point_count`` real samples through a complex FFT ``Z`` of ``point_count`` points.

    Coefficient ``half * point_count + j`` is ``weights[half, :, j]`` times the real and imaginary parts of
    ``Z[j + shift]`` and ``Z[-j - shift]``. The inverse transform is the transpose of these steps.

    Any other length is a convolution with a chirp (Bluestein 1970), by two FFTs of at least twice that length.
    """

    point_count: int
    first_radix: int
    row_count: int
    stride: int
    """``first_radix``, padded to whole vectors."""
    plane_size: int
    shift: int
    """1 for the DST, which also negates the odd samples."""
    radices: np.ndarray
    first_matrices: np.ndarray
    first_twiddles: np.ndarray
    roots: np.ndarray
    input_indices: np.ndarray
    """The index of each sample in the input of the forward FFT."""
    output_indices: np.ndarray
    """The index of each sample in the output of the inverse FFT."""
    weights: np.ndarray
    chirps: np.ndarray
    """The real and imaginary factors of the samples, then of the coefficients. Empty without a convolution."""
    chirp_spectrum: np.ndarray


def allocate_aligned(row_count: int, column_count: int, dtype: Any) -> np.ndarray:
    byte_count = row_count * column_count * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + VECTOR_BYTES, np.uint8)
    offset = -buffer.ctypes.data % VECTOR_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(row_count, column_count)


def _round_to_vectors(count: int, dtype: np.dtype, vector_count: int = 1) -> int:
    return count + -count % (vector_count * VECTOR_BYTES // dtype.itemsize)


def _stack_padded(matrices: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Return each of the equally shaped ``matrices`` flat, with its rows padded to whole vectors."""
    rows = np.concatenate(matrices)
    padded = allocate_aligned(len(rows), _round_to_vectors(rows.shape[1], dtype), dtype)
    padded[:, : rows.shape[1]] = rows
    return padded.reshape(len(matrices), -1)


def _create_layout(size: tuple[int, ...], dtype: np.dtype, min_scratch_size: int = 0) -> Layout:
    row_count, width, stride = math.prod(size[:-1]), size[-1], _round_to_vectors(size[-1], dtype)
    indices = (np.arange(row_count)[:, None] * stride + np.arange(width)).ravel()
    padding = allocate_aligned(1, _round_to_vectors(row_count * stride, dtype, UNROLL_COUNT), f"i{dtype.itemsize}")[0]
    padding[:] = -1
    padding[indices] = 0
    flat_indices = np.zeros(len(padding), np.uint32)
    flat_indices[indices] = np.arange(len(indices))
    scratch_size = _round_to_vectors(max(len(padding), min_scratch_size), dtype)
    padded_indices = np.append(indices, SENTINEL_INDEX).astype(np.uint32)
    return Layout(row_count, width, stride, scratch_size, padded_indices, flat_indices, padding)


@functools.lru_cache(maxsize=64)
def _get_matrix_plan(transform: str, size: tuple[int, ...], dtype: np.dtype) -> tuple[Layout, MatrixPlan]:
    layout, sides = _create_layout(size, dtype), (1, 1, *size)[-3:]
    matrices = [get_axis_matrix(transform, side, torch.float64, CPU).numpy() for side in sides]
    term_count = 2 ** (len(size) - 1) if transform == "dft" and layout.row_count > 1 else 0
    term_indices = np.zeros((term_count, len(layout.padding)), np.uint32)
    term_weights = np.zeros(term_indices.shape, dtype)
    if term_count:
        positions, (indices, weights) = layout.padded_indices[:-1], compute_separable_terms(size)
        term_indices[:, positions], term_weights[:, positions] = positions[indices.numpy()], weights.numpy()
    depth_matrices, height_matrices = (np.stack([x.T.ravel(), x.ravel()]).astype(dtype) for x in matrices[:2])
    vector_starts = np.arange(0, len(layout.padding), VECTOR_BYTES // dtype.itemsize)
    return layout, MatrixPlan(
        depth=sides[0],
        height=sides[1],
        width=sides[2],
        stride=layout.stride,
        columns=create_column_plan(transform, sides[1], layout.stride, dtype),
        depth_matrices=depth_matrices,
        height_matrices=height_matrices,
        width_matrices=_stack_padded([matrices[2].T, matrices[2]], dtype),
        all_indices=np.arange(max(sides), dtype=np.uint32),
        row_indices=(vector_starts // layout.stride % sides[1]).astype(np.uint32),
        term_indices=term_indices,
        term_weights=term_weights,
    )


def _compute_roots(exponents: np.ndarray, order: int) -> np.ndarray:
    return np.exp(-2j * np.pi / order * exponents)


def _compute_phases(transform: str, length: int) -> np.ndarray:
    """Return the factors that turn complex sums into coefficients, which are the real parts. The DST has the DCT's."""
    if transform == "dft":
        return compute_phase_factors((length,), torch.float64, CPU).numpy().conj() / math.sqrt(length)
    frequencies = np.arange(length)
    return _compute_roots(frequencies, 4 * length) * np.sqrt(np.where(frequencies, 2, 1) / length)


def _compute_chirps(transform: str, length: int, point_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return ``FFTPlan.chirps`` and ``FFTPlan.chirp_spectrum``, from ``2 j k = j**2 + k**2 - (k - j)**2``."""
    indices, order, phases = (
        np.arange(length),
        (2 if transform == "dft" else 4) * length,
        _compute_phases(transform, length),
    )
    chirp = _compute_roots(indices**2 % order, order)
    sample_factors, coefficient_factors = chirp, chirp * phases
    if transform == "dst":  # Coefficient k is the sine at frequency k + 1.
        sample_factors = chirp * _compute_roots(indices, 2 * length)
        coefficient_factors = 1j * chirp * np.abs(phases[::-1]) * _compute_roots(indices + 1, order)
    kernel = np.concatenate([chirp, np.zeros(point_count - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = np.fft.fft(kernel) / point_count
    return np.array([[x.real, x.imag] for x in (sample_factors, coefficient_factors)]), np.array(
        [spectrum.real, spectrum.imag]
    )


def _compute_fft_weights(transform: str, length: int) -> np.ndarray:
    """Return ``FFTPlan.weights``: the split of a real FFT into even and odd samples, times the transform's phase."""
    factors, rotation = _compute_phases(transform, length), 1j * _compute_roots(np.arange(length), length)
    direct, mirrored = factors * (1 - rotation) / 2, factors * (1 + rotation) / 2
    weights = np.stack([direct.real, -direct.imag, mirrored.real, mirrored.imag])
    if transform == "dst":
        weights = weights[[2, 3, 0, 1], ::-1]
    return weights.reshape(4, 2, -1).transpose(1, 0, 2)


@functools.lru_cache(maxsize=4)  # A plan takes about ten times the memory of one signal.
def _get_fft_plan(transform: str, length: int, radices: tuple[int, ...], dtype: np.dtype) -> tuple[Layout, FFTPlan]:
    point_count, first_radix = math.prod(radices), radices[0]
    row_count, stride = point_count // first_radix, _round_to_vectors(first_radix, dtype)
    plane_size, is_direct = row_count * stride + PLANE_GAP, length == 2 * point_count
    samples = np.arange(length if is_direct else 0)
    weights = _compute_fft_weights(transform, length) if is_direct else np.zeros((0, 0, 0))
    chirps = (np.zeros((0, 0, 0)), np.zeros((0, 0))) if is_direct else _compute_chirps(transform, length, point_count)
    # The DCT is a DFT of the even samples followed by the reversed odd samples (Makhoul 1980).
    order = samples if transform == "dft" else np.where(samples % 2, len(samples) - 1 - samples // 2, samples // 2)
    points, is_imaginary = np.divmod(order, 2)
    rows, columns = np.arange(row_count), np.arange(first_radix)
    matrix = _compute_roots(np.outer(columns, columns) % first_radix, first_radix)
    matrix = np.concatenate([matrix, 1j * matrix])
    twiddles = _compute_roots(np.outer(rows, columns), point_count)
    return _create_layout((length,), dtype, 2 * plane_size), FFTPlan(
        point_count=point_count,
        first_radix=first_radix,
        row_count=row_count,
        stride=stride,
        plane_size=plane_size,
        shift=int(transform == "dst"),
        radices=np.array(radices[1:], np.intp),
        first_matrices=_stack_padded([matrix.real, matrix.imag], dtype),
        first_twiddles=_stack_padded([twiddles.real, twiddles.imag], dtype),
        roots=_compute_roots(rows, row_count).view(np.float64).astype(dtype),
        input_indices=(is_imaginary * point_count + points).astype(np.uint32),
        output_indices=((1 - is_imaginary) * plane_size + points).astype(np.uint32),
        weights=np.ascontiguousarray(weights, dtype),
        chirps=chirps[0].astype(dtype),
        chirp_spectrum=chirps[1].astype(dtype),
    )


def get_plan(transform: str, size: tuple[int, ...], dtype: np.dtype) -> tuple[Layout, MatrixPlan | FFTPlan]:
    """Return the layout and the transform's tables for shape ``size``. They are cached: do not modify them."""
    radices = select_radices(size[0]) if is_fft_supported(transform, size) else ()
    return _get_fft_plan(transform, size[0], radices, dtype) if radices else _get_matrix_plan(transform, size, dtype)
