"""Images in one directory for each class, read from disk one batch at a time."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from l0defense.data.hashes import compute_digest
from l0defense.data.images import Images
from l0defense.data.labels import encode_labels, normalize_class_name, order_classes
from l0defense.data.layout import find_split_directories, list_training_classes, select_split_directory
from l0defense.data.preprocessing import Preprocessing
from l0defense.utils.errors import InputError
from l0defense.utils.image_files import list_entries, log_ignored_paths, select_images, walk_files
from l0defense.utils.image_io import ImageHeader, convert_to_tensor, decode_image, infer_white_level, read_header
from l0defense.utils.validation import format_shape


@dataclass(frozen=True)
class _FileStorage:
    paths: list[Path]
    white_level: int | None
    hash_cache: dict[int, bytes] = field(default_factory=dict)

    def read_batch(self, indices: Tensor, preprocessing: Preprocessing) -> Tensor:
        paths = [self.paths[index] for index in indices.tolist()]
        return torch.stack(
            [preprocessing(convert_to_tensor(decode_image(path), path, self.white_level)) for path in paths]
        )

    def compute_image_hash(self, index: int) -> bytes:
        """The digest covers the file's bytes, because decoded JPEG pixels differ between library versions."""
        if index not in self.hash_cache:
            self.hash_cache[index] = compute_digest(self.paths[index].read_bytes())
        return self.hash_cache[index]


def _list_class_images(root: Path) -> list[Path]:
    """The image files in the subdirectories of ``root``. Everything else is logged."""
    entries = list_entries(root)
    directories = [path for path in entries if path.is_dir()]
    paths = select_images([path for directory in directories for path in walk_files(directory)])
    if not paths:
        raise FileNotFoundError(f"{root} has no class directories with images; use the layout CLASS/image.png")
    used = {path.parts[len(root.parts)] for path in paths}
    log_ignored_paths([path for path in directories if path.name not in used], "no images, so it is not a class")
    log_ignored_paths([path for path in entries if not path.is_dir()], "not in a class directory")
    return paths


def _check_sizes(headers: dict[Path, ImageHeader], preprocessing: Preprocessing) -> None:
    sizes = {header.size: path for path, header in headers.items()}
    if preprocessing.size is None and len(sizes) > 1:
        examples = " and ".join(f"{path} is {format_shape(size)}" for size, path in list(sizes.items())[:2])
        raise InputError(f"{examples}; set data.size to resize all images to one size")
    for size, path in sizes.items():
        try:
            preprocessing.compute_resized_size(size)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error


def _infer_shared_white_level(paths: list[Path]) -> int | None:
    """One scale for all float and 32-bit files, so that a dark image is not brightened."""
    ranges = {}
    for path in paths:
        pixels = decode_image(path).pixels
        ranges[path] = np.array([pixels.min(), pixels.max()])
        if not ranges[path][0] >= 0:  # No scale fits negative values or NaN, so this raises.
            return infer_white_level(ranges[path], path)
    brightest = max(ranges, key=lambda path: ranges[path][1], default=None)
    return None if brightest is None else infer_white_level(ranges[brightest], brightest)


def from_directory(root: Path, split: str, preprocessing: Preprocessing) -> Images:
    """Read ``root/CLASS/...`` or ``root/SPLIT/CLASS/...``. The header of every file is checked first."""
    splits = find_split_directories(root)
    root = select_split_directory(root, splits, split) if splits else root
    paths = _list_class_images(root)
    headers = {path: read_header(path) for path in paths}
    _check_sizes(headers, preprocessing)
    channels = preprocessing.channels or (1 if all(header.is_grey for header in headers.values()) else 3)
    white_level = _infer_shared_white_level([path for path, header in headers.items() if not header.has_white_level])
    relative_parts = [path.parts[len(root.parts) :] for path in paths]
    class_names = [parts[0] for parts in relative_parts]
    # The test split may lack a class, which must not shift the labels of the others.
    all_names = {*class_names, *(path.name for path in list_training_classes(splits))}
    labels, classes = encode_labels(class_names, order_classes(map(normalize_class_name, all_names)))
    return Images(
        _FileStorage(paths, white_level),
        torch.arange(len(paths)),
        labels,
        classes or [],
        replace(preprocessing, channels=channels),
        ["/".join(parts) for parts in relative_parts],
        has_splits=bool(splits),
    )
