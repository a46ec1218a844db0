import pytest
import torch
from torch import nn

import l0defense as l0
from l0defense.data import SAMPLE, open_images
from l0defense.models import build_classifier
from l0defense.training import Adversary, Batch, Objective, Recipe, fit, register_objective
from l0defense.training.objectives import OBJECTIVES
from l0defense.training.objectives.adversarial import SparseObjective
from l0defense.utils.errors import InputError

DATA = open_images(SAMPLE, "test")


def build_linear_classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


def record_training_inputs(module):
    inputs = []
    module.register_forward_pre_hook(lambda module, args: inputs.append(args[0]) if module.training else None)
    return inputs


def compute_loss(model, images, recipe, adversary):
    objective = OBJECTIVES[adversary.attack](model, recipe, adversary, images[:1])
    return objective(Batch(images, DATA.labels[: len(images)], 1, images))


@pytest.mark.parametrize(
    ("inputs", "expected_layer"),
    [("plain", nn.Identity()), ("compressed", l0.Compress(35)), ("defended", l0.Repair(35, 10, iterations=2))],
)
def test_recipe_inputs_selects_the_classifier_input(inputs, expected_layer):
    model = nn.Sequential(l0.Repair(35, 10, iterations=2), build_linear_classifier())
    recorded, data = record_training_inputs(model[1]), DATA.subset(torch.tensor([3]))
    fit(model, data, Recipe(inputs, epochs=1))
    assert torch.equal(recorded[0], expected_layer(data[:]))


@pytest.mark.parametrize(
    ("adversary", "threat"),
    [
        (Adversary("sparse", pixels=12, steps=3), {"pixels": 8}),
        (Adversary("sparse", pixels=12, steps=3, consistency=3), {"pixels": 8}),
        (Adversary("pgd", epsilon=0.1, steps=3, share=1), {"linf": 0.1}),
    ],
)
def test_adversarial_training_raises_robust_accuracy(adversary, threat):
    def measure_robust_accuracy(adversary):
        torch.manual_seed(0)
        model = build_linear_classifier()
        fit(model, DATA, Recipe(epochs=40, batch_size=100, learning_rate=0.02), adversary)
        return l0.evaluate(model, DATA[:64], DATA.labels[:64], preset="quick", **threat).robust_accuracy

    assert measure_robust_accuracy(adversary) > measure_robust_accuracy(None) + 0.1


@pytest.mark.parametrize("defence", [nn.Identity(), l0.Compress(784)])
def test_dither_reaches_the_classifier_only_in_the_loss(defence):
    model, constant = nn.Sequential(defence, build_linear_classifier()), torch.full((200, 1, 28, 28), 0.5)
    recorded = record_training_inputs(model[1])
    compute_loss(model, constant, Recipe(dither=0.2), Adversary())
    model(constant)
    in_loss, afterwards = (images.std((1, 2, 3)) for images in recorded)
    assert in_loss.min() < 0.02 and 0.18 < in_loss.max() < 0.23 and afterwards.max() < 1e-5


def test_decoys_copy_the_attack_to_the_unattacked_images():
    model = build_linear_classifier()
    recorded = record_training_inputs(model)
    compute_loss(model, torch.full((8, 1, 28, 28), 0.5), Recipe(), Adversary("sparse", decoys=True))
    assert torch.equal(recorded[0][:4], recorded[0][4:]) and (recorded[0] != 0.5).flatten(1).sum(1).min() >= 12


def test_attack_starts_from_augmented_images(monkeypatch):
    attack_inputs = []
    monkeypatch.setattr(SparseObjective, "attack_images", lambda _, images, *__: attack_inputs.append(images) or images)
    fit(build_linear_classifier(), DATA, Recipe(epochs=1, batch_size=200, haze=0.1), Adversary("sparse", share=1))
    black_level_raised = attack_inputs[0].flatten(1).amin(1) > 0
    assert black_level_raised.float().mean().item() == pytest.approx(0.25 / 2, abs=0.06)


def test_attack_behind_quantize_uses_intermediate_levels():
    levels = [0, 0.25, 0.5, 0.75, 1]
    model = nn.Sequential(l0.Quantize(levels), build_classifier("coarse-cnn", (1, 28, 28), 10, levels=levels))
    recorded = record_training_inputs(model)
    compute_loss(model, torch.zeros(8, 1, 28, 28), Recipe(), Adversary("sparse", share=1))
    assert {0, 0.5} <= set(recorded[-1].unique().tolist()) <= set(levels)
    assert (recorded[-1] > 0).flatten(1).sum(1).max() <= 24


def test_adversarial_validation_score_counts_attacked_images():
    model = build_linear_classifier()
    recipe = Recipe(epochs=5, learning_rate=0.02, early_stopping=5)
    plain = fit(model, DATA, recipe, validation=DATA)[-1]
    attacked = fit(model, DATA, recipe, Adversary("sparse", share=0), validation=DATA)[-1]
    assert plain["validation_score"] == plain["validation_accuracy"]
    assert attacked["validation_score"] < attacked["validation_accuracy"] - 0.2


def test_registered_objective_is_selected_by_adversary_attack(monkeypatch):
    with pytest.raises(InputError, match="attack='bias' is unknown"):
        Adversary("bias")
    monkeypatch.setitem(OBJECTIVES, "bias", None)  # Removes the entry after the test.

    @register_objective("bias")
    class BiasObjective(Objective):
        def forward(self, batch):
            return (self.model[1].bias - 1).square().sum()

    model = build_linear_classifier()
    fit(model, DATA, Recipe(epochs=10, optimizer="sgd", learning_rate=0.1, weight_decay=0), Adversary("bias"))
    torch.testing.assert_close(model[1].bias, torch.ones(10), atol=0.05, rtol=0)
