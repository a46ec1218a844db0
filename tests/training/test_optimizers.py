import pytest
import torch
from torch import nn

from l0defense.training import Recipe
from l0defense.training.optimizers import create_optimizer, create_scheduler, orthogonalize_matrix


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    actual = left.T @ orthogonalize_matrix(left @ torch.logspace(0, -2, 8).diag() @ right) @ right.T
    torch.testing.assert_close(actual, actual.diagonal().diag(), atol=0.02, rtol=0)
    assert actual.diagonal().min() > 0.6 and actual.diagonal().max() < 1.3
    assert not orthogonalize_matrix(torch.zeros(shape)).any()


@pytest.mark.parametrize(("step", "expected"), [(0, 0.2), (2, 1), (5, 2), (39, 2), (70, 59 / 60), (99, 1 / 60)])
def test_schedule_has_warmup_plateau_and_decay(step, expected):
    optimizer = create_optimizer(nn.Linear(1, 1), Recipe(learning_rate=2))
    assert create_scheduler(optimizer, 100, step).get_last_lr() == [pytest.approx(expected)]
