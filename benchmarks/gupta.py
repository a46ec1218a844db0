"""Gupta et al.'s Tables II to IV on the shipped models, beside their figures and beside an adaptive attacker."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jsonargparse import auto_cli
from torch import Tensor, nn
from torch.nn import functional

import l0defense as l0
from benchmarks.harness import print_markdown
from l0defense.cli.parser import parse_options
from l0defense.data import open_images
from l0defense.evaluation.results import Score
from l0defense.evaluation.unaware import UnawareConfig
from l0defense.models import build_defence
from l0defense.report.tables import format_percent
from l0defense.threats import L2Threat, expand_per_image
from l0defense.training import train
from l0defense.utils.devices import resolve_device
from l0defense.utils.rng import seed_rng

CALIBRATION_IMAGE_COUNT = 2000
ATTACK_NORMS = {"fgsm": "linf", "pgd": "linf", "bim": "linf", "cw-l2": "l2", "jsma": "pixels"}


class PublishedRow(NamedTuple):
    """Accuracies in percent, and the cross-entropy of the attacked images."""

    attacked: float | None
    loss: float | None
    cad: float
    crd: float | None
    madry: float | None


@dataclass(frozen=True)
class Experiment:
    """The paper's settings and figures. It gives no L2 budget, so that one is the customary value."""

    sample_count: int
    batch_size: int
    budgets: dict[str, float]
    madry_model: str | None
    crd_k: int
    dantzig_radii: tuple[float, float]
    published: dict[str, PublishedRow]


EXPERIMENTS = {
    "mnist": Experiment(
        sample_count=1000,
        batch_size=256,
        budgets={"linf": 0.3, "l2": 2.0, "pixels": 20},
        madry_model="mnist-madry",
        crd_k=40,
        dantzig_radii=(0.16, 6),
        published={
            "none": PublishedRow(None, None, 98.45, 99.17, 98.8),
            "fgsm": PublishedRow(1.2, 0.94, 93.9, None, 95.6),
            "pgd": PublishedRow(0.0, 1.02, 99.75, None, 93.2),
            "bim": PublishedRow(0.0, 1.054, 99.7, 74.7, None),
            "cw-l2": PublishedRow(1.5, 2.21, 86.46, 92.4, 94.0),
            "jsma": PublishedRow(0.0, 2.049, 94.9, 55.9, None),
        },
    ),
    "cifar10": Experiment(
        sample_count=250,
        batch_size=25,
        budgets={"linf": 8 / 255, "l2": 0.5, "pixels": 35},
        madry_model=None,
        crd_k=275,
        dantzig_radii=(0.03, 0.7),
        published={
            "none": PublishedRow(None, None, 84.41, 84.9, 87.3),
            "fgsm": PublishedRow(0.0, 1.602, 75.33, None, 56.1),
            "pgd": PublishedRow(0.0, 1.485, 76.0, None, 45.8),
            "bim": PublishedRow(0.0, 1.487, 78.66, 49.4, None),
            "cw-l2": PublishedRow(0.45, 1.635, 75.53, 72.3, 46.8),
            "jsma": PublishedRow(12.4, 10.344, 71.6, 67.3, None),
        },
    ),
}


