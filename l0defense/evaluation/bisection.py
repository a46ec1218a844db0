"""The smallest L-infinity budget at which FGSM, BIM or PGD succeeds, as Foolbox 2 searched for it."""

from typing import Protocol

import torch
from torch import Tensor

from l0defense.attacks.search import AttackCriterion, CandidateTracker, Classifier, compute_logits_and_gradient
from l0defense.threats import Bounds, LinfThreat, expand_per_image, promote_to_float32

BISECTION_STEP_COUNT = 8


class StepSchedule(Protocol):
    """The settings of foolbox's signed-gradient attacks."""

    steps: int
    rel_stepsize: float
    random_start: bool


def _attack_until_success(
    schedule: StepSchedule, model: Classifier, images: Tensor, labels: Tensor, budgets: Tensor, bounds: Bounds
) -> tuple[Tensor, Tensor]:
    """Return each image's first adversarial iterate within its own budget, or its last one, and which succeeded."""
    tracker, result = CandidateTracker(images, AttackCriterion(labels)), images.clone()
    threat, x = LinfThreat(budgets.max().item()), promote_to_float32(images)
    radii = expand_per_image(budgets, x).to(x.dtype)
    lower, upper = (x - radii).clamp_(min=bounds[0]), (x + radii).clamp_(max=bounds[1])
    if schedule.random_start:
        x = (x + radii * (2 * torch.rand_like(x) - 1)).clamp_(lower, upper)
    for _ in range(schedule.steps):
        result[tracker.rows] = candidates = threat.project(images, x, bounds)
        logits, gradient = compute_logits_and_gradient(model, candidates, tracker.criterion.compute_soft_margin)
        x = (x - schedule.rel_stepsize * radii * gradient.sign()).clamp_(lower, upper)
        is_solved = tracker.criterion.is_satisfied(logits)
        images, x, radii, lower, upper = tracker.drop(is_solved, images, x, radii, lower, upper)
        if tracker.finished:
            break
    else:
        result[tracker.rows] = candidates = threat.project(images, x, bounds)
        tracker.drop(tracker.criterion.is_satisfied(model(candidates)))
    return result, torch.ones_like(labels, dtype=torch.bool).index_fill_(0, tracker.rows, False)


@torch.no_grad()
def find_smallest_perturbations(
    schedule: StepSchedule, model: Classifier, images: Tensor, labels: Tensor, budget: float, bounds: Bounds
) -> Tensor:
    """Bisect each image's budget, and return the adversarial example of the smallest one that succeeds.

    An image on which the whole ``budget`` fails gets the last iterate of that run.
    """
    budgets = torch.full(labels.shape, budget, device=images.device)
    best, is_adversarial = _attack_until_success(schedule, model, images, labels, budgets, bounds)
    rows = is_adversarial.nonzero()[:, 0]
    budgets = budgets[rows]
    for step in range(1, BISECTION_STEP_COUNT + 1 if len(rows) else 0):
        midpoints = budgets - budget / 2**step
        result, is_adversarial = _attack_until_success(schedule, model, images[rows], labels[rows], midpoints, bounds)
        best[rows[is_adversarial]] = result[is_adversarial]
        budgets = torch.where(is_adversarial, midpoints, budgets)
    return best
