"""``l0defense predict``."""

import json

import pytest
import torch
from PIL import Image
from torch import nn

import l0defense as l0
from l0defense.deployment import predict_files


@pytest.fixture
def files(fashion, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for path, image in zip(paths, fashion[0], strict=False):
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(path)
    return paths


def test_each_file_gets_its_class_and_radius(cli, fashion, files, tmp_path):
    model = l0.load("fashion-mnist-certified")
    predictions, radii = model.certify(fashion[0][:3])
    names = [model.metadata["classes"][index] for index in predictions]
    Image.open(files[1]).convert("RGBA").save(files[1])
    (tmp_path / "1a.png").write_text("not an image")

    code, output, errors = cli("predict", "--model", "fashion-mnist-certified", "--json", tmp_path)
    records = json.loads(output)
    assert code == 1 and "1a.png: it is damaged" in errors and "damaged" in records.pop(2)["error"]
    assert [(item["file"], item["class_name"], item["radius"], item["resized_to"]) for item in records] == [
        (str(path), name, radius, None) for path, name, radius in zip(files, names, radii.tolist(), strict=True)
    ]
    index = int(radii.argmax())
    expected = f"{files[index]}: {names[index]}, certified radius: {radii[index]} pixels\n"
    assert cli("predict", files[index], "--model", "fashion-mnist-certified") == (0, expected, "")


def test_radius_of_a_resized_image_says_so(cli, files):
    for path in files:
        Image.open(path).resize((56, 56)).save(path)
    assert "pixels after resizing to 28x28" in cli("predict", *files, "--model", "fashion-mnist-certified")[1]


def test_model_without_metadata_takes_images_of_mixed_sizes(tmp_path):
    for name, size, color in [("a", 4, "blue"), ("b", 6, "red"), ("c", 6, "lime")]:
        Image.new("RGB", (size, size), color).save(tmp_path / f"{name}.png")
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    predictions = list(predict_files(model, tmp_path, classes=["red", "green", "blue"]))
    assert [(item.class_name, item.radius) for item in predictions] == [("blue", None), ("red", None), ("green", None)]
    model.append(nn.Threshold(0.5, torch.nan))
    assert next(predict_files(model, tmp_path)).error == "the model returns NaN"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no model is named"),
        (["--model", "mnist-iht", "--image_shape", 3, 8, 8], "must be 1x28x28"),
        (["--model", "mnist-iht", "--classes", "a", "b"], "2 class names"),
    ],
)
def test_invalid_option_names_its_cause(cli, files, arguments, cause):
    code, output, errors = cli("predict", files[0], *arguments)
    assert (code, output) == (2, "") and cause in errors
