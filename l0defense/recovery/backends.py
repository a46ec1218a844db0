"""Backend selection: the torch reference or a fused kernel."""

import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from l0defense.recovery.kernels.fft_sizes import is_fft_supported
from l0defense.transforms import Basis
from l0defense.transforms.basis import MAX_MATRIX_AXIS_LENGTH
from l0defense.utils.errors import InputError
from l0defense.utils.tracing import is_traced, is_transformed
from l0defense.utils.validation import format_shape

BACKENDS = ("auto", "torch", "numba", "triton")
MAX_NUMBA_WIDTH, MAX_NUMBA_POSITION_COUNT = 640, 320_000  # For "auto".
MAX_TILE_SIZE = 4096  # The padded element count that the Triton kernel keeps in registers and shared memory.


def get_unsupported_reason(backend: str, x: Tensor, basis: Basis) -> str | None:
    """Return why the kernel of ``backend`` cannot run on ``x``, or None if it can."""
    size = x.shape[2:]
    if is_traced():
        return "cannot be exported or traced"
    if is_transformed(x):
        return "does not run under torch.func or forward-mode differentiation"
    if backend == "numba":
        is_supported_size = max(size) <= MAX_MATRIX_AXIS_LENGTH or is_fft_supported(basis.name, size)
    else:
        is_supported_size = basis.has_matrices(size)
    if not is_supported_size:
        return f"does not support transform={basis.name!r} at size {format_shape(size)}"
    if backend == "numba":
        return None if x.is_cpu else f"runs on the CPU, and the input is on {x.device}"
    if not x.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        return f"runs on CUDA, and the input is on {x.device}"
    if x.dtype != torch.float32 or basis.dims > 2:
        return "supports only dims=1 or dims=2, in float32 or half precision"
    from l0defense.recovery.kernels.gpu import compute_tile_shape

    if max(size) > 64 or math.prod(compute_tile_shape(x.shape[1], *(1, *size)[-2:]).values()) > MAX_TILE_SIZE:
        return f"supports up to 1x64x64 or 4x32x32, not {format_shape(x.shape[1:])}, unless you set block"
    return None


def _is_torch_faster(size: Sequence[int], basis: Basis) -> bool:
    """SciPy's DCT and DST are faster than the numba kernel once the kernel's matrices or the image exceed the cache.

    The batch size is ignored, so that an image has the same rounding errors in any batch.
    """
    if basis.name not in ("dct", "dst") or is_fft_supported(basis.name, size):
        return False
    return size[-1] > MAX_NUMBA_WIDTH or math.prod(size) > MAX_NUMBA_POSITION_COUNT


def select_backend(backend: str, x: Tensor, basis: Basis) -> str:
    """Resolve ``"auto"`` to the fastest backend that supports ``x``. An explicit ``backend`` raises if it does not."""
    if backend == "torch":
        return backend
    if backend == "auto":
        return "torch" if get_unsupported_reason("numba", x, basis) or _is_torch_faster(x.shape[2:], basis) else "numba"
    if reason := get_unsupported_reason(backend, x, basis):
        raise InputError(f"backend={backend!r} {reason}; choose backend='auto' or 'torch'")
    return backend
