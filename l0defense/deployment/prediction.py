"""Predictions, with certified radii, for image files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from pathlib import Path

import torch
from torch import Tensor, nn

from l0defense.deployment.interface import ModelInterface
from l0defense.models.adapters import count_classes, report_rejected_images
from l0defense.models.defended import find_certifier
from l0defense.utils.errors import InputError
from l0defense.utils.files import PathLike
from l0defense.utils.image_files import select_images, walk_files
from l0defense.utils.image_io import convert_to_tensor, decode_image
from l0defense.utils.logits import compute_logits
from l0defense.utils.modules import get_device_and_dtype, use_eval_mode
from l0defense.utils.validation import to_list, validate_integer


@dataclass(frozen=True)
class Prediction:
    """The result for one file. If ``error`` is set, only ``file`` is too.

    Attributes:
        file: The path.
        class_index: The index of the largest output.
        class_name: Its name, or the index as text if the model has no names.
        description: A readable name, if ``class_name`` is an identifier.
        radius: The certified radius, if the model has a certificate. It refers to the image that the model receives.
        certified_norm: ``"pixel"`` if ``radius`` counts changed pixels, or ``"patch"`` if it is the side of a patch.
        resized_to: The height and width that the model received, if they differ from the file's.
        error: Why the file has no prediction.
    """

    file: str
    class_index: int | None = None
    class_name: str | None = None
    description: str | None = None
    radius: int | None = None
    certified_norm: str | None = None
    resized_to: list[int] | None = None
    error: str | None = None


@dataclass(frozen=True)
class _DecodedFile:
    path: Path
    image: Tensor | None = None
    is_resized: bool = False
    error: str | None = None


def _list_files(inputs: Sequence[PathLike]) -> list[Path]:
    sources = [Path(name).expanduser() for name in inputs]
    paths = [path for item in sources for path in (select_images([*walk_files(item)]) if item.is_dir() else [item])]
    if not paths:
        raise FileNotFoundError(f"no images in {', '.join(map(str, inputs))}; give image files, or their directories")
    return paths


def _decode_file(path: Path, interface: ModelInterface) -> _DecodedFile:
    try:
        original = convert_to_tensor(decode_image(path), path)
        image = interface.preprocessing(original)
    except InputError as error:
        return _DecodedFile(path, error=" ".join(str(error).removeprefix(f"cannot read {path}: ").split()))
    sizes = {image.shape[1:], interface.preprocessing.compute_resized_size(original.shape[1:])}
    return _DecodedFile(path, image, sizes != {original.shape[1:]})


@torch.no_grad()
def _predict_batch(model: nn.Module, files: Sequence[_DecodedFile], interface: ModelInterface) -> list[Prediction]:
    images = torch.stack([file.image for file in files if file.image is not None]).to(*get_device_and_dtype(model))
    certifier = find_certifier(model)
    with use_eval_mode(model), report_rejected_images(images):
        if certifier is None:
            logits = compute_logits(model, images)
            indices, radii = logits.argmax(1).masked_fill(logits.isnan().any(1), -1), [None] * len(files)
        else:
            indices, certified_radii = certifier.certify(images)
            radii = certified_radii.tolist()
    return [
        Prediction(str(file.path), error="the model returns NaN")
        if index < 0
        else Prediction(
            str(file.path),
            index,
            interface.classes[index] if interface.classes else str(index),
            interface.descriptions[index] if interface.descriptions else None,
            radius,
            None if certifier is None else certifier.certified_norm,
            list(images.shape[2:]) if file.is_resized else None,
        )
        for file, index, radius in zip(files, indices.tolist(), radii, strict=True)
    ]


def predict_files(
    model: nn.Module,
    inputs: PathLike | Sequence[PathLike],
    *,
    image_shape: Sequence[int] | None = None,
    classes: Sequence[str] | None = None,
    batch_size: int = 16,
) -> Iterator[Prediction]:
    """Yield a prediction for each image file, preprocessed as in the model's training, in the order of ``inputs``.

    Args:
        model: Maps images in [0, 1] to logits. It runs on its own device.
        inputs: Image files, or directories of them.
        image_shape: The ``(C, H, W)`` to convert images to, for a model without metadata. Default: no conversion.
        classes: The name of each output. Default: those in the model's metadata.
        batch_size: Images per forward pass.
    """
    interface, is_checked = ModelInterface.from_model(model, image_shape, classes), False
    for paths in batched(_list_files(to_list(inputs)), validate_integer("batch_size", batch_size, 1)):
        decoded = (_decode_file(path, interface) for path in paths)
        for shape, group in groupby(decoded, lambda file: None if file.image is None else file.image.shape):
            files = list(group)
            if shape is None:
                yield from (Prediction(str(file.path), error=file.error) for file in files)
                continue
            if not is_checked:
                images = torch.zeros(1, *shape).to(*get_device_and_dtype(model))
                interface.check_class_count(count_classes(model, images))
                is_checked = True
            yield from _predict_batch(model, files, interface)
