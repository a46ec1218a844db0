"""The layout and value range of the caller's images, and their conversion to and from those that attacks use."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from l0defense.models.adapters import probe_model
from l0defense.threats import promote_to_float32
from l0defense.utils.errors import InputError, InputTypeError
from l0defense.utils.logits import compute_logits
from l0defense.utils.validation import format_shape

MAX_CHANNELS = 4  # A longer axis is not inferred to be the channel axis.
CHANNELS_FIRST = "channels-first"
LAYOUTS = ("auto", CHANNELS_FIRST, "channels-last", "no-channels")
_INTEGER_DTYPES = (torch.uint8, torch.uint16)


def infer_layout(shape: Sequence[int], model: nn.Module) -> str:
    """``(N, H, W)`` is a grey image unless the model has 1-D layers; ``(N, H, W, C)`` has few channels last."""
    if len(shape) < 3 or shape[1] <= MAX_CHANNELS:
        return CHANNELS_FIRST
    if len(shape) == 3:
        takes_signals = any(isinstance(part, nn.Conv1d) or getattr(part, "dims", 0) == 1 for part in model.modules())
        return CHANNELS_FIRST if takes_signals else "no-channels"
    return "channels-last" if shape[-1] <= MAX_CHANNELS else CHANNELS_FIRST


def convert_to_channels_first(images: Tensor, layout: str) -> Tensor:
    if layout == CHANNELS_FIRST:
        return images
    return images[:, None] if layout == "no-channels" else images.movedim(-1, 1)


def convert_to_layout(images: Tensor, layout: str) -> Tensor:
    """The inverse of :func:`convert_to_channels_first`."""
    if layout == CHANNELS_FIRST:
        return images
    return images[:, 0] if layout == "no-channels" else images.movedim(1, -1).contiguous()


def _try_model(model: nn.Module, images: Tensor) -> Tensor | None:
    try:
        return compute_logits(lambda x: probe_model(model, x), images)
    except (ValueError, IndexError):
        return None


def select_model_layout(model: nn.Module, image: Tensor, layout: str, is_model_input: bool) -> str:
    """Whether the model takes the images in their own ``layout`` or channels first.

    Args:
        model: It is tried with both layouts.
        image: A channels-first batch of one image.
        layout: That of the caller's images.
        is_model_input: Whether the caller passed a floating-point tensor, which could go into the model as it is.
    """
    own, first = (_try_model(model, convert_to_layout(image, item)) for item in (layout, CHANNELS_FIRST))
    if first is None:
        return layout
    if own is None or (image.shape[1] == 1 and torch.equal(own, first)):
        return CHANNELS_FIRST
    if is_model_input:
        return layout
    shapes = [format_shape(x.shape[1:]) for x in (convert_to_layout(image, layout), image)]
    raise InputError(
        f"the images are {shapes[0]}, and the model accepts both that and {shapes[1]}; pass layout={layout!r} if it "
        f"was trained on {shapes[0]}, and otherwise convert the images to (N, C, H, W)"
    )


class ValueRange:
    """The caller's ``bounds``: two numbers, or two sequences with one number for each channel.

    Attributes:
        low: In float64, with a shape that broadcasts against one channels-first image. So is ``high``.
    """

    def __init__(self, bounds: Any, image_shape: Sequence[int]) -> None:
        self.bounds, channel_count = bounds, image_shape[0]
        try:
            low, high = torch.broadcast_tensors(*(torch.as_tensor(x, dtype=torch.float64).cpu() for x in bounds))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputTypeError(
                f"bounds={bounds!r} must be (low, high): two numbers, or two sequences with a number for each channel"
            ) from error
        if low.numel() not in (1, channel_count):
            raise InputError(f"bounds has {low.numel()} channels and the images have {channel_count}")
        if not ((low < high) & (high - low).isfinite()).all():
            raise InputError(f"bounds={bounds!r} must be (low, high), with finite low < high in each channel")
        self.is_per_channel = low.ndim > 0
        self.low, self.high = (x.reshape(-1, *[1] * (len(image_shape) - 1)) for x in (low, high))

    def convert_from_unit_range(self, images: Tensor) -> Tensor:
        """0 and 1 map to the bounds exactly."""
        return self.low.to(images).lerp(self.high.to(images), images)

    def convert_to_unit_range(self, images: Tensor) -> Tensor:
        images = promote_to_float32(images)
        return ((images - self.low.to(images)) / (self.high - self.low).to(images)).clamp_(0, 1)

    def convert_to_floats(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        """The range of an unsigned integer dtype is mapped onto the bounds."""
        if images.dtype not in _INTEGER_DTYPES:
            return images.to(dtype)
        white_level, values = torch.iinfo(images.dtype).max, images.to(torch.promote_types(dtype, torch.float32))
        if not self._is_range(0, white_level):
            values = self.convert_from_unit_range(values / white_level)
        return values.to(dtype)

    def _is_range(self, low: float, high: float) -> bool:
        return bool(((self.low == low) & (self.high == high)).all())

    def _check_integers(self, dtype: torch.dtype, maximum: float) -> None:
        white_level = torch.iinfo(dtype).max
        if 0 < maximum <= self.high.min() and not self.is_per_channel and not self._is_range(0, white_level):
            raise InputError(
                f"the {dtype} images reach only {maximum:g}, so white may be {white_level} or the upper limit of "
                f"bounds={self.bounds!r}; give floating-point images"
            )

    def fit_images(self, batches: Iterable[Tensor], dtype: torch.dtype) -> tuple[float, float]:
        """Check channels-first ``batches`` against the bounds, and return the scalar bounds that attacks use.

        Those are rounded to ``dtype``, and widened by the rounding error of a normalisation.
        """
        axes, extremes = [0, *range(2, self.low.ndim + 1)], []
        for batch in batches:
            source_dtype, values = batch.dtype, batch if batch.is_floating_point() else batch.float()
            extremes += [values.amin(axes).cpu().double(), values.amax(axes).cpu().double()]
        minimum, maximum = torch.stack(extremes).aminmax(dim=0)
        low, high = (x.flatten().to(dtype).double() for x in (self.low, self.high))
        if source_dtype in _INTEGER_DTYPES:
            self._check_integers(source_dtype, maximum.max().item())
            minimum, maximum = low, high
        epsilon = max(torch.finfo(x).eps for x in (dtype, source_dtype) if x.is_floating_point)
        tolerance = 4 * epsilon * low.abs().maximum(high.abs())
        if not ((low - tolerance <= minimum) & (maximum <= high + tolerance)).all():
            raise InputError(self._describe_violation(minimum, maximum))
        if self.is_per_channel:
            return 0.0, 1.0
        return low.minimum(minimum).min().to(dtype).item(), high.maximum(maximum).max().to(dtype).item()

    def _describe_violation(self, minimum: Tensor, maximum: Tensor) -> str:
        extremes = (minimum, maximum) if self.is_per_channel else (minimum.min()[None], maximum.max()[None])
        low, high = (", ".join(f"{value:g}" for value in values.tolist()) for values in extremes)
        remedy = "scale them or set bounds"
        if minimum.min() < 0 or self.is_per_channel:
            remedy = (
                "if they are normalised, pass bounds=l0defense.Normalize(mean, std).bounds, or move the normalisation "
                "into the model"
            )
        return f"the images range from {low} to {high}, outside bounds={self.bounds!r}; {remedy}"


class RestoreFormat(nn.Module):
    """Converts the images that attacks use to the layout, range and dtype that the caller's model takes."""

    def __init__(self, layout: str, value_range: ValueRange, dtype: torch.dtype) -> None:
        super().__init__()
        self.layout, self.value_range, self.dtype = layout, value_range, dtype

    def forward(self, images: Tensor) -> Tensor:
        if self.value_range.is_per_channel:
            images = self.value_range.convert_from_unit_range(images).to(self.dtype)
        return convert_to_layout(images, self.layout)
