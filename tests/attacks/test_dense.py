import foolbox
import pytest
import torch
from torch import nn

from l0defense.attacks import PGD, SquareAttack


@pytest.mark.parametrize("attack_type", [PGD, SquareAttack])
@pytest.mark.parametrize(("norm", "dual_order"), [("linf", 1), ("l2", 2)])
@pytest.mark.parametrize("targeted", [False, True])
def test_succeeds_just_above_the_distance_to_a_linear_boundary(attack_type, norm, dual_order, targeted):
    layer = nn.Linear(48, 2).requires_grad_(False)
    x, labels = torch.full((3, 3, 4, 4), 100.0), torch.zeros(3, dtype=torch.long)
    weights = layer.weight[1] - layer.weight[0]
    layer.bias[:] = torch.tensor([100 * weights.sum() + 10 * weights.norm(dual_order), 0])  # The distance is 10.
    model = foolbox.PyTorchModel(nn.Sequential(nn.Flatten(), layer).eval(), (0, 255), "cpu")
    attack = PGD(norm, steps=10, runs=2) if attack_type is PGD else SquareAttack(norm, queries=800)
    criterion = foolbox.TargetedMisclassification(labels + 1) if targeted else labels
    raw, _, success = attack(model, x, criterion, epsilons=[9.9, 12])
    assert success.tolist() == [[False] * 3, [True] * 3] and attack.distance(x, raw[1]).max() <= 12.001
