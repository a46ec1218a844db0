"""The layers built on iterative hard thresholding."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from l0defense.layers.base import Defence
from l0defense.recovery.iht import IHTConfig, Recovery
from l0defense.recovery.solver import Budget, check_block, check_options, solve_iht, validate_budget
from l0defense.transforms import Basis
from l0defense.utils.validation import MAX_ITERATION_COUNT, validate_choice, validate_integer


class _Thresholding(Defence):
    _repair: ClassVar[bool] = False

    def __init__(
        self,
        k: int,
        t: Budget,
        *,
        iterations: int = 10,
        soft: bool = False,
        start: str = "auto",
        gradient: str = "exact",
        backend: str = "auto",
        transform: str = "dct",
        dims: int = 2,
        block: int | Sequence[int] | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        check_options(start, gradient, backend)
        self.k, self.t = validate_integer("k", k, 1), validate_budget(t)
        self.iterations = validate_integer("iterations", iterations, 1, MAX_ITERATION_COUNT)
        self.soft: bool = validate_choice("soft", soft, (False, True))
        self.start, self.gradient, self.backend, self.generator = start, gradient, backend, generator
        self.transform, self.dims = transform, Basis(transform, dims).dims
        self.block = check_block(block, self.dims)

    def _solve(self, x: Tensor, t: Budget | None, return_details: bool) -> list[Tensor]:
        return solve_iht(
            x,
            self.t if t is None else validate_budget(t),
            IHTConfig(self.transform, self.k, self.iterations, self.soft, self._repair),
            dims=self.dims,
            block=self.block,
            start=self.start,
            gradient=self.gradient,
            backend=self.backend,
            generator=self.generator,
            return_details=return_details,
        )

    def forward(self, x: Tensor, t: Budget | None = None) -> Tensor:
        """Return the recovered signal. ``t`` overrides ``self.t`` for this call."""
        return self._solve(x, t, return_details=False)[0]

    def recover(self, x: Tensor, t: Budget | None = None) -> Recovery:
        """Return the output of ``forward``, its coefficients and the mask of flagged positions."""
        return Recovery(*self._solve(x, t, return_details=True))


class IHT(_Thresholding):
    """The k-sparse signal recovered from an input with ``t`` corrupted positions (Bafna et al. 2018).

    Args:
        k: Coefficients kept per channel, and per block if there are blocks.
        t: Positions treated as corrupt; one RGB pixel is one. One number, or one for each image.
        iterations: Each iteration updates the signal and then the corruption. At most 100,000.
        soft: Clip each flagged residual to the largest unflagged one, instead of setting it to zero.
            Flagged image detail is then partly preserved, so ``t`` can be far above the attack's budget.
        start: ``"zero"`` is the paper's. ``"auto"`` equals it on values in [-1, 1], and also removes huge and
            non-finite ones. ``"clipped"`` clips the ``t`` largest values of every image, and ``"random"`` also
            resamples ``t`` random positions.
        gradient: ``"exact"``, or ``"identity"`` to pass gradients straight through (BPDA).
        backend: ``"auto"`` selects the fastest that supports the input. An explicit backend raises if it does not.
        transform: ``"dct"``, ``"dst"``, ``"dft"``, ``"hadamard"`` or ``"haar"``.
        dims: Spatial axes: 1 for audio, 2 for images, 3 for video.
        block: Side of the blocks that are solved separately, or one side per axis.
        generator: The random number generator for ``start="random"``.

    Shape:
        - Input: ``(N, C, *spatial)`` or ``(C, *spatial)``, with ``dims`` spatial axes.
        - Output: the shape and dtype of the input.

    >>> image = torch.full((1, 8, 8), 0.5)
    >>> image[0, 3, 4] = float("nan")
    >>> torch.allclose(IHT(k=1, t=1)(image), torch.tensor(0.5))
    True
    """


class Repair(_Thresholding):
    """:class:`IHT`'s solver and options, but only the ``t`` flagged positions are replaced.

    Shape:
        - Input: ``(N, C, *spatial)`` or ``(C, *spatial)``, with ``dims`` spatial axes.
        - Output: the shape and dtype of the input.

    >>> image = torch.rand(3, 16, 16)
    >>> int((Repair(k=20, t=5)(image) != image).any(0).sum())
    5
    """

    _repair = True


class Compress(_Thresholding):
    """Projection on the ``k`` largest coefficients of each channel. Options are as in :class:`IHT`.

    Shape:
        - Input: ``(N, C, *spatial)`` or ``(C, *spatial)``, with ``dims`` spatial axes.
        - Output: the shape and dtype of the input.

    >>> int(Compress(k=10).recover(torch.rand(1, 8, 8)).coefficients.count_nonzero())
    10
    """

    def __init__(
        self,
        k: int,
        *,
        transform: str = "dct",
        dims: int = 2,
        block: int | Sequence[int] | None = None,
        gradient: str = "exact",
        backend: str = "auto",
    ) -> None:
        super().__init__(
            k,
            0,
            iterations=1,
            start="zero",
            gradient=gradient,
            backend=backend,
            transform=transform,
            dims=dims,
            block=block,
        )
