"""The loops that numba does not vectorise well, written with LLVM's portable vector types."""

import functools
import itertools
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils, config
from numba.extending import intrinsic

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32
UNROLL_COUNT = 4  # Vectors per step of a loop. The length of a key array is a multiple of this many vectors.
SENTINEL_INDEX = 2**32 - 1  # Terminates an index list.
INDEX_GROUP_SIZE = 8  # Indices that `list_at_least` stores at once, so it writes up to this many past the sentinel.
# How a matrix product is written to its output; see `build_tiled_matmul`.
OVERWRITE, ACCUMULATE = range(2)

Array = Any
Integer = int | np.intp  # numba compiles a function again for each literal, which `np.intp(literal)` avoids.
# The caller owns all memory, so reference counting is off: it would cost more than the small loops do.
JIT_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
compile_helper = njit(no_cpython_wrapper=True, **JIT_OPTIONS)
# For a function of a plan. A call would copy some hundred words, which takes as long as a small transform.
INLINE_OPTIONS = JIT_OPTIONS | {"no_cpython_wrapper": True, "forceinline": True}
compile_inline = njit(**INLINE_OPTIONS)
INDEX_TYPE = ir.IntType(types.intp.bitwidth)


class VectorBuilder:
    """Emits operations on vectors of ``dtype``. An offset counts elements and needs no alignment."""

    def __init__(self, context: Any, builder: Any, dtype: Any, lane_count: int | None = None) -> None:
        self.builder, self.lane_count = builder, lane_count or VECTOR_BYTES * 8 // dtype.bitwidth
        self.type = ir.VectorType(context.get_value_type(dtype), self.lane_count)
        self.suffix = f"v{self.lane_count}{'f' if isinstance(dtype, types.Float) else 'i'}{dtype.bitwidth}"
        self.zero = ir.Constant(self.type, None)

    def _get_pointer(self, data: Any, offset: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(data, [offset]), self.type.as_pointer())

    def load(self, data: Any, offset: Any) -> Any:
        return self.builder.load(self._get_pointer(data, offset), align=4)

    def store(self, vector: Any, data: Any, offset: Any) -> None:
        self.builder.store(vector, self._get_pointer(data, offset), align=4)

    def broadcast(self, scalar: Any) -> Any:
        undefined = ir.Constant(self.type, ir.Undefined)
        first = self.builder.insert_element(undefined, scalar, ir.IntType(32)(0))
        mask = ir.Constant(ir.VectorType(ir.IntType(32), self.lane_count), None)
        return self.builder.shuffle_vector(first, undefined, mask)

    def load_broadcast(self, data: Any, offset: Any) -> Any:
        return self.broadcast(self.builder.load(self.builder.gep(data, [offset])))

    def call_intrinsic(self, name: str, result_type: Any, *vectors: Any) -> Any:
        function_type = ir.FunctionType(result_type, [self.type] * len(vectors))
        function = cgutils.get_or_insert_function(self.builder.module, function_type, f"llvm.{name}.{self.suffix}")
        return self.builder.call(function, vectors)

    def multiply_add(self, a: Any, b: Any, addend: Any) -> Any:
        return self.call_intrinsic("fmuladd", self.type, a, b, addend)

    def create_accumulators(self, count: int) -> list[Any]:
        return [cgutils.alloca_once_value(self.builder, self.zero) for _ in range(count)]

    def accumulate_products(self, accumulators: list[Any], factor: Any, vectors: list[Any]) -> None:
        for accumulator, vector in zip(accumulators, vectors, strict=True):
            self.builder.store(self.multiply_add(factor, vector, self.builder.load(accumulator)), accumulator)


def unpack_arguments(context: Any, builder: Any, kinds: Any, args: Any) -> list[Any]:
    """Return the arguments of an intrinsic, with each array replaced by the pointer to its data."""
    return [
        context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
        for kind, value in zip(kinds, args, strict=True)
    ]


def emit_loop(builder: Any, end: Any, step: int) -> Any:
    """Return a context manager that emits ``range(0, end, step)`` and yields the index and the iteration number."""
    return cgutils.for_range_slice(builder, INDEX_TYPE(0), end, INDEX_TYPE(step))


