"""``l0defense evaluate``."""

from pathlib import Path
from typing import Any, Literal

from l0defense import evaluation
from l0defense.attacks import Patch
from l0defense.cli.model_loading import load_models
from l0defense.cli.results_output import EvaluateExport, check_threshold, run_and_write
from l0defense.cli.variants import BaselineName, create_variants, get_baseline_defences
from l0defense.data import Data
from l0defense.evaluation.unaware import UnawareConfig
from l0defense.utils.devices import resolve_device
from l0defense.utils.errors import InputError
from l0defense.utils.imports import import_object
from l0defense.utils.validation import to_list, validate_number


def evaluate(
    data: Data,
    unaware: UnawareConfig,
    model: str | list[str] | None = None,
    classifier: str | None = None,
    weights: str | None = None,
    defence: dict[str, Any] | list[dict[str, Any]] | None = None,
    baselines: bool | BaselineName | list[BaselineName] = False,
    pixels: int | list[int] | None = None,
    unit: Literal["pixel", "value"] = "pixel",
    l2: float | list[float] | None = None,
    linf: float | list[float] | None = None,
    patch: int | str | list[int | str] | None = None,
    preset: Literal["quick", "standard", "thorough"] = "standard",
    curve: bool = False,
    max_pixels: int | None = None,
    target: int | str | None = None,
    attacks: str | list[str] | None = None,
    attacker: Literal["adaptive", "unaware", "both"] = "adaptive",
    audit: bool = False,
    samples: int = 1000,
    split: Literal["test", "validation"] = "test",
    seed: int = 0,
    batch_size: int | None = None,
    threshold: float | None = None,
    output: str = "runs/evaluation",
    export: EvaluateExport | list[EvaluateExport] | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> int:
    """Attack one or more models, print a table, and write results.json and report.html.

    An interrupted run resumes when the same command is run again.

    Args:
        data: The images. By default, the data set and preprocessing that the checkpoint names.
        unaware: Settings of the papers' protocol.
        model: One or more checkpoints, as files or shipped names.
        classifier: torchvision:NAME, timm:NAME, hf:NAME, or your factory as FILE.py:FUNCTION. With a checkpoint, it
            supplies the code for the stored weights.
        weights: A state_dict for the classifier.
        defence: One or more defences to try in place of the model's own, as in '{name: Repair, k: 35, t: 24}', or
            your factories as FILE.py:FUNCTION.
        baselines: Also attack the first model's classifier with these in place of its defence layer: none, median
            (3x3), jpeg (quality 75), bit-depth (3 bits). Without names, none and median. The weights are not
            retrained, so each row's name lists the defences that remain.
        pixels: One or more L0 budgets. It is 12 unless another threat is given.
        unit: Count whole pixels, or channel values.
        l2: One or more L2 budgets.
        linf: One or more L-infinity budgets.
        patch: One or more patch sizes, or PNG files from the patch command. Each file is pasted once on every
            image, and its size is a budget for the adaptive attacker.
        preset: How long the adaptive attacks run.
        curve: Search for each image's smallest breaking budget, which gives the accuracy at every number of pixels.
        max_pixels: The largest budget that the curve searches. By default it is the whole image.
        target: Count an image as broken only if it is moved to this class: an index, a name, or random.
        attacks: Your own attacks, each as FILE.py:NAME: a foolbox attack, or a function of (model, images, labels,
            budget). They run after those of the preset.
        attacker: The adaptive attacker knows the defence; the unaware one is the papers' protocol.
        audit: Also attack the images that the model certifies. Breaking one is a fatal error.
        samples: The maximum number of images, drawn at random but the same in every run.
        split: Test images, or those that training held out.
        seed: Fixes every attack.
        batch_size: Images attacked together. By default it follows the image size.
        threshold: Exit with 1 if the robust accuracy over all threats, as a fraction, is below this for any model
            but the baselines.
        output: The directory for the results.
        export: Also write these to OUTPUT/exports: tables (csv, md, tex), the figure (pdf, png, svg), and each
            model's adversarial images with their exact values (npz).
        device: auto, cpu, cuda, or another torch device.
        overwrite: Replace existing results.
        progress: Show a progress bar.
    """
    if validate_number("threshold", threshold or 0, 0, 1) and attacker == "unaware":
        raise InputError("threshold applies to the adaptive figure; choose attacker 'adaptive' or 'both'")
    torch_device = resolve_device(device)
    custom_attacks = {name: import_object(name) for name in to_list(attacks)}
    patch_items = [Patch.load(item) if isinstance(item, str) else item for item in to_list(patch)]
    patches = [item for item in patch_items if isinstance(item, Patch)]
    defences, variants, baseline_variants = to_list(defence) or [None], [], []
    for index, loaded in enumerate(load_models(to_list(model), classifier, weights)):
        extra_defences = [] if index else get_baseline_defences(baselines)
        created = create_variants(loaded, [*defences, *extra_defences], data, split, samples, patches)
        variants += created[: len(defences)]
        baseline_variants += created[len(defences) :]
    options: dict[str, Any] = {"pixels": pixels, "unit": unit, "l2": l2, "linf": linf, "patch": patch_items}
    options |= {"preset": preset, "attacker": attacker, "unaware": unaware, "audit": audit, "seed": seed}
    options |= {"curve": curve, "max_pixels": max_pixels, "target": target, "attacks": custom_attacks}
    options |= {"batch_size": batch_size, "progress": progress}

    def compute_reports(journal: Path) -> list[evaluation.Report]:
        return [
            variant.run(evaluation.evaluate, torch_device, journal=journal, **options)
            for variant in variants + baseline_variants
        ]

    results = run_and_write(compute_reports, output, torch_device, overwrite, to_list(export))[: len(variants)]
    accuracies = [(result.name, result.worst_case.accuracy) for result in results if result.adaptive]
    return check_threshold(accuracies, threshold, "Robust accuracy")
