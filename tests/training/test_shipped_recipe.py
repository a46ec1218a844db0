import torch

import l0defense as l0
from l0defense.attacks import GreedyLevels
from l0defense.attacks.search import AttackCriterion


@torch.no_grad()
def test_shipped_fashion_model_stays_robust_with_a_raised_black_level(fashion):
    (images, labels), model = fashion, l0.load("fashion-mnist-robust")

    def measure_robust_accuracy(images):
        adversarials = GreedyLevels(model[1][0], steps=8, runs=1).search(model, images, AttackCriterion(labels), 12)
        return (model(adversarials).argmax(1) == labels).float().mean().item()

    assert measure_robust_accuracy(0.03 + 0.97 * images) > measure_robust_accuracy(images) - 0.07
