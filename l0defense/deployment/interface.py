"""What a model takes and returns, from its metadata and the caller's options."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import nn

from l0defense.data import Preprocessing
from l0defense.models.checkpoint import get_metadata
from l0defense.utils.errors import InputError
from l0defense.utils.validation import format_shape, validate_integer


@dataclass(frozen=True)
class ModelInterface:
    """Every field but ``preprocessing`` is None if it is unknown.

    Attributes:
        preprocessing: Converts an image of any size to ``image_shape``.
        image_shape: The ``(C, H, W)`` of the model's input.
        classes: The name of each output.
        descriptions: Readable names for ``classes`` that are identifiers.
    """

    preprocessing: Preprocessing
    image_shape: list[int] | None
    classes: list[str] | None
    descriptions: list[str] | None

    @classmethod
    def from_model(cls, model: nn.Module, image_shape: Sequence[int] | None, classes: Sequence[str] | None) -> Self:
        """``image_shape`` and ``classes`` supply what ``model.metadata`` lacks."""
        metadata = get_metadata(model)
        own_shape, preprocessing = metadata.get("image_shape"), Preprocessing(**metadata.get("preprocessing", {}))
        shape = [validate_integer("image_shape", side, 1) for side in image_shape or own_shape or ()]
        if shape:
            if len(shape) != 3 or shape != list(own_shape or shape):
                expected = f"{format_shape(own_shape)}, on which the model was trained" if own_shape else "(C, H, W)"
                raise InputError(f"image_shape={shape} must be {expected}")
            preprocessing = replace(preprocessing, size=shape[1:], channels=shape[0] if shape[0] in (1, 3) else None)
        elif preprocessing.size and preprocessing.channels:
            shape = [preprocessing.channels, *preprocessing.size]
        if classes is not None:
            return cls(preprocessing, shape or None, [str(name) for name in classes], None)
        return cls(preprocessing, shape or None, metadata.get("classes"), metadata.get("descriptions"))

    def check_class_count(self, class_count: int) -> None:
        if self.classes is not None and len(self.classes) != class_count:
            raise InputError(
                f"there are {len(self.classes)} class names and the model has {class_count} outputs; "
                "pass one name for each output as classes"
            )
