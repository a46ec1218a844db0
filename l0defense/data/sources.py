"""Opening data by name or path."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import numpy as np

from l0defense.data.arrays import from_arrays, from_npz
from l0defense.data.directories import from_directory
from l0defense.data.images import Images
from l0defense.data.preprocessing import Preprocessing
from l0defense.utils.errors import InputError
from l0defense.utils.files import PathLike
from l0defense.utils.validation import validate_choice

DATASETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
SAMPLE = "fashion-mnist-sample"
_SOURCE_KINDS = f"a directory of classes, an .npz file, or one of {', '.join(DATASETS)}"


def _from_torchvision(name: str, split: str, directory: Path, preprocessing: Preprocessing) -> Images:
    from torchvision import datasets

    try:
        dataset = getattr(datasets, DATASETS[name])(directory, train=split == "train", download=True)
    except (RuntimeError, OSError) as error:
        raise FileNotFoundError(
            f"{name} is not in {directory} and could not be downloaded; "
            "set data.folder to a directory that contains it in torchvision's layout"
        ) from error
    classes = [label.partition(" - ")[0] for label in dataset.classes]  # MNIST's have the form "0 - zero".
    images = from_arrays(np.asarray(dataset.data), np.asarray(dataset.targets), classes, preprocessing)
    return replace(images, has_splits=True)


def open_images(
    source: PathLike, split: str, folder: PathLike = "data", preprocessing: Preprocessing | None = None
) -> Images:
    """Open the ``"train"`` or ``"test"`` images of a named data set, a directory of classes or an ``.npz`` file.

    A source without splits is returned whole for either ``split``. Named data sets are stored in ``folder``, and
    downloaded if they are missing.
    """
    validate_choice("split", split, ("train", "test"))
    preprocessing = preprocessing or Preprocessing()
    if source in DATASETS:
        return _from_torchvision(str(source), split, Path(folder).expanduser(), preprocessing)
    path = Path(str(resources.files(__package__) / f"{SAMPLE}.npz") if source == SAMPLE else source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"no data at {source}; give {_SOURCE_KINDS}")
    return (from_directory if path.is_dir() else from_npz)(path, split, preprocessing)


@dataclass
class Data:
    """The source and preprocessing of the images.

    Args:
        source: mnist, fashion-mnist, cifar10, a directory with one subdirectory for each class, or an .npz file.
        folder: The directory of the named data sets. They are downloaded if missing.
        size: Resize each image to cover this height and width, then crop its centre.
        channels: Convert to grey (1) or RGB (3).
        crop_fraction: The fraction of the resized side that the crop keeps. Default: the model's own, or 1.
        interpolation: The resampling filter. Default: the model's own, or bilinear.
        crop_mode: center keeps the aspect ratio and squash does not. Default: the model's own, or center.
    """

    source: str | None = None
    folder: str = "data"
    size: list[int] | None = None
    channels: int | None = None
    crop_fraction: float | None = None
    interpolation: Literal["bilinear", "bicubic", "nearest"] | None = None
    crop_mode: Literal["center", "squash"] | None = None

    def get_preprocessing(self, defaults: Mapping[str, Any] | None = None) -> Preprocessing:
        """The preprocessing options that are set, completed from ``defaults``."""
        names = [field.name for field in fields(Preprocessing)]
        sources = (defaults or {}, vars(self))
        return Preprocessing(
            **{name: source[name] for source in sources for name in names if source.get(name) is not None}
        )

    def open(self, split: str, defaults: Mapping[str, Any] | None = None) -> Images:
        """Open ``split``. ``defaults`` supplies the preprocessing options that are not set."""
        if self.source is None:
            raise InputError(f"no data is named; set data.source to {_SOURCE_KINDS}")
        return open_images(self.source, split, self.folder, self.get_preprocessing(defaults))