@dataclass(frozen=True)
class AttackSet:
    """The images under attack, and the directory in which finished attacks are cached."""

    images: Tensor
    labels: Tensor
    journal: Path
    batch_size: int = 256

    @torch.no_grad()
    def compute_logits(self, x: Tensor, *modules: nn.Module) -> Tensor:
        with seed_rng(x.device, "bandit"):
            return torch.cat([nn.Sequential(*modules)(batch) for batch in x.split(self.batch_size)])

    def find_correct(self, x: Tensor, *modules: nn.Module) -> Tensor:
        return self.compute_logits(x, *modules).argmax(1) == self.labels

    def format_accuracy(self, x: Tensor, *modules: nn.Module) -> str:
        return format_percent(self.find_correct(x, *modules).double().mean().item())

    def evaluate_model(self, model: nn.Module, **settings: Any) -> Any:
        return l0.evaluate(
            model, self.images, self.labels, batch_size=self.batch_size, journal=self.journal, progress=True, **settings
        )

    def attack_classifier(self, classifier: nn.Module, attack: str, budget: float, smallest: bool) -> Tensor:
        """Return the images under ``attack``: with the ``smallest`` successful perturbation, or the whole budget.

        CW-L2 always minimises, so its result is rescaled to the budget. JSMA always stops at its first success.
        """
        if attack == "none":
            return self.images
        norm = ATTACK_NORMS[attack]
        limit = math.sqrt(self.images[0].numel()) if norm == "l2" else budget
        config = UnawareConfig(attack, smallest=smallest and norm == "linf")
        report = self.evaluate_model(classifier, attacker="unaware", unaware=config, **{norm: limit})
        adversarials = report.adversarials.to(self.images.device)
        if smallest or norm != "l2":
            return adversarials
        sizes = L2Threat(budget).measure(self.images, adversarials).clamp(min=1e-9)
        return (self.images + (adversarials - self.images) * expand_per_image(budget / sizes, self.images)).clamp(0, 1)


def load_frozen_model(name: str, device: torch.device) -> Any:
    """foolbox's attacks call ``backward``, which would otherwise compute the gradient of every weight."""
    return l0.load(name).requires_grad_(False).to(device)


def build_crd_layers(experiment: Experiment, clean: Tensor) -> dict[str, nn.Module]:
    """Compressive Recovery Defense, which is told the attack's norm. ``clean`` sets the radius of its L0 problem."""
    k, (channel_count, height, width) = experiment.crd_k, clean.shape[1:]
    tail_norm = (clean - l0.Compress(k)(clean)).flatten(2).norm(dim=2).mean().item()
    return {
        "pixels": l0.JointBasisPursuit(k, tail_norm),
        "l2": l0.BasisPursuit(height * width, experiment.budgets["l2"] / math.sqrt(channel_count)),
        "linf": l0.DantzigSelector(height * width, *experiment.dantzig_radii),
    }


def format_row_name(experiment: Experiment, attack: str) -> str:
    return attack if attack == "none" else f"{attack}, {experiment.budgets[ATTACK_NORMS[attack]]:.3g}"


def format_score(score: Score) -> str:
    return f"{format_percent(score.accuracy)} ({100 * score.interval[0]:.1f}-{100 * score.interval[1]:.1f})"


def append_published(measured: str, published: float | None) -> str:
    return measured if published is None else f"{measured} [{published:g}]"


def print_smallest_table(
    experiment: Experiment, test: AttackSet, model: nn.Sequential, paper_cad: Any, crd: dict[str, nn.Module]
) -> None:
    classifier, rows = model[1], []
    for attack, published in experiment.published.items():
        norm = ATTACK_NORMS.get(attack, "")
        x = test.attack_classifier(classifier, attack, experiment.budgets.get(norm, 0), smallest=True)
        logits, is_corrected = test.compute_logits(x, classifier), test.find_correct(x, model)
        is_adversarial, score = logits.argmax(1) != test.labels, Score.from_flags(is_corrected.tolist())
        loss = functional.cross_entropy(logits[is_adversarial], test.labels[is_adversarial])
        rows.append(
            [
                format_row_name(experiment, attack),
                append_published(format_percent(1 - is_adversarial.double().mean().item()), published.attacked),
                append_published(f"{loss:.2f}", published.loss) if norm else "",
                append_published(format_score(score), published.cad),
                "yes" if score.interval[1] >= published.cad / 100 else "no",
                format_percent(is_corrected[is_adversarial].double().mean().item()) if norm else "",
                test.format_accuracy(x, paper_cad, classifier),
                test.format_accuracy(x, l0.Compress(paper_cad.k), classifier),
                append_published(test.format_accuracy(x, crd[norm], classifier), published.crd) if norm else "",
            ]
        )
    header = ["Attack", "No defence", "Loss", "CAD", "Reached", "CAD, successful attacks", "Paper's constants"]
    title = "Unaware attacker, smallest perturbation. The paper's figures are in square brackets."
    print_markdown(title, [*header, "Compress", "CRD"], rows)


