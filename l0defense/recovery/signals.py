"""Input validation, batching and dtype conversion that all recovery algorithms share."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from l0defense.utils.errors import InputError, InputTypeError
from l0defense.utils.range_guard import assert_unit_range_in_graph
from l0defense.utils.tracing import assert_async, is_readable, is_traced, is_transformed, is_value_check_enabled
from l0defense.utils.validation import format_shape

MAX_GATHERED_FRACTION = 0.08  # Of the pixels. For more, indexing costs more than it saves.
_AXIS_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def apply_batched(algorithm: Callable[[Tensor], Sequence[Tensor]], x: Tensor, dims: int) -> list[Tensor]:
    """Validate ``x`` and call ``algorithm`` on it as a batch, in at least single precision and without autocast."""
    if not isinstance(x, Tensor):
        raise InputTypeError(f"the input is a {type(x).__name__}; convert it to a floating-point torch.Tensor")
    if x.dtype not in _DTYPES:
        raise InputTypeError(f"the input has dtype {x.dtype}; convert it to floats in [0, 1], as in x / 255 for uint8")
    if x.ndim - dims not in (1, 2) or 0 in x.shape[-dims - 1 :]:
        raise InputError(
            f"the input has shape {tuple(x.shape)}; with dims={dims} it must be (N, C, {_AXIS_NAMES[dims]}) "
            f"or (C, {_AXIS_NAMES[dims]}), and only N may be 0"
        )
    is_unbatched, is_half = x.ndim == dims + 1, x.dtype in _DTYPES[:2]
    batch = x[None] if is_unbatched else x
    batch = batch.float() if is_half else batch
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            results = algorithm(batch)
    else:
        results = algorithm(batch)
    if is_half:
        results = [y.to(x.dtype) if y.is_floating_point() else y for y in results]
    return [y[0] if is_unbatched else y for y in results]


def check_sparsity(k: int, t: int, size: Sequence[int], signal_name: str) -> None:
    """Raise unless ``k`` coefficients and ``t`` corruptions fit in a signal of shape ``size``."""
    length, description = math.prod(size), f"{format_shape(size)} {signal_name}"
    if k > length:
        raise InputError(f"k={k} exceeds the {length} coefficients of a {description}; choose k <= {length}")
    if t >= length:
        raise InputError(f"t={t} leaves none of the {length} positions of a {description}; choose t < {length}")


def check_unit_range(x: Tensor, layer_name: str) -> Tensor:
    """Raise unless ``x`` is in [0, 1], for a layer whose thresholds have that scale.

    Returns ``x``. An exported graph contains the check only if the layer computes its output from that result.
    """
    if not is_value_check_enabled() or not x.numel() or is_transformed(x):  # torch.func allows no branch on values.
        return x
    is_in_range = (x.detach() - 0.5).abs_().max() <= 0.501
    requirement = f"{layer_name} takes finite images in [0, 1]; scale them, and normalise after the layer"
    if torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        assert_async(is_in_range, requirement)
    elif not is_in_range:
        raise InputError(f"the input ranges from {x.min():g} to {x.max():g}, and {requirement}")
    return assert_unit_range_in_graph(x) if is_traced() else x


def apply_where(
    condition: Tensor, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], defaults: Sequence[Tensor]
) -> list[Tensor]:
    """Return ``function(*inputs)`` for the images where ``condition`` holds, and ``defaults`` for the others.

    If ``condition`` is readable on the host, ``function`` runs only on the selected images.
    """
    if not is_readable(condition):
        results = zip(function(*inputs), defaults, strict=True)
        return [torch.where(condition.view(-1, *[1] * (new.ndim - 1)), new, old) for new, old in results]
    indices = condition.nonzero()[:, 0]
    if not len(indices):
        return [old.clone() for old in defaults]
    if len(indices) == len(condition):
        return list(function(*inputs))
    results = zip(function(*(x[indices] for x in inputs)), defaults, strict=True)
    return [old.index_copy(0, indices, new) for new, old in results]


def apply_at_pixels(
    condition: Tensor, function: Callable[..., Tensor], inputs: Sequence[Tensor], default: Tensor
) -> Tensor:
    """Return ``function(*inputs)`` where the ``(N, 1, H, W)`` mask ``condition`` holds, and ``default`` elsewhere.

    ``function`` must treat each pixel separately. If few are selected and ``condition`` is readable, it receives only
    those, as one image of width 1.
    """
    if not is_readable(condition) or np.count_nonzero(condition.numpy()) > MAX_GATHERED_FRACTION * condition.numel():
        return torch.where(condition, function(*inputs), default)
    batch_size, _, height, width = condition.shape
    positions = np.unravel_index(np.flatnonzero(condition.numpy()), (batch_size, height, width))
    indices: tuple[slice | Tensor, ...] = (slice(None), *map(torch.from_numpy, positions))
    pixels = (x.expand(batch_size, -1, height, width).transpose(0, 1)[indices].contiguous() for x in inputs)
    result = default.clone()
    result.transpose(0, 1)[indices] = function(*(x[None, :, :, None] for x in pixels))[0, :, :, 0]
    return result


def apply_straight_through(value: Tensor, x: Tensor) -> Tensor:
    """Return ``value``, with the gradient passed to ``x`` unchanged (BPDA)."""
    finite = torch.where(x.isfinite(), x, 0)
    return value.detach() + (finite - finite.detach())
