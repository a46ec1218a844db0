"""The one conversion of the data that ``evaluate``, ``certify`` and ``fit`` receive."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from l0defense.data.arrays import from_arrays
from l0defense.data.datasets import DatasetReader, convert_array
from l0defense.data.images import Images, ImageStorage
from l0defense.data.preprocessing import Preprocessing
from l0defense.utils.errors import InputError


class LabelledImages(NamedTuple):
    images: Tensor | Images
    """A tensor has the layout, dtype and range of the source."""
    labels: Any
    """In any form that ``encode_labels`` takes."""
    classes: list[str] | None = None
    """The source's own names for its integer labels."""
    reader: DatasetReader | None = None


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def read_labelled_images(source: Any, labels: Any = None) -> LabelledImages:
    """Read ``Images``, a tensor or array, an ``(images, labels)`` pair, a ``Dataset``, a ``DataLoader`` or an iterable.

    ``labels`` is required for a source without labels. For ``Images`` it replaces theirs.
    """
    if labels is None and isinstance(source, tuple | list) and len(source) == 2 and _is_array(source[0]):
        source, labels = source
    if isinstance(source, Images):
        if labels is None or labels is source.labels:
            return LabelledImages(source, source.labels, source.classes or None)
        return LabelledImages(source, labels)
    if _is_array(source):
        data = LabelledImages(convert_array(source), labels)
    else:
        if labels is not None and isinstance(source, DataLoader):
            raise InputError("labels cannot be matched to the order of a DataLoader; omit it, and yield (image, label)")
        reader = DatasetReader(source)
        images, own_labels = reader.read_all()
        if own_labels and labels is not None:
            raise InputError("the data set has its own labels; omit labels")
        has_names = own_labels and all(type(x) is int and 0 <= x < len(reader.classes or ()) for x in own_labels)
        data = LabelledImages(images, own_labels or labels, reader.classes if has_names else None, reader)
    if data.labels is None:
        raise InputError("the images have no labels; pass them too, as in (images, labels)")
    return data


@dataclass(frozen=True)
class _AugmentedStorage:
    """Reads the data set again for each batch. ``first_draw`` identifies the images."""

    reader: DatasetReader
    first_draw: ImageStorage

    def read_batch(self, indices: Tensor, preprocessing: Preprocessing) -> Tensor:
        images = self.reader.read_rows(indices.tolist()).images
        return _wrap_pixels(images, np.zeros(len(images)), None)[:]

    def compute_image_hash(self, index: int) -> bytes:
        return self.first_draw.compute_image_hash(index)


def _wrap_pixels(pixels: Tensor, labels: Any, classes: Sequence[str] | None) -> Images:
    pixels = pixels.float() if pixels.dtype == torch.bfloat16 else pixels  # NumPy has no bfloat16.
    return from_arrays(pixels.cpu().numpy(), labels, classes, Preprocessing())


def convert_to_images(source: Any, classes: Sequence[str] = ()) -> Images:
    """Any source of :func:`read_labelled_images` as channels-first ``Images`` in [0, 1].

    Labels that have names are numbered as in ``classes``, if given.
    """
    data = read_labelled_images(source)
    if isinstance(data.images, Images):
        return data.images
    images = _wrap_pixels(data.images, data.labels, data.classes)
    if data.reader is not None and data.reader.has_random_transform():
        images = replace(images, storage=_AugmentedStorage(data.reader, images.storage), is_random=True)
    return images.relabel(classes) if classes and images.classes else images
