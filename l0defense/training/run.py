"""A complete training run, from settings to a checkpoint."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from l0defense.data import DATASETS, Data, Images
from l0defense.data.hashes import encode_hashes
from l0defense.data.splits import TEST_FRACTION, Partition, partition_by_hash
from l0defense.models import build_defence, build_defended_model, save
from l0defense.models.building import Quantizing
from l0defense.models.defended import DefendedModel
from l0defense.protocols import Fittable
from l0defense.training.config import Adversary, Recipe
from l0defense.training.engine import fit
from l0defense.utils.devices import resolve_device
from l0defense.utils.distributed import all_gather, get_rank_and_world_size, join_process_group
from l0defense.utils.errors import InputError
from l0defense.utils.files import check_output_writable, lock_output
from l0defense.utils.modules import use_eval_mode
from l0defense.utils.range_guard import guard_input_range
from l0defense.utils.registry import DEFENCES
from l0defense.utils.rng import seed_rng
from l0defense.utils.validation import validate_integer, validate_number

logger = logging.getLogger(__name__)


@runtime_checkable
class Pretrained(Protocol):
    """A classifier whose weights specify their own preprocessing."""

    def get_pretrained_metadata(self) -> dict[str, Any]:
        """Checkpoint metadata, with the key ``"preprocessing"``."""


@runtime_checkable
class BudgetConfigurable(Protocol):
    """A defence class whose settings follow from a pixel budget."""

    def derive_settings(self, pixels: int, settings: Mapping[str, Any]) -> dict[str, Any]:
        """``settings``, with values for those that are missing."""


def derive_defence_settings(settings: dict[str, Any], pixels: int) -> dict[str, Any]:
    """``settings``, completed for a budget of ``pixels`` if the defence that it names derives any."""
    defence_class = DEFENCES.get(str(settings.get("name")))
    return (
        defence_class.derive_settings(pixels, settings) if isinstance(defence_class, BudgetConfigurable) else settings
    )


def _open_training_images(data: Data) -> Images:
    rank, world_size = get_rank_and_world_size()
    if rank == 0 and world_size > 1 and data.source in DATASETS:
        data.open("train")  # One process downloads while the others wait.
    all_gather(None)
    images = data.open("train")
    return replace(images, classes=images.classes or [str(label) for label in range(int(images.labels.max()) + 1)])


def _apply_pretrained_preprocessing(images: Images, data: Data, model: nn.Module) -> Images:
    """Use the pretrained crop and interpolation unless ``data`` sets them. The image shape is unchanged."""
    classifier = DefendedModel(model).find(Pretrained)
    if classifier is None:
        return images
    shape_options = {"size": images.preprocessing.size, "channels": images.preprocessing.channels}
    defaults = classifier.get_pretrained_metadata()["preprocessing"] | shape_options
    return replace(images, preprocessing=data.get_preprocessing(defaults))


def _partition_images(images: Images, data: Data, validation: float, test: float, limit: int | None) -> Partition:
    if data.source in DATASETS:  # Their order is fixed, so the checkpoint needs no hashes to identify the split.
        validation_images, training_images = images.split(int(validation * len(images)))
        partition = Partition(training_images, validation_images, images.split(0)[0])
    else:
        partition = partition_by_hash(images, validation, test)
    if len(partition.test) and get_rank_and_world_size()[0] == 0:
        logger.warning(
            "Held out %d of %d images for evaluate: %s has no test split", len(partition.test), len(images), data.source
        )
    return partition if limit is None else partition._replace(training=partition.training.split(limit)[0])


def _prepare_defences(model: nn.Module, images: Images, adversary: Adversary) -> None:
    """Fit each defence that needs it, and check that the training attack suits the model."""
    defended = DefendedModel(model)
    for defence in defended.defences:
        if isinstance(defence, Fittable):
            defence.fit(images[: defence.get_fit_sample_count(images.image_shape)])
    if adversary.attack == "sparse" and any(isinstance(defence, Quantizing) for defence in defended.defences):
        with use_eval_mode(model):
            if defended.find_discrete_input(images[:1]) is None:
                raise InputError(
                    "the classifier has no Thermometer, so adversary.attack='sparse' cannot search the defence's "
                    "levels; start it with one, choose a built-in classifier, or use --config fashion-mnist-repair"
                )


def _build_metadata(data: Data, partition: Partition, training: dict[str, Any]) -> dict[str, Any]:
    images, is_named = partition.training, data.source in DATASETS
    training = training | {"images": len(images), "held_out": len(partition.validation)}
    if not is_named:
        training["image_hashes"] = encode_hashes(images.compute_image_hashes())
        training["validation_hashes"] = encode_hashes(partition.validation.compute_image_hashes())
    return {
        "classes": images.classes,
        "image_shape": list(images.image_shape),
        "preprocessing": asdict(images.preprocessing),
        "data": data.source if is_named else None,
        "training": training,
    }


def train(
    output: str,
    data: Data,
    defence: dict[str, Any],
    classifier: str = "small-cnn",
    weights: str | None = None,
    recipe: Recipe | None = None,
    adversary: Adversary | None = None,
    validation: float = 0.05,
    test: float = TEST_FRACTION,
    limit: int | None = None,
    device: str = "auto",
    workers: int = 0,
    overwrite: bool = False,
    progress: bool = True,
) -> nn.Module:
    """Train a classifier behind a defence, and save both as one checkpoint.

    An interrupted run resumes when the same command is given again.

    Args:
        output: The checkpoint to write.
        data: The source and preprocessing of the images.
        defence: The defence and its options, as in '{name: IHT, k: 35, t: 20}', or '{name: none}'.
        classifier: A built-in classifier, torchvision:NAME, timm:NAME, hf:NAME, or your factory as FILE.py:FUNCTION.
        weights: A state_dict for the classifier to start from.
        recipe: The optimizer, schedule and augmentations.
        adversary: The attack that is used in training.
        validation: The fraction of the images that is held out for validation.
        test: The fraction that is held out for evaluate, if the source has no test split.
        limit: Train on only this many images.
        device: auto, cpu, cuda, or another torch device.
        workers: The number of processes that decode images.
        overwrite: Replace an existing checkpoint.
        progress: Show a progress bar and each epoch's metrics.
    """
    recipe, adversary = recipe or Recipe(), adversary or Adversary()
    validate_number("validation", validation, 0, 0.9)
    validate_number("test", test, 0, 0.9)
    limit = limit if limit is None else validate_integer("limit", limit, 1)
    defence = derive_defence_settings(defence, adversary.pixels)
    build_defence(defence, nn.Identity())  # Invalid settings fail before any image is read.
    torch_device, snapshot = resolve_device(device), Path(f"{output}.unfinished")
    with join_process_group(torch_device), ExitStack() as stack:
        is_main_process = get_rank_and_world_size()[0] == 0
        if is_main_process:
            stack.enter_context(lock_output(output))
        check_output_writable(output, overwrite)
        images = _open_training_images(data)
        with seed_rng(torch.device("cpu"), recipe.seed, "weights"):
            model = build_defended_model(defence, classifier, images.image_shape, len(images.classes), weights)
        images = _apply_pretrained_preprocessing(images, data, model)
        partition = _partition_images(images, data, validation, test, limit)
        _prepare_defences(model, partition.training, adversary)
        history = fit(
            model.to(torch_device),
            partition.training,
            recipe,
            adversary,
            validation=partition.validation,
            snapshot=snapshot,
            workers=workers,
            progress=progress,
        )
        training = {"recipe": asdict(recipe), "adversary": asdict(adversary), "history": history}
        model.metadata = _build_metadata(data, partition, training)  # type: ignore[assignment]
        if is_main_process:
            save(model, output, overwrite=overwrite)
            snapshot.unlink()
    return guard_input_range(model)