def get_clamped_indices(builder: Any, first: Any, count: int, step: int, end: Any) -> list[Any]:
    """Return ``count`` indices from ``first``. A partial tile repeats the last index before ``end``."""
    last = builder.sub(end, INDEX_TYPE(step))
    indices = [builder.add(first, INDEX_TYPE(n * step)) for n in range(1, count)]
    return [first, *(builder.select(builder.icmp_signed("<", index, last), index, last) for index in indices)]


def _load_index(builder: Any, indices: Any, offset: Any) -> Any:
    return builder.zext(builder.load(builder.gep(indices, [offset])), INDEX_TYPE)


def build_tiled_matmul(tile_rows: int, tile_vectors: int) -> Any:
    """Build ``multiply_tiles(a, row_stride, depth_stride, b, indices, depth, out, height, width, mode)``.

    Row ``i`` of the product is ``sum(a[i * row_stride + p * depth_stride] * b[p] for p in indices[:depth])``. The
    arrays are flat, and the ``width`` of ``b`` and ``out`` is a multiple of the tile's. ``mode`` is ``OVERWRITE`` or
    ``ACCUMULATE``.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        arguments = unpack_arguments(context, builder, signature.args, args)
        a, row_stride, depth_stride, b, indices, depth, out, height, width, mode = arguments
        vectors = VectorBuilder(context, builder, signature.args[0].dtype)

        def get_addresses(data: Any, rows: list[Any], left: Any) -> list[tuple[Any, Any]]:
            starts = [builder.gep(data, [builder.add(builder.mul(row, width), left)]) for row in rows]
            return [(start, INDEX_TYPE(n * vectors.lane_count)) for n in range(tile_vectors) for start in starts]

        with (
            emit_loop(builder, width, tile_vectors * vectors.lane_count) as (left, _),
            emit_loop(builder, height, tile_rows) as (top, _),
        ):
            rows = get_clamped_indices(builder, top, tile_rows, 1, height)
            starts = [builder.gep(a, [builder.mul(row, row_stride)]) for row in rows]
            accumulators = [vectors.create_accumulators(tile_rows) for _ in range(tile_vectors)]
            with cgutils.for_range(builder, depth) as loop:
                index = _load_index(builder, indices, loop.index)
                factors = [vectors.load_broadcast(start, builder.mul(index, depth_stride)) for start in starts]
                for totals, address in zip(accumulators, get_addresses(b, [index], left), strict=True):
                    vectors.accumulate_products(totals, vectors.load(*address), factors)
            tile = list(zip(itertools.chain(*accumulators), get_addresses(out, rows, left), strict=True))
            # A partial tile repeats a row, so all loads precede the first store.
            with builder.if_then(builder.icmp_signed("==", mode, INDEX_TYPE(ACCUMULATE))):
                for total, address in tile:
                    builder.store(builder.fadd(builder.load(total), vectors.load(*address)), total)
            for total, address in tile:
                vectors.store(builder.load(total), *address)

    @intrinsic
    def multiply_tiles(
        _: Any,
        a: Any,
        row_stride: Any,
        depth_stride: Any,
        b: Any,
        indices: Any,
        depth: Any,
        out: Any,
        height: Any,
        width: Any,
        mode: Any,
    ) -> Any:
        size = types.intp
        return types.void(a, size, size, b, indices, size, out, size, size, size), emit_code

    return multiply_tiles


# Register tiles by their width in vectors: AVX-512 has 32 vector registers and others 16.
_multiply_wide_tiles = build_tiled_matmul(4 if VECTOR_BYTES == 64 else 3, 4)
_multiply_medium_tiles = build_tiled_matmul(8 if VECTOR_BYTES == 64 else 4, 2)
_multiply_narrow_tiles = build_tiled_matmul(8, 1)


@compile_helper
def multiply_matrices(
    a: Array,
    row_stride: int,
    depth_stride: int,
    b: Array,
    indices: Array,
    depth: int,
    out: Array,
    height: int,
    width: int,
    mode: int,
) -> None:
    """See :func:`build_tiled_matmul`."""
    row_bytes = width * b.itemsize
    if row_bytes & (4 * VECTOR_BYTES - 1) == 0:
        _multiply_wide_tiles(a, row_stride, depth_stride, b, indices, depth, out, height, width, mode)
    elif row_bytes & (2 * VECTOR_BYTES - 1) == 0:
        _multiply_medium_tiles(a, row_stride, depth_stride, b, indices, depth, out, height, width, mode)
    else:
        _multiply_narrow_tiles(a, row_stride, depth_stride, b, indices, depth, out, height, width, mode)


@intrinsic
def multiply_sparse_row(
    _: Any, values: Any, indices: Any, first_entry: Any, row_start: Any, matrix: Any, out: Any, width: Any
) -> Any:
    """Multiply one sparse row by ``matrix``, and return the entry of ``indices`` at which the next row begins.

    The row's entries are the ascending ``indices[first_entry:]`` below ``row_start + width``. For those,
    ``out[row_start : row_start + width] = sum(values[index] * matrix[index - row_start])``.
    """

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        arguments = unpack_arguments(context, builder, signature.args, args)
        values, indices, first_entry, row_start, matrix, out, width = arguments
        vectors = VectorBuilder(context, builder, signature.args[0].dtype)
        entry = cgutils.alloca_once_value(builder, first_entry)
        with emit_loop(builder, width, UNROLL_COUNT * vectors.lane_count) as (left, _):
            columns = get_clamped_indices(builder, left, UNROLL_COUNT, vectors.lane_count, width)
            accumulators = vectors.create_accumulators(UNROLL_COUNT)
            builder.store(first_entry, entry)
            condition, body, end = (builder.append_basic_block() for _ in range(3))
            builder.branch(condition)
            builder.position_at_end(condition)
            index = _load_index(builder, indices, builder.load(entry))
            builder.cbranch(builder.icmp_signed("<", index, builder.add(row_start, width)), body, end)
            builder.position_at_end(body)
            matrix_row = builder.gep(matrix, [builder.mul(builder.sub(index, row_start), width)])
            right = [vectors.load(matrix_row, column) for column in columns]
            vectors.accumulate_products(accumulators, vectors.load_broadcast(values, index), right)
            builder.store(builder.add(builder.load(entry), INDEX_TYPE(1)), entry)
            builder.branch(condition)
            builder.position_at_end(end)
            for column, total in zip(columns, accumulators, strict=True):
                vectors.store(builder.load(total), out, builder.add(row_start, column))
        return builder.load(entry)

    size = types.intp
    return size(values, indices, size, size, matrix, out, size), emit_code


@intrinsic
def count_at_least(_: Any, keys: Any, bound: Any) -> Any:
    """Count the signed integer ``keys`` that are at least ``bound``."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, vectors = (
            context.make_array(keys)(context, builder, args[0]),
            VectorBuilder(context, builder, keys.dtype),
        )
        bounds, counts = vectors.broadcast(args[1]), vectors.create_accumulators(UNROLL_COUNT)
        with emit_loop(builder, array.nitems, UNROLL_COUNT * vectors.lane_count) as (offset, _):
            for n, count in enumerate(counts):
                values = vectors.load(array.data, builder.add(offset, INDEX_TYPE(n * vectors.lane_count)))
                is_below = builder.sext(builder.icmp_signed("<", values, bounds), vectors.type)
                builder.store(builder.add(builder.load(count), is_below), count)
        total = functools.reduce(builder.add, map(builder.load, counts))
        negated_count = builder.sext(vectors.call_intrinsic("vector.reduce.add", args[1].type, total), INDEX_TYPE)
        return builder.add(array.nitems, negated_count)

    return types.intp(keys, keys.dtype), emit_code


