"""The entry point for the problems of ``splitting.py``: backend selection, and the solution at a fixed point."""

from typing import Any

import torch
from torch import Tensor

from l0defense.recovery.splitting import Problem, run_splitting
from l0defense.transforms import Basis
from l0defense.utils.precision import get_matmul_dtype
from l0defense.utils.tracing import is_readable


def _solve_channels(observed: Tensor, problem: Problem, use_kernel: bool) -> Tensor:
    """Return ``x``, then ``e`` if the problem has it, along axis 1, for ``(N, 1, H, W)`` channels."""
    input_dtype = observed.dtype
    if use_kernel:
        from l0defense.recovery.kernels.splitting import launch_kernel as run_backend
    else:
        run_backend, observed = run_splitting, observed.to(get_matmul_dtype(observed))
    spectrum, step = Basis().forward(observed), problem.get_step_size(int(observed.shape[2]) * int(observed.shape[3]))
    if problem.name == "joint":
        point = run_backend(observed, spectrum, torch.cat([spectrum, observed], 1) / 2, problem)
        return (point - point.clamp(-step, step)).to(input_dtype).contiguous()
    point = spectrum + run_backend(observed, spectrum, torch.zeros_like(spectrum), problem)
    low, high = spectrum - problem.coefficient_radius, spectrum + problem.coefficient_radius
    return (point - point.clamp(-step, step)).clamp(low, high).to(input_dtype).contiguous()


@torch.library.custom_op("l0defense::solve_convex", mutates_args=())
def _run_custom_operator(
    observed: Tensor, name: str, radius: float, coefficient_radius: float, iterations: int
) -> Tensor:
    return _solve_channels(observed, Problem(name, radius, coefficient_radius, iterations), observed.is_cpu)


@_run_custom_operator.register_fake
def _create_fake_output(observed: Tensor, name: str, *_: Any) -> Tensor:
    return observed.new_empty(observed.shape[0], 2 if name == "joint" else 1, *observed.shape[2:])


@_run_custom_operator.register_vmap
def _run_vectorized(_: Any, axes: tuple[int, ...], observed: Tensor, *problem: Any) -> tuple[Tensor, int]:
    observed = observed.movedim(axes[0], 0)
    return _run_custom_operator(observed.flatten(0, 1), *problem).unflatten(0, observed.shape[:2]), 0


def solve_convex_problem(x: Tensor, problem: Problem) -> list[Tensor]:
    """Return the coefficients of each channel of ``(N, C, H, W)``, then the errors if the problem has them.

    The results have no gradient.
    """
    channels = x.detach().flatten(0, 1)[:, None]
    if is_readable(channels) or torch.compiler.is_exporting():
        solution = _solve_channels(channels, problem, use_kernel=not torch.compiler.is_exporting())
    else:  # The loop's length depends on the values, so compilers and torch.func see it as one operator.
        solution = _run_custom_operator(channels, *problem)
    return [part.reshape(x.shape) for part in solution.unbind(1)]
