"""Bafna et al.'s patch experiment, and scattered pixels, in front of a pretrained ImageNet model."""

from pathlib import Path
from typing import Any

import torch
from jsonargparse import auto_cli

import l0defense as l0
from benchmarks.harness import print_markdown
from l0defense.attacks.search import AttackCriterion
from l0defense.cli.commands.patch import patch
from l0defense.cli.data_loading import load_split
from l0defense.cli.model_loading import load_model, replace_defence
from l0defense.data import Data
from l0defense.report.tables import create_summary_tables, format_percent
from l0defense.utils.validation import validate_choice

PATCHWISE = {"name": "PatchwiseIHT", "size": 80}
SCATTERED = {"name": "Repair", "k": 150, "t": 100, "block": 112, "iterations": 5}
PATCHES: dict[str, dict[str, Any]] = {
    "round-80": {},
    "square-56": {"size": 56, "shape": "square"},
    "round-40": {"size": 40},
    "through-80": {"attacker": "adaptive", "roughness": 0},
    "smooth-80": {"attacker": "adaptive"},
}
SECTIONS = ("patches", "exhaustive", "adaptive-patch", "scattered", "adaptive-scattered")


def main(
    source: str,
    classifier: str = "timm:resnet50.tv_in1k",
    training: int = 150,
    samples: int = 350,
    few: int = 24,
    steps: int = 300,
    only: list[str] | None = None,
    output: Path = Path("runs/imagenet"),
) -> None:
    """Patches in ``output`` are reused, and so is finished work.

    Args:
        source: A directory with one subdirectory for each WordNet id, of images already cropped to the model's size.
        classifier: The pretrained model.
        training: Images that the patches are trained on. No figure is measured on them.
        samples: Images that the figures are measured on.
        few: Images for the exhaustive search and for the adaptive attacks on each image.
        steps: Training steps per patch.
        only: Some of patches, exhaustive, adaptive-patch, scattered and adaptive-scattered.
        output: The directory for the patches.
    """
    sections = [validate_choice("section", name, SECTIONS) for name in only or SECTIONS]
    _, bare, metadata = load_model(None, classifier, None)
    all_images = load_split(Data(source, crop_fraction=1), bare.requires_grad_(False), metadata, "test")
    images = all_images.split(min(samples, len(all_images) - training))[0]

    def get_patch_path(name: str) -> Path:
        path = output / f"{name}.png"
        if not path.exists():
            options = {"classifier": classifier, "defence": PATCHWISE, "steps": steps, "samples": training}
            patch("toaster", Data(source, crop_fraction=1), output=str(path), **options | PATCHES[name])  # type: ignore[arg-type]
        return path

    def print_evaluation(defence: dict[str, Any], count: int, **options: Any) -> None:
        model, subset = replace_defence(defence, bare), images.subset(torch.arange(min(count, len(images))))
        name = repr(model[0])
        report = l0.evaluate(
            model, subset, subset.labels, journal=output / "journal", progress=True, name=name, **options
        )
        print(f"\n{name} keeps {format_percent(report.clean_accuracy)} of {len(subset)} clean images right")
        for table in create_summary_tables([report.result]):
            print_markdown(f"{table.title}. {table.note}", list(table.header), [list(row) for row in table.rows])

    @torch.no_grad()
    def measure_scattered_attack(pixels: int = 200) -> None:
        """An untargeted attack on the bare classifier, in place of the unaware protocol's targeted JSMA."""
        model, correct = replace_defence(SCATTERED, bare), []
        attack = l0.attacks.GreedyCorners(steps=6, runs=1, early_stop=False)
        for rows in torch.arange(len(images)).split(8):
            clean, labels = images[rows], images.labels[rows]
            perturbed = attack.search(bare, clean, AttackCriterion(labels), pixels)
            correct.append(
                torch.stack([net(x).argmax(1) == labels for x in (clean, perturbed) for net in (bare, model)])
            )
        header = ["Clean", "Clean, defended", "Attacked", "Attacked, defended"]
        title = f"{model[0]}, {len(images)} images, {pixels} pixels chosen on the bare classifier"
        print_markdown(
            title, header, [[format_percent(fraction) for fraction in torch.cat(correct, 1).double().mean(1)]]
        )

    if "patches" in sections:
        print_evaluation(PATCHWISE, samples, patch=[get_patch_path(name) for name in PATCHES], attacker="unaware")
    if "exhaustive" in sections:
        for search in ("fast", "exhaustive"):
            print_evaluation(PATCHWISE | {"search": search}, few, patch=get_patch_path("round-80"), attacker="unaware")
    if "adaptive-patch" in sections:
        print_evaluation(PATCHWISE, few, patch=80, preset="quick")
    if "scattered" in sections:
        torch.manual_seed(0)
        measure_scattered_attack()
    if "adaptive-scattered" in sections:
        print_evaluation(SCATTERED, few, pixels=200, preset="quick")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
