"""Training on the interval bounds that ``IntervalCertified`` certifies with."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from l0defense.certification import IntervalCertified
from l0defense.training.objectives.base import Batch, Objective, register_objective
from l0defense.utils.errors import InputError

if TYPE_CHECKING:
    from l0defense.training.config import Adversary, Recipe

CLEAN_LOSS_WEIGHT = 0.1
# With a low initial smoothing, a few templates win every image and the others never receive a gradient.
INITIAL_SMOOTHING, FINAL_SMOOTHING = 16.0, 2.0


@register_objective("interval")
class IntervalObjective(Objective):
    """The loss of the worst logits within the interval bounds for ``Adversary.pixels`` changed pixels."""

    model: IntervalCertified

    def __init__(self, model: nn.Module, recipe: "Recipe", adversary: "Adversary", example_images: Tensor) -> None:
        if not isinstance(model, IntervalCertified):
            raise InputError(
                "adversary.attack='interval' needs an IntervalCertified model; choose classifier='templates', "
                "the defence Quantize and recipe.inputs='defended', as --config mnist-certified does"
            )
        super().__init__(model, recipe, adversary, example_images)

    def forward(self, batch: Batch) -> Tensor:
        self.model[1].smoothing = INITIAL_SMOOTHING * (FINAL_SMOOTHING / INITIAL_SMOOTHING) ** batch.progress
        logits = self.compute_logits(batch.images) / self.model[1].pixel_bound  # One pixel changes these by <= 1.
        pixels, exponent = self.adversary.pixels, self.adversary.loss_exponent
        is_label = torch.arange(logits.shape[1], device=logits.device) == batch.labels[:, None]
        worst_logits = torch.where(is_label, logits - pixels, logits + pixels)
        temperature = self.adversary.temperature
        losses = functional.cross_entropy(worst_logits / temperature, batch.labels, reduction="none")
        if exponent:  # Generalised cross-entropy (Zhang and Sabuncu 2018).
            losses = -torch.expm1(-exponent * losses) / exponent
        return losses.mean() + CLEAN_LOSS_WEIGHT * self.compute_cross_entropy(2 * logits / temperature, batch.labels)

    def score_images(self, images: Tensor, labels: Tensor) -> Tensor:
        """Whether each image is classified correctly with a radius of at least ``Adversary.pixels``."""
        predictions, radii = self.model.certify(images)
        return (predictions == labels) & (radii >= self.adversary.pixels)
