"""The IHT entry point: validation, block partitioning and backend selection for all backends."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from l0defense.recovery.backends import BACKENDS, select_backend
from l0defense.recovery.iht import IHTConfig, initialize_estimate, run_iht
from l0defense.recovery.kernels.fused import run_fused_iht
from l0defense.recovery.signals import apply_batched, apply_straight_through, check_sparsity
from l0defense.transforms import Basis, apply_blockwise
from l0defense.utils.errors import InputError, InputTypeError
from l0defense.utils.tracing import is_readable, is_transformed
from l0defense.utils.validation import validate_choice, validate_integer

Budget = int | Sequence[int] | Tensor
CPU_CHUNK_SIZE = 1 << 18  # Elements per chunk on the torch path, so that its temporaries fit in cache.
MIN_CHUNK_ROW_COUNT = 8  # SciPy's DCT is vectorised across rows.


def validate_budget(t: Any) -> int | Tensor:
    """Return ``t`` as one count, or as a tensor with one count per image."""
    if isinstance(t, int | float | str) or t is None:
        return validate_integer("t", t, 0)
    counts = torch.as_tensor(t)
    if counts.ndim > 1 or (counts.numel() and (counts.is_floating_point() or counts.dtype == torch.bool)):
        raise InputTypeError(
            f"t has dtype {counts.dtype} and shape {tuple(counts.shape)}; pass an integer, or one for each image"
        )
    return validate_integer("t", counts.item(), 0) if counts.ndim == 0 else counts.long()


def check_block(block: int | Sequence[int] | None, dims: int) -> tuple[int, ...] | None:
    """Return ``block`` as one side per axis."""
    if block is None:
        return None
    sides = block if isinstance(block, Sequence) else [block] * dims
    if len(sides) != dims:
        raise InputError(f"block={block} has {len(sides)} sides; with dims={dims} pass one integer or {dims}")
    return tuple(validate_integer("block", side, 1) for side in sides)


def check_options(start: str, gradient: str, backend: str) -> None:
    validate_choice("start", start, ("auto", "clipped", "zero", "random"))
    validate_choice("gradient", gradient, ("exact", "identity"))
    validate_choice("backend", backend, BACKENDS)


def _get_max_budget(t: int | Tensor, batch_size: int) -> int:
    if not isinstance(t, Tensor):
        return t
    if len(t) != batch_size:
        raise InputError(f"t has {len(t)} entries for {batch_size} images; pass one integer, or one for each image")
    if not batch_size or not t.is_cpu or torch.compiler.is_compiling():  # Reading would synchronise the device.
        return 0
    validate_integer("t", int(t.min()), 0)
    return int(t.max())


def solve_iht(
    x: Tensor,
    t: int | Tensor,
    config: IHTConfig,
    *,
    dims: int,
    block: Sequence[int] | None = None,
    start: str = "clipped",
    gradient: str = "exact",
    backend: str = "auto",
    generator: torch.Generator | None = None,
    return_details: bool,
) -> list[Tensor]:
    """Return the recovered signal and, with ``return_details``, its coefficients and the mask of flagged positions."""
    needs_gradient = isinstance(x, Tensor) and ((torch.is_grad_enabled() and x.requires_grad) or is_transformed(x))
    needs_exact_gradient, basis = needs_gradient and gradient == "exact", Basis(config.transform, dims)

    def run_reference(observed: Tensor, initial: Tensor | None, config: IHTConfig, t: int | Tensor) -> Sequence[Tensor]:
        initial = initialize_estimate(observed, t, start, generator) if initial is None else initial
        return run_iht(observed, initial, t, config)[: 3 if return_details else 1]

    def run_backend(observed: Tensor, config: IHTConfig, t: int | Tensor) -> Sequence[Tensor]:
        basis.check_size(observed.shape[2:])
        selected_backend = select_backend(backend, observed, basis)
        needs_initial = needs_exact_gradient or start != "clipped"
        initial = initialize_estimate(observed, t, start, generator) if needs_initial else None
        if selected_backend != "torch":
            return run_fused_iht(selected_backend, observed, initial, t, config, return_details)
        min_chunk_size = -(-MIN_CHUNK_ROW_COUNT // math.prod(observed.shape[1:-1]))
        chunk_size = max(CPU_CHUNK_SIZE // math.prod(observed.shape[1:]), min_chunk_size)
        if needs_exact_gradient or not is_readable(observed) or len(observed) <= chunk_size:
            return run_reference(observed, initial, config, t)
        results: list[Tensor] = []
        for chunk in (slice(i, i + chunk_size) for i in range(0, len(observed), chunk_size)):
            budget = t[chunk] if isinstance(t, Tensor) else t
            outputs = run_reference(observed[chunk], initial if initial is None else initial[chunk], config, budget)
            results = results or [output.new_empty(len(observed), *output.shape[1:]) for output in outputs]
            for result, output in zip(results, outputs, strict=True):
                result[chunk] = output
        return results

    def solve_batch(observed: Tensor) -> Sequence[Tensor]:
        batch_size, size = observed.shape[0], [int(side) for side in observed.shape[2:]]
        signal_name = "block" if block else "image" if basis.dims == 2 else "signal"
        check_sparsity(config.k, _get_max_budget(t, batch_size), block or size, signal_name)
        budget = t.to(observed.device) if isinstance(t, Tensor) else t

        def solve_blocks(blocks: Tensor, nominal_size: int) -> Sequence[Tensor]:
            position_count = math.prod([int(side) for side in blocks.shape[2:]])
            # An edge block keeps the same fraction of its coefficients.
            k = -(-config.k * position_count // nominal_size)
            block_config = IHTConfig(config.transform, k, config.iterations, config.soft, config.repair)
            if isinstance(budget, Tensor):
                block_budgets = budget.clamp(0, position_count - 1).repeat_interleave(len(blocks) // max(batch_size, 1))
                return run_backend(blocks, block_config, block_budgets)
            return run_backend(blocks, block_config, min(budget, position_count - 1))

        observed = observed if needs_exact_gradient else observed.detach()
        if block is None:
            return solve_blocks(observed, math.prod(size))
        return apply_blockwise(lambda blocks: solve_blocks(blocks, math.prod(block)), observed, block)

    results = apply_batched(solve_batch, x, basis.dims)
    if needs_gradient and not needs_exact_gradient:
        results[0] = apply_straight_through(results[0], x)
    return results


def project_top_k(x: Tensor, k: int, block: Sequence[int] | None = None) -> Tensor:
    """Project images on the ``k`` largest DCT coefficients of each channel."""
    return solve_iht(x, 0, IHTConfig("dct", k, 1), dims=2, block=block, start="zero", return_details=False)[0]
