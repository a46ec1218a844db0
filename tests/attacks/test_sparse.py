"""Attacks on linear models, whose minimal L0 is known."""

import foolbox
import pytest
import torch
from torch import nn

from l0defense import attacks
from l0defense.attacks import jsma
from l0defense.attacks.registry import create_attack
from l0defense.layers.thermometer import Thermometer
from l0defense.threats import L0Threat

BUDGETED = {
    "jsma": attacks.JSMA,
    "greedy": attacks.GreedyCorners,
    "sparse-pgd": lambda **options: attacks.SparsePGD(steps=300, **options),
    "projected": lambda **options: attacks.SparsePGD(steps=300, projected=True, **options),
    "sparse-rs": lambda **options: attacks.SparseRS(queries=3000, **options),
    "cluster": lambda **options: attacks.ClusterSearch(queries=3000, **options),
}
MINIMAL = {"cw": attacks.CarliniWagnerL0, "sigma-zero": attacks.SigmaZero, "fmn": attacks.L0FMN}
ATTACKS = BUDGETED | MINIMAL


def create_linear_problem(channels, required_count, unit="pixel", bounds=(0, 1)):
    """Class 1 wins once ``needed`` of five strong pixels (or of their values) are at the top of the range."""
    weights = torch.rand(channels, 6, 6) * 0.02 - 0.01
    weights.view(channels, -1)[:, [3, 8, 17, 22, 30]] = 1 / channels if unit == "pixel" else 1.0
    x = 0.2 + torch.rand(6, channels, 6, 6) * 0.01
    layer, (low, high) = nn.Linear(weights.numel(), 3).requires_grad_(False), bounds
    layer.weight[:] = torch.stack([-weights.flatten(), weights.flatten(), torch.zeros(weights.numel())]) / (high - low)
    level = (weights * 0.205).sum() + (required_count - 0.5) * 0.795 + weights.sum() * low / (high - low)
    layer.bias[:] = torch.tensor([level, -level, -9.0])
    model = foolbox.PyTorchModel(nn.Sequential(nn.Flatten(), layer).eval(), bounds, device="cpu")
    return model, low + x * (high - low), torch.zeros(6, dtype=torch.long)


@pytest.mark.parametrize("name", ATTACKS)
@pytest.mark.parametrize(
    ("channels", "unit", "targeted", "bounds"),
    [(1, "pixel", False, (0, 1)), (3, "pixel", True, (0, 255)), (3, "value", False, (-1, 1))],
)
def test_succeeds_at_the_known_minimum_and_not_below(name, channels, unit, targeted, bounds):
    model, x, labels = create_linear_problem(channels, 3, unit, bounds)
    before, attack = x.clone(), ATTACKS[name](unit=unit)
    criterion = foolbox.TargetedMisclassification(labels + 1) if targeted else labels
    raw, clipped, success = attack(model, x, criterion, epsilons=[2, 3])
    assert success.tolist() == [[False] * 6, [True] * 6]
    for budget, result in zip((2, 3), raw if name in BUDGETED else clipped, strict=True):
        changed = (result != x).any(1) if unit == "pixel" else result != x
        assert changed.flatten(1).sum(1).max() <= budget
        assert bounds[0] <= result.min() and result.max() <= bounds[1]
    assert torch.equal(x, before)


@pytest.mark.parametrize("name", MINIMAL)
def test_minimal_attacks_find_the_minimum_without_a_budget(name):
    model, x, labels = create_linear_problem(3, 4)
    attack = MINIMAL[name]()
    raw, _, success = attack(model, x, labels, epsilons=None)
    assert success.all() and attack.distance(x, raw).tolist() == [4] * 6


@pytest.mark.parametrize("name", MINIMAL)
def test_robust_image_is_reported_as_a_failure(name):
    model, x, labels = create_linear_problem(1, 50)
    _, clipped, success = MINIMAL[name]()(model, x, labels, epsilons=36)
    assert not success.any() and torch.equal(clipped, x)


@pytest.mark.parametrize("name", ATTACKS)
def test_zero_and_oversized_budgets(name):
    model, x, labels = create_linear_problem(1, 1)
    assert ATTACKS[name]()(model, x, labels, epsilons=[0, 99])[2].tolist() == [[False] * 6, [True] * 6]
    with pytest.raises(ValueError, match="whole number"):
        ATTACKS[name]()(model, x, labels, epsilons=0.3)


def test_search_continues_from_starting_points():
    model, x, labels = create_linear_problem(1, 3)
    start = attacks.JSMA()(model, x, labels, epsilons=3)[0]
    assert attacks.SparseRS(queries=1)(model, x, labels, epsilons=3, starting_points=start)[2].all()
    assert not attacks.SparseRS(queries=1)(model, x, labels, epsilons=3)[2].all()


@pytest.mark.parametrize("correlation", [1, 0, -1])
def test_jsma_pair_matches_the_full_saliency_matrix(correlation, monkeypatch):
    monkeypatch.setattr(jsma, "MAX_PAIRS_PER_CHUNK", 5000)
    a = torch.randn(50, 60)
    b, free = correlation * a + 0.3 * torch.randn(50, 60), torch.rand(50, 60) < 0.8
    full = (a[:, :, None] + a[:, None]).relu() * (b[:, :, None] + b[:, None]).relu()
    full *= free[:, :, None] & free[:, None] & ~torch.eye(60, dtype=torch.bool)
    pair = jsma.find_best_pair(a, b, free)
    assert torch.equal(full[torch.arange(50), pair[:, 0], pair[:, 1]], full.amax((1, 2)))


@pytest.mark.parametrize("name", ["cluster-search", "greedy-corners", "greedy-levels", "level-swaps", "sparse-pgd"])
def test_each_image_keeps_its_own_budget(name):
    encoder, budgets = Thermometer([0, 0.5, 1], 1), torch.tensor([1, 9, 4])
    net = nn.Sequential(encoder, nn.Flatten(), layer := nn.Linear(128, 2)).eval()
    layer.weight.data[0], layer.weight.data[1], layer.bias.data[:] = 0, 1 + torch.rand(128), torch.tensor([99, 0])
    options = {"cluster-search": {"queries": 400}, "sparse-pgd": {"steps": 20}}.get(name, {})
    attack, x = create_attack(name, L0Threat(9), encoder, **options), torch.full((3, 1, 8, 8), 0.3)
    result = attack.run(foolbox.PyTorchModel(net, (0, 1), "cpu"), x, torch.zeros(3).long(), epsilon=budgets)
    assert torch.equal(L0Threat(9).measure(x, result), budgets)
