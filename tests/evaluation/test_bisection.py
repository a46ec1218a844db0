"""The search for the smallest successful L-infinity budget."""

import foolbox
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from l0defense.attacks.classic import BIM, FGSM, FixedStepPGD
from l0defense.evaluation.bisection import find_smallest_perturbations


def compute_logits(x):
    """Class 0 if the mean exceeds 0.5."""
    margins = x.float().flatten(1).mean(1) - 0.5
    return torch.stack([margins, -margins], 1)


def create_images(levels, dtype=torch.float32):
    return torch.tensor(levels, dtype=dtype).view(-1, 1, 1, 1).repeat(1, 1, 2, 2), torch.zeros(len(levels)).long()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("attack", [FGSM(), BIM()])
def test_perturbation_size_is_the_distance_to_the_boundary(attack, dtype):
    images, labels = create_images([0.4, 0.51, 0.58, 0.7, 0.9], dtype)
    result = find_smallest_perturbations(attack, compute_logits, images, labels, 0.3, (0, 1))
    sizes = (result.float() - images.float()).flatten(1).abs().amax(1)
    assert result.dtype == dtype and sizes.max() <= 0.3 + 1e-6
    assert sizes.tolist() == pytest.approx([0, 0.01, 0.08, 0.2, 0.3], abs=0.3 / 256 + torch.finfo(dtype).eps)
    assert compute_logits(result).argmax(1).tolist() == [1, 1, 1, 1, 0]


@pytest.mark.parametrize("attack", [FGSM(), BIM()])
def test_unsuccessful_run_equals_the_foolbox_attack(attack):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)).eval()
    model[3].bias.data[0] = 10
    images, labels = torch.rand(6, 1, 4, 4), torch.zeros(6).long()
    expected = attack.run(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels, epsilon=0.3)
    assert_close(find_smallest_perturbations(attack, model, images, labels, 0.3, (0, 1)), expected)


def test_each_run_is_one_batch_and_stops_at_the_first_success():
    batch_sizes, (images, labels) = [], create_images([0.51, 0.53, 0.58, 0.62, 0.7])

    def record_batch_size(x):
        batch_sizes.append(len(x))
        return compute_logits(x)

    result = find_smallest_perturbations(FixedStepPGD(), record_batch_size, images, labels, 0.3, (0, 1))
    assert compute_logits(result).argmax(1).all()
    assert len(batch_sizes) <= 9 * 41 and sum(batch_sizes) < 9 * 40 * len(images)
