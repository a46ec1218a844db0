"""The backward pass of the IHT loop in numba, which restates ``_backpropagate`` of ``fused.py`` on index lists."""

from typing import Any

import numpy as np
from numba import njit

from l0defense.recovery.kernels.cpu_loop import copy_rows
from l0defense.recovery.kernels.cpu_transforms import apply_transform
from l0defense.recovery.kernels.simd import JIT_OPTIONS, OVERWRITE, Array, compile_helper, list_at_least


@compile_helper
def list_nonzero(mask: Array, padded_indices: Array, keys: Array, indices: Array) -> int:
    """Write the padded ``indices`` at which ``mask`` is nonzero, and return their count. ``keys[len(mask):]`` is 0."""
    for i in range(len(mask)):
        keys[i] = mask[i] != 0
    count = list_at_least(keys, 1, indices)
    for entry in range(count):
        indices[entry] = padded_indices[indices[entry]]
    return count


@njit(cache=True, **JIT_OPTIONS)
def backpropagate_range(
    begin: int,
    end: int,
    workspace: Any,
    layout: Any,
    plan: Any,
    grad_outputs: Array,
    kept_masks: Array,
    corruption_masks: Array,
    soft: bool,
    repair: bool,
    grad_inputs: Array,
    grad_initial_estimates: Array,
) -> None:
    """Compute the gradients of images ``begin`` to ``end`` from ``grad_outputs``, of shape ``(N, C, n)``."""
    channels, scratch, keys, _, index_lists, index_scratch = workspace
    grad_observed, grad_estimate, grad_signal, grad_spectrum = channels[0], channels[1], channels[2], channels[3, 0]
    row_count, width, stride, _, padded_indices, flat_indices, _ = layout
    channel_count, position_count, zero = grad_outputs.shape[1], grad_outputs.shape[2], channels.dtype.type(0)
    kept, overwrite, last_iteration = index_lists[0], np.intp(OVERWRITE), len(kept_masks) - 1
    for image_index in range(begin, end):
        for c in range(channel_count):
            copy_rows(grad_outputs[image_index, c], width, grad_estimate[c], stride, row_count, width)
            channel = grad_observed[c]
            for i in range(len(channel)):
                channel[i] = 0
        for iteration in range(last_iteration, -1, -1):
            masks, has_update = corruption_masks[iteration, image_index], repair or iteration < last_iteration
            grad_threshold, flagged, flagged_count = zero, padded_indices, position_count
            for c in range(channel_count if soft and has_update else 0):
                for entry in range(list_nonzero(masks[c], padded_indices, keys, kept)):
                    code = masks[c, flat_indices[kept[entry]]]
                    if abs(code) == 1:
                        grad_threshold += grad_estimate[c, kept[entry]] * code
            for c in range(channel_count):
                values = channel = grad_estimate[c]
                if has_update:
                    mask, flagged, values, total = (
                        masks[c if soft else 0],
                        index_lists[1],
                        grad_signal[c],
                        grad_observed[c],
                    )
                    if soft or c == 0:
                        flagged_count = list_nonzero(mask, padded_indices, keys, flagged)
                    for entry in range(flagged_count):
                        index = flagged[entry]
                        code = mask[flat_indices[index]]
                        values[index] = channel[index] if abs(code) == 1 else grad_threshold * (-1 if code > 0 else 1)
                        channel[index] -= values[index]
                    for i in range(len(total)):
                        total[i] += channel[i]
                indices, count, out = flagged, flagged_count, grad_spectrum
                for inverse in range(2):
                    if inverse:
                        count = list_nonzero(kept_masks[iteration, image_index, c], padded_indices, keys, kept)
                        values, indices, out = grad_spectrum, kept, channel
                    apply_transform(plan, inverse, values, indices, count, out, overwrite, scratch, index_scratch)
        for c in range(channel_count):
            copy_rows(grad_observed[c], stride, grad_inputs[image_index, c], width, row_count, width)
            copy_rows(grad_estimate[c], stride, grad_initial_estimates[image_index, c], width, row_count, width)
