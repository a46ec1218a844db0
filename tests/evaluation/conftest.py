import pytest
import torch
from torch import nn

import l0defense as l0


class Apply(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


@pytest.fixture
def apply():
    """``apply(function, *modules)`` is a custom module that returns ``function(x, *modules)``."""
    return Apply


@pytest.fixture
def sum_model():
    """Predicts class 1 once the pixel sum exceeds 4."""
    layer = nn.Linear(36, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[-1.0], [1.0]]).repeat(1, 36), torch.tensor([4.0, -4.0])
    return nn.Sequential(nn.Flatten(), layer)


@pytest.fixture
def images():
    """Under ``sum_model``, image i needs i + 1 changed pixels. The last image is misclassified."""
    return torch.tensor([3.5, 2.5, 1.5, 0.5, 4.5]).view(5, 1, 1, 1).repeat(1, 1, 6, 6) / 36


@pytest.fixture
def evaluate_quickly(images):
    def evaluate(model, images=images, labels=None, **options):
        labels = torch.zeros(len(images), dtype=torch.long) if labels is None else labels
        return l0.evaluate(model, images, labels, **{"pixels": 2, "preset": "quick", **options})

    return evaluate
