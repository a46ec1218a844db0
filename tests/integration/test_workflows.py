"""Two complete uses of the library: a researcher's table, and an engineer's served model."""

import json

import numpy as np
import onnxruntime
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import l0defense as l0
from l0defense.report import save_report


def test_transformers_model_and_data_loader_give_a_latex_table(image_directory, tmp_path):
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, std)])
    dataset = datasets.ImageFolder(image_directory / "test", transform)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    model = transformers.ResNetForImageClassification(config)
    images, labels = next(iter(DataLoader(dataset, len(dataset))))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        model(images, labels=labels).loss.backward()
        optimizer.step()

    loader = DataLoader(dataset, batch_size=5, shuffle=True, drop_last=True)
    bounds = l0.Normalize(mean, std).bounds
    report = l0.evaluate(model, loader, pixels=[0, 128], preset="quick", bounds=bounds, name="my_net")
    save_report(report, tmp_path / "table.tex")

    assert report.result.labels == dataset.targets and report.result.classes == dataset.classes
    assert (model.eval()(report.adversarials).logits.argmax(1) != labels).all()
    table = (tmp_path / "table.tex").read_text()
    rows = [line.strip().split(" & ") for line in table.splitlines() if r"my\_net" in line]
    assert r"\begin{tabular}" in table
    assert [(row[1], row[2], row[-1].split()[0]) for row in rows] == [
        ("0 pixels", "12", r"100.0\%"),
        ("128 pixels", "12", r"0.0\%"),
    ]


def test_photo_directory_gives_a_certified_model_in_onnxruntime(cli, image_directory, tmp_path):
    checkpoint, graph = tmp_path / "model.safetensors", tmp_path / "model.onnx"
    options = "--config photos-certified --classifier mlp --data.size 16 16 --adversary.pixels 3 --defence.size 8"
    options += " --recipe.learning_rate 0.001"
    assert cli("train", *options.split(), "--data.source", image_directory, "--output", checkpoint)[0] == 0
    code, output, _ = cli("export", "--model", checkpoint, "--output", graph)
    assert code == 0 and "logits and radius" in output
    predictions = json.loads(cli("predict", image_directory / "test", "--model", checkpoint, "--json")[1])

    session, paths = onnxruntime.InferenceSession(graph), sorted(image_directory.glob("test/*/*.png"))
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    pixels = np.stack([np.asarray(Image.open(path)).transpose(2, 0, 1) for path in paths])
    logits, radius = session.run(None, {"images": pixels})
    served = [classes[index] for index in logits.argmax(1)]
    assert served == [item["class_name"] for item in predictions] == [path.parent.name for path in paths]
    assert radius.tolist() == [item["radius"] for item in predictions] and radius.min() >= 3
    pixels[:, :, 0, :3] = 255 - pixels[:, :, 0, :3]
    assert session.run(["logits"], {"images": pixels})[0].argmax(1).tolist() == logits.argmax(1).tolist()
