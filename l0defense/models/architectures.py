"""The built-in classifiers, as plain ``nn.Sequential`` so that checkpoints can describe them."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from l0defense.layers.thermometer import Cells
from l0defense.utils.errors import InputError, InputTypeError
from l0defense.utils.registry import register_classifier, register_module
from l0defense.utils.validation import format_shape

MAX_FEATURE_MAP_SIDE = 14


@register_module
class Normalize(nn.Module):
    """``(x - mean) / std`` for each channel. It belongs after the defence, so that attacks see pixels in [0, 1].

    ``mean`` and ``std`` are each one number, or one for each channel.

    >>> Normalize([0.5, 0.25], 0.25).bounds
    ([-2.0, -1.0], [2.0, 3.0])
    """

    def __init__(self, mean: float | Sequence[float] | Tensor, std: float | Sequence[float] | Tensor) -> None:
        super().__init__()
        shift, scale = (torch.as_tensor(values, dtype=torch.float64).reshape(-1, 1, 1) for values in (mean, std))
        self.mean, self.std = shift.flatten().tolist(), scale.flatten().tolist()
        if len({len(shift), len(scale)} - {1}) > 1 or not (scale > 0).all() or not (shift + scale).isfinite().all():
            raise InputError(f"mean={self.mean} and std={self.std} must be finite and of one length, with std > 0")
        self.shift, self.scale = (nn.Buffer(values.float(), persistent=False) for values in (shift, scale))

    @property
    def bounds(self) -> tuple[list[float], list[float]]:
        """The outputs for 0 and for 1: the ``bounds`` of images that are already normalised."""
        mean, std = (torch.tensor(values, dtype=torch.float64) for values in (self.mean, self.std))
        return (-mean / std).tolist(), ((1 - mean) / std).tolist()

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise InputTypeError(f"the input has dtype {x.dtype}; convert it to floats in [0, 1], as in x / 255")
        return (x - self.shift) / self.scale


@register_module
class Residual(nn.Module):
    """``relu(body(x) + shortcut(x))``."""

    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


@register_module
class Skip(nn.Sequential):
    """Adds its input to the output of its layers."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _append_flatten(image_shape: Sequence[int], *layers: nn.Module) -> tuple[list[nn.Module], int]:
    """``layers`` followed by a ``Flatten``, and the number of output features.

    A feature map with a side above ``MAX_FEATURE_MAP_SIDE`` is average-pooled first, which bounds the next layer.
    """
    try:
        with torch.no_grad():
            feature_map = nn.Sequential(*layers)(torch.zeros(1, *image_shape))
    except RuntimeError as error:
        raise InputError(
            f"{format_shape(image_shape[1:])} images are too small for this classifier; set a larger data.size"
        ) from error
    rows, columns = (math.ceil(side / MAX_FEATURE_MAP_SIDE) for side in feature_map.shape[2:])
    pooling = [nn.AvgPool2d((rows, columns), ceil_mode=True)] if max(rows, columns) > 1 else []
    return [*layers, *pooling, nn.Flatten()], nn.Sequential(*pooling)(feature_map).numel()


