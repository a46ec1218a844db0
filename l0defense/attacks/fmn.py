"""foolbox's L0 fast minimum-norm attack (Pintor et al. 2021), with a corrected projection."""

from typing import Any

import eagerpy as ep
import torch
from foolbox import Misclassification, Model, TargetedMisclassification
from foolbox.attacks import L0FMNAttack
from foolbox.types import Bounds
from torch import Tensor

from l0defense.attacks.base import MinimalAttack
from l0defense.attacks.search import AttackCriterion, Classifier
from l0defense.utils.validation import validate_integer


class _PixelFMN(L0FMNAttack):
    def project(self, x: Any, x0: Any, epsilon: Any) -> Any:
        """Keep ``epsilon / channels`` whole pixels. foolbox keeps one value too many, and indexes past the end."""
        sizes = (x.raw - x0.raw).square().sum(1, keepdim=True)
        ranks = sizes.flatten(1).argsort(1, descending=True).argsort(1)
        keep = ranks < (epsilon.raw / x.shape[1]).ceil()[:, None]
        return ep.astensor(torch.where(keep.view(sizes.shape), x.raw, x0.raw))


class _UnitModel(Model):
    bounds = Bounds(0, 1)

    def __init__(self, model: Classifier) -> None:
        self.model = model

    def __call__(self, inputs: Any) -> Any:
        return ep.astensor(self.model(inputs.raw))


class L0FMN(MinimalAttack):
    """foolbox's ``L0FMNAttack``, but it counts pixels, takes any budget, and runs for any number of steps.

    If the attack fails on an image, it returns that image unchanged and ``success`` is false.

    Args:
        steps: Gradient steps.
        step_size: The first step's L2 length. By default it grows with the square root of the image's size.
        unit: ``"pixel"`` or ``"value"``.
    """

    def __init__(self, *, steps: int = 300, step_size: float | None = None, unit: str = "pixel") -> None:
        super().__init__(unit)
        self.steps, self.step_size = validate_integer("steps", steps, 1), step_size

    @torch.enable_grad()
    def search(self, model: Classifier, images: Tensor, criterion: AttackCriterion, budget: int) -> Tensor:
        step_size = self.step_size or images[0].numel() ** 0.5 / 3
        converted = (TargetedMisclassification if criterion.targeted else Misclassification)(criterion.classes)
        return _PixelFMN(steps=self.steps, max_stepsize=step_size).run(_UnitModel(model), images, converted).detach()
