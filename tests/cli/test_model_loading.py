"""Models from command-line options."""

import pytest
import torch
from torch import nn

import l0defense as l0
from l0defense.cli.commands.certify import certify
from l0defense.cli.model_loading import load_model, load_models, replace_defence
from l0defense.cli.parser import parse_options
from l0defense.models import build_classifier, build_defended_model
from l0defense.models.defended import DefendedModel
from l0defense.utils import registry
from l0defense.utils.errors import InputError
from l0defense.utils.validation import to_list

USER_CODE = """
from torch import nn
import l0defense as l0

class Classifier(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.Linear(784, 10))

def build_headless():
    classifier = Classifier()
    classifier.num_classes = 0
    return classifier
"""
USER_DEFENCE = """
import l0defense as l0

@l0.register_defence
class Invert(l0.Defence):
    def forward(self, x):
        return 1 - x
"""
VOTE = {"name": "PartitionVote", "stride": 2}


@pytest.fixture(autouse=True)
def _write_user_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "user.py").write_text(USER_CODE)


@pytest.mark.parametrize("classifier", ["user.py:Classifier", "torchvision:resnet18"])
def test_unused_classifier_raises(classifier):
    with pytest.raises(InputError, match="holds another classifier"):
        load_model("mnist-iht", classifier, None)


def test_classifier_may_belong_to_one_of_several_checkpoints():
    l0.save(build_defended_model(VOTE, "user.py:Classifier", (1, 28, 28), 10), "mine.safetensors")
    models = load_models(["mnist-iht", "mine.safetensors"], "user.py:Classifier", None)
    assert [name for name, _, _ in models] == ["mnist-iht", "mine"]
    assert isinstance(models[1][1][1], l0.PartitionVote)


def test_hub_classifier_may_be_named_again():
    l0.save(build_classifier("timm:test_resnet", classes=3, pretrained=False), "model")
    assert load_model("model", "timm:test_resnet", None)[1](torch.rand(1, 3, 32, 32)).shape == (1, 3)


def test_headless_factory_raises():
    with pytest.raises(InputError, match="features, not logits"):
        load_model(None, "user.py:build_headless", None)


@pytest.mark.parametrize(
    "metadata",
    [[], {"classes": 3}, {"image_shape": "28"}, {"preprocessing": {"size": [10**6] * 2}}, {"preprocessing": {"a": 1}}],
)
def test_invalid_metadata_raises(metadata):
    model = nn.Flatten()
    model.metadata = metadata
    l0.save(model, "model")
    with pytest.raises(InputError, match="invalid metadata"):
        load_model("model", None, None)


def test_layers_and_wrappers_replace_each_other():
    _, model, _ = load_model("mnist-iht", None, None)
    images, wrapped = torch.rand(2, 1, 28, 28), replace_defence(VOTE, model)
    assert torch.equal(wrapped(images), l0.PartitionVote(model[1:], 2)(images))
    assert torch.equal(replace_defence({"name": "Median"}, wrapped)(images), model[1:](l0.Median()(images)))
    expected = l0.PartitionVote(model[1:], 4)(images)
    assert torch.equal(replace_defence(VOTE | {"stride": 4}, wrapped)(images), expected)


def test_replacement_must_keep_the_input_size_of_the_classifier():
    with pytest.raises(InputError, match=r"trained on 1x28x28 inputs.*1x14x14"):
        replace_defence(VOTE | {"size": 14}, load_model("mnist-iht", None, None)[1])


def test_import_option_registers_a_defence(cli, tmp_path):
    (tmp_path / "invert.py").write_text(USER_DEFENCE)
    arguments = "train --data.source fashion-mnist-sample --recipe.epochs 1 --limit 8 --output model"
    try:
        assert cli(*arguments.split(), "--defence", "{name: Invert}", "--import", "invert.py")[0] == 0
        assert l0.load("model")[0](torch.zeros(1)) == 1
    finally:
        registry.MODULES.pop("Invert", None)
        registry.DEFENCES.pop("Invert", None)
    with pytest.raises(InputError, match="--import"):
        l0.load("model")


DEFENCE_FACTORIES = """
from torch import nn
import l0defense as l0

def clip(high=0.5):
    return nn.Hardtanh(0, high)

def wrap(classifier):
    return nn.Sequential(nn.Hardtanh(0, 0.5), classifier)

def vote(classifier):
    return l0.PartitionVote(classifier, 2)

def denoise(images):
    return images
"""


@pytest.mark.parametrize(
    ("arguments", "high"),
    [
        (["defences.py:clip"], 0.5),
        (["{name: defences.py:clip, high: 0.25}"], 0.25),
        (["defences.py:wrap", "none"], 0.5),
    ],
)
def test_factory_defence_is_applied_and_can_be_bypassed(tmp_path, arguments, high):
    (tmp_path / "defences.py").write_text(DEFENCE_FACTORIES)
    settings = to_list(parse_options(certify, "certify", ["--defence", *arguments])["defence"])[0]
    _, model, _ = load_model("mnist-iht", None, None)
    defended, images = DefendedModel(replace_defence(settings, model)), torch.rand(2, 1, 28, 28)
    assert torch.equal(defended.module(images), model[1:](images.clamp(max=high)))
    assert torch.equal(defended.forward_undefended(images), model[1:](images))
    assert settings["name"] in defended.describe_defences()


def test_factory_defence_is_stored_only_if_its_classes_are_registered(tmp_path):
    (tmp_path / "defences.py").write_text(DEFENCE_FACTORIES)
    l0.save(build_defended_model({"name": "defences.py:vote"}, "mlp", (1, 8, 8), 2), "model")
    assert l0.load("model").stride == (2, 2)
    with pytest.raises(InputError, match="register_defence"):
        build_defended_model({"name": "defences.py:clip"}, "mlp", (1, 8, 8), 2)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"name": "defences.py:denoise"}, "missing a required argument: 'images'"),
        ({"name": "defences.py:clip", "low": 0}, "unexpected keyword argument 'low'"),
        ({"name": "defences.py:absent"}, "cannot find the factory"),
        ({"name": "torch.nn:Flatten"}, "parameter named classifier"),
    ],
)
def test_invalid_defence_factory_names_its_cause(tmp_path, settings, cause):
    (tmp_path / "defences.py").write_text(DEFENCE_FACTORIES)
    with pytest.raises(InputError, match=cause):
        replace_defence(settings, load_model("mnist-iht", None, None)[1])(torch.rand(1, 1, 28, 28))
