"""The bandit's feedback: the paper's rules on residual norms, or a fitted classifier."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from l0defense.utils.precision import get_matmul_dtype
from l0defense.utils.validation import validate_number

L0_MAGNITUDE_THRESHOLD = 0.5  # Section V-B: a residual's L0 norm counts the entries larger than this.


@dataclass(frozen=True)
class Constants:
    """The constants of Gupta et al.'s Algorithm 1, for images in [0, 1]."""

    clean_l2: float
    """Alpha: a clean residual's largest L2 norm."""
    clean_peak: float
    """m: a clean residual's largest entry."""
    linf_peak: float
    """Beta: a residual with a larger entry counts as L-infinity."""
    l0_count: float
    """Tau: the maximum number of entries that an L0 attack changes."""
    mahalanobis: float | tuple[float, ...]
    """Theta, or one for each channel. The test applies once ``fit`` has seen clean images."""
    l0_size: float
    """Eta prime: the L0 radius is ``l0_count * l0_size``."""
    l2_size: float
    """Eta: the L2 radius."""
    linf_size: float
    """Eta double prime: the L-infinity radius is ``sqrt(positions) * linf_size``."""
    exploration: float
    """Gamma."""
    sharpness: float
    """Sigma."""
    reward: float
    """Lambda."""
    confidence: float = 0.8
    """Capital delta: stop once an action is this probable."""
    residual_floor: float = 2.0
    """Delta: stop once a residual's L2 norm is below this."""
    dense_count: float = 0
    """The minimum L0 norm for the L2 and L-infinity rules. The paper does not state its value for MNIST."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            for number in value if field.name == "mahalanobis" and isinstance(value, list | tuple) else [value]:
                validate_number(field.name, number, 0)
        validate_number("exploration", self.exploration, 1e-6, 1)

    def compute_radii(self, position_count: int) -> list[float]:
        """Return the basis pursuit radii of the L0, L2 and L-infinity actions."""
        return [self.l0_count * self.l0_size, self.l2_size, math.sqrt(position_count) * self.linf_size]

    def compute_feedback(self, residuals: Tensor, distance: Tensor) -> Tensor:
        """Step 5, for each action's residual ``(N, C, 4, positions)`` and CoSaMP's Mahalanobis distance."""
        magnitudes = residuals.abs()
        norm, peak, count = magnitudes.norm(dim=3), magnitudes.amax(3), (magnitudes > L0_MAGNITUDE_THRESHOLD).sum(3)
        is_inlier = distance < distance.new_tensor(self.mahalanobis)
        is_large, is_dense = norm > self.clean_l2, count >= self.dense_count
        rules = [
            ((norm[..., 0] < self.clean_l2) | is_inlier) & (peak[..., 0] < self.clean_peak),
            (is_large & (count < self.l0_count))[..., 1],
            (is_large & is_dense & (peak > self.clean_peak) & (peak < self.linf_peak))[..., 2],
            (is_large & is_dense & (peak > self.linf_peak))[..., 3],
        ]
        return torch.stack(rules, 2)


def compute_rule_logits(features: Tensor, rules: Mapping[str, Tensor]) -> Tensor:
    """Apply the two-layer perceptron in ``rules``. Row 0 of ``inner`` and of ``outer`` is that layer's bias."""
    features = features[:, : len(rules["centre"])]
    inputs = ((features - rules["centre"]) / rules["scale"]).to(get_matmul_dtype(features))
    hidden_weights, output_weights = rules["inner"].to(inputs), rules["outer"].to(inputs)
    hidden = torch.addmm(hidden_weights[0], inputs, hidden_weights[1:]).tanh()
    return torch.addmm(output_weights[0], hidden, output_weights[1:]).to(features.dtype)


def compute_attack_score(logits: Tensor) -> Tensor:
    """Return the log-odds that each image is attacked."""
    return logits[:, 1:].logsumexp(1) - logits[:, 0]


def classify_features(features: Tensor, rules: Mapping[str, Tensor]) -> Tensor:
    """Return the index of the one action that has positive feedback, for each image."""
    logits = compute_rule_logits(features, rules)
    return torch.where(compute_attack_score(logits) > rules["level"], logits[:, 1:].argmax(1) + 1, 0)
