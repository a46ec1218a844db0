"""The IHT loop in Triton: one program per image or block, which stays on chip through all iterations.

Tiles are ``(channels, positions)``, with channels and sides padded to powers of two. Products are in full
float32, never TF32.
"""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from l0defense.recovery.iht import IHTConfig
from l0defense.transforms import get_axis_matrix


@triton.jit
def _compute_keys(x: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Return integers that sort as the magnitudes do. NaN counts as infinity, and padding is -1."""
    return tl.where(valid, tl.minimum(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x7F800000), -1)


@triton.jit
def _find_nth_largest(keys: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Find each row's n-th largest key, one bit at a time."""
    threshold = tl.zeros((keys.shape[0], 1), tl.int32)
    for step in range(31):
        candidate = threshold | (0x40000000 >> step)
        threshold = tl.where(tl.sum((keys >= candidate).to(tl.int32), 1, keep_dims=True) >= n, candidate, threshold)
    return threshold


@triton.jit
def _mask_largest(keys: tl.tensor, count: tl.tensor) -> tl.tensor:
    threshold = _find_nth_largest(keys, count)
    above, tied = keys > threshold, keys == threshold
    remaining_count = count - tl.sum(above.to(tl.int32), 1, keep_dims=True)
    return above | (tied & (tl.cumsum(tied.to(tl.int32), 1) <= remaining_count))


@triton.jit
def _compute_clip_threshold(x: tl.tensor, valid: tl.tensor, t: tl.tensor) -> tl.tensor:
    return _find_nth_largest(tl.max(_compute_keys(x, valid), 0, keep_dims=True), t + 1).to(tl.float32, bitcast=True)


@triton.jit
def _apply_transform(
    x: tl.tensor, left: tl.tensor, right: tl.tensor, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    y = tl.dot(tl.reshape(x, (CHANNELS * ROWS, COLUMNS)), right, input_precision="ieee")
    broadcast_left = tl.broadcast_to(left[None, :, :], (CHANNELS, ROWS, ROWS))
    z = tl.dot(broadcast_left, tl.reshape(y, (CHANNELS, ROWS, COLUMNS)), input_precision="ieee")
    return tl.reshape(z, (CHANNELS, ROWS * COLUMNS))


@triton.jit
def _load_matrix(pointer: tl.tensor, side: tl.tensor, PADDED: tl.constexpr) -> tl.tensor:
    i, j = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED)[None, :]
    return tl.load(pointer + i * side + j, (i < side) & (j < side), 0.0)


@triton.jit(do_not_specialize=["batch_size", "channel_count", "height", "width", "k", "iterations", "recorded_count"])
def solve_image(
    inputs: tl.tensor,
    initial_estimates: tl.tensor,
    budgets: tl.tensor,
    height_matrix: tl.tensor,
    width_matrix: tl.tensor,
    signals: tl.tensor,
    spectra: tl.tensor,
    kept_masks: tl.tensor,
    corruption_masks: tl.tensor,
    batch_size: tl.tensor,
    channel_count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    iterations: tl.tensor,
    recorded_count: tl.tensor,
    CLIP: tl.constexpr,
    SOFT: tl.constexpr,
    REPAIR: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    image_index = tl.program_id(0).to(tl.int64)
    channel, tile_index = tl.arange(0, CHANNELS)[:, None], tl.arange(0, ROWS * COLUMNS)[None, :]
    row, column, area = tile_index // COLUMNS, tile_index % COLUMNS, height * width
    position, in_bounds = row * width + column, (row < height) & (column < width)
    element_index, valid = channel * area + position, (channel < channel_count) & in_bounds
    offset = image_index * channel_count * area + element_index
    observed, estimate = tl.load(inputs + offset, valid, 0.0), tl.load(initial_estimates + offset, valid, 0.0)
    t = tl.load(budgets + image_index).to(tl.int32)
    vertical, horizontal = _load_matrix(height_matrix, height, ROWS), _load_matrix(width_matrix, width, COLUMNS)
    clip_threshold = _compute_clip_threshold(observed, valid, t)
    scale = tl.where(clip_threshold > 0, clip_threshold, 1.0)
    if CLIP:
        estimate = tl.where(
            estimate == estimate, tl.minimum(tl.maximum(estimate, -clip_threshold), clip_threshold), 0.0
        )
    signal, coefficients = estimate, estimate
    for step in range(iterations):
        record_index = step - iterations + recorded_count
        spectrum = _apply_transform(estimate, vertical, tl.trans(horizontal), CHANNELS, ROWS, COLUMNS)
        kept_mask = _mask_largest(_compute_keys(spectrum, valid), k)
        coefficients = tl.where(kept_mask, spectrum, 0.0)
        signal = _apply_transform(coefficients, tl.trans(vertical), horizontal, CHANNELS, ROWS, COLUMNS)
        residual = tl.where(valid, observed - signal, 0.0)
        recorded_offset = (record_index * batch_size + image_index) * channel_count * area + element_index
        if record_index >= 0:
            tl.store(kept_masks + recorded_offset, kept_mask.to(tl.int8), valid)
        if SOFT:
            residual_threshold = _compute_clip_threshold(residual, valid, t)
            is_unclipped, sign = tl.abs(residual) <= residual_threshold, tl.where(residual < 0, -1, 1)
            estimate = tl.where(is_unclipped, observed, signal + sign * residual_threshold)
            pivot = tl.min(
                tl.where(
                    valid & (tl.abs(residual) == residual_threshold) & (residual_threshold > 0),
                    element_index,
                    0x7FFFFFFF,
                )
            )
            clip_mask = tl.where(element_index == pivot, 2 * sign, tl.where(is_unclipped, 0, sign))
            if record_index >= 0:
                tl.store(corruption_masks + recorded_offset, clip_mask.to(tl.int8), valid)
        else:
            score = residual
            if CHANNELS > 1:
                score = tl.sum((residual / scale) * (residual / scale), 0, keep_dims=True)
            corruption_mask = _mask_largest(_compute_keys(score, in_bounds), t)
            estimate = tl.where(corruption_mask, signal, observed)
            if record_index >= 0:
                tl.store(
                    corruption_masks + (record_index * batch_size + image_index) * area + position,
                    corruption_mask.to(tl.int8),
                    in_bounds,
                )
    tl.store(signals + offset, estimate if REPAIR else signal, valid)
    if recorded_count > 0:
        tl.store(spectra + offset, coefficients, valid)


def compute_tile_shape(channel_count: int, height: int, width: int) -> dict[str, int]:
    """Sides are at least 16, the minimum for ``tl.dot``."""
    rows, columns = (max(16, triton.next_power_of_2(side)) for side in (height, width))
    return {"CHANNELS": triton.next_power_of_2(channel_count), "ROWS": rows, "COLUMNS": columns}


def _get_warp_count(tile: dict[str, int]) -> int:
    """Tuned on an H200. The batch size is ignored, so that an image has the same rounding errors in any batch."""
    area = tile["ROWS"] * tile["COLUMNS"]
    return 8 if area > 1024 else min(max(1, tile["CHANNELS"] * area // 512), 4)


def launch_kernel(
    observed: Tensor, initial: Tensor | None, t: int | Tensor, recorded_count: int, config: IHTConfig
) -> list[Tensor]:
    """Run the kernel; see :func:`l0defense.recovery.kernels.fused.run_fused_iht` for the contract."""
    batch_size, channel_count, *size = observed.shape
    height, width = (1, *size)[-2:]
    inputs = observed.detach().contiguous()
    initial_estimates = inputs if initial is None else initial.detach().contiguous()
    budgets = t.contiguous() if isinstance(t, Tensor) else inputs.new_full((batch_size,), t, dtype=torch.int64)
    matrices = [get_axis_matrix(config.transform, side, inputs.dtype, inputs.device) for side in (height, width)]
    signal, spectra = (
        torch.empty_like(inputs),
        inputs.new_empty((batch_size if recorded_count else 0, channel_count, *size)),
    )
    kept_masks, corruption_masks = (
        inputs.new_empty((recorded_count, batch_size, n, *size), dtype=torch.int8)
        for n in (channel_count, channel_count if config.soft else 1)
    )
    tile = compute_tile_shape(channel_count, height, width)
    if batch_size:
        with torch.cuda.device(inputs.device) if inputs.is_cuda else nullcontext():
            solve_image[(batch_size,)](
                *(inputs, initial_estimates, budgets, *matrices, signal, spectra, kept_masks, corruption_masks),
                *(batch_size, channel_count, height, width, config.k, config.iterations, recorded_count),
                CLIP=initial is None,
                SOFT=config.soft,
                REPAIR=config.repair,
                **tile,
                num_warps=_get_warp_count(tile),
            )
    return [signal, spectra, kept_masks, corruption_masks] if recorded_count else [signal]
