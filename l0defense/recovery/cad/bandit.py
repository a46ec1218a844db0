"""The exponential-weights bandit of CAD's Algorithm 1, one independent copy per row."""

from typing import NamedTuple

import torch
from torch import Tensor

from l0defense.utils.tracing import is_readable

ACTIONS = ("clean", "l0", "l2", "linf")


class Bandit(NamedTuple):
    """The paper's gamma, sigma, lambda and Delta."""

    exploration: float
    sharpness: float
    reward: float
    confidence: float

    def compute_probabilities(self, scores: Tensor) -> Tensor:
        """Equation 10."""
        return (1 - self.exploration) * (self.sharpness * scores).softmax(-1) + self.exploration / len(ACTIONS)

    def select_actions(self, feedback: Tensor, is_converged: Tensor, samples: Tensor) -> Tensor:
        """Run the bandit and return the index of each row's action.

        Each action's recovery is exact, so its ``feedback`` and whether its residual ``is_converged`` are
        precomputed, as ``(rows, 4)``. ``samples``, ``(rounds, rows, 1)``, are uniform in [0, 1).
        """
        scores = torch.zeros_like(feedback, dtype=samples.dtype)
        is_active = torch.ones_like(feedback[:, :1])
        for sample in samples:
            probabilities = self.compute_probabilities(scores)
            action = (probabilities.cumsum(1)[:, :-1] <= sample).sum(1, keepdim=True)
            probability = probabilities.gather(1, action)
            reward = torch.where(
                feedback.gather(1, action), self.reward / probability, -1 / (1 - probability)
            )  # Equation 11.
            scores = scores.scatter_add(1, action, torch.where(is_active, reward, 0))
            is_active = (
                is_active & (probabilities.amax(1, keepdim=True) <= self.confidence) & ~is_converged.gather(1, action)
            )
            if is_readable(is_active) and not is_active.any():
                break
        max_score, action = scores.max(1)
        return torch.where(max_score > 0, action, 0)  # With no evidence for any action, CoSaMP is the fallback.
