"""A classifier of quantized images whose logits have an exact bound on the effect of one pixel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from l0defense.layers.thermometer import Thermometer
from l0defense.utils.errors import InputError
from l0defense.utils.registry import register_module
from l0defense.utils.validation import format_shape, validate_integer

# In eval mode, weights are integers in [-128, 128], which bfloat16 and TF32 represent exactly. With the limits on
# values and offsets, every partial sum is an integer of magnitude <= 2**24, so float32 addition is exact in any order.
WEIGHT_STEPS = 256
MAX_VALUE_COUNT = 2**16
MAX_OFFSET = 2**21  # For each of the four quadrants.
LOGIT_SCALE = 0.25  # A power of two, so scaling is exact.

DEFAULT_WEIGHT_COUNT = 2_360_000  # 9.4 MB in float32.
DEFAULT_TEMPLATES_PER_CLASS = 16


def _split_into_quadrants(planes: Tensor) -> Tensor:
    """``(N, K, H, W)`` to ``(4, N, features)``. An odd side is padded with zeros."""
    height, width = planes.shape[2:]
    planes = functional.pad(planes, (0, width % 2, 0, height % 2)).unflatten(3, (2, -1)).unflatten(2, (2, -1))
    return planes.permute(2, 4, 0, 1, 3, 5).flatten(3).flatten(0, 1)


@register_module
class TemplateClassifier(nn.Module):
    """Scores an image against learned templates. The logit of a class is the maximum score of its templates.

    A template's score is the sum, over the four image quadrants, of the maximum score among its variants for that
    quadrant. A variant has a bias, and a weight in [-0.5, 0.5] for each level of each value in its quadrant. Its score
    is the sum of the weights that the image selects, so one pixel changes a logit by at most :attr:`pixel_bound`.

    In eval mode, the weights are rounded so that the arithmetic is exact. In training mode, each maximum is a
    log-sum-exp, and the input is centred on its running mean.

    Args:
        image_shape: The ``(C, H, W)`` of the input, with at most 65,536 values.
        class_count: The number of logits.
        levels: Those of the ``Quantize`` layer in front.
        templates_per_class: Default: 16, or fewer if the weights would exceed 9.4 MB.
        variant_count: The number of variants of each template in each quadrant.

    Attributes:
        smoothing: The temperature, in pixels, of the log-sum-exp in training mode.

    Shape:
        ``(N, C, H, W)`` to ``(N, class_count)``, or ``(C, H, W)`` to ``(class_count,)``.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        class_count: int,
        levels: int | Sequence[float],
        templates_per_class: int | None = None,
        variant_count: int = 6,
    ) -> None:
        super().__init__()
        self.image_shape = tuple(validate_integer("image_shape", side, 1) for side in image_shape)
        if len(self.image_shape) != 3 or math.prod(self.image_shape) > MAX_VALUE_COUNT:
            raise InputError(
                f"image_shape={self.image_shape} must be (C, H, W) with at most {MAX_VALUE_COUNT:,} values; "
                "set a smaller data.size, or use --config photos-certified"
            )
        self.class_count = validate_integer("class_count", class_count, 2)
        self.encoder = Thermometer(levels)
        self.levels = self.encoder.levels
        self.variant_count = validate_integer("variant_count", variant_count, 1)
        plane_shape = (self.image_shape[0] * len(self.levels), *self.image_shape[1:])
        if templates_per_class is None:
            max_count = DEFAULT_WEIGHT_COUNT // (math.prod(plane_shape) * class_count * variant_count)
            templates_per_class = min(DEFAULT_TEMPLATES_PER_CLASS, max(1, max_count))
        self.templates_per_class = validate_integer("templates_per_class", templates_per_class, 1)
        row_count = variant_count * class_count * templates_per_class
        smooth_noise = functional.avg_pool2d(torch.randn(row_count, *plane_shape), 5, stride=1, padding=2)
        self.weight = nn.Parameter(0.3 * _split_into_quadrants(smooth_noise).contiguous())
        self.bias = nn.Parameter(torch.zeros(4, 1, row_count))
        self.mean_features = nn.Buffer(torch.zeros(4, 1, self.weight.shape[2]))
        self.mean_scores = nn.Buffer(torch.zeros(4, 1, row_count))
        self.batch_count = nn.Buffer(torch.tensor(0))
        self.smoothing = 4.0

    @property
    def pixel_bound(self) -> float:
        """The maximum change of any logit when all channels of one pixel change."""
        return self.image_shape[0] * LOGIT_SCALE

    def extra_repr(self) -> str:
        names = ("image_shape", "class_count", "templates_per_class", "variant_count")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape == self.image_shape:
            return self.forward(images[None])[0]
        if images.shape[1:] != self.image_shape:
            raise InputError(
                f"images has shape {tuple(images.shape)}; pass a batch of {format_shape(self.image_shape)} images"
            )
        with torch.autocast(images.device.type, enabled=False):
            features = self._encode_one_hot(images)
            return self._compute_training_logits(features) if self.training else self._compute_exact_logits(features)

    def _encode_one_hot(self, images: Tensor) -> Tensor:
        steps = self.encoder(images).unflatten(1, (self.image_shape[0], -1)).transpose(1, 2).contiguous()
        one_hot = torch.cat([1 - steps[:, :1], steps[:, :-1] - steps[:, 1:], steps[:, -1:]], 1)
        return _split_into_quadrants(one_hot.flatten(1, 2))

    def _group_scores(self, scores: Tensor) -> Tensor:
        """``(4, N, rows)`` to ``(4, N, variants, classes, templates)``."""
        return scores.unflatten(2, (self.variant_count, self.class_count, self.templates_per_class))

    def _compute_exact_logits(self, features: Tensor) -> Tensor:
        # Stored rounded weights could miss a change through `.data`. Rounding by quadrant keeps the copy in cache.
        weights = (weight.clamp(-0.5, 0.5).mul_(WEIGHT_STEPS).round_() for weight in self.weight.detach().unbind())
        products = torch.stack([x @ weight.T for x, weight in zip(features.unbind(), weights, strict=True)])
        offsets = ((self.bias.detach() - self.mean_scores) * WEIGHT_STEPS).round().clamp(-MAX_OFFSET, MAX_OFFSET)
        scores = self._group_scores(products + offsets)
        return scores.amax(2).sum(0).amax(2) * (LOGIT_SCALE / WEIGHT_STEPS)

    def _compute_training_logits(self, features: Tensor) -> Tensor:
        self.weight.data.clamp_(-0.5, 0.5)  # Projects the last optimizer step.
        with torch.no_grad():
            self.mean_features.lerp_(features.mean(1, keepdim=True), 1 / self.batch_count.add_(1))
            self.mean_scores.copy_(self.mean_features @ self.weight.mT)
        # Without centring, the weights of constant pixels all receive the bias's gradient and destabilise training.
        scores = torch.baddbmm(self.bias, features - self.mean_features, self.weight.mT)
        template_temperature = self.smoothing * self.pixel_bound
        variant_temperature = template_temperature / 2
        quadrant_logits = self._group_scores(scores * (LOGIT_SCALE / variant_temperature)).logsumexp(2)
        template_logits = quadrant_logits.sum(0) * variant_temperature
        return (template_logits / template_temperature).logsumexp(2) * template_temperature
