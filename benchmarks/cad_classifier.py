"""Which training setting decides how much of a minimal attack CAD's top-k projection removes on MNIST."""

from pathlib import Path

from jsonargparse import auto_cli
from torch import Tensor, nn

import l0defense as l0
from benchmarks.gupta import EXPERIMENTS, AttackSet
from benchmarks.harness import print_markdown
from l0defense.attacks.search import AttackCriterion, compute_logits_and_gradient, normalize_gradient
from l0defense.cli.parser import parse_options
from l0defense.data import open_images
from l0defense.report.tables import format_percent
from l0defense.training import train
from l0defense.transforms import Basis

K = 80
BASELINE = [
    f"--defence={{name: Compress, k: {K}}}",
    "--classifier=paper-cnn",
    "--recipe.inputs=compressed",
    "--recipe.epochs=2",
]
RMSPROP = ["--recipe.optimizer=rmsprop", "--recipe.learning_rate=0.001", "--recipe.weight_decay=0"]
VARIANTS = {
    "baseline": [],
    "k-40": ["--defence={name: Compress, k: 40}"],
    "shift-1": ["--recipe.shift=1"],
    "rate-0.008": ["--recipe.learning_rate=0.008", "--recipe.weight_decay=0"],
    "muon": ["--recipe.optimizer=muon", "--recipe.learning_rate=0.006", "--recipe.batch_size=256"],
    "rmsprop": RMSPROP,
    "paper-recipe": [*RMSPROP, "--limit=7000", "--recipe.epochs=15", "--recipe.batch_size=128"],
}
SHIPPED_MODELS = ("mnist-iht", "mnist-cad")


def compute_discarded_fraction(classifier: nn.Module, images: Tensor, labels: Tensor) -> float:
    """The mean fraction of the input gradient's energy that lies outside each image's ``K`` largest coefficients."""
    gradient = compute_logits_and_gradient(classifier, images, AttackCriterion(labels).compute_soft_margin)[1]
    is_discarded = l0.Compress(K).recover(images).coefficients == 0
    return (Basis().forward(normalize_gradient(gradient)).square() * is_discarded).sum().item() / len(images)


def main(folder: str = "data", samples: int = 300, output: Path = Path("runs/cad-classifier")) -> None:
    """Train each variant of the baseline unless it is in ``output``, and attack it on validation images."""
    data = open_images("mnist", "train", folder).split(samples)[0]
    validation, rows = AttackSet(data[:], data.labels, output / "journal"), []
    paths = {name: output / f"{name}.safetensors" for name in VARIANTS}
    for name, path in paths.items():
        if not path.exists():
            arguments = ["--data.source=mnist", f"--data.folder={folder}", f"--output={path}", *BASELINE]
            train(**parse_options(train, "train", [*arguments, *VARIANTS[name]]))
    for name, source in (paths | {name: name for name in SHIPPED_MODELS}).items():
        classifier, budget = l0.load(source)[1], EXPERIMENTS["mnist"].budgets["linf"]
        inputs = [validation.attack_classifier(classifier, attack, budget, True) for attack in ("none", "fgsm", "bim")]
        accuracies = [validation.format_accuracy(x, l0.Compress(K), classifier) for x in inputs]
        discarded = compute_discarded_fraction(classifier, validation.images, validation.labels)
        rows.append([name, *accuracies, format_percent(discarded)])
    title = f"Accuracy behind Compress({K}) on {samples} validation images; unaware attacker, smallest perturbation"
    print_markdown(title, ["Classifier", "Clean", "FGSM", "BIM", "Gradient energy discarded"], rows)


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
