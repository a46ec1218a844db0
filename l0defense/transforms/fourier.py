"""The DFT of a real signal, in a real-valued representation.

Frequencies f and -f hold conjugate values, so two real numbers describe the pair. The one that comes
first in row-major order stores sqrt(2) times its real part, the other sqrt(2) times its own imaginary
part. Frequencies that are their own conjugate are real already. The result is an orthonormal basis.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _compute_conjugate_indices(size: Sequence[int], axes: Sequence[int], device: torch.device) -> Tensor:
    """Return, for each frequency, the row-major index of that frequency negated along ``axes``."""
    indices = torch.arange(math.prod(size), device=device).view(size)
    return indices.flip(list(axes)).roll([1] * len(axes), list(axes)) if axes else indices


def compute_phase_factors(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the factor that maps each real coefficient to its term of the complex spectrum."""
    index, conjugate_index = (_compute_conjugate_indices(size, axes, device) for axes in ((), range(len(size))))
    is_first, is_self_conjugate, is_second = [
        mask.to(dtype) for mask in (index < conjugate_index, index == conjugate_index, index > conjugate_index)
    ]
    return torch.complex(is_self_conjugate + math.sqrt(2) * is_first, math.sqrt(2) * is_second)


def compute_separable_terms(size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Express the DFT of several axes through the 1-D DFT of each axis, on the CPU in float64.

    Returns ``indices`` and ``weights`` of shape ``(2 ** (len(size) - 1), prod(size))``. With ``separable`` the flat
    result of one 1-D DFT per axis, the flat coefficients are ``(weights * separable[indices]).sum(0)``.
    """
    cpu, indices, weights = torch.device("cpu"), [], []
    for negations in itertools.product((False, True), repeat=len(size)):
        weight = compute_phase_factors(size, torch.float64, cpu).conj()
        for axis, (side, is_negated) in enumerate(zip(size, negations, strict=True)):
            # A complex 1-D coefficient is the sum of its own real coefficient and its conjugate's, times these.
            factors = compute_phase_factors((side,), torch.float64, cpu) / 2
            factors = factors.flip(0).roll(1).conj() if is_negated else factors
            weight = weight * factors.view(-1, *[1] * (len(size) - 1 - axis))
        negated_axes = [axis for axis, is_negated in enumerate(negations) if is_negated]
        indices.append(_compute_conjugate_indices(size, negated_axes, cpu).flatten())
        weights.append(weight.real.flatten())
    # Terms repeat along an axis whose frequency is its own conjugate. They are merged into the first of them.
    all_indices, all_weights = torch.stack(indices), torch.stack(weights)
    first_terms = (all_indices[:, None] == all_indices).to(torch.uint8).argmax(0)
    merged_weights = torch.zeros_like(all_weights).scatter_add(0, first_terms, all_weights)
    nonzero_terms = merged_weights.abs().topk(len(weights) // 2, 0).indices
    return all_indices.gather(0, nonzero_terms), merged_weights.gather(0, nonzero_terms)


def apply_dft(x: Tensor, dims: int) -> Tensor:
    spectrum = torch.fft.fftn(x, dim=tuple(range(-dims, 0)), norm="ortho")
    return (spectrum * compute_phase_factors(x.shape[-dims:], x.dtype, x.device).conj()).real


def apply_inverse_dft(x: Tensor, dims: int) -> Tensor:
    factors = compute_phase_factors(x.shape[-dims:], x.dtype, x.device)
    return torch.fft.ifftn(x * factors, dim=tuple(range(-dims, 0)), norm="ortho").real
