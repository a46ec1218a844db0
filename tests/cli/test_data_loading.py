import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from l0defense.cli.data_loading import load_samples, load_split
from l0defense.data import Data, Preprocessing, open_images
from l0defense.data.labels import get_imagenet_classes
from l0defense.training import Recipe, train


def write_classes(root, names):
    for index, name in enumerate(names):
        (root / name).mkdir(parents=True)
        Image.new("L", (8, 8), index).save(root / name / "0.png")
    return Data(str(root))


def create_model(output_count):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, output_count))


def test_checkpoint_with_numeric_classes_in_text_order_gets_matching_labels(tmp_path):
    classes = sorted(map(str, range(12)))
    np.savez(tmp_path / "a.npz", x=np.zeros((12, 8, 8), np.uint8), y=np.arange(12))
    images = load_split(Data(str(tmp_path / "a.npz")), create_model(12), {"classes": classes}, "test")
    assert [classes[label] for label in images.labels] == [str(label) for label in range(12)]
    images = load_split(write_classes(tmp_path / "photos", classes), create_model(12), {"classes": classes}, "test")
    assert [f"{classes[label]}/0.png" for label in images.labels] == images.names


@pytest.mark.parametrize(
    ("names", "output_count", "expected"),
    [(["3", "7"], 10, [3, 7]), (["1", "2"], 2, [0, 1]), (["n01440764", "n04442312"], 2, [0, 1])],
)
def test_labels_match_a_model_without_class_names(tmp_path, names, output_count, expected):
    assert (
        load_split(write_classes(tmp_path, names), create_model(output_count), {}, "test").labels.tolist() == expected
    )


def test_wordnet_directories_get_imagenet_labels_in_python_and_in_commands(tmp_path):
    data = write_classes(tmp_path, ["n01484850", "n04442312"])  # Great white shark, toaster.
    assert open_images(tmp_path, "test").labels.tolist() == [2, 859]
    for metadata in ({}, {"classes": list(get_imagenet_classes())}):
        assert load_split(data, create_model(1000), metadata, "test").labels.tolist() == [2, 859]


def test_validation_split_of_a_named_data_set_is_the_first_images_of_the_draw(monkeypatch):
    images = open_images("fashion-mnist-sample", "train")
    monkeypatch.setattr(Data, "open", lambda *arguments: images)
    metadata = {"data": "fashion-mnist", "classes": images.classes, "training": {"held_out": 10}}
    assert torch.equal(load_samples(Data(), nn.Identity(), metadata, "validation", 50)[:], images.split(10)[0][:])


def test_pretrained_preprocessing_is_used_in_training_and_evaluation(tmp_path):
    timm = pytest.importorskip("timm")
    network = timm.create_model("resnet10t")
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    data = write_classes(tmp_path / "photos", ["a", "b"])
    model = train(
        str(tmp_path / "model.safetensors"),
        Data(data.source, size=[64, 64]),
        {"name": "none"},
        "timm:resnet10t",
        str(tmp_path / "weights.pt"),
        Recipe(epochs=1),
        device="cpu",
        progress=False,
    )
    assert load_split(data, model, model.metadata, "test").preprocessing == Preprocessing([64, 64], 1, 0.875, "bicubic")
    assert (
        load_split(Data(data.source, crop_fraction=1), model, model.metadata, "test").preprocessing.crop_fraction == 1
    )
