"""``l0defense certify``."""

from pathlib import Path
from typing import Any, Literal

from l0defense import evaluation
from l0defense.cli.model_loading import load_models
from l0defense.cli.results_output import CertifyExport, check_threshold, run_and_write
from l0defense.cli.variants import create_variants
from l0defense.data import Data
from l0defense.evaluation.certification import require_certifier
from l0defense.utils.devices import resolve_device
from l0defense.utils.validation import to_list, validate_number


def certify(
    data: Data,
    model: str | list[str] | None = None,
    classifier: str | None = None,
    weights: str | None = None,
    defence: dict[str, Any] | list[dict[str, Any]] | None = None,
    pixels: int | list[int] | None = None,
    patch: int | list[int] | None = None,
    samples: int = 1000,
    split: Literal["test", "validation"] = "test",
    batch_size: int | None = None,
    threshold: float | None = None,
    output: str = "runs/certification",
    export: CertifyExport | list[CertifyExport] | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> int:
    """Prove a radius for each image, print the certified accuracy, and write results.json and report.html.

    An interrupted run resumes when the same command is run again.

    Args:
        data: The images. By default, the data set and preprocessing that the checkpoint names.
        model: One or more checkpoints, as files or shipped names.
        classifier: torchvision:NAME, timm:NAME, hf:NAME, or your factory as FILE.py:FUNCTION. With a checkpoint, it
            supplies the code for the stored weights.
        weights: A state_dict for the classifier.
        defence: One or more defences to use in place of the model's own, as in '{name: PartitionVote, stride: 3}'.
        pixels: One or more L0 budgets. Default: 12, for a model that certifies pixels.
        patch: One or more patch sides. Default: the largest certified one, for a model that certifies patches.
        samples: The maximum number of images, drawn at random but the same in every run.
        split: Test images, or those that training held out.
        batch_size: Images certified together. By default it follows the image size.
        threshold: Exit with 1 if the certified accuracy of any model, as a fraction, is below this.
        output: The directory for the results.
        export: Also write these to OUTPUT/exports: tables (csv, md, tex) and the figure (pdf, png, svg).
        device: auto, cpu, cuda, or another torch device.
        overwrite: Replace existing results.
        progress: Show a progress bar.
    """
    validate_number("threshold", threshold or 0, 0, 1)
    torch_device = resolve_device(device)
    variants = [
        variant
        for loaded in load_models(to_list(model), classifier, weights)
        for variant in create_variants(loaded, to_list(defence) or [None], data, split, samples)
    ]
    for variant in variants:
        require_certifier(variant.model)
    options: dict[str, Any] = {"pixels": pixels, "patch": patch, "batch_size": batch_size, "progress": progress}

    def compute_reports(journal: Path) -> list[evaluation.Report]:
        return [variant.run(evaluation.certify, torch_device, journal=journal, **options) for variant in variants]

    results = run_and_write(compute_reports, output, torch_device, overwrite, to_list(export))
    accuracies = [(result.name, evaluation.Report(result).certified_accuracy) for result in results]
    return check_threshold(accuracies, threshold, "Certified accuracy")
