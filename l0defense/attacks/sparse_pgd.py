"""Sparse-PGD (Zhong, Huang and Liu 2024)."""

import torch
from torch import Tensor

from l0defense.attacks.base import BudgetAttack
from l0defense.attacks.budgets import (
    Budget,
    get_row_budget,
    select_largest,
)
from l0defense.attacks.search import AttackCriterion, CandidateTracker, Classifier, Monitor, compute_logits_and_gradient
from l0defense.utils.indexing import gather_pixels, scatter_pixels
from l0defense.utils.validation import validate_integer, validate_number


class SparsePGD(BudgetAttack):
    """Gradient descent on the pixel values and on a score that selects the changed pixels.

    Args:
        steps: Gradient steps.
        projected: Move only the values of the chosen pixels. Otherwise all move, weighted by their scores.
        step_size: The step of the values, as a fraction of the model's range.
        max_stalled_steps: Steps with an unchanged choice of pixels after which the scores are drawn again.
        unit: ``"pixel"`` or ``"value"``.
    """

    def __init__(
        self,
        *,
        steps: int = 300,
        projected: bool = False,
        step_size: float = 0.25,
        max_stalled_steps: int = 3,
        unit: str = "pixel",
    ) -> None:
        super().__init__(unit)
        self.steps, self.max_stalled_steps = (
            validate_integer("steps", steps, 1),
            validate_integer("max_stalled_steps", max_stalled_steps, 1),
        )
        self.projected, self.step_size = projected, validate_number("step_size", step_size, 0, 1)

    def search(
        self,
        model: Classifier,
        images: Tensor,
        criterion: AttackCriterion,
        budget: Budget,
        monitor: Monitor | None = None,
    ) -> Tensor:
        tracker, values, stalled_steps = (
            CandidateTracker(images, criterion, monitor=monitor),
            torch.rand_like(images),
            images.new_zeros(len(images)),
        )
        scores = torch.randn_like(images[:, 0]).flatten(1)
        chosen = select_largest(scores, budget)
        for _ in range(self.steps):
            candidates = scatter_pixels(images, chosen, gather_pixels(values, chosen))
            logits, gradient = compute_logits_and_gradient(model, candidates, tracker.criterion.compute_soft_margin)
            tracker.record(candidates, logits)
            images, values, scores, chosen, stalled_steps, gradient = tracker.drop_solved(
                images, values, scores, chosen, stalled_steps, gradient
            )
            if tracker.finished:
                break
            weight, by_value = scores.sigmoid(), (values - images).mul_(gradient)
            by_score = (by_value if images.shape[1] == 1 else by_value.sum(1)).flatten(1).mul_(weight)
            by_score.addcmul_(by_score, weight, value=-1)
            length = by_score.norm(dim=1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).tiny)
            scores.addcdiv_(by_score, length, value=-0.25 * scores.shape[1] ** 0.5)
            mask = weight.zero_().scatter_(1, chosen, 1)
            # The paper's unprojected gradient is weighted by sigmoid(scores), which never changes its sign.
            direction = gradient.sign_().mul_(mask.view_as(images[:, :1])) if self.projected else gradient.sign_()
            values.sub_(direction, alpha=self.step_size).clamp_(0, 1)
            chosen = select_largest(scores, row_budget := get_row_budget(budget, tracker.rows))
            stalled_steps = (stalled_steps + 1) * mask.gather(1, chosen).amin(1)
            stalled_rows = (stalled_steps >= self.max_stalled_steps).nonzero()[:, 0]
            if len(stalled_rows):
                scores[stalled_rows], stalled_steps[stalled_rows] = torch.randn_like(scores[stalled_rows]), 0
                chosen = select_largest(scores, row_budget)
        return tracker.best
