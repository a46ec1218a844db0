import pytest
import torch
from torch import nn

import l0defense as l0
from l0defense.utils.errors import InputError

IMAGES, LABELS = torch.zeros(3, 1, 4, 4), [0, 0, 0]


@pytest.fixture
def model():
    """From a black image, class 1 needs one pixel of the first row, and class 2 needs three of the second."""
    layer = nn.Linear(16, 3).requires_grad_(False)
    layer.weight[:], layer.bias[:] = 0, torch.tensor([0, -0.5, -2.5])
    layer.weight[1, :4] = layer.weight[2, 4:8] = 1
    return nn.Sequential(nn.Flatten(), layer)


@pytest.mark.parametrize("threat", ["pixels", "patch"])
def test_image_is_broken_only_at_its_target(model, threat):
    report = l0.evaluate(model, IMAGES, LABELS, target=[0, 1, 2], preset="quick", batch_size=2, **{threat: [2, 3]})
    small, large = (report.get_result(**{threat: budget}) for budget in (2, 3))
    assert (small.accuracy, small.target_success_rate) == (2 / 3, 0.5)
    assert (large.accuracy, large.target_success_rate) == (1 / 3, 1)
    assert model(report.adversarials).argmax(1).tolist() == large.predictions == report.record["targets"] == [0, 1, 2]


def test_target_name_is_a_class_and_is_part_of_the_cache_key(model, tmp_path):
    options = {"pixels": 1, "preset": "quick", "classes": ["a", "b", "c"], "journal": tmp_path}
    reports = [l0.evaluate(model, IMAGES, LABELS, target=target, **options) for target in ("b", "c", None)]
    assert [report.robust_accuracy for report in reports] == [0, 1, 0]


def test_random_targets_are_wrong_classes_and_independent_of_the_batch_size(model):
    first, second = (
        l0.evaluate(model, IMAGES.repeat(8, 1, 1, 1), LABELS * 8, pixels=0, target="random", batch_size=size)
        for size in (5, 24)
    )
    assert first.result.targets == second.result.targets and set(first.result.targets) == {1, 2}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": 3}, "choose from 0 to 2"),
        ({"target": -1}, "target=-1 is invalid"),
        ({"target": True}, "not a class index"),
        ({"target": "cat"}, "not a class index"),
        ({"target": "cat", "classes": ["a", "b", "c"]}, "target='cat' is invalid"),
        ({"target": [1, 2]}, "each of 3 images"),
        ({"target": 0}, "equals the label"),
        ({"target": 1, "attacker": "unaware"}, "adaptive attacker"),
    ],
)
def test_invalid_target_is_refused(model, options, cause):
    with pytest.raises(InputError, match=cause):
        l0.evaluate(model, IMAGES, LABELS, **options)
