"""The fast DCT of all columns of a plane in the numba kernel. Each operation combines whole rows.

The most common sizes have straight-line code, which keeps a column in registers. Others apply the same factors from
tables.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from l0defense.recovery.kernels.dct_factors import Factorization, factorize_dct
from l0defense.recovery.kernels.simd import (
    INDEX_TYPE,
    OVERWRITE,
    VECTOR_BYTES,
    Array,
    VectorBuilder,
    compile_helper,
    emit_loop,
    multiply_matrices,
    unpack_arguments,
)

# The stride of each height's straight-line code, which is that of a square. In float32 only, to limit the compile time.
UNROLLED_STRIDES = {height: height + -height % (VECTOR_BYTES // 4) for height in (8, 16, 28, 32)}
MAX_BLOCK_SIZE = 20
ROTATION_COST = 3  # Of one rotated row, in the time that a dense product takes to add one row to another.


class ColumnPlan(NamedTuple):
    """The tables of :class:`Factorization`. Arrays are indexed by ``inverse`` first."""

    min_row_count: int
    """A dense product is faster on a plane that has fewer nonzero rows."""
    first_rotation_counts: np.ndarray
    rotation_rows: np.ndarray
    rotations: np.ndarray
    block_rows: np.ndarray
    block_matrices: np.ndarray
    """Flat ``[input row, output row within its block]``. The blocks write consecutive rows."""
    output_rows: np.ndarray


def _tabulate(factors: Factorization) -> list[Any]:
    block_rows = np.array([slots for slots, _ in factors.blocks])
    rows = np.argsort(block_rows.ravel())
    return [
        len(factors.first_rotations),
        [slots for slots, _ in factors.first_rotations] + [rows[slots] for slots, _ in factors.last_rotations],
        [matrix for _, matrix in factors.first_rotations + factors.last_rotations],
        block_rows,
        np.concatenate([matrix.T for _, matrix in factors.blocks])[rows].ravel(),
        rows[factors.output_slots],
    ]


def create_column_plan(transform: str, height: int, stride: int, dtype: np.dtype) -> ColumnPlan:
    """``min_row_count`` is 0 if the size has straight-line code, and exceeds it if there is no fast transform."""
    has_factors = transform == "dct" and height % 2 == 0
    factors = factorize_dct(height, min(MAX_BLOCK_SIZE, height // 2)) if has_factors else factorize_dct(2, 1)
    counts, rotation_rows, rotations, block_rows, matrices, output_rows = zip(
        _tabulate(factors), _tabulate(factors.transpose()), strict=True
    )
    min_row_count = block_rows[0].shape[1] + ROTATION_COST * (2 * len(rotations[0]) // height + 2)
    return ColumnPlan(
        height + 1
        if not has_factors
        else 0
        if UNROLLED_STRIDES.get(height) == stride and dtype == np.float32
        else min_row_count,
        np.array(counts, np.intp),
        np.array(rotation_rows, np.uint32),
        np.array(rotations, dtype),
        np.array(block_rows, np.uint32),
        np.array(matrices, dtype),
        np.array(output_rows, np.uint32),
    )


def _emit_factors(vectors: VectorBuilder, factors: Factorization, load_row: Any) -> list[Any]:
    """Return, for each output, a function that emits it as a scale and a vector.

    Deferring the scales leaves one instruction for each further term of a sum. Emitting on demand limits spills.
    """

    def emit_sum(weights: np.ndarray, inputs: list[Any]) -> tuple[float, Any]:
        terms = [
            (weight * emit()[0], emit()[1]) for weight, emit in zip(weights, inputs, strict=True) if abs(weight) > 1e-9
        ]
        (scale, total), *others = sorted(terms, key=lambda term: -abs(term[0]))
        for weight, vector in others:
            ratio = (
                math.copysign(1, weight / scale)
                if math.isclose(abs(weight), abs(scale), rel_tol=1e-15)
                else weight / scale
            )
            total = vectors.multiply_add(vectors.type(float(ratio)), vector, total)
        return scale, total

    def emit_factor(matrix: np.ndarray, inputs: list[Any]) -> list[tuple[float, Any]]:
        return [emit_sum(weights, inputs) for weights in matrix]

    values: list[Any] = [
        functools.cache(lambda row=row: (1.0, load_row(row))) for row in range(len(factors.output_slots))
    ]
    for slots, matrix in (*factors.first_rotations, *factors.blocks, *factors.last_rotations):
        emit_outputs = functools.cache(functools.partial(emit_factor, matrix, [values[slot] for slot in slots]))
        for output, slot in enumerate(slots):
            values[slot] = lambda emit_outputs=emit_outputs, output=output: emit_outputs()[output]
    return [values[slot] for slot in factors.output_slots]


def _emit_columns(vectors: VectorBuilder, factors: Factorization, accumulates: bool, arguments: list[Any]) -> None:
    (source, out), builder, stride = arguments, vectors.builder, UNROLLED_STRIDES[len(factors.output_slots)]
    with emit_loop(builder, INDEX_TYPE(stride), vectors.lane_count) as (left, _):
        source_column, out_column = builder.gep(source, [left]), builder.gep(out, [left])
        outputs = _emit_factors(vectors, factors, lambda row: vectors.load(source_column, INDEX_TYPE(row * stride)))
        for row in np.argsort(factors.output_slots).tolist():
            (scale, vector), offset = outputs[row](), INDEX_TYPE(row * stride)
            addend = vectors.load(out_column, offset) if accumulates else vectors.type(-0.0)
            vectors.store(vectors.multiply_add(vectors.type(float(scale)), vector, addend), out_column, offset)


@intrinsic
def transform_unrolled(_: Any, height: Any, inverse: Any, source: Any, out: Any) -> Any:
    """Add the DCT of the columns of ``source`` to ``out``, or overwrite ``out`` with their ``inverse`` DCT."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        height, inverse, *arguments = unpack_arguments(context, builder, signature.args, args)
        vectors = VectorBuilder(context, builder, source.dtype)
        for candidate in UNROLLED_STRIDES if source.dtype == types.float32 else ():
            factors = factorize_dct(candidate, 2, fold_odd_blocks=True)
            with (
                builder.if_then(builder.icmp_signed("==", height, INDEX_TYPE(candidate))),
                builder.if_else(builder.icmp_signed("==", inverse, INDEX_TYPE(0))) as (forward, backward),
            ):
                with forward:
                    _emit_columns(vectors, factors, True, arguments)
                with backward:
                    _emit_columns(vectors, factors.transpose(), False, arguments)

    return types.void(types.intp, types.intp, source, out), emit_code


