"""The registry, and models built from names and settings."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import l0defense as l0
from l0defense.layers.thermometer import Thermometer
from l0defense.models import CLASSIFIERS, build_classifier, build_defence, build_defended_model
from l0defense.utils import registry
from l0defense.utils.errors import InputError


class Clip(l0.Defence):
    def __init__(self, high=1.0):
        super().__init__()
        self.high = high

    def forward(self, x):
        return x.clamp(max=self.high)


class Downscale(nn.Module):
    def __init__(self, classifier, factor):
        super().__init__()
        self.classifier, self.factor = classifier, factor

    def get_classifier_input_shape(self, image_shape):
        return image_shape[0], *(side // self.factor for side in image_shape[1:])

    def forward(self, images):
        return self.classifier(functional.avg_pool2d(images, self.factor))

    forward_undefended = forward_surrogate = forward


class LinearClassifier(nn.Module):
    def __init__(self, feature_count, class_count):
        super().__init__()
        self.feature_count, self.class_count = feature_count, class_count
        self.linear = nn.Linear(feature_count, class_count)

    def forward(self, x):
        return self.linear(x.flatten(1))


@pytest.fixture(autouse=True)
def _register_user_classes(_restore_registries):
    """Registers the classes above for one test."""
    l0.register_defence(Clip)
    l0.register_defence(Downscale)
    l0.register_module(LinearClassifier)
    l0.register_classifier("user-linear")(lambda shape, count: LinearClassifier(torch.Size(shape).numel(), count))


@pytest.mark.parametrize(
    ("settings", "feature_count"),
    [
        ({"name": "Clip", "high": 0.5}, 64),
        ({"name": "Quantize", "levels": 3}, 128),
        ({"name": "Downscale", "factor": 2}, 16),
        ({"name": "PartitionVote", "stride": [2, 4]}, 64),
    ],
)
def test_registered_classes_are_selectable_and_storable(settings, feature_count, tmp_path):
    model, images = build_defended_model(settings, "user-linear", (1, 8, 8), 3), torch.rand(4, 1, 8, 8)
    l0.save(model, tmp_path / "model")
    loaded = l0.load(tmp_path / "model")
    assert [module.in_features for module in loaded.modules() if isinstance(module, nn.Linear)] == [feature_count]
    assert repr(loaded) == repr(model) and torch.equal(loaded(images), model(images))


def test_every_registered_builtin_defence_is_exported():
    builtin = {name: cls for name, cls in registry.DEFENCES.items() if cls.__module__.startswith("l0defense.")}
    assert {"IHT", "PartitionVote"} <= builtin.keys() <= set(l0.__all__)
    assert all(getattr(l0, name) is cls for name, cls in builtin.items())


def test_registration_rejects_a_name_that_another_module_owns():
    with pytest.raises(InputError, match="'Linear' is already registered by torch"):
        l0.register_module(type("Linear", (nn.Module,), {"__module__": __name__}))


def test_save_names_a_constructor_argument_without_an_attribute(tmp_path):
    model = LinearClassifier(4, 2)
    del model.class_count
    with pytest.raises(InputError, match="class_count"):
        l0.save(model, tmp_path / "model")


def test_builtin_classifier_reads_the_levels_of_its_defence():
    model = build_defended_model({"name": "Quantize", "levels": [0, 0.1, 1]}, "fine-cnn", (3, 16, 16), 5)
    assert isinstance(model[1][0], Thermometer) and model[1][0].levels == [0, 0.1, 1]
    assert model(torch.rand(2, 3, 16, 16)).shape == (2, 5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"name": "IHT"}, "needs the option 'k'"), ({"k": 3}, "defence.name=None"), ({"name": "Downscale"}, "a layer")],
)
def test_invalid_defence_settings_raise(settings, cause):
    with pytest.raises(InputError, match=cause):
        build_defence(settings)


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        ("torch.nn:Identity", r"returns shape \(1, 1, 8, 8\)"),
        ("torch.nn:Flatten", r"returns shape \(1, 64\)"),
        ("torch.nn:Linear", "function without arguments"),
        ("torch.nn:Missing", "cannot find the factory"),
        ("missing_package:build", "cannot import"),
    ],
)
def test_invalid_factory_raises(factory, cause):
    with pytest.raises(InputError, match=cause):
        build_defended_model({"name": "none"}, factory, (1, 8, 8), 100)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_builtin_classifier_has_a_bounded_size_at_224_pixels(name):
    classifier = build_classifier(name, (3, 224, 224), 10)
    assert sum(parameter.nbytes for parameter in classifier.parameters()) < 32 * 2**20
    assert classifier(torch.rand(1, 3, 224, 224)).shape == (1, 10)
    assert not any(type(module) is nn.AvgPool2d for module in build_classifier(name, (3, 32, 32), 10).modules())
