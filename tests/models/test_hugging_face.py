"""``hf:NAME``, with small random models in local directories."""

import json

import pytest
import torch
import transformers
from torch.testing import assert_close

import l0defense as l0
from l0defense.data import Preprocessing
from l0defense.models import build_classifier
from l0defense.models.hugging_face import TransformersClassifier
from l0defense.models.image_processors import measure_processor
from l0defense.utils.errors import InputError

CLASSES = ["cat", "ant", "bee"]


def create_config():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.ViTConfig(image_size=16, patch_size=4, id2label=dict(enumerate(CLASSES)), **sizes)


def save_model(network, directory):
    network.save_pretrained(directory)
    transformers.ViTImageProcessor(size=16, image_mean=[0.1, 0.5, 0.7]).save_pretrained(directory)
    return f"hf:{directory}"


@pytest.fixture
def network():
    return transformers.ViTForImageClassification(create_config()).eval()


@pytest.mark.parametrize(
    ("name", "options", "crop_fraction", "crop_mode"),
    [
        ("ViT", {}, 1, "squash"),
        ("ConvNext", {"size": {"shortest_edge": 224}}, 0.875, "center"),
        ("ConvNext", {"size": {"shortest_edge": 384}}, 1, "squash"),
        ("DeiT", {}, 0.875, "squash"),
        ("MobileViT", {"size": {"shortest_edge": 288}}, 256 / 288, "center"),
    ],
)
def test_measured_preprocessing_reproduces_the_processor(name, options, crop_fraction, crop_mode):
    processor = getattr(transformers, f"{name}ImageProcessor")(**options)
    measured = measure_processor(processor)
    preprocessing = Preprocessing(**measured["preprocessing"])
    assert (preprocessing.crop_fraction, preprocessing.crop_mode) == (crop_fraction, crop_mode)
    image = (torch.nn.functional.interpolate(torch.rand(1, 3, 9, 9), (400, 300), mode="bilinear")[0] * 255).byte()
    actual = preprocessing(image / 255).flip([0] if measured["is_bgr"] else [])
    expected = processor(image, return_tensors="pt").pixel_values[0]
    assert_close(l0.Normalize(measured["mean"], measured["std"])(actual), expected, atol=0.03, rtol=0)


def test_processor_without_a_fixed_size_raises():
    with pytest.raises(InputError, match="to one size"):
        measure_processor(transformers.ViTImageProcessor(size={"shortest_edge": 32}))


def test_classifier_matches_transformers_and_its_checkpoint_needs_no_source(network, tmp_path):
    classifier = build_classifier(save_model(network, tmp_path / "source")).eval()
    pixels = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "source")
    assert_close(classifier(pixels / 255), network(**processor(pixels, return_tensors="pt")).logits)
    assert classifier.get_pretrained_metadata()["classes"] == CLASSES

    model = l0.PartitionVote(classifier, 2, size=8)
    l0.save(model, tmp_path / "model")
    (tmp_path / "source").rename(tmp_path / "moved")
    assert torch.equal(
        l0.load(tmp_path / "model").forward_surrogate(pixels / 255), model.forward_surrogate(pixels / 255)
    )


def test_backbone_needs_a_new_head(tmp_path):
    backbone = transformers.ViTModel(create_config())
    name = save_model(backbone, tmp_path)
    with pytest.raises(InputError, match="no classification head"):
        build_classifier(name)
    classifier = build_classifier(name, classes=5)
    assert classifier(torch.rand(1, 3, 16, 16)).shape == (1, 5)
    assert torch.equal(classifier.net.vit.embeddings.cls_token, backbone.embeddings.cls_token)
    assert classifier.get_pretrained_metadata()["classes"] is None


def test_stored_config_cannot_select_code():
    config = json.loads(create_config().to_json_string(use_diff=False))
    config |= {"attn_implementation": "flex_attention", "auto_map": {"AutoModelForImageClassification": "a.B"}}
    network = TransformersClassifier("name", config, {}, [0], [1]).net
    assert network.config._attn_implementation == "sdpa" and not hasattr(network.config, "auto_map")


def test_directory_without_a_model_raises(tmp_path):
    with pytest.raises(InputError, match="as an image classifier"):
        build_classifier(f"hf:{tmp_path}")
