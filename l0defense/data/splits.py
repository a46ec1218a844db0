"""Holding images out of training, and keeping training images out of evaluation."""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from l0defense.data.hashes import decode_hashes
from l0defense.data.images import Images

TEST_FRACTION = 0.1

logger = logging.getLogger(__name__)


class Partition(NamedTuple):
    training: Images
    validation: Images
    test: Images


def partition_by_hash(images: Images, validation_fraction: float, test_fraction: float = TEST_FRACTION) -> Partition:
    """Partition ``images`` by the rank of their content hashes. A source with its own splits gives no test images.

    File names do not affect the result, copies of an image stay together, and each class keeps a training image.
    The test images have the lowest hashes and the validation images the highest, so either fraction can change
    without affecting the other split.
    """
    hashes = images.compute_image_hashes()
    by_class: dict[int, list[bytes]] = {}
    for label, digest in zip(images.labels.tolist(), hashes, strict=True):
        by_class.setdefault(label, []).append(digest)
    reserved = {sorted(digests)[len(digests) // 2] for digests in by_class.values()}
    candidates, distinct_count = sorted(set(hashes) - reserved), len(set(hashes))
    test_count = 0 if images.has_splits else math.ceil(round(test_fraction * distinct_count, 6))
    test = set(candidates[:test_count])
    validation = set(candidates[test_count:][::-1][: int(validation_fraction * distinct_count)])
    training = set(hashes) - validation - test
    order = sorted(range(len(hashes)), key=hashes.__getitem__)
    indices = ([index for index in order if hashes[index] in part] for part in (training, validation, test))
    return Partition(*(images.subset(torch.tensor(part, dtype=torch.int64)) for part in indices))


def match_hashes(images: Images, hashes: Collection[bytes]) -> torch.Tensor:
    """A boolean mask of the ``images`` whose content hash is in ``hashes``."""
    if not hashes:
        return torch.zeros(len(images), dtype=torch.bool)
    return torch.tensor([digest in hashes for digest in images.compute_image_hashes()], dtype=torch.bool)


def get_recorded_hashes(metadata: Mapping[str, Any], key: str) -> set[bytes]:
    """The ``"image_hashes"`` or ``"validation_hashes"`` that ``train`` stored in a model's metadata."""
    return decode_hashes(metadata.get("training", {}).get(key, ""))


def exclude_training_images(images: Images, metadata: Mapping[str, Any]) -> Images:
    """``images`` without those on which the model with this ``metadata`` was trained or validated."""
    hashes = get_recorded_hashes(metadata, "image_hashes") | get_recorded_hashes(metadata, "validation_hashes")
    return exclude_hashes(images, hashes, "the model was trained or validated on them")


def exclude_hashes(images: Images, hashes: Collection[bytes], reason: str) -> Images:
    """``images``, in order, without those in ``hashes``. Their number is logged with ``reason``."""
    matches = match_hashes(images, hashes)
    if matches.any():
        logger.warning("Excluded %d of %d images: %s", int(matches.sum()), len(images), reason)
    return images.subset(~matches)
