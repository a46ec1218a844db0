"""CAD's bandit and residual statistics."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from l0defense.recovery.cad.bandit import Bandit
from l0defense.recovery.cad.features import compute_mahalanobis_distance, fit_gaussian


def run_algorithm_1(feedback, is_converged, samples, gamma, sigma, reward, confidence):
    scores = np.zeros(4)
    for sample in samples:
        p = (1 - gamma) * np.exp(sigma * scores) / np.exp(sigma * scores).sum() + gamma / 4
        action = np.searchsorted(p.cumsum(), sample, side="right")
        scores[action] += reward / p[action] if feedback[action] else -1 / (1 - p[action])
        if p.max() > confidence or is_converged[action]:
            break
    return scores.argmax() if scores.max() > 0 else 0


@pytest.mark.parametrize("constants", [(0.07, 1.01, 1.25, 0.8), (0.45, 1.0, 5.0, 0.8)])
def test_bandit_matches_algorithm_1_for_each_row(constants):
    feedback, is_converged, samples = (
        torch.rand(300, 4) < 0.3,
        torch.rand(300, 4) < 0.1,
        torch.rand(12, 300, 1).double(),
    )
    expected = [run_algorithm_1(feedback[i], is_converged[i], samples[:, i, 0].numpy(), *constants) for i in range(300)]
    assert Bandit(*constants).select_actions(feedback, is_converged, samples).tolist() == expected and set(
        expected
    ) == {
        0,
        1,
        2,
        3,
    }


def test_mahalanobis_distance_matches_full_covariance_for_low_rank_data():
    x = (torch.randn(4000, 1, 8) * torch.tensor([5.0, 3, 2, 1, 1, 1, 1, 1])) @ torch.linalg.qr(torch.randn(8, 8)).Q + 2
    centred = (x - x.mean(0))[:, 0]
    expected = (centred @ centred.T.cov().inverse() * centred).sum(1).sqrt()
    assert_close(compute_mahalanobis_distance(x, fit_gaussian(x))[:, 0], expected, rtol=0.05, atol=0)
