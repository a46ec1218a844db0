"""CAD's recovery actions (Gupta, Chattopadhyay and Yadav) as separate layers."""

import math

import torch
from torch import Tensor

from l0defense.layers.base import Defence
from l0defense.layers.sparse import Compress
from l0defense.recovery.iht import Recovery
from l0defense.recovery.pursuit import solve_basis_pursuit
from l0defense.recovery.selection import keep_largest
from l0defense.recovery.signals import apply_batched, check_sparsity
from l0defense.transforms import Basis
from l0defense.utils.validation import validate_integer, validate_number


class CoSaMP(Compress):
    """Compressive sampling matching pursuit.

    With a square orthonormal matrix its first iteration gives the top-k projection, which is a fixed point,
    so this is :class:`Compress` under the paper's name.

    Shape:
        - Input: ``(N, C, *spatial)`` or ``(C, *spatial)``, with ``dims`` spatial axes.
        - Output: the shape and dtype of the input.
    """


class BasisPursuit(Defence):
    """The ``k`` largest coefficients of the signal with the smallest L1 norm within ``radius`` of the input.

    ``radius`` is an L2 distance per channel, in the input's own units, so this layer is not scale-equivariant.
    It applies directly to L1 and L2 attacks; :meth:`for_l0` and :meth:`for_linf` compute the paper's other two radii.

    Shape:
        - Input: ``(N, C, *spatial)`` or ``(C, *spatial)``, with ``dims`` spatial axes.
        - Output: the shape and dtype of the input.

    >>> x = torch.rand(1, 8, 8)
    >>> round((BasisPursuit(k=64, radius=0.5)(x) - x).norm().item(), 4)
    0.5
    """

    def __init__(self, k: int, radius: float, *, transform: str = "dct", dims: int = 2) -> None:
        super().__init__()
        self.k, self.radius = validate_integer("k", k, 1), validate_number("radius", radius, 0)
        self.transform, self.dims = transform, Basis(transform, dims).dims

    @classmethod
    def for_l0(cls, k: int, count: int, size: float, *, transform: str = "dct", dims: int = 2) -> "BasisPursuit":
        """Create the layer for ``count`` changes of at most ``size`` each."""
        return cls(k, count * size, transform=transform, dims=dims)

    @classmethod
    def for_linf(cls, k: int, positions: int, size: float, *, transform: str = "dct", dims: int = 2) -> "BasisPursuit":
        """Create the layer for changes of at most ``size`` at all ``positions`` of a channel."""
        return cls(k, math.sqrt(positions) * size, transform=transform, dims=dims)

    def _solve(self, x: Tensor) -> Recovery:
        check_sparsity(self.k, 0, x.shape[2:], "signal")
        basis = Basis(self.transform, self.dims)
        coefficients = keep_largest(solve_basis_pursuit(basis.forward(x), [self.radius])[0], self.k)
        return Recovery(basis.inverse(coefficients), coefficients, torch.zeros_like(x[:, :1], dtype=torch.bool))

    def recover(self, x: Tensor) -> Recovery:
        """Return the output of ``forward`` and its coefficients. The mask is all False."""
        return Recovery(*apply_batched(self._solve, x, self.dims))

    def forward(self, x: Tensor) -> Tensor:
        return self.recover(x).signal
