"""The loop of ``recovery/splitting.py`` in numba: one channel at a time, held in cache until it is solved.

Work arrays are flat, with rows padded to whole vectors. The padding stays zero.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor
from torch.nn import functional

from l0defense.recovery.kernels.simd import JIT_OPTIONS, OVERWRITE, VECTOR_BYTES, Array, multiply_matrices
from l0defense.recovery.splitting import RESTART_ITERATION_RATIO, RESTART_RESIDUAL_RATIO, Problem
from l0defense.transforms import get_axis_matrix

# Reassociation lets the compiler vectorise the sums.
FAST_MATH_OPTIONS = JIT_OPTIONS | {"fastmath": {"reassoc", "contract", "nsz"}}


@njit(inline="always")
def clamp_magnitude(value: Any, bound: Any) -> Any:
    return min(max(value, -bound), bound)


@njit(**FAST_MATH_OPTIONS)
def compute_squared_distance(a: Array, b: Array) -> Any:
    total = a.dtype.type(0)
    for i in range(len(a)):
        total += (a[i] - b[i]) * (a[i] - b[i])
    return total


@njit(**FAST_MATH_OPTIONS)
def transform_channel(source: Array, out: Array, scratch: Array, left: Array, right: Array, axes: Any) -> None:
    """Set ``out = left @ source @ right``. ``axes`` holds the indices of the rows and of the columns."""
    rows, columns = axes
    height, stride, one, mode = len(rows), len(source) // len(rows), np.intp(1), np.intp(OVERWRITE)
    multiply_matrices(source, stride, one, right, columns, len(columns), scratch, height, stride, mode)
    multiply_matrices(left, height, one, scratch, rows, height, out, height, stride, mode)


@njit(**FAST_MATH_OPTIONS)
def reflect_joint(point: Array, observed: Array, out: Array, work: Array, matrices: Any, bounds: Array) -> None:
    step, radius, size = bounds[0], bounds[1], len(observed)
    coefficients, errors, residual, spectrum = out[:size], out[size:], work[0], work[1]
    for i in range(len(point)):
        clamped = clamp_magnitude(point[i], step)
        out[i] = point[i] - clamped - clamped
    transform_channel(coefficients, residual, work[2], matrices[2], matrices[3], matrices[4])
    squared_norm = out.dtype.type(0)
    for i in range(size):
        residual[i] += errors[i] - observed[i]
        squared_norm += residual[i] * residual[i]
    if squared_norm <= radius * radius:
        return
    factor = out.dtype.type(1 - radius / np.sqrt(squared_norm))
    transform_channel(residual, spectrum, work[2], matrices[0], matrices[1], matrices[4])
    for i in range(size):
        coefficients[i] -= factor * spectrum[i]
    for i in range(size):
        errors[i] -= factor * residual[i]


@njit(**FAST_MATH_OPTIONS)
def transform_quadrants(source: Array, out: Array, scratch: Array, left: Array, right: Array, axes: Any) -> None:
    """Transform each quadrant with the matrices for its two parities."""
    size, left_size, right_size = len(source) // 4, len(left) // 2, len(right) // 2
    for index in range(4):
        part, row_parity, column_parity = slice(index * size, (index + 1) * size), index // 2, index % 2
        right_part = right[column_parity * right_size : (column_parity + 1) * right_size]
        transform_channel(source[part], out[part], scratch, left[row_parity * left_size :], right_part, axes)


@njit(inline="always")
def apply_butterfly(a: Any, b: Any, c: Any, d: Any) -> Any:
    """Map the four parity components to the four mirrored pixels, or those pixels to the components."""
    even_sum, even_difference, odd_sum, odd_difference = a + b, a - b, c + d, c - d
    return even_sum + odd_sum, even_difference + odd_difference, even_sum - odd_sum, even_difference - odd_difference


@njit(inline="always")
def reflect_in_interval(value: Any, bound: Any) -> Any:
    clamped = clamp_magnitude(value, bound)
    return clamped + clamped - value


@njit(**FAST_MATH_OPTIONS)
def reflect_dantzig(point: Array, spectrum: Array, out: Array, work: Array, matrices: Any, bounds: Array) -> None:
    """The arrays have the layout of :func:`_split_by_parity`."""
    step, radius, coefficient_radius, residual, size = bounds[0], bounds[1], bounds[2], work[0], len(point) // 4
    for i in range(len(point)):
        proximal = clamp_magnitude(point[i] - clamp_magnitude(point[i] + spectrum[i], step), coefficient_radius)
        out[i] = proximal + proximal - point[i]
    transform_quadrants(out, residual, work[2], matrices[2], matrices[3], matrices[4])
    first, second, third, fourth = residual[:size], residual[size:], residual[2 * size :], residual[3 * size :]
    for i in range(size):
        a, b, c, d = apply_butterfly(first[i], second[i], third[i], fourth[i])
        a, b = reflect_in_interval(a, radius), reflect_in_interval(b, radius)
        c, d = reflect_in_interval(c, radius), reflect_in_interval(d, radius)
        first[i], second[i], third[i], fourth[i] = apply_butterfly(a, b, c, d)
    transform_quadrants(residual, out, work[2], matrices[0], matrices[1], matrices[4])


@njit(cache=True, **FAST_MATH_OPTIONS)
def solve_channel(
    point: Array, data: Array, buffers: Array, matrices: Any, bounds: Array, tolerance: float, limit: int
) -> None:
    """Iterate on ``point`` in place. ``data`` is the joint problem's observation or the Dantzig problem's spectrum."""
    size = len(point)
    anchor, reflected = buffers[0, :size], buffers[1, :size]
    work = (buffers[2, : len(data)], buffers[3, : len(data)], buffers[4, : len(data)])
    age, anchor_residual = 0, 0.0
    for i in range(size):
        anchor[i] = point[i]
    for iteration in range(1, limit + 1):
        if size == len(data):
            reflect_dantzig(point, data, reflected, work, matrices, bounds)
        else:
            reflect_joint(point, data, reflected, work, matrices, bounds)
        residual, age = compute_squared_distance(reflected, point), age + 1
        is_expired = age >= RESTART_ITERATION_RATIO * iteration
        if is_expired or residual < RESTART_RESIDUAL_RATIO**2 * anchor_residual:
            age, anchor_residual, half = 0, residual, point.dtype.type(0.5)
            for i in range(size):
                point[i] = (reflected[i] + point[i]) * half
            if is_expired and not compute_squared_distance(point, anchor) > tolerance:
                return
            for i in range(size):
                anchor[i] = point[i]
        else:
            weight = point.dtype.type(1 / (age + 1))
            for i in range(size):
                point[i] = reflected[i] + (anchor[i] - reflected[i]) * weight


def _pad_rows(x: Tensor) -> Tensor:
    padding = -x.shape[-1] % (VECTOR_BYTES // x.element_size())
    return functional.pad(x, (0, padding)).clone(memory_format=torch.contiguous_format)


def _split_by_parity(x: Tensor) -> Tensor:
    """Rearrange ``(N, 1, H, W)`` coefficients into four quadrants, by the parities of their two frequencies.

    A DCT basis vector is symmetric or antisymmetric by its parity, so a quadrant's transform needs only half of each
    axis. That halves the cost of the matrix products.
    """
    padded = functional.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
    return padded[:, 0].unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 2, 4, 1, 3).flatten(1, 2)


def _get_axis_factors(length: int, like: Tensor, is_split: bool) -> tuple[Tensor, Tensor]:
    """Return the forward matrices and the transposed inverse ones: the whole DCT, or a half for each parity."""
    dct = get_axis_matrix("dct", length, like.dtype, like.device)
    if not is_split:
        return dct, dct
    halves = functional.pad(dct, (0, 0, 0, length % 2))[:, : (length + 1) // 2].unflatten(0, (-1, 2)).transpose(0, 1)
    # The centre of an odd axis is its own mirror image, so the forward transform would count it twice.
    return halves / (1 + (2 * torch.arange(halves.shape[2], device=like.device) + 1 == length)), halves


def launch_kernel(observed: Tensor, spectrum: Tensor, initial: Tensor, problem: Problem) -> Tensor:
    """The contract of :func:`l0defense.recovery.splitting.run_splitting`, on ``torch.get_num_threads()`` threads."""
    height, width = observed.shape[2:]
    is_split = problem.name == "dantzig"
    (left, inverse_left), (right, inverse_right) = (_get_axis_factors(n, observed, is_split) for n in (height, width))
    factors = (left, _pad_rows(right.mT), inverse_left.mT, _pad_rows(inverse_right))
    axes = tuple(np.arange(matrix.shape[-1], dtype=np.uint32) for matrix in (left, right))
    matrices = (*(factor.contiguous().flatten().numpy() for factor in factors), axes)
    points = _pad_rows(_split_by_parity(initial) if is_split else initial)
    data = _pad_rows(_split_by_parity(spectrum) if is_split else observed).flatten(1).numpy()
    flat_points, tolerance = points.flatten(1).numpy(), problem.get_squared_tolerance(height * width)
    bounds = np.array([problem.get_step_size(height * width), problem.radius, problem.coefficient_radius], data.dtype)
    pending_indices = iter(range(len(points)))

    def solve_pending(_: int) -> None:
        buffers = observed.new_zeros(5, flat_points.shape[1]).numpy()
        for index in pending_indices:
            solve_channel(flat_points[index], data[index], buffers, matrices, bounds, tolerance, problem.iterations)

    with ThreadPoolExecutor(thread_count := torch.get_num_threads()) as executor:
        list(executor.map(solve_pending, range(thread_count)))
    points = points[..., : right.shape[-1]]
    return (functional.pixel_shuffle(points, 2) if is_split else points)[..., :height, :width]
