"""Fitting of CAD's state to clean images and simulated attacks."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from l0defense.recovery.cad.actions import compute_candidates
from l0defense.recovery.cad.features import compute_features
from l0defense.recovery.cad.feedback import compute_attack_score, compute_rule_logits

HIDDEN_WIDTH = 32
STEP_COUNT = 400
RADIUS_FRACTIONS = (0, 0.125, 0.25, 0.5, 0.75, 1)
RADIUS_SAMPLE_COUNT = 256


def compute_residuals(images: Tensor, k: int) -> Tensor:
    """Return ``images`` minus their projection on the ``k`` largest coefficients."""
    return images - compute_candidates(images, k)[0][:, 0]


@torch.inference_mode(False)
@torch.enable_grad()
def _train_classifier(features_by_action: Sequence[Tensor], generator: torch.Generator) -> dict[str, Tensor]:
    features = torch.cat(list(features_by_action)).clone()
    labels = torch.arange(len(features_by_action)).repeat_interleave(len(features_by_action[0]))
    layer_shapes = {"inner": (features.shape[1], HIDDEN_WIDTH), "outer": (HIDDEN_WIDTH, len(features_by_action))}
    weights = {
        name: (
            torch.randn(input_count + 1, output_count, generator=generator) / math.sqrt(input_count)
        ).requires_grad_()
        for name, (input_count, output_count) in layer_shapes.items()
    }
    rules = {"centre": features.mean(0), "scale": features.std(0) + 1e-2, **weights}
    optimizer = torch.optim.Adam(weights.values(), 0.01, weight_decay=1e-3)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        functional.cross_entropy(compute_rule_logits(features, rules), labels).backward()
        optimizer.step()
    return {name: tensor.detach() for name, tensor in rules.items()}


def fit_rules(
    images_by_action: Sequence[Tensor],
    held_out: Tensor,
    k: int,
    gaussian: Mapping[str, Tensor],
    false_positive_rate: float,
    generator: torch.Generator,
) -> dict[str, Tensor]:
    """Train a classifier of the attack type, and set its detection threshold on the clean ``held_out`` images."""
    features = [compute_features(x, compute_residuals(x, k), gaussian) for x in (*images_by_action, held_out)]
    rules = _train_classifier(features[:-1], generator)
    # A new clean image exceeds the j-th highest of n scores with probability j / (n + 1).
    scores = compute_attack_score(compute_rule_logits(features[-1], rules)).sort(descending=True).values
    return rules | {"level": scores[math.floor(false_positive_rate * (len(scores) + 1)) - 1].clone()}


def fit_radius(clean: Tensor, attacked: Tensor, k: int) -> Tensor:
    """Return the basis pursuit radius that brings ``attacked`` closest to the top-k projection of ``clean``."""
    clean, attacked = clean[:RADIUS_SAMPLE_COUNT], attacked[:RADIUS_SAMPLE_COUNT]
    radii = torch.tensor(RADIUS_FRACTIONS) * (attacked - clean).flatten(2).norm(dim=2).mean()
    errors = compute_candidates(attacked, k, radii.unbind())[0][:, 1:] - compute_candidates(clean, k)[0]
    return radii[errors.square().sum((0, 2, 3, 4)).argmin()]
