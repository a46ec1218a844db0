"""Ablation of defence layer and training: each defence with plain and with adversarial training."""

from pathlib import Path

import torch
from jsonargparse import auto_cli
from torch import nn

import l0defense as l0
from benchmarks.harness import print_markdown
from l0defense.cli.parser import parse_options
from l0defense.models import build_classifier, build_defence
from l0defense.models.checkpoint import convert_to_channels_last
from l0defense.report.tables import format_percent
from l0defense.training import Adversary, fit, train
from l0defense.utils.rng import seed_rng


def main(
    folder: str = "data",
    config: str = "mnist-robust",
    classifier: str = "coarse-cnn",
    k: int = 80,
    epochs: int = 2,
    samples: int = 200,
    only: list[str] | None = None,
    output: Path = Path("runs/ablation"),
) -> None:
    """Train one classifier architecture for ``epochs`` of the config's recipe. Results in ``output`` are reused."""
    overrides = [f"--recipe.epochs={epochs}", "--recipe.batch_size=256", "--recipe.learning_rate=0.004"]
    options = parse_options(train, "train", [f"--config={config}", f"--data.folder={folder}", *overrides])
    data, recipe, quantize = options["data"].open("train"), options["recipe"], build_defence(options["defence"])
    images = options["data"].open("test").split(samples)[0]
    soft_repair = l0.Repair(k, 60, iterations=3, soft=True, start="zero")
    defences: dict[str, list[nn.Module]] = {
        "none": [],
        "median": [l0.Median()],
        "IHT": [l0.IHT(k, 24, iterations=3)],
        "Repair": [l0.Repair(k, 24, iterations=3)],
        "soft Repair": [soft_repair],
        "Quantize": [quantize],
        "soft Repair, Quantize": [soft_repair, nn.Hardtanh(0, 1), quantize],
    }
    rows = []
    for name in only or defences:
        rows.append([name])
        levels = next((layer.levels for layer in defences[name] if isinstance(layer, l0.Quantize)), None)
        for mode, adversary in (("plain", Adversary()), ("adversarial", options["adversary"])):
            with seed_rng(torch.device("cpu"), recipe.seed, "weights"):
                network = build_classifier(classifier, data.image_shape, len(data.classes), levels=levels)
            convert_to_channels_last(network)
            model, label = nn.Sequential(*defences[name], network), f"{config}-{classifier}-{epochs}-{name}-{mode}"
            fit(model, data, recipe, adversary, snapshot=output / label, progress=True)
            report = l0.evaluate(model, images, images.labels, journal=output / "journal", progress=True, name=label)
            rows[-1].append(f"{format_percent(report.clean_accuracy)} / {format_percent(report.robust_accuracy)}")
    title = (
        f"{config}, {epochs} epochs: clean / adaptive accuracy at 12 pixels on {samples} test images, standard preset"
    )
    print_markdown(title, ["Defence", "Plain training", "Adversarial training"], rows)


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
