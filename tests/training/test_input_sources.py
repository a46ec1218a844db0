"""Data sets, loaders, arrays and model outputs in ``fit``."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms

import l0defense as l0
from l0defense.data import open_images
from l0defense.data.conversion import convert_to_images
from l0defense.training import Adversary, Recipe, fit
from l0defense.utils.errors import InputError


class BinaryClassifier(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(768, 1))

    def forward(self, x):
        return {"logits": super().forward(x - 0.5)[:, 0]}


def create_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(768, 3))


def test_every_source_trains_to_the_same_history(image_directory):
    images, recipe = open_images(image_directory, "test"), Recipe(epochs=2, batch_size=5)
    expected = fit(create_model(), images, recipe, validation=images)
    pixels = (images[:] * 255).round().byte().permute(0, 2, 3, 1).numpy()
    for source in (
        datasets.ImageFolder(image_directory / "test"),
        DataLoader(TensorDataset(images[:], images.labels), 7, shuffle=True, drop_last=True),
        (pixels, images.labels.numpy()),
    ):
        assert fit(create_model(), source, recipe, validation=source) == expected


def test_random_transforms_are_drawn_in_every_epoch(image_directory):
    dataset = datasets.ImageFolder(image_directory / "test", transforms.RandomCrop(16, padding=4))
    model, distinct_images = create_model(), set()

    def record_images(module, inputs):
        distinct_images.update(image.numpy().tobytes() for image in inputs[0] if module.training)

    model[0].register_forward_pre_hook(record_images)
    history = fit(model, dataset, Recipe(epochs=3))
    assert len(distinct_images) > 2 * len(dataset)
    assert fit(create_model(), dataset, Recipe(epochs=3)) == history


def test_validation_classes_are_matched_by_name():
    images = convert_to_images((torch.rand(2, 1, 5, 5), ["cat", "bee"]), ["ant", "bee", "cat"])
    assert images.labels.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("defend", "adversary"),
    [
        (lambda x: nn.Sequential(l0.Median(), x), Adversary("sparse", pixels=1)),
        (lambda x: l0.PartitionVote(x, 2), Adversary("vote")),
    ],
)
def test_single_logit_in_a_dict_is_trained(image_directory, defend, adversary):
    images, model = open_images(image_directory, "test"), defend(BinaryClassifier())
    data = (images[:8], images.labels[:8])
    history = fit(model, data, Recipe(epochs=6, learning_rate=0.01), adversary, validation=data)
    assert history[-1]["validation_accuracy"] == 1 and history[-1]["loss"] < history[0]["loss"] / 2


def test_normalised_loader_and_separate_labels_raise():
    images, labels = torch.randn(4, 3, 16, 16), torch.zeros(4, dtype=torch.long)
    with pytest.raises(InputError, match="normalise inside the model"):
        fit(create_model(), DataLoader(TensorDataset(images, labels)))
    with pytest.raises(InputError, match=r"data=\(images, labels\)"):
        fit(create_model(), images, labels)