def print_whole_budget_table(experiment: Experiment, test: AttackSet, model: Any, madry: nn.Module | None) -> None:
    classifier, rows = model[1], []
    for attack, published in experiment.published.items():
        budget = experiment.budgets.get(ATTACK_NORMS.get(attack, ""), 0)
        x = test.attack_classifier(classifier, attack, budget, smallest=False)
        defences = (nn.Identity(), model[0], l0.Compress(model[0].k))
        madry_accuracy = "-"
        if madry is not None:
            madry_accuracy = test.format_accuracy(test.attack_classifier(madry, attack, budget, smallest=False), madry)
        accuracies = [test.format_accuracy(x, defence, classifier) for defence in defences]
        madry_cell = append_published(madry_accuracy, published.madry)
        rows.append([format_row_name(experiment, attack), *accuracies, madry_cell])
    title = "Unaware attacker, whole budget. The Madry model is attacked directly."
    print_markdown(title, ["Attack", "No defence", "CAD", "Compress", "Madry"], rows)


def print_adaptive_table(experiment: Experiment, test: AttackSet, models: dict[str, nn.Module], preset: str) -> None:
    rows = []
    for norm, budget in experiment.budgets.items():
        reports = [test.evaluate_model(model, preset=preset, **{norm: budget}) for model in models.values()]
        rows.append([f"{norm}, {budget:.3g}", *(format_score(report.result.worst_case) for report in reports)])
    print_markdown(f"Adaptive attacker, {preset} preset, {len(test.labels)} images.", ["Threat", *models], rows)


def main(
    dataset: str = "mnist",
    folder: str = "data",
    source: str | None = None,
    samples: int | None = None,
    adaptive_samples: int = 100,
    preset: str = "quick",
    device: str = "auto",
    output: Path = Path("runs/gupta"),
) -> None:
    """Print the tables for the shipped DATASET-cad model. An interrupted run resumes from ``output``.

    Args:
        dataset: mnist or cifar10.
        folder: The directory of the data sets.
        source: Replaces the data set, for example with a directory of the same classes.
        samples: The number of test images. Default: the paper's, 1,000 for mnist and 250 for cifar10.
        adaptive_samples: The number of these that the adaptive attacker gets.
        preset: The adaptive attacker's preset.
        device: auto, cpu, cuda, or another torch device.
        output: The directory for finished attacks.
    """
    experiment, torch_device = EXPERIMENTS[dataset], resolve_device(device)
    clean = open_images(source or dataset, "train", folder).split(CALIBRATION_IMAGE_COUNT)[0][:].to(torch_device)
    data = open_images(source or dataset, "test", folder).split(samples or experiment.sample_count)[0]
    images, labels, journal = data[:].to(torch_device), data.labels.to(torch_device), output / "journal"

    model = load_frozen_model(f"{dataset}-cad", torch_device)
    madry = load_frozen_model(experiment.madry_model, torch_device) if experiment.madry_model else None
    paper_cad: Any = build_defence(parse_options(train, "train", [f"--config={dataset}-cad-paper"])["defence"])
    adaptive_models = {"CAD": model, "Compress": nn.Sequential(l0.Compress(model[0].k), model[1])}

    print(f"{dataset}-cad on {len(labels)} test images of {source or dataset}")
    test = AttackSet(images, labels, journal, experiment.batch_size)
    print_smallest_table(experiment, test, model, paper_cad.fit(clean), build_crd_layers(experiment, clean))
    print_whole_budget_table(experiment, test, model, madry)
    adaptive_test = AttackSet(images[:adaptive_samples], labels[:adaptive_samples], journal, experiment.batch_size)
    print_adaptive_table(experiment, adaptive_test, adaptive_models | ({"Madry": madry} if madry else {}), preset)


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
