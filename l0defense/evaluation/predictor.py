"""A model's predictions, after a probe of its outputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from l0defense.attacks.search import Classifier, predict_classes
from l0defense.models.adapters import report_rejected_images
from l0defense.threats import promote_to_float32
from l0defense.utils.logits import compute_logits

PREDICTION_DRAWS = 25  # Forward passes of a randomised model per prediction.
REFERENCE_LOGIT_GAP = 8.0  # Between the largest and the median logit; typical after cross-entropy training.


class Predictions(NamedTuple):
    classes: Tensor
    """-1 for a NaN output."""
    losses: Tensor
    top5: Tensor
    """The five likeliest classes, or all of them if there are fewer."""

    def to_cpu(self) -> "Predictions":
        return Predictions(*(x.cpu() for x in self))


class Predictor:
    """Converts the outputs of a model in eval mode to logits and predictions.

    Attributes:
        logit_scale: The power of two that brings the logits to a standard scale, so that attacks do not depend on
            the model's temperature. Multiplying by it is exact.
    """

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        with torch.no_grad(), report_rejected_images(images):
            first, *repeats = (compute_logits(model, images.clone()) for _ in range(4))
        self.model, self.class_count = model, first.shape[1]
        self.returns_probabilities = bool((first >= 0).all() and (first.float().sum(1) - 1).abs().max() < 1e-2)
        logits = self.convert_to_logits(first)
        gap = (logits.amax(1) - logits.median(1).values).nanmedian().item()
        exponent = round(math.log2(REFERENCE_LOGIT_GAP / gap)) if 0 < gap < math.inf else 0
        self.logit_scale = 2.0 ** max(-60, min(exponent, 60))
        self.randomised = not all(
            torch.allclose(first, other, 1e-4, 1e-5 / self.logit_scale, equal_nan=True) for other in repeats
        )

    def convert_to_logits(self, outputs: Tensor) -> Tensor:
        outputs = promote_to_float32(outputs)
        return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log() if self.returns_probabilities else outputs

    @torch.no_grad()
    def predict(self, images: Tensor, labels: Tensor, forward: Classifier | None = None) -> Predictions:
        """A randomised model is correct if most of its draws are. ``forward`` replaces the model."""
        forward, draw_count = forward or self.model, PREDICTION_DRAWS if self.randomised else 1
        # The clone protects the images from a model that works in place.
        logits = torch.stack([self.convert_to_logits(forward(images.clone())) for _ in range(draw_count)])
        votes = predict_classes(logits)
        losses = -logits.log_softmax(2).gather(2, labels.expand_as(votes)[..., None])[..., 0].mean(0)
        wrong = votes != labels
        first_wrong = votes.gather(0, wrong.to(torch.uint8).argmax(0, keepdim=True))[0]
        top5 = logits.mean(0).topk(min(5, self.class_count)).indices.masked_fill((votes < 0).any(0)[:, None], -1)
        return Predictions(torch.where(wrong.float().mean(0) < 0.5, labels, first_wrong), losses, top5)
