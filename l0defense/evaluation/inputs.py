"""The caller's model, images, labels and bounds, validated and converted to channels-first batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from l0defense.data import Images, encode_labels
from l0defense.data.conversion import LabelledImages, read_labelled_images
from l0defense.data.labels import find_class_indices, get_imagenet_classes, normalize_class_name
from l0defense.data.splits import get_recorded_hashes, match_hashes
from l0defense.evaluation.image_formats import (
    CHANNELS_FIRST,
    LAYOUTS,
    RestoreFormat,
    ValueRange,
    convert_to_channels_first,
    convert_to_layout,
    infer_layout,
    select_model_layout,
)
from l0defense.models.adapters import adapt_model, count_classes
from l0defense.models.checkpoint import get_metadata
from l0defense.utils.errors import InputError, InputTypeError
from l0defense.utils.modules import get_device_and_dtype
from l0defense.utils.validation import validate_choice, validate_integer

MAX_BATCH_VALUES, MAX_BATCH_SIZE = 1_300_000, 256


def _check_held_out(images: Images, metadata: Mapping[str, Any]) -> None:
    if count := int(match_hashes(images, get_recorded_hashes(metadata, "image_hashes")).sum()):
        raise InputError(
            f"the model was trained on {count} of the {len(images)} images; select the others with "
            "l0defense.data.exclude_training_images(images, model.metadata), or pass images[:] to score all"
        )


def _match_classes(data: LabelledImages, model_classes: Sequence[str]) -> Tensor | None:
    """The labels as indices of ``model_classes``, if that has every class that the source names."""
    names = [normalize_class_name(name) for name in data.classes or ()]
    if not names or not set(names) <= set(map(normalize_class_name, model_classes)) or names == list(model_classes):
        return None
    return find_class_indices(names, model_classes)[torch.as_tensor(data.labels)]


class EvaluationInputs:
    """A model and labelled images that fit it, split into batches on the model's device.

    Attributes:
        model: The caller's model, behind an adapter unless it maps the batches to a tensor of logits itself.
        bounds: Those of the batches: the caller's, rounded to the images' dtype, or (0, 1) if they are per channel.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Any,
        labels: Any,
        classes: Sequence[str] | None,
        bounds: Any,
        batch_size: int | None,
        layout: str,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InputTypeError(f"model is a {type(model).__name__}; pass an nn.Module")
        validate_choice("layout", layout, LAYOUTS)
        is_model_input = isinstance(images, Tensor) and images.is_floating_point()
        data = read_labelled_images(images, labels)
        metadata = get_metadata(model)
        self._set_images(data.images, model, layout, metadata)
        self._set_labels(data, classes, metadata.get("classes"))

        sample = self.images[:1]
        self.device, model_dtype = get_device_and_dtype(model, sample.device)
        self.dtype, self.source_device = sample.dtype if is_model_input else model_dtype, sample.device
        if batch_size is None:
            batch_size = min(MAX_BATCH_SIZE, MAX_BATCH_VALUES // sample.numel() or 1)
        self.batch_size = validate_integer("batch_size", batch_size, 1)
        self.slices = [slice(start, start + self.batch_size) for start in range(0, len(self.images), self.batch_size)]
        self._range = ValueRange(bounds, sample.shape[1:])
        self.bounds = self._range.fit_images((self.images[rows] for rows in self.slices), self.dtype)

        model_layout = self._layout
        if layout == "auto" and model_layout != CHANNELS_FIRST:
            model_layout = select_model_layout(model, self._load_model_images(slice(1)), model_layout, is_model_input)
        needs_conversion = self._range.is_per_channel or model_layout != CHANNELS_FIRST
        convert_images = RestoreFormat(model_layout, self._range, self.dtype) if needs_conversion else None
        probe = self.load_images(slice(min(2, self.batch_size)))
        self.model = adapt_model(model, probe, convert_images)
        if self._source_classes is not None:
            self._apply_source_classes(data, count_classes(self.model, probe))

    def _set_images(self, images: Tensor | Images, model: nn.Module, layout: str, metadata: Mapping[str, Any]) -> None:
        self.images, self.files = images, None
        self._layout = CHANNELS_FIRST if layout == "auto" else layout
        if isinstance(images, Images):
            _check_held_out(images, metadata)
            self.files = images.names
            return
        if images.ndim < 2 or images.is_complex() or 0 in images.shape[1:]:
            raise InputTypeError(f"the images are {images.dtype} {tuple(images.shape)}; give (N, C, H, W) pixels")
        self._layout = infer_layout(images.shape, model) if layout == "auto" else layout
        self.images = convert_to_channels_first(images, self._layout)

    def _set_labels(
        self, data: LabelledImages, classes: Sequence[str] | None, model_classes: Sequence[str] | None
    ) -> None:
        """Labels that the source names are matched by name, to the model's classes or else to the caller's."""
        labels, is_dataset = data.labels, data.reader is not None
        self._source_classes = data.classes if is_dataset else None
        for names in (model_classes, classes if is_dataset else None):
            if (matched := _match_classes(data, names or ())) is not None:
                labels, classes, self._source_classes = matched, names, None
                break
        known_classes = classes or model_classes
        self.labels, label_names = encode_labels(labels, known_classes)
        if len(self.labels) != len(self.images) or not len(self.images):
            raise InputError(
                f"there are {len(self.labels)} labels; give one for each of the {len(self.images)} images, "
                "and at least one image"
            )
        self.classes = list(classes or label_names or []) or None
        self._inferred_class_count = len(label_names) if label_names and not known_classes else None

    def _apply_source_classes(self, data: LabelledImages, class_count: int) -> None:
        """A data set numbers only the classes that it has, so with fewer than the model its labels may be shifted."""
        names, imagenet_classes = data.classes or [], get_imagenet_classes()
        if len(names) == class_count:
            self.classes = self.classes or names
        elif class_count == len(imagenet_classes) and (matched := _match_classes(data, imagenet_classes)) is not None:
            self.labels, self.classes = matched, self.classes or list(imagenet_classes)
        elif len(names) < class_count:
            raise InputError(
                f"the data set has {len(names)} classes ({', '.join(names[:5])}) and the model has {class_count} "
                "outputs; pass the data set's name for each output, in the model's order, as classes"
            )

    def _load_model_images(self, rows: slice) -> Tensor:
        """Channels first, in the dtype and range that the caller's model takes."""
        images = self._range.convert_to_floats(self.images[rows].to(self.device), self.dtype)
        return images.clone(memory_format=torch.contiguous_format)

    def load_images(self, rows: slice) -> Tensor:
        """A contiguous copy on the model's device."""
        images = self._load_model_images(rows)
        return self._range.convert_to_unit_range(images) if self._range.is_per_channel else images

    def restore_images(self, perturbed: Tensor, rows: slice = slice(None)) -> Tensor:
        """Convert perturbed ``load_images(rows)`` to the layout, bounds and device of the caller's images."""
        if self._range.is_per_channel:  # Rounding must not change the values that the attack did not.
            clean = self._load_model_images(rows)
            perturbed = perturbed.to(self.device)
            is_changed = perturbed != self._range.convert_to_unit_range(clean)
            perturbed = torch.where(is_changed, self._range.convert_from_unit_range(perturbed).to(clean), clean)
        return convert_to_layout(perturbed, self._layout).to(self.source_device)

    def check_labels(self, class_count: int) -> None:
        if self._inferred_class_count not in (None, class_count):
            raise InputError(
                f"the labels name {self._inferred_class_count} classes and the model has {class_count} outputs; "
                "pass all class names, in the model's order, as classes"
            )
        if not 0 <= self.labels.min() <= self.labels.max() < class_count:
            raise InputError(
                f"the labels range from {self.labels.min()} to {self.labels.max()} and the model has {class_count} "
                f"outputs; number the classes from 0 to {class_count - 1}"
            )
