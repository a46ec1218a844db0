"""The IHT loop in numba: one image or block at a time, held in cache through all iterations.

An iteration changes the estimate only at the positions that it or the previous one flagged. So the spectrum is updated
by the transform of that sparse change, and the signal is synthesised from the list of kept coefficients.
"""

from typing import Any

import numpy as np
from numba import njit

from l0defense.recovery.kernels.cpu_selection import compute_keys, find_nth_largest, find_threshold
from l0defense.recovery.kernels.cpu_transforms import apply_transform
from l0defense.recovery.kernels.simd import (
    ACCUMULATE,
    JIT_OPTIONS,
    OVERWRITE,
    Array,
    compile_helper,
    decode_magnitude,
    encode_magnitude,
    list_at_least,
)

# Updates accumulate rounding errors. The spectrum is recomputed after this many of them, and after a change that
# exceeds this multiple of the clip threshold, which would cancel most digits of the sum.
MAX_UPDATE_COUNT, MAX_RELATIVE_CHANGE = 16, 4


@compile_helper
def copy_rows(source: Array, source_stride: int, out: Array, out_stride: int, row_count: int, width: int) -> None:
    if source_stride == width and out_stride == width:
        row_count, width = 1, row_count * width
    for row in range(row_count):
        source_offset, out_offset = np.uintp(row * source_stride), np.uintp(row * out_stride)
        for i in range(np.uintp(width)):
            out[out_offset + i] = source[source_offset + i]


@compile_helper
def compute_residual_keys(observed: Array, signal: Array, padding: Array, keys: Array) -> None:
    """Set ``keys`` to each position's largest ``abs(observed - signal)`` over channels."""
    first_observed, first_signal = observed[0], signal[0]
    for i in range(len(keys)):
        keys[i] = encode_magnitude(first_observed[i] - first_signal[i]) | padding[i]
    for c in range(1, len(observed)):
        observed_channel, signal_channel = observed[c], signal[c]
        for i in range(len(keys)):
            keys[i] = max(keys[i], encode_magnitude(observed_channel[i] - signal_channel[i])) | padding[i]


@compile_helper
def compute_squared_norms(observed: Array, signal: Array, scale: Any, out: Array) -> None:
    for c in range(len(observed)):
        observed_channel, signal_channel = observed[c], signal[c]
        for i in range(len(observed_channel)):
            residual = (observed_channel[i] - signal_channel[i]) * scale
            out[i] = out[i] + residual * residual if c else residual * residual


