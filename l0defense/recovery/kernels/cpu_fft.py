"""The DCT, DST and DFT of a long 1-D signal in the numba kernel, through a complex FFT.

The first stage is a matrix product, which leaves rows of whole vectors. Stockham stages then transform the columns.
"""

import cmath
from collections.abc import Iterable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from l0defense.recovery.kernels.fft_sizes import RADICES
from l0defense.recovery.kernels.simd import (
    INDEX_TYPE,
    OVERWRITE,
    Array,
    Integer,
    VectorBuilder,
    compile_inline,
    emit_loop,
    get_clamped_indices,
    unpack_arguments,
)

FIRST_STAGE_TILE_ROWS = 4


def _emit_weighted_sum(vectors: VectorBuilder, terms: Iterable[tuple[float, Any]]) -> Any:
    builder, total = vectors.builder, vectors.type(-0.0)  # LLVM folds an addition of -0.0, and a factor of 1 or -1.
    for weight, vector in terms:
        if abs(weight) > 1e-9:
            factor = vectors.type(float(round(weight)) if abs(weight) > 1 - 1e-9 else weight)
            total = builder.fadd(total, builder.fmul(factor, vector, flags=["contract"]), flags=["contract"])
    return total


def _emit_complex_product(vectors: VectorBuilder, real: Any, imaginary: Any, cosine: Any, sine: Any) -> tuple[Any, Any]:
    return (
        vectors.multiply_add(real, cosine, vectors.builder.fneg(vectors.builder.fmul(imaginary, sine))),
        vectors.multiply_add(imaginary, cosine, vectors.builder.fmul(real, sine)),
    )


