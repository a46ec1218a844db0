"""Separable transforms of sparse input in the numba kernel, as one matrix product per axis.

The last axis costs one matrix row for each listed entry, and each other axis skips the rows without an entry.
Columns with many nonzero rows use the fast DCT instead.
"""

from typing import Any

import numpy as np

from l0defense.recovery.kernels.cpu_columns import transform_from_tables, transform_unrolled
from l0defense.recovery.kernels.simd import (
    ACCUMULATE,
    OVERWRITE,
    SENTINEL_INDEX,
    VECTOR_BYTES,
    Array,
    Integer,
    multiply_matrices,
    multiply_sparse_row,
)


def apply_matrix_transform(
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
    """See :func:`l0defense.recovery.kernels.cpu_transforms.apply_transform`."""
    depth, height, width, stride = plan.depth, plan.height, plan.width, plan.stride
    plane_size, one, overwrite = height * stride, np.intp(1), np.intp(OVERWRITE)
    rows, planes, separable, width_matrix = scratch[0], scratch[1], scratch[2], plan.width_matrices[inverse]
    row_indices, plane_indices, columns = index_scratch[0], index_scratch[1], plan.columns
    lane_count = np.uint32(VECTOR_BYTES * 8 // np.finfo(out.dtype).bits)
    term_count, target, target_mode = len(plan.term_indices), out, mode
    if term_count and inverse:
        for i in range(len(out)):
            separable[i] = 0
        for term in range(term_count):
            term_indices, term_weights = plan.term_indices[term], plan.term_weights[term]
            for entry in range(count):
                separable[term_indices[indices[entry]]] += term_weights[indices[entry]] * values[indices[entry]]
        values, indices, count = separable, index_scratch[2], 0
        for i in range(len(out)):
            indices[np.uintp(count)] = i
            count += separable[i] != 0
        indices[count] = SENTINEL_INDEX
    elif term_count or (depth * height == 1 and mode == ACCUMULATE):
        target, target_mode = separable, overwrite

    if depth * height == 1:
        multiply_sparse_row(values, indices, 0, 0, width_matrix, target, stride)
        for i in range(stride if mode == ACCUMULATE else 0):
            out[i] += target[i]
        return

    is_dense = count == depth * height * width
    if is_dense:
        multiply_matrices(
            values, stride, one, width_matrix, plan.all_indices, width, rows, depth * height, stride, overwrite
        )
    elif columns.min_row_count <= height:
        for i in range(len(out)):
            rows[i] = 0
    entry, plane_count = 0, 0
    for plane_index in range(depth):
        plane_start, row_count = plane_index * plane_size, 0
        while indices[entry] < plane_start + plane_size:
            row = row_indices[row_count] = plan.row_indices[indices[entry] // lane_count]
            row_start, row_count = plane_start + row * stride, row_count + 1
            if is_dense:
                entry += width
            else:
                entry = multiply_sparse_row(values, indices, entry, row_start, width_matrix, rows, stride)
        if depth > 1 and row_count == 0:
            continue
        plane_indices[plane_count] = plane_index
        plane_count += 1
        source, matrix = rows[plane_start:], plan.height_matrices[inverse]
        plane, plane_mode = (planes[plane_start:], overwrite) if depth > 1 else (target, target_mode)
        if row_count < columns.min_row_count:
            multiply_matrices(matrix, one, height, source, row_indices, row_count, plane, height, stride, plane_mode)
            continue
        is_unrolled = columns.min_row_count == 0
        for i in range(plane_size if plane_mode == OVERWRITE and not (is_unrolled and inverse) else 0):
            plane[i] = 0
        if is_unrolled:
            transform_unrolled(height, inverse, source, plane)
        else:
            transform_from_tables(columns, inverse, source, scratch[3], plane, height, stride)
    if depth > 1:
        matrix = plan.depth_matrices[inverse]
        multiply_matrices(
            matrix, one, depth, planes, plane_indices, plane_count, target, depth, plane_size, target_mode
        )

    for term in range(0 if inverse else term_count):
        term_indices, term_weights, is_first = (
            plan.term_indices[term],
            plan.term_weights[term],
            term == 0 and mode == OVERWRITE,
        )
        for i in range(len(out)):
            product = term_weights[i] * separable[term_indices[i]]
            out[i] = product if is_first else out[i] + product
