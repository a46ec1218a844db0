"""CAD's Algorithm 1, with the paper's feedback rules or with fitted ones.

Both solvers return the signal, its coefficients, the mask of flagged positions and the action indices, with one
column per channel or one for the whole image.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from l0defense.recovery.cad.actions import (
    compute_candidates,
    compute_projection,
    remove_dense_corruption,
    remove_sparse_corruption,
)
from l0defense.recovery.cad.bandit import ACTIONS, Bandit
from l0defense.recovery.cad.features import compute_features, compute_mahalanobis_distance
from l0defense.recovery.cad.feedback import Constants, classify_features
from l0defense.recovery.iht import Recovery
from l0defense.recovery.signals import apply_where
from l0defense.utils.errors import InputError


def _run_bandit(
    bandit: Bandit, feedback: Tensor, is_converged: Tensor, round_count: int, generator: torch.Generator | None
) -> Tensor:
    rows = feedback.flatten(0, 1)
    shape = (round_count, rows.shape[0], 1)
    if generator is None:
        samples = torch.rand(shape, device=rows.device)
    else:
        samples = torch.rand(shape, generator=generator, device=generator.device).to(rows.device)
    return bandit.select_actions(rows, is_converged.flatten(0, 1), samples).view(feedback.shape[:2])


def _gather_candidate(candidates: Tensor, actions: Tensor) -> Tensor:
    indices = actions[:, None, :, None, None].expand(-1, -1, -1, *candidates.shape[3:])
    return candidates.gather(1, indices)[:, 0]


def solve_with_constants(
    x: Tensor,
    k: int,
    constants: Constants,
    gaussian: Mapping[str, Tensor],
    round_count: int,
    generator: torch.Generator | None,
) -> list[Tensor]:
    """Run one bandit per channel, with the paper's rules and actions."""
    if not isinstance(constants.mahalanobis, int | float) and len(constants.mahalanobis) != x.shape[1]:
        raise InputError(f"the constants are for {len(constants.mahalanobis)} channels and the input has {x.shape[1]}")
    signals, coefficients = compute_candidates(x, k, constants.compute_radii(x.shape[2] * x.shape[3]))
    residuals = (x[:, None] - signals).detach()
    channel_residuals = residuals.transpose(1, 2).flatten(3)
    feedback = constants.compute_feedback(channel_residuals, compute_mahalanobis_distance(residuals[:, 0], gaussian))
    bandit = Bandit(constants.exploration, constants.sharpness, constants.reward, constants.confidence)
    is_converged = channel_residuals.norm(dim=3) < constants.residual_floor
    actions = _run_bandit(bandit, feedback, is_converged, round_count, generator)
    mask = torch.zeros_like(x[:, :1], dtype=torch.bool)
    return [_gather_candidate(signals, actions), _gather_candidate(coefficients, actions), mask, actions]


def solve_with_rules(
    x: Tensor, k: int, t: int, radii: Tensor, rules: Mapping[str, Tensor], gaussian: Mapping[str, Tensor]
) -> list[Tensor]:
    """Apply the action that the fitted ``rules`` select: IHT for L0, and ``radii`` for L2 and L-infinity.

    Exactly one action has positive feedback, so the bandit converges to it and is not simulated.
    """
    projection = compute_projection(x, k)
    features = compute_features(x.detach(), (x - projection.signal).detach(), gaussian)
    actions = classify_features(features, rules)

    def remove_dense_noise(images: Tensor, dense_actions: Tensor) -> Recovery:
        radius = torch.where(dense_actions == ACTIONS.index("l2"), radii[0], radii[1])
        return remove_dense_corruption(images, k, radius.view(-1, 1, 1))

    results = apply_where(actions >= ACTIONS.index("l2"), remove_dense_noise, [x, actions], projection)
    results = apply_where(actions == ACTIONS.index("l0"), lambda y: remove_sparse_corruption(y, k, t), [x], results)
    return [*results, actions[:, None]]
