"""Images from command-line options, prepared for a model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from l0defense.attacks.patch import Patch
from l0defense.data import DATASETS, Data, Images
from l0defense.data.hashes import decode_hashes
from l0defense.data.layout import get_split_name
from l0defense.data.splits import (
    exclude_hashes,
    exclude_training_images,
    get_recorded_hashes,
    match_hashes,
    partition_by_hash,
)
from l0defense.utils.errors import InputError
from l0defense.utils.logits import compute_logits
from l0defense.utils.validation import format_shape, validate_integer

logger = logging.getLogger(__name__)


def _match_named_classes(images: Images, classes: list[str]) -> Images:
    """Label ``images`` for a model with class names.

    Integer labels are class names if each is the name of a class, and otherwise output indices.
    """
    numbers = {int(name) for name in classes if name.isdecimal()}
    if images.classes or (len(numbers) == len(classes) and set(images.labels.tolist()) <= numbers):
        return images.relabel(classes)
    return replace(images, classes=classes)


def _match_outputs(images: Images, model: nn.Module) -> Images:
    """Label ``images`` for a model without class names."""
    batch = images[:1]
    try:
        with torch.no_grad():
            output_count = compute_logits(model, batch).shape[1]
    except RuntimeError as error:
        raise InputError(f"the model does not take {format_shape(images.image_shape)} images: {error}") from error
    present = [images.classes[label] for label in images.labels.unique().tolist()]
    if output_count == len(images.classes):
        return images
    if output_count == len(present):
        return images.relabel(present)
    if all(name.isdecimal() and int(name) < output_count for name in present):
        return images.relabel([str(index) for index in range(output_count)])
    raise InputError(
        f"the data has {len(present)} classes and the model {output_count} outputs, with no names to match them by; "
        "name each class directory by its output index, or use an .npz file with labels"
    )


def load_split(data: Data, model: nn.Module, metadata: dict[str, Any], split: str) -> Images:
    """All ``"train"`` or ``"test"`` images, preprocessed and labelled as the model expects."""
    defaults, shape = dict(metadata.get("preprocessing") or {}), metadata.get("image_shape")
    if shape and shape[0] == 3:
        defaults["channels"] = 3
    images = replace(data, source=data.source or metadata.get("data")).open(split, defaults)
    if shape and list(images.image_shape) != shape:
        raise InputError(
            f"the model takes {format_shape(shape)} images and the data has {format_shape(images.image_shape)}; "
            "set data.size or data.channels to convert them"
        )
    if metadata.get("classes"):
        return _match_named_classes(images, metadata["classes"])
    return _match_outputs(images, model) if images.classes else images


def _has_unknown_training_images(metadata: dict[str, Any]) -> bool:
    """Whether ``train`` wrote the checkpoint from the user's images without recording their hashes."""
    return "training" in metadata and "image_hashes" not in metadata["training"] and not metadata.get("data")


def _load_test_images(data: Data, model: nn.Module, metadata: dict[str, Any]) -> Images:
    images = load_split(data, model, metadata, "test")
    is_test_source = images.has_splits or get_split_name(Path(str(data.source))) == "test"
    if _has_unknown_training_images(metadata) and not is_test_source:
        problem = f"the checkpoint does not record its training images, and {data.source} has no test split"
        if len(images) >= metadata["training"].get("images", 0):
            raise InputError(
                f"{problem}, so it may contain them; train again, or, if the model never saw these images, "
                "rename the source to include the word 'test'"
            )
        logger.warning("Using every image: %s, but it is smaller than the training set", problem)
    return exclude_training_images(images.shuffle(), metadata)


def _load_validation_images(data: Data, model: nn.Module, metadata: dict[str, Any]) -> Images:
    held_out_count = metadata.get("training", {}).get("held_out")
    if held_out_count == 0:
        raise InputError("the model was trained without a validation split; choose split 'test'")
    if _has_unknown_training_images(metadata):
        raise InputError("the checkpoint does not record its validation images; train again, or use a test split")
    images = load_split(data, model, metadata, "train")
    source = data.source or metadata.get("data")
    if source in DATASETS and source == metadata.get("data"):
        return images.split(held_out_count or len(images))[0]
    is_held_out = match_hashes(images, get_recorded_hashes(metadata, "validation_hashes"))
    if is_held_out.any():
        return images.subset(is_held_out).shuffle()
    # Training did not use this source, or its validation images are gone.
    images = images if images.has_splits else partition_by_hash(images, 0).training
    return exclude_hashes(
        images.shuffle(), get_recorded_hashes(metadata, "image_hashes"), "the model was trained on them"
    )


def load_samples(
    data: Data, model: nn.Module, metadata: dict[str, Any], split: str, samples: int, patches: Sequence[Patch] = ()
) -> Images:
    """Up to ``samples`` of the ``"test"`` or ``"validation"`` images, the same in every run.

    Images on which the model or one of ``patches`` was trained are excluded.
    """
    validate_integer("samples", samples, 1)
    images = (_load_test_images if split == "test" else _load_validation_images)(data, model, metadata)
    for patch in patches:
        images = exclude_hashes(images, decode_hashes(patch.image_hashes or ""), f"{patch.name} was trained on them")
    if not len(images):
        raise InputError(
            f"every {split} image of {data.source or metadata.get('data')} was used in training; "
            "set data.source to other images, or train with a larger --test or --validation fraction"
        )
    return images.subset(torch.arange(min(samples, len(images))))


def load_patch_training_images(data: Data, model: nn.Module, metadata: dict[str, Any], samples: int) -> Images:
    """Up to ``samples`` training images, those that ``evaluate`` draws last.

    In a source without splits they come from the model's own training images or, if it has none there, from one half.
    """
    validate_integer("samples", samples, 1)
    images = load_split(data, model, metadata, "train").shuffle()
    is_training_image = match_hashes(images, get_recorded_hashes(metadata, "image_hashes"))
    if is_training_image.any():
        images = images.subset(is_training_image)
    elif not images.has_splits:
        samples = min(samples, max(1, len(images) // 2))
    return images.subset(torch.arange(len(images))[-samples:])
