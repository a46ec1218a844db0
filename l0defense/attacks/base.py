"""Adapters to foolbox, whose base classes recheck budget and success after every run.

An L0 or patch attack implements only ``search``. It receives images as ``(N, channels, rows, columns)`` in [0, 1]
and in at least single precision, where each position costs one, whatever the model's shape, bounds and unit are.
"""

from abc import abstractmethod
from typing import Any

import eagerpy as ep
import torch
from foolbox.attacks.base import FixedEpsilonAttack, MinimizationAttack, get_criterion, raise_if_kwargs
from foolbox.criteria import Misclassification, TargetedMisclassification
from torch import Tensor

from l0defense.attacks.budgets import Budget, get_slot_count
from l0defense.attacks.distance import L0Distance, validate_count
from l0defense.attacks.search import AttackCriterion, Classifier, Monitor
from l0defense.threats import promote_to_float32
from l0defense.utils.errors import InputError


def convert_criterion(criterion: Any, images: Tensor) -> AttackCriterion:
    """Convert labels or a foolbox criterion."""
    criterion = get_criterion(criterion)
    if isinstance(criterion, Misclassification):
        classes, targeted = criterion.labels.raw, False
    elif isinstance(criterion, TargetedMisclassification):
        classes, targeted = criterion.target_classes.raw, True
    else:
        raise InputError(f"{type(criterion).__name__} is not supported; give labels or a TargetedMisclassification")
    if classes.shape != (len(images),):
        raise InputError(f"the classes have shape {tuple(classes.shape)}; give one for each of {len(images)} images")
    return AttackCriterion(classes.to(images.device, torch.int64), targeted)


class _GridAttack:
    def __init__(self, unit: str) -> None:
        self._distance = L0Distance(unit)

    @property
    def distance(self) -> L0Distance:
        return self._distance

    @abstractmethod
    def search(self, model: Classifier, images: Tensor, criterion: AttackCriterion, budget: int) -> Tensor:
        """An adversarial example for each image, or the candidate with the lowest margin."""

    @torch.no_grad()
    def _run_on_grid(
        self, model: Any, inputs: Any, criterion: Any, epsilon: Any, starting_points: Any = None, **options: Any
    ) -> Any:
        wrapped, restore_type = ep.astensor_(inputs)
        original = wrapped.raw.detach()
        criterion, (low, high) = convert_criterion(criterion, original), model.bounds

        def convert_to_grid(x: Any) -> Tensor:
            return self.distance.view_as_grid((promote_to_float32(ep.astensor(x).raw.detach()) - low) / (high - low))

        def convert_from_grid(x: Tensor) -> Tensor:
            scaled = x if (low, high) == (0, 1) else low + x * (high - low)
            return scaled.reshape(len(x), *original.shape[1:]).to(original.dtype)

        images = convert_to_grid(original)
        position_count = images.shape[2:].numel()
        if isinstance(epsilon, Tensor) and epsilon.ndim:
            budget: Any = epsilon.clamp(max=position_count)
        else:
            budget = min(validate_count(epsilon), position_count)
        if not len(images) or (get_slot_count(budget) == 0 and isinstance(self, FixedEpsilonAttack)):
            return restore_type(ep.astensor(original.clone()))
        if starting_points is not None:
            options["starting_points"] = convert_to_grid(starting_points)
        result = self.search(lambda x: model(convert_from_grid(x)), images, criterion, budget, **options)
        changed = (result != images).reshape(original.shape)  # Rescaling must not alter the unchanged values.
        return restore_type(ep.astensor(torch.where(changed, convert_from_grid(result).clamp(low, high), original)))


class BudgetAttack(_GridAttack, FixedEpsilonAttack):
    """An attack that never exceeds ``budget``. The pixel attacks of the presets also take one for each image."""

    def run(
        self,
        model: Any,
        inputs: Any,
        criterion: Any,
        *,
        epsilon: float | Budget,
        starting_points: Any = None,
        monitor: Monitor | None = None,
        **kwargs: Any,
    ) -> Any:
        raise_if_kwargs(kwargs)
        options = {"monitor": monitor} if monitor else {}
        return self._run_on_grid(model, inputs, criterion, epsilon, starting_points, **options)


class MinimalAttack(_GridAttack, MinimizationAttack):
    """An attack that minimises the number of positions, and may stop at ``budget``. ``epsilons=None`` sets 0."""

    def run(self, model: Any, inputs: Any, criterion: Any, *, early_stop: float | None = None, **kwargs: Any) -> Any:
        raise_if_kwargs(kwargs)
        return self._run_on_grid(model, inputs, criterion, early_stop or 0)


def count_changes(images: Tensor, candidates: Tensor) -> Tensor:
    """Changed positions per image, on the grid that ``search`` receives."""
    return (candidates != images).any(1).sum((1, 2))