def _emit_butterfly(vectors: VectorBuilder, real: list[Any], imaginary: list[Any]) -> list[tuple[Any, Any]]:
    """Return the DFT of a few complex vectors. Outputs ``j`` and ``-j`` share their products."""
    builder, radix = vectors.builder, len(real)
    outputs: dict[int, tuple[Any, Any]] = {}
    indices = range(radix // 2 + 1)
    sums = [[builder.fadd(x[i], x[-i]) if 2 * i % radix else x[i] for i in indices] for x in (real, imaginary)]
    differences = [[builder.fsub(x[i], x[-i]) for i in indices] for x in (real, imaginary)]
    for j in indices:
        roots = [cmath.exp(2j * cmath.pi * i * j / radix) for i in indices]
        cosines = [_emit_weighted_sum(vectors, zip([root.real for root in roots], x, strict=True)) for x in sums]
        sines = [_emit_weighted_sum(vectors, zip([root.imag for root in roots], x, strict=True)) for x in differences]
        outputs[j] = outputs[-j % radix] = cosines[0], cosines[1]
        if 2 * j % radix:
            outputs[j] = builder.fadd(cosines[0], sines[1]), builder.fsub(cosines[1], sines[0])
            outputs[radix - j] = builder.fsub(cosines[0], sines[1]), builder.fadd(cosines[1], sines[0])
    return [outputs[j] for j in range(radix)]


def _emit_stage(vectors: VectorBuilder, radix: int, arguments: list[Any]) -> None:
    source, out, plane_size, roots, root_step, group_count, run_length = arguments
    builder, one = vectors.builder, INDEX_TYPE(1)
    with cgutils.for_range(builder, group_count) as group, emit_loop(builder, run_length, vectors.lane_count) as (i, _):

        def get_offset(group_factor: int, run_index: Any) -> Any:
            run = builder.add(builder.mul(group.index, INDEX_TYPE(group_factor)), run_index)
            return builder.add(builder.mul(run, run_length), i)

        offsets = [get_offset(1, builder.mul(group_count, INDEX_TYPE(j))) for j in range(radix)]
        planes = [
            [vectors.load(data, offset) for offset in offsets] for data in (source, builder.gep(source, [plane_size]))
        ]
        for j, (real, imaginary) in enumerate(_emit_butterfly(vectors, *planes)):
            if j:
                root_index = builder.mul(builder.mul(group.index, root_step), INDEX_TYPE(2 * j))
                cosine, sine = (vectors.load_broadcast(roots, x) for x in (root_index, builder.add(root_index, one)))
                real, imaginary = _emit_complex_product(vectors, real, imaginary, cosine, sine)
            vectors.store(real, out, get_offset(radix, INDEX_TYPE(j)))
            vectors.store(imaginary, builder.gep(out, [plane_size]), get_offset(radix, INDEX_TYPE(j)))


@intrinsic
def run_stockham_stage(
    _: Any,
    radix: Any,
    source: Any,
    out: Any,
    plane_size: Any,
    roots: Any,
    root_step: Any,
    group_count: Any,
    run_length: Any,
) -> Any:
    """Set run ``radix * group + j`` of ``out`` to output ``j`` of the DFT of the runs ``group::group_count`` of
    ``source``, times the complex root ``group * j * root_step``. Imaginary parts are at the offset ``plane_size``.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        radix, *arguments = unpack_arguments(context, builder, signature.args, args)
        for candidate in RADICES:
            with builder.if_then(builder.icmp_signed("==", radix, INDEX_TYPE(candidate))):
                _emit_stage(VectorBuilder(context, builder, source.dtype), candidate, arguments)

    size = types.intp
    return types.void(size, source, out, size, roots, size, size, size), emit_code


@intrinsic
def run_first_stage(_: Any, plan: Any, source: Any, out: Any) -> Any:
    """Multiply by ``first_matrices`` and ``first_twiddles``. ``source`` starts with the real parts."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        members = cgutils.unpack_tuple(builder, args[0])
        fields = dict(zip(plan.fields, unpack_arguments(context, builder, plan.types, members), strict=True))
        source, out = unpack_arguments(context, builder, signature.args[1:], args[1:])
        vectors, stride = VectorBuilder(context, builder, signature.args[1].dtype), fields["stride"]
        row_count, depth = fields["row_count"], builder.mul(fields["first_radix"], INDEX_TYPE(2))

        def load_complex(name: str, row: Any, column: Any, height: Any) -> list[Any]:
            rows = (row, builder.add(row, height))
            return [vectors.load(fields[name], builder.add(builder.mul(i, stride), column)) for i in rows]

        with (
            emit_loop(builder, row_count, FIRST_STAGE_TILE_ROWS) as (top, _),
            emit_loop(builder, stride, vectors.lane_count) as (left, _),
        ):
            rows = get_clamped_indices(builder, top, FIRST_STAGE_TILE_ROWS, 1, row_count)
            accumulators = [vectors.create_accumulators(2) for _ in rows]
            with cgutils.for_range(builder, depth) as loop:
                weights = load_complex("first_matrices", loop.index, left, depth)
                inputs = builder.gep(source, [builder.mul(loop.index, row_count)])
                for row, totals in zip(rows, accumulators, strict=True):
                    vectors.accumulate_products(totals, vectors.load_broadcast(inputs, row), weights)
            for row, totals in zip(rows, accumulators, strict=True):
                twiddle, offset = load_complex("first_twiddles", row, left, row_count), builder.mul(row, stride)
                real, imaginary = _emit_complex_product(vectors, *map(builder.load, totals), *twiddle)
                vectors.store(real, out, builder.add(offset, left))
                vectors.store(imaginary, builder.gep(out, [fields["plane_size"]]), builder.add(offset, left))

    return types.void(plan, source, out), emit_code


@compile_inline
def run_sparse_first_stage(plan: Any, values: Array, indices: Array, count: int, out: Array) -> None:
    """The first stage of a forward transform, with its twiddle factors. Each sample contributes to one row."""
    row_count, stride = plan.row_count, plan.stride
    for j in range(2 * plan.plane_size):
        out[j] = 0
    for entry in range(count):
        index = indices[entry]
        value = -values[index] if index & plan.shift else values[index]
        matrix_row, row = divmod(np.intp(plan.input_indices[index]), row_count)
        for j in range(stride):
            matrix_index, i = np.uintp(matrix_row * stride + j), np.uintp(row * stride + j)
            real, imaginary = value * plan.first_matrices[0, matrix_index], value * plan.first_matrices[1, matrix_index]
            out[i] += real * plan.first_twiddles[0, i] - imaginary * plan.first_twiddles[1, i]
            out[i + np.uintp(plan.plane_size)] += (
                imaginary * plan.first_twiddles[0, i] + real * plan.first_twiddles[1, i]
            )


@compile_inline
def run_remaining_stages(plan: Any, scratch: Array) -> None:
    """Continue from ``scratch[len(plan.radices) % 2]``. The result is in ``scratch[0]``, without padding."""
    first_radix, stride, plane_size = plan.first_radix, plan.stride, plan.plane_size
    row_count, run_row_count, source_index = plan.row_count, 1, len(plan.radices) % 2
    for radix in plan.radices:
        source, out, group_count = (
            scratch[source_index],
            scratch[1 - source_index],
            row_count // (run_row_count * radix),
        )
        run_stockham_stage(
            radix, source, out, plane_size, plan.roots, run_row_count, group_count, run_row_count * stride
        )
        run_row_count, source_index = run_row_count * radix, 1 - source_index
    real, imaginary = scratch[0], scratch[0, plane_size:]
    for row in range(row_count if stride > first_radix else 0):
        padded_start, start = np.uintp(row * stride), np.uintp(row * first_radix)
        for i in range(np.uintp(first_radix)):
            real[start + i], imaginary[start + i] = real[padded_start + i], imaginary[padded_start + i]


@compile_inline
def scatter_input(plan: Any, inverse: Integer, values: Array, indices: Array, count: int, out: Array) -> None:
    """Write the input of :func:`run_first_stage`."""
    point_count, shift = plan.point_count, plan.shift
    for i in range(2 * point_count):
        out[i] = 0
    for entry in range(count):
        index = indices[entry]
        value = values[index]
        if len(plan.chirps):
            out[index] = value * plan.chirps[inverse, 0, index]
            out[point_count + index] = value * plan.chirps[inverse, 1, index]
        elif not inverse:
            out[plan.input_indices[index]] = -value if index & shift else value
        else:
            half = 1 if index >= point_count else 0
            j = index - half * point_count
            point = j + shift if j + shift < point_count else 0
            mirrored_point = point_count - point if point else 0
            out[point_count + point] += value * plan.weights[half, 0, j]
            out[point] += value * plan.weights[half, 1, j]
            out[point_count + mirrored_point] += value * plan.weights[half, 2, j]
            out[mirrored_point] += value * plan.weights[half, 3, j]


def apply_fft_transform(
    plan: Any,
    inverse: Integer,
    values: Array,
    indices: Array,
    count: int,
    out: Array,
    mode: Integer,
    scratch: Array,
    index_scratch: Array,
) -> None:
    """See :func:`l0defense.recovery.kernels.cpu_transforms.apply_transform`.

    An inverse FFT is a forward one whose input and output have their real and imaginary parts swapped.
    """
    point_count, shift, has_chirp = plan.point_count, plan.shift, len(plan.chirps) > 0
    source, first_output = scratch[1 - len(plan.radices) % 2], scratch[len(plan.radices) % 2]
    if not inverse and not has_chirp and 4 * count < plan.row_count:
        run_sparse_first_stage(plan, values, indices, count, first_output)
    else:
        scatter_input(plan, inverse, values, indices, count, source)
        run_first_stage(plan, source, first_output)
    run_remaining_stages(plan, scratch)
    real, imaginary = scratch[0], scratch[0, plan.plane_size :]

    if has_chirp:
        x, y, swapped_real, swapped_imaginary = (
            plan.chirp_spectrum[0],
            plan.chirp_spectrum[1],
            scratch[2],
            scratch[2, point_count:],
        )
        for i in range(point_count):
            swapped_real[i], swapped_imaginary[i] = (
                real[i] * y[i] + imaginary[i] * x[i],
                real[i] * x[i] - imaginary[i] * y[i],
            )
        run_first_stage(plan, scratch[2], first_output)
        run_remaining_stages(plan, scratch)
        x, y = plan.chirps[1 - inverse, 0], plan.chirps[1 - inverse, 1]
        for i in range(len(x)):
            total = imaginary[i] * x[i] - real[i] * y[i]
            out[i] = total if mode == OVERWRITE else out[i] + total
        return
    if inverse:
        for i in range(2 * point_count):
            out[i] = real[plan.output_indices[i]]
        for i in range(point_count * shift):
            out[2 * i + 1] = -out[2 * i + 1]
        return
    real[point_count], imaginary[point_count] = real[0], imaginary[0]
    for half in range(2):
        weights, coefficients = plan.weights[half], out[half * point_count :]
        for j in range(point_count):
            direct, mirrored = np.uintp(j + shift), np.uintp(point_count - shift - j)
            total = weights[0, j] * real[direct] + weights[1, j] * imaginary[direct]
            total += weights[2, j] * real[mirrored] + weights[3, j] * imaginary[mirrored]
            coefficients[j] = total if mode == OVERWRITE else coefficients[j] + total
