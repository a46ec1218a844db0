"""Certified accuracy and cost of DoubleMasking around a pretrained ImageNet model, for each mask count and fill."""

import math
import time
from collections.abc import Sequence

import torch
from jsonargparse import auto_cli
from torch import Tensor, nn

import l0defense as l0
from benchmarks.harness import print_markdown
from l0defense.attacks.registry import create_attack
from l0defense.attacks.search import AttackCriterion
from l0defense.cli.data_loading import load_samples
from l0defense.cli.model_loading import load_model
from l0defense.data import Data
from l0defense.models.defended import DefendedModel
from l0defense.report.tables import format_percent
from l0defense.threats import PatchThreat
from l0defense.utils.devices import resolve_device

AUDIT_ATTACKS = {"smooth": {"step_size": 0.04, "blur": 5}, "faint": {"step_size": 2 / 255}, "bold": {"step_size": 0.1}}


class PassCounter(nn.Module):
    """Counts the images that ``classifier`` receives, and its CPU time."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier, self.pass_count, self.seconds = classifier, 0, 0.0

    def forward(self, images: Tensor) -> Tensor:
        start_time = time.process_time()
        logits = self.classifier(images)
        self.pass_count, self.seconds = self.pass_count + len(images), self.seconds + time.process_time() - start_time
        return logits


@torch.no_grad()
def check_predictions(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([model(batch).argmax(1) for batch in images.split(16)]) == labels


def measure_certificates(model: l0.DoubleMasking, images: Tensor, labels: Tensor) -> tuple[list[str], Tensor]:
    """One table row, and whether each image is both correct and certified."""
    counter = model.classifier
    assert isinstance(counter, PassCounter)
    start_time = time.process_time()
    predictions, radii = map(torch.cat, zip(*map(model.certify, images.split(50)), strict=True))
    overhead = (time.process_time() - start_time) / counter.seconds - 1
    correct, certified_count = predictions == labels, int(radii.count_nonzero())
    certified_passes = math.comb(model.masks_per_axis**2 + 1, 2)
    other_passes = (counter.pass_count - certified_count * certified_passes) / max(len(images) - certified_count, 1)
    proved = correct & (radii > 0)
    row = [f"{model.masks_per_axis}x{model.masks_per_axis}", model.fill]
    row += [format_percent(flags.double().mean().item()) for flags in (correct, proved)]
    return [*row, str(certified_passes), f"{other_passes:.0f}", f"{overhead:.0%}" if images.is_cpu else "-"], proved


def audit_certificates(model: l0.DoubleMasking, images: Tensor, labels: Tensor, steps: int) -> None:
    """Optimise one patch for each certified image against PatchwiseIHT, and give the result to ``model``."""
    side, rows = model.patch_size[0], []
    patchwise = nn.Sequential(l0.PatchwiseIHT(side), model.classifier).eval()
    for name, options in AUDIT_ATTACKS.items():
        attack = create_attack("patch-pgd", PatchThreat(side), None, steps=steps, **options)
        patched = attack.search(DefendedModel(patchwise).forward_surrogate, images, AttackCriterion(labels), side)
        rows.append([name, *(str(int((~check_predictions(net, patched, labels)).sum())) for net in (patchwise, model))])
    title = f"Misclassified among {len(images)} certified images, after {steps} steps of patch PGD"
    print_markdown(title, ["Patch", "PatchwiseIHT", "DoubleMasking"], rows)


def main(
    source: str,
    classifier: str = "timm:resnet50.tv_in1k",
    patch_size: int = 32,
    masks_per_axis: Sequence[int] = (2, 3, 6),
    samples: int = 200,
    audit_samples: int = 0,
    audit_steps: int = 50,
    device: str = "auto",
) -> None:
    """Print one row for each mask count and fill.

    Args:
        source: A directory with one subdirectory for each WordNet id, of images already cropped to the model's size.
        classifier: The pretrained model.
        patch_size: The side of the certified patch.
        masks_per_axis: The mask counts to compare.
        samples: The number of images.
        audit_samples: Attack this many of the images that the last row certifies.
        audit_steps: Gradient steps for each of those patches.
        device: auto, cpu, cuda, or another torch device. The cost of the fill is CPU time, so it applies to cpu only.
    """
    _, bare, metadata = load_model(None, classifier, None)
    data, torch_device = (
        load_samples(Data(source, crop_fraction=1), bare, metadata, "test", samples),
        resolve_device(device),
    )
    images, labels = data[:].to(torch_device), data.labels.to(torch_device)
    bare.requires_grad_(False).eval().to(torch_device)
    bare_accuracy = format_percent(check_predictions(bare, images, labels).double().mean().item())
    title = f"{classifier}, {patch_size}-pixel patch, {len(images)} images; the bare model has {bare_accuracy}"
    header = ["Masks", "Fill", "Clean", "Certified", "Passes if certified", "Passes if not", "Fill / classifier time"]
    for count in masks_per_axis:
        rows = []
        for fill in ("grey", "iht"):
            model = l0.DoubleMasking(PassCounter(bare), patch_size, masks_per_axis=count, fill=fill)
            row, proved = measure_certificates(model, images, labels)
            rows.append(row)
        print_markdown(title, header, rows)
    if audit_samples:
        audit_certificates(model, images[proved][:audit_samples], labels[proved][:audit_samples], audit_steps)


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
