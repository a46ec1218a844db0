import copy
import math

import pytest
import torch
from torch import nn

import l0defense as l0
from l0defense.data import open_images
from l0defense.training import Adversary, Recipe, fit
from l0defense.training.augmentation import zoom_images


def build_model():
    return l0.PartitionVote(nn.Sequential(nn.Conv2d(3, 4, 4), nn.Flatten(), nn.Linear(4, 3)), 3, size=4)


@pytest.mark.parametrize("pixels", [1, 4, 12, 20, 40, 80, 120])
def test_derived_settings_allow_the_budget_within_five_image_areas(pixels):
    model = l0.PartitionVote(nn.Identity(), **l0.PartitionVote.derive_settings(pixels, {}))
    assert pixels <= (model.view_count - 1) // 2
    assert model.view_count * math.prod(model.size) <= 5 * 224 * 224
    assert all(side % 14 == 0 for side in model.size)


def test_explicit_settings_override_derived_ones():
    assert l0.PartitionVote.derive_settings(20, {"stride": [14, 14]}) == {"stride": [14, 14], "size": (28, 42)}
    assert l0.PartitionVote.derive_settings(20, {"size": None}) == {"stride": 7, "size": None}


def test_photos_certified_trains_a_checkpoint_that_certifies_the_budget(cli, image_directory, tmp_path):
    output = tmp_path / "model.safetensors"
    command = "train --config photos-certified --classifier small-cnn --adversary.pixels 5 --defence.size 16"
    options = "--data.size [30,35] --recipe.epochs 4 --recipe.learning_rate 0.003 --validation 0.2 --progress false"
    assert cli(*command.split(), *options.split(), "--data.source", image_directory, "--output", output)[0] == 0
    model, images = l0.load(output), open_images(image_directory, "test")
    predictions, radii = model.certify(images[:])
    assert (model.stride, model.size) == ((4, 4), (16, 16))
    assert torch.equal(predictions, images.labels)
    assert radii.min() >= 5


@pytest.mark.parametrize("is_nested", [False, True])
def test_head_learning_rate_applies_to_the_last_layer_only(image_directory, is_nested):
    model = build_model()
    initial = copy.deepcopy(model.classifier)
    recipe = Recipe(epochs=1, learning_rate=0, head_learning_rate=0.1)
    fit(nn.Sequential(nn.Identity(), model) if is_nested else model, open_images(image_directory, "train"), recipe)
    assert torch.equal(model.classifier[0].weight, initial[0].weight)
    assert not torch.equal(model.classifier[2].weight, initial[2].weight)


def test_run_with_head_learning_rate_resumes_to_the_same_weights(image_directory, tmp_path):
    images, expected = open_images(image_directory, "train"), build_model()
    model, modes = copy.deepcopy(expected), []
    arguments = images, Recipe(epochs=3, head_learning_rate=0.1), Adversary("vote")

    def interrupt_second_step(module, inputs):
        modes.append(module.training)
        if module.training and sum(modes) == 2:
            raise KeyboardInterrupt

    fit(expected, *arguments)
    model.classifier.register_forward_pre_hook(interrupt_second_step)
    with pytest.raises(KeyboardInterrupt):
        fit(model, *arguments, snapshot=tmp_path / "snapshot")
    fit(model, *arguments, snapshot=tmp_path / "snapshot")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_zoom_crops_both_axes_by_the_same_bounded_fraction():
    coordinates = torch.stack(torch.meshgrid(torch.arange(100) / 100, torch.arange(200) / 200, indexing="ij"))
    zoomed = zoom_images(coordinates.expand(64, -1, -1, -1), 0.4)
    extents = zoomed[..., -1, -1] - zoomed[..., 0, 0]
    torch.testing.assert_close(extents[:, 0], extents[:, 1], atol=0.02, rtol=0)
    assert 0.58 < extents.min() < 0.65
    assert extents.max() > 0.95
    assert zoomed[..., 0, 0].max() > 0.2
