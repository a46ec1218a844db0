import pytest
import torch

from l0defense.data import Preprocessing
from l0defense.data.arrays import from_arrays
from l0defense.models import build_defended_model
from l0defense.training import Adversary, Recipe, fit
from l0defense.utils.errors import InputError

QUANTIZE = {"name": "Quantize", "levels": 2}


def create_data(channel_count=1, side=6):
    """Two classes of images that differ in the brightness of each half, with 5% of the values inverted."""
    labels = torch.arange(128) % 2
    is_bright = (torch.arange(side) < side // 2) == labels.view(-1, 1, 1, 1)
    images = (is_bright ^ (torch.rand(128, channel_count, side, side) < 0.05)).float()
    return from_arrays(images.numpy(), labels.numpy(), None, Preprocessing())


@pytest.mark.parametrize("channel_count", [1, 3])
def test_interval_training_certifies_more_than_cross_entropy(channel_count):
    certified_accuracies = {}
    for attack in ("none", "interval"):
        torch.manual_seed(0)
        data = create_data(channel_count)
        model = build_defended_model(QUANTIZE, "templates", data.image_shape, 2)
        recipe, adversary = Recipe(epochs=15, batch_size=32, learning_rate=0.03), Adversary(attack, pixels=12)
        fit(model, data, recipe, adversary)
        predictions, radii = model.certify(data[:])
        assert torch.equal(predictions, data.labels)
        certified_accuracies[attack] = (radii >= 12).float().mean()
    assert certified_accuracies["interval"] > 0.9
    assert certified_accuracies["interval"] > certified_accuracies["none"]


@pytest.mark.parametrize(("pixels", "expected_score"), [(2, 1), (18, 0)])
def test_early_stopping_scores_the_certified_accuracy(pixels, expected_score):
    torch.manual_seed(0)
    data, model = create_data(), build_defended_model(QUANTIZE, "templates", (1, 6, 6), 2)
    recipe = Recipe(epochs=5, batch_size=32, learning_rate=0.1, early_stopping=5)
    record = fit(model, data, recipe, Adversary("interval", pixels), validation=data)[-1]
    assert record["validation_accuracy"] == 1
    assert record["validation_score"] == pytest.approx(expected_score, abs=0.2)


def test_interval_objective_rejects_other_classifiers():
    model = build_defended_model(QUANTIZE, "small-cnn", (1, 12, 12), 2)
    with pytest.raises(InputError, match="classifier='templates'"):
        fit(model, create_data(side=12), adversary=Adversary("interval"))
