"""Autograd and ``torch.compile`` integration that all fused kernels share."""

import importlib
from typing import Any

import torch
from torch import Tensor

from l0defense.recovery.iht import IHTConfig
from l0defense.transforms import Basis
from l0defense.utils.tracing import is_readable

KERNEL_MODULES = {"numba": "l0defense.recovery.kernels.cpu", "triton": "l0defense.recovery.kernels.gpu"}


def _launch_backend(
    backend: str, observed: Tensor, initial: Tensor | None, t: int | Tensor, recorded_count: int, config: IHTConfig
) -> list[Tensor]:
    return importlib.import_module(KERNEL_MODULES[backend]).launch_kernel(observed, initial, t, recorded_count, config)


@torch.library.custom_op("l0defense::iht", mutates_args=())
def _run_custom_operator(
    backend: str,
    observed: Tensor,
    initial: Tensor | None,
    t: Tensor,
    recorded_count: int,
    transform: str,
    k: int,
    iterations: int,
    soft: bool,
    repair: bool,
) -> list[Tensor]:
    results = _launch_backend(
        backend, observed, initial, t, recorded_count, IHTConfig(transform, k, iterations, soft, repair)
    )
    return [result.contiguous() for result in results]


@_run_custom_operator.register_fake
def _create_fake_outputs(
    backend: str, observed: Tensor, initial: Tensor | None, t: Tensor, recorded_count: int, *config: Any
) -> list[Tensor]:
    batch_size, channel_count, *size = observed.shape
    mask_channel_counts = (channel_count, channel_count if IHTConfig(*config).soft else 1)
    masks = [observed.new_empty((recorded_count, batch_size, n, *size), dtype=torch.int8) for n in mask_channel_counts]
    results = [observed.new_empty(observed.shape), observed.new_empty(observed.shape), *masks]
    return results if recorded_count else results[:1]


def _dispatch_kernel(
    backend: str, observed: Tensor, initial: Tensor | None, t: int | Tensor, recorded_count: int, config: IHTConfig
) -> list[Tensor]:
    if not torch.compiler.is_compiling():  # The operator's first eager call would import the whole compiler.
        return _launch_backend(backend, observed, initial, t, recorded_count, config)
    budgets = t if isinstance(t, Tensor) else observed.new_full(observed.shape[:1], t, dtype=torch.int64)
    return _run_custom_operator(backend, observed, initial, budgets, recorded_count, *config)


def _compute_signal_gradient(grad_estimate: Tensor, mask: Tensor, soft: bool) -> Tensor:
    """Return the gradient of one update with respect to the signal. The remainder is that of the observation."""
    if not soft:
        return grad_estimate * mask
    codes = mask.to(grad_estimate.dtype)
    pivot = (codes / 2).trunc()
    sign = codes - 2 * pivot
    grad_clipped = grad_estimate * sign
    return grad_clipped * sign - grad_clipped.sum(list(range(1, mask.ndim)), keepdim=True) * pivot


def _backpropagate(
    grad_output: Tensor, grad_coefficients: Tensor | None, masks: tuple[Tensor, Tensor], config: IHTConfig
) -> list[Tensor]:
    """Return the gradients of the observation and of the initial estimate, in differentiable operations."""
    kept_masks, corruption_masks = masks
    basis, last_iteration = Basis(config.transform, grad_output.ndim - 2), len(kept_masks) - 1
    grad_estimate, grad_observed = grad_output, torch.zeros_like(grad_output)
    with torch.autocast(grad_output.device.type, enabled=False):
        for iteration in range(last_iteration, -1, -1):
            grad_signal = grad_estimate
            if config.repair or iteration < last_iteration:
                grad_signal = _compute_signal_gradient(grad_estimate, corruption_masks[iteration], config.soft)
                grad_observed = grad_observed + (grad_estimate - grad_signal)
            grad_spectrum = basis.forward(grad_signal)
            if iteration == last_iteration and grad_coefficients is not None:
                grad_spectrum = grad_spectrum + grad_coefficients
            grad_estimate = basis.inverse(grad_spectrum * kept_masks[iteration])
    return [grad_observed, grad_estimate]


class _FusedIHTFunction(torch.autograd.Function):
    """With its supports fixed the loop is linear, so the backward pass is the same loop transposed."""

    @staticmethod
    def forward(
        observed: Tensor, initial: Tensor, t: int | Tensor, backend: str, config: IHTConfig
    ) -> tuple[Tensor, ...]:
        return tuple(_dispatch_kernel(backend, observed, initial, t, config.iterations, config))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.backend, ctx.config = inputs[-2:]
        ctx.save_for_backward(*output[2:])
        ctx.mark_non_differentiable(*output[2:])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_coefficients: Tensor | None, *_: Any) -> Any:
        if grad_output is None:
            if grad_coefficients is None:
                return (None,) * 5
            grad_output = torch.zeros_like(grad_coefficients)
        if (
            ctx.backend == "numba"
            and grad_coefficients is None
            and not torch.is_grad_enabled()  # With `create_graph`, the result must be differentiable.
            and is_readable(grad_output)
        ):
            kernel = importlib.import_module(KERNEL_MODULES[ctx.backend])
            return *kernel.launch_backward_kernel(grad_output, *ctx.saved_tensors, ctx.config), None, None, None
        return *_backpropagate(grad_output, grad_coefficients, ctx.saved_tensors, ctx.config), None, None, None


def run_fused_iht(
    backend: str, observed: Tensor, initial: Tensor | None, t: int | Tensor, config: IHTConfig, return_details: bool
) -> list[Tensor]:
    """Return the signal and, with ``return_details``, the coefficients and the mask.

    A backend's ``launch_kernel`` returns the signal. If ``recorded_count`` is positive, it adds the coefficients and
    two int8 tensors for the last ``recorded_count`` iterations:

    - ``kept_masks``, ``(recorded_count, N, C, *size)``, is 1 at kept coefficients.
    - ``corruption_masks``, ``(recorded_count, N, 1, *size)``, is 1 at flagged positions. For the soft update it has C
      channels and holds the sign of each clipped residual, and twice the sign at the element that set the threshold.

    With ``initial=None`` the kernel computes the clipped initial estimate, which is then not differentiable.
    """
    if initial is not None and torch.is_grad_enabled() and observed.requires_grad:
        initial = initial.view_as(initial)  # The compiler rejects one tensor given as two arguments.
        results = _FusedIHTFunction.apply(observed, initial, t, backend, config)
    else:
        results = _dispatch_kernel(backend, observed, initial, t, int(return_details), config)
    return (
        [results[0], results[1], (results[3][-1] & 1).bool().any(1, keepdim=True)] if return_details else [results[0]]
    )
