"""Exact selection in the numba kernel, on integer keys that sort as the magnitudes do.

Padding has the key -1, so it is never selected.
"""

from typing import Any

import numpy as np

from l0defense.recovery.kernels.simd import Array, compile_helper, count_at_least, encode_magnitude, find_min_at_least


@compile_helper
def find_threshold(keys: Array, count: int, initial_threshold: Any) -> Any:
    """Return a threshold that exactly ``count`` keys reach. Keys that lose a tie are decremented.

    An exponential search from ``initial_threshold`` brackets the result, and an interpolation search refines it.
    """
    max_key = np.int64(np.iinfo(keys.dtype).max)
    if count == 0:
        return max_key
    octave_step = float(1 << (23 if keys.itemsize == 4 else 52))  # The step in keys that doubles a magnitude.
    low, high, low_count, high_count = np.int64(-1), max_key, 0, 0
    threshold, pass_count = min(initial_threshold, max_key - 1), 0
    while True:
        selected_count = count_at_least(keys, threshold)
        if selected_count == count:
            return threshold
        is_stalled = selected_count == (low_count if selected_count > count else high_count)
        if selected_count > count:
            low, low_count = threshold, selected_count
        else:
            high, high_count = threshold, selected_count
        if high - low == 1 and low >= 0:
            break
        pass_count += 1
        if low >= 0 and (low_count == count + 1 or (is_stalled and pass_count % 4 != 0)):
            # Exclude the smallest selected key. Interpolation is slow to find a gap of one key, or a tie.
            low = np.int64(find_min_at_least(keys, low))
            threshold = low + 1
        elif low < 0 or high == max_key:
            step = (
                np.int64(min(1.4 * octave_step * abs(selected_count - count) / (selected_count + count), max_key / 2))
                + 1
            )
            threshold = max(high - step, 0) if low < 0 else low + min(step, max_key - 1 - low)
            octave_step *= 1.7
        elif pass_count % 4 == 0:
            threshold = low + (high - low) // 2
        else:
            fraction = (low_count - count) / (low_count - high_count)
            threshold = low + np.int64(min(max(int((high - low) * fraction), 1), int(high - low) - 1))
    excess_count, i = low_count - count, len(keys)
    while excess_count:
        i -= 1
        if keys[i] == low:
            keys[i] -= 1
            excess_count -= 1
    return low


@compile_helper
def compute_keys(values: Array, padding: Array, keys: Array) -> None:
    for i in range(len(keys)):
        keys[i] = encode_magnitude(values[i]) | padding[i]


@compile_helper
def find_nth_largest(keys: Array, n: int, initial_threshold: Any) -> Any:
    """Return the ``n``-th largest key. Keys that lose a tie with it are decremented."""
    return find_min_at_least(keys, find_threshold(keys, n, initial_threshold))
