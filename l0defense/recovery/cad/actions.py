"""The recoveries between which the bandit selects."""

from collections.abc import Sequence

import torch
from torch import Tensor

from l0defense.recovery.iht import IHTConfig, Recovery
from l0defense.recovery.pursuit import solve_basis_pursuit
from l0defense.recovery.selection import keep_largest
from l0defense.recovery.solver import solve_iht
from l0defense.transforms import Basis


def _shrink_coefficients(spectrum: Tensor, largest: Tensor, radii: Sequence[float | Tensor]) -> list[Tensor]:
    """Return the top-k coefficients of basis pursuit at each of ``radii``. ``largest`` is the top k of ``spectrum``.

    Soft thresholding preserves the order of the magnitudes, so every solution has the support of ``largest``.
    """
    return [torch.where(largest != 0, solution, 0) for solution in solve_basis_pursuit(spectrum, radii)]


def compute_candidates(x: Tensor, k: int, radii: Sequence[float | Tensor] = ()) -> tuple[Tensor, Tensor]:
    """Return the signals and coefficients of CoSaMP, then of basis pursuit at each of ``radii``.

    Both have shape ``(N, 1 + len(radii), C, H, W)``.
    """
    spectrum = Basis().forward(x)
    largest = keep_largest(spectrum, k)
    coefficients = torch.stack([largest, *(_shrink_coefficients(spectrum, largest, radii) if radii else [])], 1)
    return Basis().inverse(coefficients), coefficients


def compute_projection(x: Tensor, k: int) -> Recovery:
    """The action for clean images: the projection on the ``k`` largest coefficients."""
    return Recovery(*solve_iht(x, 0, IHTConfig("dct", k, 1), dims=2, start="zero", return_details=True))


def remove_dense_corruption(x: Tensor, k: int, radius: Tensor) -> Recovery:
    """The fitted L2 and L-infinity actions: basis pursuit with one ``radius`` per image, shaped ``(N, 1, 1)``."""
    spectrum = Basis().forward(x)
    (coefficients,) = _shrink_coefficients(spectrum, keep_largest(spectrum, k), [radius])
    return Recovery(Basis().inverse(coefficients), coefficients, torch.zeros_like(x[:, :1], dtype=torch.bool))


def remove_sparse_corruption(x: Tensor, k: int, t: int) -> Recovery:
    """The fitted L0 action: repair ``t`` positions, then project on the ``k`` largest coefficients.

    The repair keeps ``k // 2`` coefficients, because with ``k`` it fits a cluster of corrupted pixels as signal.
    """
    repair_config = IHTConfig("dct", max(1, k // 2), iterations=10, repair=True)
    repaired, _, mask = solve_iht(x, t, repair_config, dims=2, start="clipped", return_details=True)
    return compute_projection(repaired, k)._replace(mask=mask)
