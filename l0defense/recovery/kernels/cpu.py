"""Launcher of the numba kernel, on ``torch.get_num_threads()`` threads.

Plain Python threads run a serial kernel: numba's own thread pool terminates forked DataLoader workers and
changes torch's thread count.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from l0defense.recovery.iht import IHTConfig
from l0defense.recovery.kernels.cpu_backward import backpropagate_range
from l0defense.recovery.kernels.cpu_loop import solve_range
from l0defense.recovery.kernels.cpu_plans import Layout, allocate_aligned, get_plan
from l0defense.recovery.kernels.cpu_transforms import INDEX_SCRATCH_ROW_COUNT, SCRATCH_ROW_COUNT
from l0defense.recovery.kernels.simd import INDEX_GROUP_SIZE

MIN_CHUNK_WORK = 200_000  # Elements times iterations that amortise the dispatch to a thread.
CHUNKS_PER_THREAD = 4


@functools.cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """One pool per process: a forked child inherits its parent's pool but not the threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="l0defense")


def _allocate_workspace(layout: Layout, channel_count: int, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """Return four arrays per channel, scratch rows, keys, search thresholds, three index lists and scratch lists."""
    size = len(layout.padding)
    keys = allocate_aligned(1, size + channel_count + 2, layout.padding.dtype)[0]
    index_lists = np.empty((3 + INDEX_SCRATCH_ROW_COUNT, size + INDEX_GROUP_SIZE), np.uint32)
    return (
        allocate_aligned(4 * channel_count, size, dtype).reshape(4, channel_count, size),
        allocate_aligned(SCRATCH_ROW_COUNT, layout.scratch_size, dtype),
        keys[:size],
        keys[size:],
        index_lists[:3],
        index_lists[3:],
    )


def _run_in_chunks(
    kernel: Callable[..., None], size: torch.Size, config: IHTConfig, inputs: np.ndarray, *arguments: Any
) -> None:
    """Call ``kernel`` on ranges of ``inputs``, whose channels have the shape ``size``, from several threads."""
    (batch_size, channel_count, _), (layout, plan) = inputs.shape, get_plan(config.transform, tuple(size), inputs.dtype)
    max_chunk_count = max(1, min(batch_size, inputs.size * config.iterations // MIN_CHUNK_WORK))
    thread_count = min(torch.get_num_threads(), max_chunk_count)
    chunk_count = 1 if thread_count == 1 else min(max_chunk_count, thread_count * CHUNKS_PER_THREAD)
    pending_chunks = iter(range(chunk_count))

    def process_chunks() -> None:
        workspace = _allocate_workspace(layout, channel_count, inputs.dtype)
        for chunk_index in pending_chunks:
            begin, end = batch_size * chunk_index // chunk_count, batch_size * (chunk_index + 1) // chunk_count
            kernel(begin, end, workspace, layout, plan, inputs, *arguments)

    futures = [_get_thread_pool(os.getpid()).submit(process_chunks) for _ in range(thread_count - 1)]
    process_chunks()
    for future in futures:
        if not future.cancel():
            future.result()


def _to_flat_array(x: Tensor, first_spatial_axis: int = 2) -> np.ndarray:
    """Return ``x`` with its spatial axes flattened. The array shares the memory of a contiguous ``x``."""
    return x.detach().contiguous().flatten(first_spatial_axis).numpy()


def launch_kernel(
    observed: Tensor, initial: Tensor | None, t: int | Tensor, recorded_count: int, config: IHTConfig
) -> list[Tensor]:
    """Run the kernel; see :func:`l0defense.recovery.kernels.fused.run_fused_iht` for the contract."""
    inputs, size = _to_flat_array(observed), observed.shape[2:]
    batch_size, channel_count, position_count = inputs.shape
    initial_estimates = inputs[:0] if initial is None or initial is observed else _to_flat_array(initial)
    budgets = t.contiguous().numpy() if isinstance(t, Tensor) else np.full(batch_size, t, np.int64)
    signal = observed.new_empty(observed.shape)
    details = [
        np.zeros((batch_size if recorded_count else 0, channel_count, position_count), inputs.dtype),
        np.zeros((recorded_count, *inputs.shape), np.int8),
        np.zeros((recorded_count, batch_size, channel_count if config.soft else 1, position_count), np.int8),
    ]
    options = config.k, config.iterations, initial is None, config.soft, config.repair
    outputs = signal.numpy().reshape(inputs.shape), *details
    _run_in_chunks(solve_range, size, config, inputs, initial_estimates, budgets, *options, *outputs)
    return [signal, *(torch.from_numpy(x.reshape(*x.shape[:-1], *size)) for x in details if recorded_count)]


def launch_backward_kernel(
    grad_output: Tensor, kept_masks: Tensor, corruption_masks: Tensor, config: IHTConfig
) -> list[Tensor]:
    """Return the gradients of the observation and of the initial estimate, from the masks of every iteration."""
    gradients = [grad_output.new_empty(grad_output.shape) for _ in range(2)]
    masks = _to_flat_array(kept_masks, 3), _to_flat_array(corruption_masks, 3)
    arguments = *masks, config.soft, config.repair, *map(_to_flat_array, gradients)
    _run_in_chunks(backpropagate_range, grad_output.shape[2:], config, _to_flat_array(grad_output), *arguments)
    return gradients