@compile_helper
def rotate_rows(plane: Array, stride: int, rows: Array, rotations: Array) -> None:
    for index in range(len(rows)):
        first, second = np.uintp(rows[index, 0] * stride), np.uintp(rows[index, 1] * stride)
        a, b, c, d = rotations[index, 0, 0], rotations[index, 0, 1], rotations[index, 1, 0], rotations[index, 1, 1]
        for i in range(np.uintp(stride)):
            x, y = plane[first + i], plane[second + i]
            plane[first + i], plane[second + i] = a * x + b * y, c * x + d * y


@compile_helper
def transform_from_tables(
    plan: Any, inverse: int, source: Array, scratch: Array, out: Array, height: int, stride: int
) -> None:
    """Add the DCT or the ``inverse`` DCT of the columns of ``source`` to ``out``. ``source`` is destroyed."""
    first_count, rows, rotations = (
        plan.first_rotation_counts[inverse],
        plan.rotation_rows[inverse],
        plan.rotations[inverse],
    )
    rotate_rows(source, stride, rows[:first_count], rotations)
    block_count, size = plan.block_rows.shape[1:]
    for block in range(block_count):
        matrix, indices, target = (
            plan.block_matrices[inverse],
            plan.block_rows[inverse, block],
            scratch[block * size * stride :],
        )
        multiply_matrices(matrix, np.intp(1), size, source, indices, size, target, size, stride, np.intp(OVERWRITE))
    rotate_rows(scratch, stride, rows[first_count:], rotations[first_count:])
    for row in range(height):
        start, out_start = np.uintp(plan.output_rows[inverse, row] * stride), np.uintp(row * stride)
        for i in range(np.uintp(stride)):
            out[out_start + i] += scratch[start + i]
