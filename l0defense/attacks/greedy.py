"""A sparse gradient attack that converges in a few steps, for adversarial training."""

import torch
from torch import Tensor
from torch.nn import functional

from l0defense.attacks.base import BudgetAttack
from l0defense.attacks.budgets import (
    Budget,
    get_row_budget,
    select_largest,
)
from l0defense.attacks.search import (
    AttackCriterion,
    CandidateTracker,
    Classifier,
    compute_logits_and_gradient,
    normalize_gradient,
)
from l0defense.utils.indexing import gather_pixels, scatter_pixels
from l0defense.utils.validation import validate_integer

MAX_NEIGHBOUR_WEIGHT, MAX_RETENTION_WEIGHT = 4.0, 0.5


def _compute_neighbourhood_mean(x: Tensor) -> Tensor:
    padded = functional.pad(x, (1, 1, 1, 1))
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9


class GreedyCorners(BudgetAttack):
    """Sets the pixels with the largest gain under the accumulated gradient to corners of the colour cube.

    A pixel's gain rises if its neighbours' gradients have the same sign, because clusters pass outlier filters, and
    if it is already selected, which damps oscillation. Both weights are drawn at random for each image.

    Args:
        steps: Gradient steps in each run.
        runs: Restarts.
        early_stop: Stop at the first adversarial example. Training minimises the margin instead.
        unit: ``"pixel"`` or ``"value"``.
    """

    def __init__(self, *, steps: int = 10, runs: int = 3, early_stop: bool = True, unit: str = "pixel") -> None:
        super().__init__(unit)
        self.steps, self.runs = validate_integer("steps", steps, 1), validate_integer("runs", runs, 1)
        self.early_stop = early_stop

    @torch.no_grad()
    def search(self, model: Classifier, images: Tensor, criterion: AttackCriterion, budget: Budget) -> Tensor:
        tracker = CandidateTracker(images, criterion, self.early_stop)
        for _ in range(self.runs):
            x, descent = images, torch.zeros_like(images)
            neighbour_weight, retention_weight = (
                maximum * torch.rand_like(images[:, :1, :1, :1])
                for maximum in (MAX_NEIGHBOUR_WEIGHT, MAX_RETENTION_WEIGHT)
            )
            for step in range(self.steps):
                logits, gradient = compute_logits_and_gradient(model, x, tracker.criterion.compute_margin)
                tracker.record(x, logits)
                images, x, descent, gradient, neighbour_weight, retention_weight = tracker.drop_solved(
                    images, x, descent, gradient, neighbour_weight, retention_weight
                )
                if tracker.finished:
                    return tracker.best
                descent -= normalize_gradient(gradient)
                corners = descent.sign().relu_()
                change = corners - images
                gain = (
                    descent * change
                    + neighbour_weight * (_compute_neighbourhood_mean(descent * change.abs()) * change).relu_()
                )
                gain *= 1 + retention_weight * (x - images).sign_().abs_()
                count = budget if step or self.steps == 1 else 2 * budget // 3 + (budget == 1)
                indices = select_largest(gain.sum(1).flatten(1), get_row_budget(count, tracker.rows))
                x = scatter_pixels(images, indices, gather_pixels(corners, indices))
            tracker.record(x, model(x))
        return tracker.best
