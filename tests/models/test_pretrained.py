"""torchvision and timm classifiers. No test downloads weights."""

import pytest
import timm
import torch
import torchvision

import l0defense as l0
from l0defense.data import Preprocessing
from l0defense.models import build_classifier
from l0defense.utils.errors import InputError

BUILDERS = {
    "timm:test_resnet": lambda count: timm.create_model("test_resnet", num_classes=count),
    "torchvision:squeezenet1_1": lambda count: torchvision.models.squeezenet1_1(num_classes=count),
}


@pytest.fixture
def weights_path(tmp_path):
    return tmp_path / "weights.pt"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("timm:resnet18.a1_in1k", Preprocessing([224, 224], 3, 0.95, "bicubic")),
        ("timm:resnet18.tv_in1k", Preprocessing([224, 224], 3, 0.875, "bilinear")),
        ("timm:convnextv2_nano.fcmae_ft_in22k_in1k_384", Preprocessing([384, 384], 3, 1, "bicubic", "squash")),
        ("torchvision:mobilenet_v2", Preprocessing([224, 224], 3, 224 / 232, "bilinear")),
    ],
)
def test_metadata_has_the_preprocessing_of_the_library(name, expected):
    metadata = build_classifier(name, pretrained=False).get_pretrained_metadata()
    assert Preprocessing(**metadata["preprocessing"]) == expected and metadata["classes"][1] == "n01443537"


@pytest.mark.parametrize("name", BUILDERS)
def test_head_size_is_read_from_the_weights(name, weights_path):
    network, images = BUILDERS[name](3).eval(), torch.rand(2, 3, 32, 32)
    state = {f"module.{key}": value for key, value in network.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, weights_path)
    classifier = build_classifier(name, weights=weights_path).eval()
    assert torch.equal(classifier.net(images), network(images))
    assert classifier.get_pretrained_metadata()["classes"] is None


@pytest.mark.parametrize("name", BUILDERS)
def test_training_replaces_only_a_head_of_another_size(name, weights_path):
    torch.save(state := BUILDERS[name](1000).state_dict(), weights_path)
    classifier = build_classifier(name, (3, 32, 32), 3, weights_path)
    changed = [key for key, value in classifier.net.state_dict().items() if not torch.equal(value, state[key])]
    assert changed == list(state)[-2:] and classifier(torch.rand(2, 3, 32, 32)).shape == (2, 3)


def test_headless_weights_start_training_but_are_never_scored(weights_path):
    torch.save(BUILDERS["timm:test_resnet"](0).state_dict(), weights_path)
    assert build_classifier("timm:test_resnet", (3, 32, 32), 3, weights_path).net.fc.out_features == 3
    with pytest.raises(InputError, match="no classification head"):
        build_classifier("timm:test_resnet", weights=weights_path)


def test_weights_of_another_architecture_raise(weights_path):
    torch.save(BUILDERS["torchvision:squeezenet1_1"](3).state_dict(), weights_path)
    with pytest.raises(InputError, match="do not fit"):
        build_classifier("timm:test_resnet", (3, 32, 32), 3, weights_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("timm:vit_small_patch14_dinov2.lvd142m", "features, not logits"),
        ("timm:vit_base_patch32_clip_224.openai", "features, not logits"),
        ("timm:resnet18.a1_in1kk", r"choose one of resnet18\.a1_in1k"),
        ("timm:resnet19", "timm has no model"),
        ("torchvision:resnet19", "torchvision has no classifier"),
    ],
)
def test_headless_or_unknown_model_raises(name, cause):
    with pytest.raises(InputError, match=cause):
        build_classifier(name, pretrained=False)


def test_vision_transformer_is_built_and_stored_for_another_input_size(weights_path, tmp_path):
    torch.save(state := timm.create_model("test_vit").state_dict(), weights_path)
    classifier, images = build_classifier("timm:test_vit", (3, 32, 48), 5, weights_path), torch.rand(2, 3, 32, 48)
    assert classifier.net.pos_embed.shape[1] == 1 + 2 * 3
    assert torch.equal(classifier.net.pos_embed[:, 0], state["pos_embed"][:, 0])
    l0.save(classifier, tmp_path / "model")
    torch.testing.assert_close(l0.load(tmp_path / "model")(images), classifier.eval()(images))
