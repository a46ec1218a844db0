"""Projected gradient descent for L2 and L-infinity threats."""

import math
from abc import abstractmethod
from functools import partial
from typing import Any

import eagerpy as ep
import torch
from foolbox.attacks.base import FixedEpsilonAttack, raise_if_kwargs
from foolbox.distances import LpDistance
from torch import Tensor

from l0defense.attacks.base import convert_criterion
from l0defense.attacks.search import AttackCriterion, CandidateTracker, Classifier, compute_logits_and_gradient
from l0defense.threats import Bounds, L2Threat, LinfThreat, LpThreat, promote_to_float32
from l0defense.utils.validation import validate_choice, validate_integer

LP_THREATS: dict[str, type[LpThreat]] = {"l2": L2Threat, "linf": LinfThreat}
CANDIDATE_CLASS_COUNT = 9
MOMENTUM = 0.25


class LpAttack(FixedEpsilonAttack):
    """An attack whose every query lies in the threat set, in the images' own dtype."""

    def __init__(self, norm: str) -> None:
        self.threat_type = LP_THREATS[validate_choice("norm", norm, LP_THREATS)]

    @property
    def distance(self) -> LpDistance:
        return LpDistance(self.threat_type.order)

    @abstractmethod
    def search(
        self, model: Classifier, images: Tensor, criterion: AttackCriterion, budget: float, bounds: Bounds = (0, 1)
    ) -> Tensor:
        """An adversarial example for each image, or the candidate with the lowest margin."""

    def run(self, model: Any, inputs: Any, criterion: Any, *, epsilon: float, **kwargs: Any) -> Any:
        raise_if_kwargs(kwargs)
        wrapped, restore_type = ep.astensor_(inputs)
        images = wrapped.raw.detach()
        result = self.search(model, images, convert_criterion(criterion, images), epsilon, tuple(model.bounds))
        return restore_type(ep.astensor(result))


class PGD(LpAttack):
    """Projected gradient descent (Madry et al. 2018) on logit margins, which do not saturate as cross-entropy does.

    As in AutoAttack (Croce and Hein 2020), the step starts at twice the budget and decays, it has momentum, and
    restarts target the likeliest wrong classes in turn. Even runs start at a random point, odd runs at the image.

    Args:
        norm: ``"linf"`` or ``"l2"``.
        steps: Gradient steps in each run.
        runs: Restarts.
        early_stop: Stop at the first adversarial example. Training minimises the margin instead.
    """

    def __init__(self, norm: str = "linf", *, steps: int = 50, runs: int = 10, early_stop: bool = True) -> None:
        super().__init__(norm)
        self.steps, self.runs = validate_integer("steps", steps, 1), validate_integer("runs", runs, 1)
        self.early_stop = early_stop

    @torch.no_grad()
    def search(
        self, model: Classifier, images: Tensor, criterion: AttackCriterion, budget: float, bounds: Bounds = (0, 1)
    ) -> Tensor:
        threat, tracker = self.threat_type(budget), CandidateTracker(images, criterion, self.early_stop)
        candidate_classes = criterion.classes[:, None]  # A single run does not use them.
        if self.runs > 1:
            candidate_classes = criterion.rank_candidate_classes(model(images), CANDIDATE_CLASS_COUNT)
        for run in range(self.runs):
            x = promote_to_float32(images)
            if not run % 2:
                x = (x + threat.clip(budget * (2 * torch.rand_like(x) - 1))).clamp_(*bounds)
            previous = x
            for step in range(self.steps):
                candidates = threat.project(images, x, bounds)
                loss = partial(tracker.criterion.compute_restart_loss, candidate_classes=candidate_classes, run=run)
                logits, gradient = compute_logits_and_gradient(model, candidates, loss)
                tracker.record(candidates, logits)
                images, x, previous, gradient, candidate_classes = tracker.drop_solved(
                    images, x, previous, gradient, candidate_classes
                )
                if tracker.finished:
                    return tracker.best
                # Components that point out of the bounds would take up a part of an L2 step.
                blocked = torch.where(gradient > 0, x <= bounds[0], x >= bounds[1])
                direction = threat.compute_steepest_direction(gradient.to(x.dtype).masked_fill(blocked, 0))
                step_size = budget * (1 + math.cos(math.pi * step / self.steps))
                update = x - step_size * direction + MOMENTUM * (x - previous)
                previous, x = x, threat.project(promote_to_float32(images), update, bounds)
            candidates = threat.project(images, x, bounds)
            tracker.record(candidates, model(candidates))
        return tracker.best
