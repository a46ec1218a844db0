"""Checks that the certified classifier wrappers share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from l0defense.utils.errors import InputError, InputTypeError
from l0defense.utils.validation import validate_integer

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def validate_pair(name: str, value: int | Sequence[int]) -> tuple[int, int]:
    sides = value if isinstance(value, Sequence) else (value, value)
    if len(sides) != 2:
        raise InputError(f"{name}={value!r} must be one integer or a (height, width) pair")
    return validate_integer(name, sides[0], 1), validate_integer(name, sides[1], 1)


def validate_classifier(classifier: Any) -> nn.Module:
    if not isinstance(classifier, nn.Module):
        raise InputTypeError(f"classifier is a {type(classifier).__name__}; pass an nn.Module")
    return classifier


def check_batch_independence(classifier: nn.Module) -> None:
    """Raise if a batch norm uses batch statistics even in eval mode."""
    for name, module in classifier.named_modules(prefix="classifier"):
        if isinstance(module, _BATCH_NORMS) and module.running_mean is None:
            raise InputError(
                f"{name} has no running statistics, so each view would depend on the others and void the "
                "certificate; set track_running_stats=True or use GroupNorm"
            )


def validate_images(images: Any) -> Tensor:
    """Return ``images`` with a batch dimension."""
    if not isinstance(images, Tensor) or not images.is_floating_point():
        actual = images.dtype if isinstance(images, Tensor) else type(images).__name__
        raise InputTypeError(f"images has type {actual}; pass a floating-point tensor, such as images / 255")
    if images.ndim not in (3, 4):
        raise InputError(f"images has shape {tuple(images.shape)}; pass (N, C, H, W) or (C, H, W)")
    return images if images.ndim == 4 else images[None]


def match_batching(output: Tensor, images: Tensor) -> Tensor:
    """Remove the batch dimension of ``output`` if ``images`` has none."""
    return output if images.ndim == 4 else output[0]


def get_chunk_size(image_size: Sequence[int], images: Tensor) -> int:
    """The images of ``image_size`` per classifier call: the pixels of 8 images of 224x224 on a CPU, else of 128."""
    return max(1, (8 if images.is_cpu else 128) * 224 * 224 // (image_size[0] * image_size[1]))
