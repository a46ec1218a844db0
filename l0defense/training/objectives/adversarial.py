"""Adversarial training against sparse and L-infinity attacks."""

import math
import random
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from l0defense.threats import L0Threat, LinfThreat
from l0defense.training.objectives.base import Batch, Objective, register_objective
from l0defense.utils.modules import use_eval_mode

if TYPE_CHECKING:
    from l0defense.training.config import Adversary, Recipe

# Values of Batch.progress. The full budget from the first step would stop an untrained classifier from learning.
ATTACK_START_PROGRESS, FULL_BUDGET_PROGRESS = 0.05, 0.4


class AdversarialObjective(Objective, ABC):
    """Cross-entropy, or the TRADES loss, on a batch in which a fraction ``Adversary.share`` is attacked."""

    @abstractmethod
    def attack_images(self, images: Tensor, labels: Tensor, budget_fraction: float) -> Tensor:
        """Adversarial examples within ``budget_fraction`` of the adversary's budget."""

    def sample_budget_fraction(self, progress: float) -> float:
        return min(1, progress / FULL_BUDGET_PROGRESS)

    def get_unattacked_images(self, batch: Batch, adversarials: Tensor) -> Tensor:
        """The images that follow ``adversarials`` in the batch."""
        return batch.images[len(adversarials) :]

    def run_attack(
        self, name: str, threat: L0Threat | LinfThreat, images: Tensor, labels: Tensor, **options: Any
    ) -> Tensor:
        """The highest-loss candidate of the registered attack ``name`` for each image."""
        from l0defense.attacks.registry import create_attack  # foolbox is slow to import.
        from l0defense.attacks.search import AttackCriterion

        attack = create_attack(name, threat, steps=self.adversary.steps, runs=1, early_stop=False, **options)
        # Exact gradients are zero at the pixels that a defence replaces, which misleads an attack of a few steps.
        with use_eval_mode(self.model):
            return attack.search(self.defended.forward_surrogate, images, AttackCriterion(labels), threat.budget)

    def forward(self, batch: Batch) -> Tensor:
        count = math.ceil(self.adversary.share * len(batch.images))
        if not count or batch.progress < ATTACK_START_PROGRESS:
            return super().forward(batch)
        budget_fraction = self.sample_budget_fraction(batch.progress)
        adversarials = self.attack_images(batch.images[:count], batch.labels[:count], budget_fraction)
        unattacked = self.get_unattacked_images(batch, adversarials)
        if not self.adversary.consistency:
            return self.compute_cross_entropy(self.compute_logits(torch.cat([adversarials, unattacked])), batch.labels)
        scores = self.compute_logits(torch.cat([adversarials, batch.noise_free_images[:count], unattacked]))
        scores = scores.float().log_softmax(1)
        divergence = functional.kl_div(
            scores[:count], scores[count : 2 * count], log_target=True, reduction="batchmean"
        )
        return self.compute_cross_entropy(scores[count:], batch.labels) + self.adversary.consistency * divergence

    def score_images(self, images: Tensor, labels: Tensor) -> Tensor:
        """Whether each image is classified correctly, both unchanged and under the training attack's full budget."""
        adversarials = self.attack_images(images, labels, 1)
        return super().score_images(images, labels) & super().score_images(adversarials, labels)


@register_objective("pgd")
class PGDObjective(AdversarialObjective):
    """Training against L-infinity PGD (Madry et al. 2018)."""

    def attack_images(self, images: Tensor, labels: Tensor, budget_fraction: float) -> Tensor:
        return self.run_attack("pgd", LinfThreat(budget_fraction * self.adversary.epsilon), images, labels)


@register_objective("sparse")
class SparseObjective(AdversarialObjective):
    """Training against ``GreedyLevels`` if the model has a discrete input, and otherwise ``GreedyCorners``."""

    def __init__(self, model: nn.Module, recipe: "Recipe", adversary: "Adversary", example_images: Tensor) -> None:
        super().__init__(model, recipe, adversary, example_images)
        discrete_input = self.defended.find_discrete_input(example_images)
        self.attack_name = "greedy-corners" if discrete_input is None else "greedy-levels"
        self.attack_options = {"discrete_input": discrete_input}

    def sample_budget_fraction(self, progress: float) -> float:
        # A constant pixel count would let the classifier detect the attack.
        return super().sample_budget_fraction(progress) * random.uniform(0.5, 1)

    def attack_images(self, images: Tensor, labels: Tensor, budget_fraction: float) -> Tensor:
        threat = L0Threat(min(math.ceil(budget_fraction * self.adversary.pixels), images.shape[2:].numel()))
        return self.run_attack(self.attack_name, threat, images, labels, **self.attack_options)

    def get_unattacked_images(self, batch: Batch, adversarials: Tensor) -> Tensor:
        if not self.adversary.decoys:
            return super().get_unattacked_images(batch, adversarials)
        count = len(adversarials)
        source_indices = torch.arange(len(batch.images) - count, device=adversarials.device) % count
        changed = (adversarials != batch.images[:count]).any(1, keepdim=True)
        return torch.where(changed[source_indices], adversarials[source_indices], batch.noise_free_images[count:])