@register_classifier("mlp")
def build_mlp(image_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """Three hidden layers, for inputs that are too small for convolutions, such as the views of a small image."""
    size = (min(image_shape[1], 32), min(image_shape[2], 32))
    layers: list[nn.Module] = [] if size == tuple(image_shape[1:]) else [nn.AdaptiveAvgPool2d(size)]
    layers += [Normalize([0.5], [0.25]), nn.Flatten()]
    for in_features, out_features in pairwise([image_shape[0] * math.prod(size), 384, 384, 384]):
        layers += [nn.Linear(in_features, out_features), nn.SiLU()]
    return nn.Sequential(*layers, nn.Linear(384, class_count))


@register_classifier("paper-cnn")
def build_paper_cnn(image_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """Bafna et al., section 4.1. Pooling before the ReLU gives the same values with a quarter of the work."""
    layers, feature_count = _append_flatten(
        image_shape,
        nn.Conv2d(image_shape[0], 32, 3),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.MaxPool2d(2),
        nn.ReLU(),
    )
    return nn.Sequential(
        *layers, nn.Linear(feature_count, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, class_count)
    )


@register_classifier("small-cnn")
def build_small_cnn(image_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """Strides instead of pooling make it fast, and smooth activations give attacks useful gradients."""
    layers, feature_count = _append_flatten(
        image_shape,
        *(nn.Conv2d(image_shape[0], 32, 4, stride=2, padding=1), nn.SiLU()),
        *(nn.Conv2d(32, 64, 3, stride=2, padding=1), nn.SiLU()),
        *(nn.Conv2d(64, 64, 3), nn.SiLU()),
    )
    return nn.Sequential(*layers, nn.Linear(feature_count, 256), nn.SiLU(), nn.Linear(256, class_count))


@register_classifier("coarse-cnn")
def build_coarse_cnn(image_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """The first layer has an 8x8 receptive field, so the loss is almost linear in a change to one pixel.

    Folding 4x4 cells into channels gives the convolution of stride 4 a much faster backward pass.
    """
    layers, feature_count = _append_flatten(
        image_shape,
        *(Cells(4), nn.Conv2d(16 * image_shape[0], 64, 2), nn.SiLU()),
        *(nn.Conv2d(64, 96, 3), nn.SiLU()),
    )
    return nn.Sequential(*layers, nn.Linear(feature_count, 384), nn.SiLU(), nn.Linear(384, class_count))


@register_classifier("fine-cnn")
def build_fine_cnn(image_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """The 8x8 units of ``coarse-cnn`` at every second pixel, and one more layer: slower, and more robust."""
    layers, feature_count = _append_flatten(
        image_shape,
        *(Cells(2), nn.Conv2d(4 * image_shape[0], 32, 4, padding=1), nn.SiLU()),
        *(nn.Conv2d(32, 64, 3, stride=2), nn.SiLU()),
        *(nn.Conv2d(64, 96, 3), nn.SiLU()),
    )
    return nn.Sequential(*layers, nn.Linear(feature_count, 384), nn.SiLU(), nn.Linear(384, class_count))


@register_classifier("deep-cnn")
def build_deep_cnn(image_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """Six convolutions, three of them residual. Adversarial training needs a GPU."""

    def build_skip(channels: int) -> Skip:
        return Skip(nn.Conv2d(channels, channels, 3, padding=1), nn.SiLU())

    layers, feature_count = _append_flatten(
        image_shape,
        *(Cells(2), nn.Conv2d(4 * image_shape[0], 64, 2), nn.SiLU(), build_skip(64), build_skip(64)),
        *(nn.Conv2d(64, 96, 3, stride=2), nn.SiLU(), build_skip(96)),
        *(nn.Conv2d(96, 96, 3), nn.SiLU()),
    )
    return nn.Sequential(*layers, nn.Linear(feature_count, 256), nn.SiLU(), nn.Linear(256, class_count))


@register_classifier("cad-cnn")
def build_cad_cnn(image_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """Gupta et al., Table I."""
    layers, feature_count = _append_flatten(
        image_shape,
        *(nn.Conv2d(image_shape[0], 32, 3), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Dropout(0.25)),
    )
    head = [
        nn.Linear(feature_count, 128),
        nn.ReLU(),
        nn.Linear(128, 64),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(64, class_count),
    ]
    return nn.Sequential(*layers, *head)


def _build_convolution(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
    ]


@register_classifier("wide-resnet")
def build_wide_resnet(image_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """Eleven wide convolutions with smooth activations, for adversarial training on a GPU."""

    def build_unit(in_channels: int, out_channels: int, stride: int = 1) -> list[nn.Module]:
        return [*_build_convolution(in_channels, out_channels, 3, stride), nn.SiLU()]

    def build_skip(channels: int) -> Skip:
        return Skip(*build_unit(channels, channels), *build_unit(channels, channels))

    return nn.Sequential(
        *(Cells(2), *build_unit(4 * image_shape[0], 96), build_skip(96), build_skip(96)),
        *(*build_unit(96, 192, 2), build_skip(192)),
        *(*build_unit(192, 192, 2), build_skip(192)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(192, class_count)),
    )


@register_classifier("resnet32")
def build_resnet32(image_shape: Sequence[int], class_count: int) -> nn.Sequential:
    """He et al.'s CIFAR-10 net, with projections on the two shortcuts that change size."""
    blocks = []
    for in_channels, out_channels in pairwise([16] * 6 + [32] * 5 + [64] * 5):
        stride = out_channels // in_channels
        body = nn.Sequential(
            *_build_convolution(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            *_build_convolution(out_channels, out_channels, 3),
        )
        nn.init.zeros_(body[-1].get_parameter("weight"))  # Each block starts as the identity, which trains faster.
        blocks.append(
            Residual(
                body,
                nn.Sequential(*_build_convolution(in_channels, out_channels, 1, stride))
                if stride > 1
                else nn.Identity(),
            )
        )
    return nn.Sequential(
        *_build_convolution(image_shape[0], 16, 3),
        nn.ReLU(),
        *blocks,
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, class_count),
    )
