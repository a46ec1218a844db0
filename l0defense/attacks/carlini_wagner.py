"""The L0 attack of Carlini and Wagner (2017)."""

import torch
from torch import Tensor

from l0defense.attacks.base import MinimalAttack, count_changes
from l0defense.attacks.search import AttackCriterion, CandidateTracker, Classifier, compute_logits_and_gradient
from l0defense.utils.validation import validate_integer, validate_number


def _freeze_weakest(allowed: Tensor, effect: Tensor, changes: Tensor) -> Tensor:
    """Freeze the pixels with the least effect: the unused ones, and one in sixteen of the others or at least one."""
    order = effect.masked_fill(~allowed, -1).flatten(1).argsort(1, descending=True)
    keep = changes - (changes // 16).clamp(min=1)
    ranked = torch.arange(order.shape[1], device=order.device) < keep[:, None]
    return torch.zeros_like(ranked).scatter(1, order, ranked).view(allowed.shape)


class CarliniWagnerL0(MinimalAttack):
    """Runs an L2 attack on a set of pixels, freezes the least useful, and repeats until that fails.

    Each image has its own schedule. The box constraint is the paper's projected variant.

    Args:
        steps: Adam steps before the weight of the misclassification term doubles.
        step_size: Adam's step, as a fraction of the model's range.
        first_weight: That weight at the start.
        last_weight: The weight above which the attack stops.
        unit: ``"pixel"`` or ``"value"``.
    """

    def __init__(
        self,
        *,
        steps: int = 30,
        step_size: float = 0.1,
        first_weight: float = 0.5,
        last_weight: float = 1000.0,
        unit: str = "pixel",
    ) -> None:
        super().__init__(unit)
        self.steps, self.step_size = (
            validate_integer("steps", steps, 1),
            validate_number("step_size", step_size, 0, 1),
        )
        self.first_weight = validate_number("first_weight", first_weight, 1e-12)
        self.last_weight = validate_number("last_weight", last_weight, first_weight, 1e30)

    def search(self, model: Classifier, images: Tensor, criterion: AttackCriterion, budget: int) -> Tensor:
        tracker, x = CandidateTracker(images, criterion), images.clone()
        allowed = torch.ones_like(images[:, :1], dtype=torch.bool)
        weight = images.new_full((len(images), 1, 1, 1), self.first_weight)
        age, mean, square = torch.zeros_like(weight), torch.zeros_like(x), torch.zeros_like(x)
        while not tracker.finished:
            logits, gradient = compute_logits_and_gradient(model, x, tracker.criterion.compute_margin)
            satisfied, changes = tracker.criterion.is_satisfied(logits), count_changes(images, x)
            if satisfied.any():
                tracker.best[tracker.rows[satisfied]] = x[satisfied]
                change = (x - images)[satisfied]
                used = allowed[satisfied] & (change != 0).any(1, keepdim=True)
                effect = (gradient[satisfied] * change).sum(1, keepdim=True).abs()
                allowed[satisfied], age[satisfied] = _freeze_weakest(used, effect, changes[satisfied]), -1
            gradient = weight * gradient + 2 * (x - images)
            fresh = ~satisfied.view(-1, 1, 1, 1)  # Adam starts again on each new set of pixels.
            mean, square, age = (
                mean.lerp(gradient, 0.1) * fresh,
                square.lerp(gradient.square(), 0.001) * fresh,
                age + 1,
            )
            seen = age.clamp(min=1)
            update = mean / (1 - 0.9**seen) / ((square / (1 - 0.999**seen)).sqrt() + 1e-8)
            x = torch.where(allowed, (x - self.step_size * update).clamp(0, 1), images)
            weight = torch.where(seen % self.steps == 0, 2 * weight, weight)
            done = (weight.flatten() > self.last_weight) | (satisfied & (changes <= max(budget, 1)))
            images, x, allowed, weight, age, mean, square = tracker.drop(
                done, images, x, allowed, weight, age, mean, square
            )
        return tracker.best
