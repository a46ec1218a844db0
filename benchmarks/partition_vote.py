"""Clean accuracy, certified accuracy and compute of PartitionVote, with a run-off and with a plurality election."""

import time
from collections.abc import Callable

import torch
from jsonargparse import auto_cli
from torch import Tensor, nn

from benchmarks.harness import print_markdown
from l0defense.certification import PartitionVote
from l0defense.certification.election import certify_election, run_election
from l0defense.cli.data_loading import load_samples
from l0defense.cli.model_loading import load_model
from l0defense.data import Data, Images
from l0defense.models import build_classifier
from l0defense.protocols import Certificate


def certify_plurality(logits: Tensor) -> Certificate:
    """The certificate of an election that ends after the first round."""
    votes = run_election(logits).first_round_votes
    max_votes, winner = votes.max(1, keepdim=True)
    gaps = max_votes - votes - (torch.arange(votes.shape[1]) < winner).long()
    return Certificate(winner[:, 0], gaps.scatter(1, winner, logits.shape[1]).amin(1) // 2)


def measure_relative_cost(vote: PartitionVote, plain_classifier: nn.Module, images: Tensor) -> float:
    """The CPU time of ``vote.certify`` over that of ``plain_classifier``: the ratio of the minima of three runs."""
    durations = torch.zeros(3, 2)
    functions: list[Callable[[Tensor], object]] = [vote.certify, plain_classifier]
    for row in durations:
        for index, function in enumerate(functions):
            start = time.process_time()
            function(images)
            row[index] = time.process_time() - start
    return float(durations[:, 0].min() / durations[:, 1].min())


def compute_rows(vote: PartitionVote, images: Images, pixels: list[int]) -> list[list[str]]:
    """One table row for each election rule, from the same view logits."""
    logits = torch.cat([vote.compute_view_logits(images[indices]) for indices in torch.arange(len(images)).split(8)])
    rows = []
    for rule, certify in (("run-off", certify_election), ("plurality", certify_plurality)):
        predictions, radii = certify(logits)
        radii = radii.where(predictions == images.labels, -1)
        accuracies = [f"{100 * (radii >= budget).double().mean():.1f}" for budget in (0, *pixels)]
        rows.append([str(vote.view_count), rule, *accuracies, str(int(radii.median()))])
    return rows


@torch.no_grad()
def main(
    source: str,
    pixels: list[int],
    model: str | None = None,
    classifier: str | None = None,
    strides: list[int] | None = None,
    samples: int = 1000,
    split: str = "test",
) -> None:
    """Measure a checkpoint, or a pretrained classifier without retraining.

    Args:
        source: A directory with one subdirectory of images for each class.
        pixels: The budgets at which certified accuracy is reported.
        model: A checkpoint from photos-certified.
        classifier: timm:NAME or torchvision:NAME, in place of model.
        strides: The strides for classifier. Stride 1 is the undefended classifier.
        samples: The maximum number of images.
        split: test or validation.
    """
    name, loaded, metadata = load_model(model, classifier, None)
    images = load_samples(Data(source), loaded, metadata, split, samples)
    header = ["Views", "Election", "Clean", *[f"Certified at {budget}" for budget in pixels], "Median radius"]
    inner = loaded[1]
    votes = [inner] if isinstance(inner, PartitionVote) else [PartitionVote(inner, stride) for stride in strides or [2]]
    for vote in votes:
        print_markdown(f"{name}, {len(images)} {split} images", header, compute_rows(vote, images, pixels))
    if isinstance(inner, PartitionVote):
        backbone_name = f"{inner.classifier.hub}:{inner.classifier.name}"
        backbone = build_classifier(backbone_name, images.image_shape, len(images.classes), pretrained=False).eval()
        print(f"\nCPU time: {measure_relative_cost(inner, backbone, images[:4]):.1f} forward passes of {backbone_name}")


if __name__ == "__main__":
    auto_cli(main)
