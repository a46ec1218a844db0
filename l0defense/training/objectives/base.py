"""The base class and registry of objectives, and plain cross-entropy."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from l0defense.models.defended import DefendedModel
from l0defense.protocols import ClassifierWrapper
from l0defense.training.augmentation import add_gaussian_noise

if TYPE_CHECKING:
    from l0defense.training.config import Adversary, Recipe

OBJECTIVES: dict[str, type["Objective"]] = {}


class Batch(NamedTuple):
    """The input of one training step."""

    images: Tensor
    """``(N, C, H, W)``, after all augmentations."""
    labels: Tensor
    progress: float
    """The completed fraction of the run, from 0 to 1."""
    noise_free_images: Tensor
    """``images`` without the sparse noise of ``Recipe.noise``."""


def register_objective[T: type["Objective"]](name: str) -> Callable[[T], T]:
    """A class decorator that makes ``Adversary(attack=name)`` select the class."""

    def register_class(objective_class: T) -> T:
        OBJECTIVES[name] = objective_class
        return objective_class

    return register_class


@register_objective("none")
class Objective(nn.Module):
    """Maps a :class:`Batch` to a scalar loss. The base class computes cross-entropy.

    ``DistributedDataParallel`` wraps the objective, so a subclass may use the parameters of ``model`` without calling
    its ``forward``. ``example_images`` is a batch of one image on the device of ``model``.
    """

    def __init__(self, model: nn.Module, recipe: "Recipe", adversary: "Adversary", example_images: Tensor) -> None:
        super().__init__()
        self.model, self.recipe, self.adversary = model, recipe, adversary
        self.defended = DefendedModel(model)

    def forward(self, batch: Batch) -> Tensor:
        return self.compute_cross_entropy(self.compute_logits(batch.images), batch.labels)

    def score_images(self, images: Tensor, labels: Tensor) -> Tensor:
        """One score per validation image, computed in eval mode. Early stopping maximises the mean."""
        return self.model(images).argmax(1) == labels

    def compute_logits(self, images: Tensor) -> Tensor:
        """The logits, with the noise of ``Recipe.dither`` added after the last defence layer."""
        max_std = self.recipe.dither
        if not max_std:
            return self.model(images)
        layers = [defence for defence in self.defended.defences if not isinstance(defence, ClassifierWrapper)]
        if not layers:
            return self.model(add_gaussian_noise(images, max_std))
        with layers[-1].register_forward_hook(lambda _module, _inputs, output: add_gaussian_noise(output, max_std)):
            return self.model(images)

    def compute_cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels, label_smoothing=self.recipe.label_smoothing)