@njit(cache=True, **JIT_OPTIONS)
def solve_range(
    begin: int,
    end: int,
    workspace: Any,
    layout: Any,
    plan: Any,
    inputs: Array,
    initial_estimates: Array,
    budgets: Array,
    k: int,
    iterations: int,
    clip: bool,
    soft: bool,
    repair: bool,
    signals: Array,
    spectra: Array,
    kept_masks: Array,
    corruption_masks: Array,
) -> None:
    """Solve images ``begin`` to ``end`` of ``inputs``, shaped ``(N, C, n)``.

    The loop starts from ``initial_estimates``, or from ``inputs`` if they are empty, clamped to the clip threshold if
    ``clip`` is set. ``kept_masks`` and ``corruption_masks`` receive the supports of the last ``len(kept_masks)``
    iterations, and ``spectra`` the last coefficients if there are any. These three outputs must be zero on entry.
    """
    channels, scratch, keys, thresholds, index_lists, index_scratch = workspace
    observed, estimate, signal, spectrum = channels[0], channels[1], channels[2], channels[3]
    kept, changed, replaced = index_lists[0], index_lists[1], index_lists[2]
    row_count, width, stride, _, padded_indices, flat_indices, padding = layout
    channel_count, position_count, size = inputs.shape[1], inputs.shape[2], len(keys)
    zero, one, unflagged_key = channels.dtype.type(0), channels.dtype.type(1), np.iinfo(keys.dtype).max
    # `thresholds` only warm-start an exact search, so reusing them across images changes no result.
    residual_slot, clip_slot = channel_count, channel_count + 1
    for image_index in range(begin, end):
        t = budgets[image_index]
        for c in range(channel_count):
            copy_rows(inputs[image_index, c], width, observed[c], stride, row_count, width)
            if len(initial_estimates):
                copy_rows(initial_estimates[image_index, c], width, estimate[c], stride, row_count, width)
            else:
                copy_rows(observed[c], stride, estimate[c], stride, row_count, stride)
        clip_threshold, replaced_count = zero, 0
        if clip or t > 0 or iterations > 1:
            for c in range(channel_count):
                channel = signal[c]
                for i in range(size):
                    channel[i] = 0
            compute_residual_keys(observed, signal, padding, keys)
            thresholds[clip_slot] = find_nth_largest(keys, t + 1, np.int64(thresholds[clip_slot]))
            clip_threshold = decode_magnitude(thresholds[clip_slot])
        for c in range(channel_count if clip else 0):
            channel = estimate[c]
            for i in range(size):
                channel[i] = min(max(channel[i], -clip_threshold), clip_threshold) if channel[i] == channel[i] else zero
        if (iterations > 1 or repair) and (clip or len(initial_estimates) > 0):
            compute_residual_keys(observed, estimate, padding, keys)
            replaced_count = list_at_least(keys, 1, replaced)
        scale, max_change = one / clip_threshold if clip_threshold > 0 else one, MAX_RELATIVE_CHANGE * clip_threshold

        changed_count, is_incremental = 0, False
        for iteration in range(iterations):
            record_index, is_last = iteration - iterations + len(kept_masks), iteration == iterations - 1
            for c in range(channel_count):
                out = coefficients = spectrum[c]
                values, indices, count, mode = estimate[c], padded_indices, position_count, OVERWRITE
                if is_incremental:  # `signal` holds the change of the estimate.
                    values, indices, count, mode = signal[c], changed, changed_count, ACCUMULATE
                for inverse in range(2):
                    if inverse:
                        compute_keys(coefficients, padding, keys)
                        thresholds[c] = find_threshold(keys, k, np.int64(thresholds[c]))
                        count = list_at_least(keys, thresholds[c], kept)
                        values, indices, out, mode = coefficients, kept, signal[c], OVERWRITE
                    apply_transform(plan, inverse, values, indices, count, out, mode, scratch, index_scratch)
                for entry in range(k if record_index >= 0 else 0):
                    kept_masks[record_index, image_index, c, flat_indices[kept[entry]]] = 1
                    if is_last:
                        spectra[image_index, c, flat_indices[kept[entry]]] = coefficients[kept[entry]]
            if is_last and not repair and record_index < 0:
                break

            if soft or channel_count == 1:
                compute_residual_keys(observed, signal, padding, keys)
            else:
                compute_squared_norms(observed, signal, scale, scratch[0])
                compute_keys(scratch[0], padding, keys)
            if soft:
                thresholds[residual_slot] = find_nth_largest(keys, t + 1, np.int64(thresholds[residual_slot]))
                # One less includes the keys that lost a tie, since any of them can hold the pivot.
                threshold = max(thresholds[residual_slot] - 1, 1)
            else:
                threshold = thresholds[residual_slot] = find_threshold(keys, t, np.int64(thresholds[residual_slot]))
            max_residual = decode_magnitude(thresholds[residual_slot])
            for entry in range(replaced_count):
                key = keys[replaced[entry]]
                keys[replaced[entry]] = key if key >= threshold else unflagged_key
            changed_count, replaced_count = list_at_least(keys, threshold, changed), 0
            for entry in range(changed_count):
                replaced[np.uintp(replaced_count)] = changed[entry]
                replaced_count += keys[changed[entry]] != unflagged_key

            is_incremental, needs_pivot = (iteration + 1) % MAX_UPDATE_COUNT != 0, soft and max_residual > 0
            for c in range(channel_count):
                observed_channel, signal_channel, estimate_channel = observed[c], signal[c], estimate[c]
                for entry in range(changed_count):
                    index = changed[entry]
                    original, replacement, code = observed_channel[index], signal_channel[index], 1
                    is_flagged = keys[index] != unflagged_key
                    if soft:
                        residual = original - replacement
                        is_flagged, code = not abs(residual) <= max_residual, -1 if residual < 0 else 1
                        replacement += -max_residual if residual < 0 else max_residual
                        if record_index >= 0 and needs_pivot and abs(residual) == max_residual:
                            corruption_masks[record_index, image_index, c, flat_indices[index]] = 2 * code
                            needs_pivot = False
                    if record_index >= 0 and is_flagged:
                        corruption_masks[record_index, image_index, c if soft else 0, flat_indices[index]] = code
                    value = replacement if is_flagged else original
                    change, estimate_channel[index] = value - estimate_channel[index], value
                    is_incremental &= abs(change) < max_change
                    if not is_last:
                        signal_channel[index] = change
        for c in range(channel_count):
            copy_rows(estimate[c] if repair else signal[c], stride, signals[image_index, c], width, row_count, width)
