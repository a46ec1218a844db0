"""Lower bounds on the accuracy of the shipped checkpoints, measured on bundled or generated images."""

import foolbox
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import l0defense as l0
from l0defense.models import list_shipped_models

# Each digit as one polyline on a 10x10 grid: "xy" per vertex, with the origin at the top left.
DIGIT_STROKES = [
    "50 31 14 17 39 59 77 84 71 50",
    "60 49",
    "22 40 60 72 64 28 19 48 98",
    "21 40 70 72 44 75 87 69 39 18",
    "30 14 25 75 70 75 69",
    "90 40 24 54 76 78 59 29 18",
    "60 32 26 38 59 77 75 55 27",
    "11 40 80 64 49",
    "70 40 22 44 67 59 39 27 54 72 70",
    "71 50 31 23 35 54 71 65 59",
]
# CIFAR-10 scenes: the label, the RGB colours above and below the horizon, and the object's colour and bounding box.
SCENES = [
    (0, (110, 160, 220), (130, 175, 230), (70, 70, 80), (3, 13, 29, 19)),  # An airplane in the sky.
    (1, (120, 120, 115), (90, 90, 90), (200, 20, 25), (2, 10, 30, 24)),  # A red automobile on a road.
    (4, (70, 95, 45), (100, 135, 60), (125, 90, 55), (9, 11, 23, 20)),  # A deer in a meadow.
    (8, (190, 210, 235), (30, 70, 120), (225, 225, 225), (5, 14, 27, 22)),  # A ship at sea.
]
PIXEL_BUDGET = 16
# The minimum clean and robust accuracy.
LOWER_BOUNDS = {
    "fashion-mnist-iht": (0.75, 0.6),
    "fashion-mnist-repair": (0.85, 0.7),
    "fashion-mnist-robust": (0.85, 0.75),
    "mnist-cad": (0.9, 0.75),
    "mnist-iht": (0.9, 0.75),
    "mnist-repair": (0.85, 0.7),
    "mnist-robust": (0.9, 0.75),
}
# The minimum clean accuracy, and accuracy under L-infinity PGD at 0.3.
LINF_LOWER_BOUNDS = {"mnist-madry": (0.9, 0.7)}
# The minimum clean accuracy.
CLEAN_LOWER_BOUNDS = {"cifar10-cad": 0.5}
# The minimum clean accuracy, and certified accuracy at 12 pixels.
CERTIFIED_LOWER_BOUNDS = {
    "cifar10-certified": (0.75, 0.75),
    "fashion-mnist-certified": (0.85, 0.72),
    "mnist-certified": (0.9, 0.7),
}


def draw_digit(digit, stroke_width):
    """A 28x28 image in MNIST's layout: white on black, within the central 20x20 pixels."""
    image = Image.new("L", (224, 224))
    vertices = [(112 + 14 * (int(x) - 4.5), 112 + 15 * (int(y) - 4.5)) for x, y in DIGIT_STROKES[digit].split()]
    ImageDraw.Draw(image).line(vertices, 255, stroke_width, joint="curve")
    return torch.from_numpy(np.array(image.reduce(8)))[None] / 255


def draw_scene(upper_colour, lower_colour, object_colour, bounding_box):
    """A 32x32 colour image of an ellipse in front of a horizon."""
    image = Image.new("RGB", (32, 32), upper_colour)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 20, 31, 31), lower_colour)
    draw.ellipse(bounding_box, object_colour)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def create_samples(name, fashion):
    """Images and labels for the shipped model ``name``."""
    if name.startswith("fashion"):
        return fashion
    if name.startswith("cifar10"):
        return torch.stack([draw_scene(*scene[1:]) for scene in SCENES]), torch.tensor([scene[0] for scene in SCENES])
    images = torch.stack([draw_digit(digit, width) for width in (20, 26) for digit in range(10)])
    return images, torch.arange(10).repeat(2)


def compute_robust_accuracy(model, images, labels):
    """Accuracy under a short black-box attack. It detects a damaged checkpoint; it overestimates true robustness."""
    attack = l0.attacks.SparseRS(queries=150)
    _, _, is_adversarial = attack(
        foolbox.PyTorchModel(model.eval(), (0, 1), "cpu"), images, labels, epsilons=PIXEL_BUDGET
    )
    return (~is_adversarial).double().mean()


def test_every_shipped_model_is_small_and_has_lower_bounds():
    assert set(list_shipped_models()) == {
        *LOWER_BOUNDS,
        *LINF_LOWER_BOUNDS,
        *CLEAN_LOWER_BOUNDS,
        *CERTIFIED_LOWER_BOUNDS,
    }
    for name, path in list_shipped_models().items():
        assert path.stat().st_size < (3_000_000 if name in LOWER_BOUNDS else 10_000_000)


@pytest.mark.parametrize("name", LOWER_BOUNDS)
def test_shipped_model_reaches_its_clean_and_robust_accuracy(name, fashion):
    images, labels = (tensor[:20] for tensor in create_samples(name, fashion))
    model, (min_clean_accuracy, min_robust_accuracy) = l0.load(name), LOWER_BOUNDS[name]
    assert isinstance(model[0], l0.Defence) and torch.equal(model(images), model(images))
    assert (model(images).argmax(1) == labels).double().mean() >= min_clean_accuracy
    assert compute_robust_accuracy(model, images, labels) >= min_robust_accuracy


@pytest.mark.parametrize("name", CLEAN_LOWER_BOUNDS)
def test_shipped_model_reaches_its_clean_accuracy(name, fashion):
    images, labels = create_samples(name, fashion)
    assert (l0.load(name)(images).argmax(1) == labels).double().mean() >= CLEAN_LOWER_BOUNDS[name]


@pytest.mark.parametrize("name", LINF_LOWER_BOUNDS)
def test_shipped_model_reaches_its_clean_and_linf_accuracy(name, fashion):
    (images, labels), model = create_samples(name, fashion), l0.load(name)
    min_clean_accuracy, min_robust_accuracy = LINF_LOWER_BOUNDS[name]
    attack = l0.attacks.PGD(steps=20, runs=1)
    _, _, is_adversarial = attack(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, labels, epsilons=0.3)
    assert (model(images).argmax(1) == labels).double().mean() >= min_clean_accuracy
    assert (~is_adversarial).double().mean() >= min_robust_accuracy


@pytest.mark.parametrize("name", CERTIFIED_LOWER_BOUNDS)
def test_shipped_model_reaches_its_clean_and_certified_accuracy(name, fashion):
    (images, labels), model = create_samples(name, fashion), l0.load(name)
    min_clean_accuracy, min_certified_accuracy = CERTIFIED_LOWER_BOUNDS[name]
    predictions, radii = model.certify(images)
    assert torch.equal(predictions, model(images).argmax(1))
    assert (predictions == labels).double().mean() >= min_clean_accuracy
    assert ((predictions == labels) & (radii >= 12)).double().mean() >= min_certified_accuracy
