"""Compressive Recovery Defense (Dhaliwal and Hambrook). Its third problem, for L2 attacks, is ``BasisPursuit``."""

import torch
from torch import Tensor

from l0defense.layers.base import Defence
from l0defense.recovery.convex import solve_convex_problem
from l0defense.recovery.iht import Recovery
from l0defense.recovery.selection import keep_largest
from l0defense.recovery.signals import apply_batched, apply_straight_through, check_sparsity, check_unit_range
from l0defense.recovery.splitting import Problem
from l0defense.transforms import Basis
from l0defense.utils.errors import InputError
from l0defense.utils.validation import MAX_ITERATION_COUNT, format_shape, validate_integer, validate_number

DEFAULT_ITERATION_LIMIT = 20_000
MAX_RADIUS = 1e6
MAX_IMAGE_SIDE = 512  # An iteration costs the cube of the side.


class _ConvexRecovery(Defence):
    def __init__(self, k: int, radius: float, iterations: int) -> None:
        super().__init__()
        self.k, self.radius = validate_integer("k", k, 1), validate_number("radius", radius, 0, MAX_RADIUS)
        self.iterations = validate_integer("iterations", iterations, 1, MAX_ITERATION_COUNT)

    def _get_problem(self) -> Problem:
        raise NotImplementedError

    def _solve(self, x: Tensor) -> Recovery:
        size, basis = [int(side) for side in x.shape[2:]], Basis()
        if max(size) > MAX_IMAGE_SIDE:
            raise InputError(
                f"the image is {format_shape(size)}, and {type(self).__name__} takes sides up to {MAX_IMAGE_SIDE}; "
                "resize it, or choose Repair with block"
            )
        check_sparsity(self.k, 0, size, "image")
        x = check_unit_range(x, type(self).__name__)
        solution, *errors = solve_convex_problem(x, self._get_problem())
        solution = keep_largest(solution, self.k)
        coefficients = torch.where(solution != 0, apply_straight_through(solution, basis.forward(x)), 0)
        mask = (errors[0] != 0).any(1, keepdim=True) if errors else torch.zeros_like(x[:, :1], dtype=torch.bool)
        return Recovery(basis.inverse(coefficients), coefficients, mask)

    def recover(self, x: Tensor) -> Recovery:
        """Return the output of ``forward``, its coefficients and the mask of the positions with a non-zero error."""
        return Recovery(*apply_batched(self._solve, x, dims=2))

    def forward(self, x: Tensor) -> Tensor:
        return self.recover(x).signal


class JointBasisPursuit(_ConvexRecovery):
    """Basis pursuit over ``[F I]``, for L0 attacks. ``F`` is the inverse DCT.

    For each channel ``y`` it minimises ``|x|_1 + |e|_1`` subject to ``|F x + e - y|_2 <= radius``, and returns the
    image of the ``k`` largest coefficients of ``x``. The gradient is a surrogate: that of the projection on them.

    Args:
        k: Coefficients kept per channel.
        radius: The L2 norm, per channel, of the detail that is neither sparse in the DCT nor sparse in pixels.
        iterations: The iteration limit. Each channel stops when it has converged.

    Shape:
        - Input: ``(N, C, H, W)`` or ``(C, H, W)``, with values in [0, 1].
        - Output: the shape and dtype of the input.

    >>> image = torch.full((1, 8, 8), 0.5)
    >>> image[0, 3, 4] = 1
    >>> torch.allclose(JointBasisPursuit(k=4, radius=0)(image), torch.tensor(0.5), atol=1e-3)
    True
    """

    def __init__(self, k: int, radius: float, *, iterations: int = DEFAULT_ITERATION_LIMIT) -> None:
        super().__init__(k, radius, iterations)

    def _get_problem(self) -> Problem:
        return Problem("joint", self.radius, 0.0, self.iterations)


class DantzigSelector(_ConvexRecovery):
    """The modified Dantzig selector, for L-infinity attacks.

    For each channel it finds the DCT coefficients with the smallest L1 norm that satisfy both bounds, and returns the
    image of the ``k`` largest. The gradient is a surrogate: that of the projection on them.

    Args:
        k: Coefficients kept per channel.
        radius: The largest change of a pixel.
        coefficient_radius: The largest change of a DCT coefficient.
        iterations: The iteration limit. Each channel stops when it has converged.

    Shape:
        - Input: ``(N, C, H, W)`` or ``(C, H, W)``, with values in [0, 1].
        - Output: the shape and dtype of the input.

    >>> image = torch.rand(1, 8, 8)
    >>> round((DantzigSelector(k=64, radius=0.1, coefficient_radius=1)(image) - image).abs().max().item(), 3)
    0.1
    """

    def __init__(
        self, k: int, radius: float, coefficient_radius: float, *, iterations: int = DEFAULT_ITERATION_LIMIT
    ) -> None:
        super().__init__(k, radius, iterations)
        self.coefficient_radius = validate_number("coefficient_radius", coefficient_radius, 0, MAX_RADIUS)

    def _get_problem(self) -> Problem:
        return Problem("dantzig", self.radius, self.coefficient_radius, self.iterations)