@intrinsic
def find_min_at_least(_: Any, keys: Any, bound: Any) -> Any:
    """Return the smallest of the ``keys`` that are at least ``bound``. There must be one, and ``bound >= 0``."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, vectors = (
            context.make_array(keys)(context, builder, args[0]),
            VectorBuilder(context, builder, keys.dtype),
        )
        bounds = vectors.broadcast(args[1])
        minima = [cgutils.alloca_once_value(builder, vectors.type(-1)) for _ in range(UNROLL_COUNT)]
        with emit_loop(builder, array.nitems, UNROLL_COUNT * vectors.lane_count) as (offset, _):
            for n, minimum in enumerate(minima):
                values = vectors.load(array.data, builder.add(offset, INDEX_TYPE(n * vectors.lane_count)))
                excess = builder.sub(values, bounds)  # A negative excess is a large unsigned one.
                builder.store(vectors.call_intrinsic("umin", vectors.type, builder.load(minimum), excess), minimum)
        minimum = functools.reduce(
            functools.partial(vectors.call_intrinsic, "umin", vectors.type), map(builder.load, minima)
        )
        return builder.add(args[1], vectors.call_intrinsic("vector.reduce.umin", args[1].type, minimum))

    return keys.dtype(keys, keys.dtype), emit_code


@intrinsic
def list_at_least(_: Any, keys: Any, bound: Any, indices: Any) -> Any:
    """Write the ascending ``indices`` of the ``keys`` that reach ``bound``, and the sentinel. Return their count."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, out = (context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 2))
        key_vectors, index_vectors, byte_vectors = (
            VectorBuilder(context, builder, dtype, INDEX_GROUP_SIZE)
            for dtype in (keys.dtype, types.uint32, types.uint8)
        )
        # Row `mask` of the table starts with the lanes whose bit is clear in `mask`.
        lanes = range(INDEX_GROUP_SIZE)
        rows = (sorted(lanes, key=lambda lane: mask >> lane & 1) for mask in range(1 << INDEX_GROUP_SIZE))
        table = context.insert_const_bytes(builder.module, b"".join(map(bytes, rows)), "l0defense_lane_table")
        table = builder.bitcast(table, byte_vectors.type.as_pointer())
        bounds, count = key_vectors.broadcast(args[1]), cgutils.alloca_once_value(builder, INDEX_TYPE(0))
        offsets = range(0, UNROLL_COUNT * VECTOR_BYTES * 8 // keys.dtype.bitwidth, INDEX_GROUP_SIZE)
        with emit_loop(builder, array.nitems, offsets.stop) as (start, _):
            groups = [key_vectors.load(array.data, builder.add(start, INDEX_TYPE(offset))) for offset in offsets]
            are_below = [builder.icmp_signed("<", group, bounds) for group in groups]
            mask_type = ir.IntType(INDEX_GROUP_SIZE)
            common_mask = builder.bitcast(functools.reduce(builder.and_, are_below), mask_type)
            with builder.if_then(builder.icmp_signed("!=", common_mask, mask_type(-1))):
                starts = index_vectors.broadcast(builder.trunc(start, ir.IntType(32)))
                for offset, is_below in zip(offsets, are_below, strict=True):
                    mask = builder.zext(builder.bitcast(is_below, mask_type), INDEX_TYPE)
                    lanes = builder.zext(builder.load(builder.gep(table, [mask]), align=1), index_vectors.type)
                    selected = builder.add(builder.add(starts, index_vectors.type(offset)), lanes)
                    index_vectors.store(selected, out.data, builder.load(count))
                    selected_count = builder.sub(INDEX_TYPE(INDEX_GROUP_SIZE), builder.ctpop(mask))
                    builder.store(builder.add(builder.load(count), selected_count), count)
        builder.store(ir.IntType(32)(SENTINEL_INDEX), builder.gep(out.data, [builder.load(count)]))
        return builder.load(count)

    return types.intp(keys, keys.dtype, indices), emit_code


@intrinsic
def encode_magnitude(_: Any, value: Any) -> Any:
    """Return the bits of ``abs(value)`` as an integer, which sorts as the magnitude does. NaN counts as infinity."""
    key = types.Integer.from_bitwidth(value.bitwidth)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integer = context.get_value_type(key)
        bits = builder.and_(builder.bitcast(args[0], integer), integer(key.maxval))
        infinity = builder.bitcast(args[0].type(float("inf")), integer)
        return builder.select(builder.icmp_signed("<", bits, infinity), bits, infinity)

    return key(value), emit_code


@intrinsic
def decode_magnitude(_: Any, key: Any) -> Any:
    """The inverse of :func:`encode_magnitude`."""
    value = types.float32 if key.bitwidth == 32 else types.float64

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(value))

    return value(key), emit_code
