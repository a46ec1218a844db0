"""Sigma-zero (Cina et al. 2025)."""

import math

import torch
from torch import Tensor

from l0defense.attacks.base import MinimalAttack, count_changes
from l0defense.attacks.search import AttackCriterion, CandidateTracker, Classifier, compute_logits_and_gradient
from l0defense.utils.validation import validate_integer, validate_number


class SigmaZero(MinimalAttack):
    """Descends a smooth approximation of the L0 norm, and zeroes changes under an adaptive threshold.

    Args:
        steps: Gradient steps.
        sigma: Smoothing of the approximation, ``d**2 / (d**2 + sigma)``.
        threshold: The first threshold, as a fraction of the model's range.
        unit: ``"pixel"`` or ``"value"``.
    """

    def __init__(self, *, steps: int = 500, sigma: float = 1e-3, threshold: float = 0.3, unit: str = "pixel") -> None:
        super().__init__(unit)
        self.steps = validate_integer("steps", steps, 1)
        self.sigma, self.threshold = (
            validate_number("sigma", sigma, 1e-12),
            validate_number("threshold", threshold, 0, 1),
        )

    def search(self, model: Classifier, images: Tensor, criterion: AttackCriterion, budget: int) -> Tensor:
        tracker, positions = CandidateTracker(images, criterion), images.shape[2:].numel()
        x, threshold = images.clone(), images.new_full((len(images), 1, 1, 1), self.threshold)
        min_changes = torch.full_like(criterion.classes, positions + 1)
        for step in range(self.steps):
            logits, gradient = compute_logits_and_gradient(model, x, tracker.criterion.compute_margin)
            satisfied, changes = tracker.criterion.is_satisfied(logits), count_changes(images, x)
            better = satisfied & (changes < min_changes)
            tracker.best[tracker.rows[better]] = x[better]
            min_changes = torch.where(better, changes, min_changes)
            state = tracker.drop(
                min_changes <= budget, images, x, threshold, min_changes, gradient, satisfied.view(-1, 1, 1, 1)
            )
            images, x, threshold, min_changes, gradient, satisfied = state
            if tracker.finished:
                break
            change = x - images
            spread = (change.square().sum(1, keepdim=True) + self.sigma).square()
            gradient = gradient * ~satisfied + 2 * self.sigma / positions * change / spread
            gradient /= gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
            rate = 0.1 + 0.45 * (1 + math.cos(math.pi * step / self.steps))
            x = (x - rate * gradient).clamp(0, 1)
            x = torch.where((x - images).abs().amax(1, keepdim=True) < threshold, images, x)
            threshold = (threshold + torch.where(satisfied, 0.01 * rate, -0.01 * rate)).clamp(0, 1)
        return tracker.best
