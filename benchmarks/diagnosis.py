"""How often a fitted CAD names the right attack type, for attacks on classifiers that it was not fitted to."""

from typing import Any

import foolbox
import torch
from jsonargparse import auto_cli
from torch import Tensor, nn

import l0defense as l0
from benchmarks.harness import print_markdown
from l0defense.attacks.classic import BIM, FGSM, FixedStepPGD
from l0defense.data import Images, open_images
from l0defense.models import build_classifier
from l0defense.models.checkpoint import convert_to_channels_last
from l0defense.report.tables import format_percent
from l0defense.training import Recipe, fit

VALIDATION_IMAGE_COUNT = 3000
TRAINING_IMAGE_COUNT = 6000
# The features and simulated attacks were tuned on validation images with five architectures. Of these only cad-cnn,
# the hardest, is listed. fine-cnn and deep-cnn are held out.
CLASSIFIER_OPTIMIZERS = {"cad-cnn": "rmsprop", "fine-cnn": "adamw", "deep-cnn": "muon"}
# The expected diagnosis, the attack, its budget, and whether it is targeted.
ATTACKS: dict[str, tuple[str, Any, float, bool]] = {
    "JSMA, up to 20 pixels": ("l0", l0.attacks.JSMA(), 20, True),
    "Sparse-RS, 20 pixels": ("l0", l0.attacks.SparseRS(queries=50), 20, False),
    "Sparse-PGD, 20 pixels": ("l0", l0.attacks.SparsePGD(steps=10), 20, False),
    "L2 PGD, 2.0": ("l2", foolbox.attacks.L2PGD(steps=10, rel_stepsize=0.2), 2.0, False),
    "FGSM, 0.3": ("linf", FGSM(), 0.3, False),
    "BIM, 0.3": ("linf", BIM(), 0.3, False),
    "PGD, 0.3": ("linf", FixedStepPGD(), 0.3, False),
}


def train_classifier(architecture: str, optimizer: str, data: Images) -> nn.Module:
    classifier = nn.Sequential(build_classifier(architecture, data.image_shape, len(data.classes)))
    convert_to_channels_last(classifier)
    fit(classifier, data, Recipe(epochs=1, optimizer=optimizer, learning_rate=0.001))  # type: ignore[arg-type]
    return classifier


def compute_diagnosis_rates(cad: l0.CAD, classifier: nn.Module, images: Tensor, labels: Tensor) -> list[float]:
    """For each attack, the fraction of the images that it changed whose diagnosis is the expected one."""
    model, rates = foolbox.PyTorchModel(classifier, (0, 1), "cpu"), []
    targets = foolbox.TargetedMisclassification((labels + torch.randint_like(labels, 1, 10)) % 10)
    for expected, attack, budget, is_targeted in ATTACKS.values():
        attacked = attack(model, images, targets if is_targeted else labels, epsilons=budget)[1]
        diagnoses = cad.diagnose(attacked[(attacked != images).flatten(1).any(1)])
        rates.append(diagnoses.count(expected) / len(diagnoses))
    return rates


def main(
    folder: str = "data",
    datasets: tuple[str, ...] = ("mnist", "fashion-mnist"),
    samples: int = 200,
    split: str = "test",
) -> None:
    """Each classifier has its own ``samples`` images. ``--split train`` uses training images that are held out."""
    for name in datasets:
        torch.manual_seed(0)
        validation, training = open_images(name, "train", folder).split(VALIDATION_IMAGE_COUNT)
        data = validation if split == "train" else open_images(name, split, folder).shuffle()
        images, cad, columns = data[:], l0.CAD(80).fit(training[:TRAINING_IMAGE_COUNT]), []
        for index, (architecture, optimizer) in enumerate(CLASSIFIER_OPTIMIZERS.items()):
            classifier = train_classifier(architecture, optimizer, training.split(TRAINING_IMAGE_COUNT)[0])
            rows = slice(index * samples, (index + 1) * samples)
            columns.append(compute_diagnosis_rates(cad, classifier, images[rows], data.labels[rows]))
        false_alarm_rate = 1 - cad.diagnose(images).count("clean") / len(images)
        print_markdown(
            f"{name}, {samples} {split} images per cell. False alarms: {false_alarm_rate:.1%} of {len(images)} images",
            ["Attack", *CLASSIFIER_OPTIMIZERS],
            [[attack, *map(format_percent, rates)] for attack, *rates in zip(ATTACKS, *columns, strict=True)],
        )


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
