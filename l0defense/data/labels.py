"""Class names and label encodings."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
import torch
from torch import Tensor

from l0defense.utils.errors import InputError

MAX_CLASS_COUNT = 100_000


def normalize_class_name(name: object) -> str:
    """``name`` as text in Unicode form NFC. Bytes are decoded as UTF-8."""
    return unicodedata.normalize("NFC", name.decode(errors="replace") if isinstance(name, bytes) else str(name))


@cache
def get_imagenet_classes() -> tuple[str, ...]:
    """The WordNet ids of ImageNet-1k, in label order."""
    return tuple((resources.files(__package__) / "imagenet-classes.txt").read_text().split())


def order_classes(names: Iterable[str]) -> list[str]:
    """The class list for ``names``: numbers in numeric order, all of ImageNet-1k for its ids, otherwise text order."""
    unique = sorted(set(names))
    if all(name.isdecimal() for name in unique):
        return sorted(unique, key=int)
    return list(get_imagenet_classes()) if set(unique) <= set(get_imagenet_classes()) else unique


def find_class_indices(names: Sequence[str], classes: Sequence[str]) -> Tensor:
    """The index of each of ``names`` in ``classes``. ``"7"`` matches ``"07"`` unless it has an exact match."""
    indices = {int(name): index for index, name in enumerate(classes) if name.isdecimal()}
    exact = {normalize_class_name(name): index for index, name in enumerate(classes)}
    found = [exact.get(name, indices.get(int(name), -1) if name.isdecimal() else -1) for name in names]
    if -1 in found:
        raise InputError(
            f"the data has the class {names[found.index(-1)]!r}, which is not among the model's {len(classes)} classes "
            f"({', '.join(classes[:5])}, ...); rename or remove it"
        )
    return torch.tensor(found, dtype=torch.int64)


def _decode_one_hot(labels: np.ndarray) -> np.ndarray:
    if not (((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all()):
        raise InputError(
            f"labels with shape {labels.shape} are not one-hot; give one class for each image, as in labels.argmax(1)"
        )
    return labels.argmax(1)


def encode_labels(labels: Any, classes: Iterable[object] | None = None) -> tuple[Tensor, list[str] | None]:
    """Convert class indices, booleans, one-hot rows or class names to indices.

    Args:
        labels: A tensor, array or sequence with shape ``(N,)``, ``(N, 1)`` or, if one-hot, ``(N, class count)``.
        classes: The class names in label order. By default, string labels are ordered by :func:`order_classes`.

    Returns:
        An int64 tensor with shape ``(N,)`` on the CPU, and the class names if they are known.
    """
    array = np.asarray(labels.detach().cpu().double() if isinstance(labels, Tensor) else labels)
    array = np.array(array.tolist()) if array.dtype.kind in "OT" else array
    names = None if classes is None else [normalize_class_name(name) for name in classes]
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and array.dtype.kind in "biuf":
        array = _decode_one_hot(array)
    if array.ndim != 1 or array.dtype.kind not in "biufSU":
        raise InputError(
            f"labels are {array.dtype} with shape {array.shape}; give one integer, name or one-hot row for each image"
        )
    if array.dtype.kind in "SU":
        values, inverse = np.unique(array, return_inverse=True)
        present = [normalize_class_name(value) for value in values]
        names = names or order_classes(present)
        array = find_class_indices(present, names).numpy()[inverse]
    if not (np.isfinite(array) & (array >= 0) & (array == np.floor(array))).all():
        raise InputError("labels contain a negative or fractional value; give whole numbers, 0 or more")
    largest = int(array.max(initial=0))
    if largest >= MAX_CLASS_COUNT:
        raise InputError(
            f"label {largest} exceeds the limit of {MAX_CLASS_COUNT} classes; "
            "number the classes from 0, or store identifiers as strings"
        )
    if names and largest >= len(names):
        raise InputError(f"label {largest} is out of range for {len(names)} classes; count from 0")
    return torch.from_numpy(array.astype(np.int64)), names
