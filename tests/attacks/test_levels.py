"""Attacks on a thermometer code."""

import itertools

import foolbox
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import l0defense as l0
from l0defense.layers.thermometer import Thermometer
from l0defense.models import CLASSIFIERS, build_classifier

LEVELS = [0, 0.04, 0.4, 0.9, 1]


def create_planted_model(channels, side, unit):
    """A linear model of the planes, on which three pixels (or values) at one middle level, and no fewer, win."""
    thermometer, mask = Thermometer(LEVELS, side), torch.zeros(1, channels, 6, 7)
    mask.view(channels, -1)[: channels if unit == "pixel" else 1, [3, 17, 41]] = 1
    scale = 3 / mask.sum()
    lower, upper = thermometer(mask * LEVELS[2]), thermometer(mask)
    weights = scale * (lower / 2 - 2 * (upper - lower)).flatten(1)
    linear = nn.Linear(weights.numel(), 3).requires_grad_(False)
    linear.weight[:] = torch.cat([0 * weights, weights, 0 * weights])
    linear.bias[:] = torch.tensor([2.9, 0, -9])
    return nn.Sequential(l0.Quantize(LEVELS), thermometer, nn.Flatten(), linear).eval(), mask * LEVELS[2]


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(("channels", "side", "unit"), [(1, 1, "pixel"), (3, 4, "pixel"), (3, 4, "value")])
def test_greedy_levels_finds_a_middle_level_that_corners_miss(channels, side, unit, targeted):
    model, expected = create_planted_model(channels, side, unit)
    fmodel, x, labels = foolbox.PyTorchModel(model, (0, 1), "cpu"), torch.zeros_like(expected), torch.tensor([0])
    criterion = foolbox.TargetedMisclassification(labels + 1) if targeted else labels
    raw, _, success = l0.attacks.GreedyLevels(model[1], unit=unit)(fmodel, x, criterion, epsilons=[2, 3])
    assert success.tolist() == [[False], [True]] and torch.equal(raw[1], expected)
    assert not l0.attacks.GreedyCorners(unit=unit)(fmodel, x, criterion, epsilons=3)[2].any()
    assert not model[1]._forward_hooks


def test_level_search_finds_an_intermediate_level_without_gradients():
    model, expected = create_planted_model(1, 1, "pixel")
    fmodel, x = foolbox.PyTorchModel(model, (0, 1), "cpu"), torch.zeros_like(expected)
    raw, _, success = l0.attacks.LevelSearch(LEVELS, queries=5000)(fmodel, x, torch.tensor([0]), epsilons=3)
    assert success.all() and torch.equal(raw, expected)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(("channels", "side", "unit"), [(1, 1, "pixel"), (3, 4, "pixel"), (3, 4, "value")])
def test_level_swaps_correct_a_wrong_index_and_a_wrong_level(channels, side, unit, targeted):
    model, expected = create_planted_model(channels, side, unit)
    fmodel, x, labels = foolbox.PyTorchModel(model, (0, 1), "cpu"), torch.zeros_like(expected), torch.tensor([0])
    criterion = foolbox.TargetedMisclassification(labels + 1) if targeted else labels
    start = expected.flatten(2).clone()
    start[..., 3], start[:, 0, 5], start[:, 0, 17] = 0, 1, LEVELS[1]

    def run_attack(rounds):
        attack = l0.attacks.LevelSwaps(model[1], rounds=rounds, unit=unit)
        return attack(fmodel, x, criterion, epsilons=3, starting_points=start.view(x.shape))

    assert not run_attack(1)[2].any()
    assert torch.equal(run_attack(4)[0], expected)


def test_evaluate_matches_exhaustive_search():
    levels, x = [0, 0.1, 0.6, 1], torch.rand(40, 1, 3, 3)
    layers = [Thermometer(levels), nn.Flatten(), nn.Linear(27, 16), nn.SiLU(), nn.Linear(16, 3)]
    model = nn.Sequential(l0.Quantize(levels), *layers).eval().requires_grad_(False)
    model[-1].bias -= model(x).mean(0) - torch.tensor([0.15, 0, 0])
    labels, robust = model(x).argmax(1), torch.ones(40, dtype=torch.bool)
    for indices in itertools.combinations(range(9), 2):
        for colours in itertools.product(levels, repeat=2):
            changed = x.flatten(1).index_copy(1, torch.tensor(indices), torch.tensor([colours] * 40).float())
            robust &= model(changed.view(x.shape)).argmax(1) == labels
    outcomes = l0.evaluate(model, x, labels, pixels=2, preset="quick").record["adaptive"][0]["outcomes"]
    assert 0 < robust.sum() < 40
    assert [outcome == "robust" for outcome in outcomes] == robust.tolist()
    assert {outcome for outcome in outcomes if outcome != "robust"} == {"greedy levels, exact gradients"}


def test_a_model_that_resizes_its_input_is_attacked_without_the_level_stages():
    model = nn.Sequential(nn.AvgPool2d(2), create_planted_model(1, 1, "pixel")[0])
    resized, direct = (
        l0.evaluate(net, torch.zeros(1, 1, *size), [0], pixels=2, preset="quick").result.adaptive[0].stages
        for net, size in ((model, (12, 14)), (model[1], (6, 7)))
    )
    assert [sum("level" in stage.name for stage in stages) for stages in (resized, direct)] == [0, 3]
    assert all(stage.attacked == 1 and not stage.errors for stage in resized)


def test_a_thermometer_outside_the_model_is_refused():
    model, expected = create_planted_model(1, 1, "pixel")
    attack = l0.attacks.GreedyLevels(Thermometer(LEVELS))
    with pytest.raises(ValueError, match="a part of the model"):
        attack(foolbox.PyTorchModel(model, (0, 1), "cpu"), expected * 0, torch.tensor([0]), epsilons=3)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_every_architecture_accepts_levels_and_round_trips(name, tmp_path):
    model = nn.Sequential(l0.Quantize(LEVELS), build_classifier(name, (3, 21, 18), 4, levels=LEVELS)).eval()
    l0.save(model, tmp_path / "model.safetensors")
    x = torch.rand(2, 3, 21, 18)
    assert isinstance(model[1][0], Thermometer)
    assert_close(l0.load(tmp_path / "model.safetensors")(x), model(x))
