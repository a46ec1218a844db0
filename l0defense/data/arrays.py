"""Images that are held in one array."""

import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from l0defense.data.hashes import compute_digest
from l0defense.data.images import Images
from l0defense.data.labels import encode_labels
from l0defense.data.preprocessing import Preprocessing
from l0defense.utils.errors import InputError
from l0defense.utils.image_io import MAX_MEGAPIXELS

MAX_NPZ_BYTES = 16 << 30
_SPLIT_NAMES = {"train": ("train",), "test": ("test", "val", "valid", "validation")}
_SPLIT_KEY_PATTERNS = (("x_{}", "y_{}"), ("{}_images", "{}_labels"))
_UNSPLIT_KEYS = (("images", "labels"), ("x", "y"))


@dataclass(frozen=True)
class _ArrayStorage:
    pixels: np.ndarray
    white_level: int

    def read_batch(self, indices: Tensor, preprocessing: Preprocessing) -> Tensor:
        batch = torch.from_numpy(self.pixels[indices.numpy()].astype(np.float32))
        return preprocessing(batch.div_(self.white_level)).contiguous()

    def compute_image_hash(self, index: int) -> bytes:
        """The values are scaled to 16 bits, so that the digest does not depend on the dtype."""
        image = self.pixels[index]
        scaled = (
            image * np.uint16(65535 // self.white_level) if self.white_level > 1 else np.rint(image * np.float64(65535))
        )
        return compute_digest(scaled.astype("<u2").tobytes())


def _convert_to_channels_first(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim not in (3, 4) or not pixels.size:
        raise InputError(f"the images have shape {pixels.shape}; give (N, H, W), (N, C, H, W) or (N, H, W, C)")
    if pixels.ndim == 3:
        return pixels[:, None]
    return pixels.transpose(0, 3, 1, 2) if pixels.shape[3] <= 4 < pixels.shape[1] else pixels


def _get_white_level(pixels: np.ndarray) -> int:
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return int(np.iinfo(pixels.dtype).max)
    if pixels.dtype.kind not in "biuf":
        raise InputError(f"the images have dtype {pixels.dtype}; give uint8, uint16 or floats in [0, 1]")
    if not 0 <= pixels.min() <= pixels.max() <= 1:
        raise InputError(
            f"the {pixels.dtype} images range from {pixels.min():g} to {pixels.max():g}; "
            "scale them to [0, 1] or store them as uint8, and normalise inside the model with l0defense.Normalize"
        )
    return 1


def from_arrays(
    pixels: np.ndarray, labels: np.ndarray, classes: Iterable[object] | None, preprocessing: Preprocessing
) -> Images:
    """Wrap ``(N, H, W)``, ``(N, C, H, W)`` or ``(N, H, W, C)`` pixels: uint8, uint16, or floats in [0, 1]."""
    pixels = _convert_to_channels_first(pixels)
    if pixels[0, 0].size > MAX_MEGAPIXELS * 1e6:
        raise InputError(f"the images have shape {pixels.shape[1:]}, over the limit of {MAX_MEGAPIXELS} megapixels")
    preprocessing.compute_resized_size(pixels.shape[2:])
    encoded, names = encode_labels(labels, classes)
    if len(encoded) != len(pixels):
        raise InputError(f"there are {len(encoded)} labels for {len(pixels)} images; give one label for each image")
    storage = _ArrayStorage(pixels, _get_white_level(pixels))
    return Images(storage, torch.arange(len(pixels)), encoded, names or [], preprocessing)


def _find_split_keys(keys: Mapping[str, str], split: str) -> list[tuple[str, str]]:
    pairs = [(x.format(name), y.format(name)) for name in _SPLIT_NAMES[split] for x, y in _SPLIT_KEY_PATTERNS]
    return [(keys[x], keys[y]) for x, y in pairs if x in keys and y in keys]


def _read_split(arrays: Mapping[str, np.ndarray], split: str, preprocessing: Preprocessing) -> Images:
    keys = {key.lower(): key for key in arrays}
    split_keys = {name: _find_split_keys(keys, name) for name in _SPLIT_NAMES}
    pairs = split_keys[split] or [(keys[x], keys[y]) for x, y in _UNSPLIT_KEYS if x in keys and y in keys]
    if not pairs:
        raise InputError(
            f"it holds {', '.join(arrays)}; it needs x_{split} and y_{split}, or images and labels, or x and y"
        )
    pixels, labels = (arrays[key] for key in pairs[0])
    classes = arrays[keys["classes"]].ravel().tolist() if "classes" in keys else None
    if classes is None and labels.dtype.kind in "SU" and split_keys["train"]:  # The test split may lack a class.
        classes = encode_labels(np.concatenate([arrays[split_keys["train"][0][1]].ravel(), labels.ravel()]))[1]
    return replace(from_arrays(pixels, labels, classes, preprocessing), has_splits=any(split_keys.values()))


def from_npz(path: Path, split: str, preprocessing: Preprocessing) -> Images:
    """Read ``x_<split>`` and ``y_<split>``, or ``images`` and ``labels``, or ``x`` and ``y``; and ``classes``."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a complete .npz file; give one written by numpy.savez, or a directory")
    try:
        with np.load(path) as arrays:
            byte_count = sum(member.file_size for member in arrays.zip.infolist())
            if byte_count > MAX_NPZ_BYTES:
                raise InputError(
                    f"it expands to {byte_count} bytes, over the limit of {MAX_NPZ_BYTES}; use a directory of files"
                )
            return _read_split(arrays, split, preprocessing)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: {error}") from error
