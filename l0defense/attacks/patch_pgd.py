"""Gradient descent on one patch for each image."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from l0defense.attacks.search import (
    AttackCriterion,
    CandidateTracker,
    Classifier,
    compute_logits_and_gradient,
    normalize_gradient,
)
from l0defense.attacks.window import (
    WindowAttack,
    compute_window_indices,
    find_changed_window,
    find_maximum_window,
    get_window_size,
)
from l0defense.utils.errors import InputError
from l0defense.utils.validation import validate_integer, validate_number

CANDIDATE_CLASS_COUNT = 4


class PatchPGD(WindowAttack):
    """Signed gradient steps inside the window with the largest first-order gain.

    Each run starts from the image itself, so the patch has no visible border. Restarts target the four likeliest
    wrong classes in turn, each in its own best window, and after those avoid the pixels of earlier windows.
    ``starting_points``, given in the call, makes the first run continue from another attack's patch.

    Args:
        steps: Gradient steps in each run.
        runs: Restarts.
        step_size: As a fraction of the model's range. Small steps stay under a detector's threshold.
        blur: The side of a box filter on each step, which keeps the patch smooth. An odd number.
    """

    def __init__(self, *, steps: int = 100, runs: int = 1, step_size: float = 2 / 255, blur: int = 1) -> None:
        super().__init__()
        self.steps, self.runs = validate_integer("steps", steps, 1), validate_integer("runs", runs, 1)
        self.step_size, self.blur = validate_number("step_size", step_size, 0, 1), validate_integer("blur", blur, 1)
        if not blur % 2:
            raise InputError(f"blur={blur} is even; choose an odd number")

    def _apply_blur(self, x: Tensor) -> Tensor:
        return functional.avg_pool2d(functional.pad(x, [self.blur // 2] * 4), self.blur, 1)

    @torch.no_grad()
    def search(
        self,
        model: Classifier,
        images: Tensor,
        criterion: AttackCriterion,
        budget: int,
        starting_points: Tensor | None = None,
    ) -> Tensor:
        tracker, size = CandidateTracker(images, criterion), get_window_size(budget, images)
        candidate_classes = criterion.rank_candidate_classes(model(images), CANDIDATE_CLASS_COUNT)
        visited = torch.zeros_like(images[:, :1], dtype=torch.bool)
        for run in range(self.runs):
            x = images if run or starting_points is None else starting_points
            descent, window = torch.zeros_like(images), torch.zeros_like(visited)
            for step in range(self.steps):
                loss = partial(tracker.criterion.compute_restart_loss, candidate_classes=candidate_classes, run=run)
                logits, gradient = compute_logits_and_gradient(model, x, loss)
                tracker.record(x, logits)
                gradient = self._apply_blur(gradient)
                if not step:
                    gains = (gradient * (x - (gradient < 0).to(x.dtype))).sum(1, keepdim=True)
                    if criterion.targeted or run > candidate_classes.shape[1]:
                        gains = gains.masked_fill(visited, 0)
                    corners = (
                        find_maximum_window(gains, budget) if x is images else find_changed_window(images, x, budget)
                    )
                    window.flatten(1).scatter_(1, compute_window_indices(corners, size, images), True)
                    visited = visited | window
                descent = descent / 2 - normalize_gradient(gradient * window)
                images, x, descent, window, visited, candidate_classes = tracker.drop_solved(
                    images, x, descent, window, visited, candidate_classes
                )
                if tracker.finished:
                    return tracker.best
                x = torch.where(window, (x + self.step_size * self._apply_blur(descent.sign())).clamp(0, 1), images)
            tracker.record(x, model(x))
        return tracker.best
