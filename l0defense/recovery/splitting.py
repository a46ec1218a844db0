"""The two problems of Compressive Recovery Defense (Dhaliwal and Hambrook) that have no closed form.

With ``F`` the inverse DCT and ``y`` one channel of one image:

- ``"joint"``: minimise ``|x|_1 + |e|_1`` subject to ``|F x + e - y|_2 <= radius``.
- ``"dantzig"``: minimise ``|x|_1`` subject to ``|F x - y|_inf <= radius`` and ``|x - F' y|_inf <= coefficient_radius``.

Each is a sum of two functions whose proximal operators have closed forms, because ``F`` is orthonormal. The product of
their reflections (Peaceman-Rachford splitting) is non-expansive, and its fixed points give the solutions. A Halpern
iteration with adaptive restarts finds one. This module is the specification of the kernel in ``kernels/splitting.py``,
and the path for other devices and for exports.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from l0defense.transforms import get_axis_matrix

RESTART_RESIDUAL_RATIO = 0.2  # Restart when the residual has decreased by this factor since the last restart,
RESTART_ITERATION_RATIO = 0.2  # or when this fraction of all iterations has run since then.

type LoopState = tuple[Tensor, ...]


class Problem(NamedTuple):
    """One of the two problems, and the iteration limit."""

    name: str
    radius: float
    coefficient_radius: float
    iterations: int

    def get_step_size(self, position_count: int) -> float:
        """The threshold of the L1 norm's proximal operator. It affects the iteration count, not the solution."""
        if self.name == "joint":
            return 0.1 + 2 * min(self.radius / math.sqrt(position_count), 1)
        return 1.5 * min(self.radius, self.coefficient_radius, 1)

    def get_squared_tolerance(self, position_count: int) -> float:
        """A channel is solved when its iterate moves by at most this squared L2 norm between two restarts.

        The fixed-point residual cannot be the criterion: on a nearly degenerate linear program it reaches the rounding
        error of float32 while the iterate is still 1e-2 from the solution.
        """
        return position_count * min(3e-5, 3e-4 * self.get_step_size(position_count)) ** 2


def _sum_squares(x: Tensor) -> Tensor:
    return x.square().sum((1, 2, 3), keepdim=True)


def _run_python_loop(condition: Callable[..., Tensor], body: Callable[..., LoopState], state: LoopState) -> LoopState:
    while condition(*state):
        state = body(*state)
    return state


def find_fixed_point(reflect: Callable[[Tensor], Tensor], initial: Tensor, tolerance: float, limit: int) -> Tensor:
    """Iterate on a batch. Each item stops at the squared ``tolerance``, or after ``limit`` iterations."""

    def is_running(iteration: Tensor, is_active: Tensor, *_: Tensor) -> Tensor:
        return (iteration < limit) & is_active.any()

    def run_iteration(
        iteration: Tensor, is_active: Tensor, point: Tensor, anchor: Tensor, age: Tensor, anchor_residual: Tensor
    ) -> LoopState:
        reflected, iteration, age = reflect(point), iteration + 1, age + 1
        residual = _sum_squares(reflected - point)
        is_expired = age >= RESTART_ITERATION_RATIO * iteration
        is_restart = is_expired | (residual < RESTART_RESIDUAL_RATIO**2 * anchor_residual)
        updated = torch.where(is_restart, (reflected + point) / 2, reflected + (anchor - reflected) / (age + 1))
        return (
            iteration,
            # Only the scheduled restarts test convergence: the others can be one iteration apart.
            is_active & (~is_expired | (_sum_squares(updated - anchor) > tolerance)),
            torch.where(is_active, updated, point),
            torch.where(is_restart, updated, anchor),
            torch.where(is_restart, 0, age),
            torch.where(is_restart, residual, anchor_residual),
        )

    zeros = torch.zeros_like(initial[:, :1, :1, :1])
    state = (initial.new_zeros(()), zeros == 0, initial, initial.clone(), zeros, zeros.clone())
    run_loop = torch.while_loop if torch.compiler.is_exporting() else _run_python_loop
    return run_loop(is_running, run_iteration, state)[2]


def run_splitting(observed: Tensor, spectrum: Tensor, initial: Tensor, problem: Problem) -> Tensor:
    """Return the fixed point for ``(N, 1, H, W)`` channels with the DCT ``spectrum``."""
    height, width = int(observed.shape[2]), int(observed.shape[3])
    left, right = (get_axis_matrix("dct", side, observed.dtype, observed.device).clone() for side in (height, width))
    step, radius, coefficient_radius = problem.get_step_size(height * width), *problem[1:3]

    def reflect_joint(point: Tensor) -> Tensor:
        """The point holds ``x`` and ``e``. ``[F I]`` has orthogonal rows of squared norm 2."""
        point = point - 2 * point.clamp(-step, step)
        residual = left.T @ point[:, :1] @ right + point[:, 1:] - observed
        excess = residual * (1 - radius / _sum_squares(residual).sqrt().clamp(min=1e-30)).clamp(min=0)
        return point - torch.cat([left @ excess @ right.T, excess], 1)

    def reflect_dantzig(point: Tensor) -> Tensor:
        """The point is relative to ``spectrum``, so that both constraints are boxes around zero."""
        proximal = (point - (point + spectrum).clamp(-step, step)).clamp(-coefficient_radius, coefficient_radius)
        residual = left.T @ (2 * proximal - point) @ right
        return left @ (2 * residual.clamp(-radius, radius) - residual) @ right.T

    reflect = reflect_joint if problem.name == "joint" else reflect_dantzig
    return find_fixed_point(reflect, initial, problem.get_squared_tolerance(height * width), problem.iterations)
