"""A named orthonormal basis over the last one to three axes of a tensor."""

import functools
import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from l0defense.transforms.axis import SEPARABLE_TRANSFORMS
from l0defense.transforms.fourier import apply_dft, apply_inverse_dft
from l0defense.utils.errors import InputError
from l0defense.utils.precision import get_matmul_dtype
from l0defense.utils.tracing import is_readable
from l0defense.utils.validation import format_shape, validate_choice, validate_integer

TRANSFORMS = (*SEPARABLE_TRANSFORMS, "dft")
MAX_MATRIX_AXIS_LENGTH = 1024  # Longer axes use the transform's fast algorithm.
MIN_SCIPY_AXIS_LENGTH = 400  # From this length SciPy is faster than a matrix product. It has no gradient.


@functools.lru_cache(maxsize=64)
def _get_cached_matrix(name: str, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    def build_matrix() -> Tensor:
        identity = torch.eye(length, dtype=torch.float64, device="cpu")
        columns = apply_dft(identity, 1) if name == "dft" else SEPARABLE_TRANSFORMS[name][0](identity)
        return columns.T.contiguous().to(dtype).to(device)

    # Inference mode, tracing and torch.func are thread-local. A new thread keeps them out of the cache.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(build_matrix).result()


@torch.library.custom_op("l0defense::axis_matrix", mutates_args=())
def _copy_cached_matrix(name: str, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _get_cached_matrix(name, length, dtype, device).clone()


@_copy_cached_matrix.register_fake
def _create_fake_matrix(name: str, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(length, length, dtype=dtype, device=device)


def get_axis_matrix(name: str, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the matrix whose rows are the basis vectors of one axis. It is cached: do not modify it."""
    # torch.compile cannot trace the cache, so it calls a custom operator. An export holds the matrix as a constant.
    return (_copy_cached_matrix if torch.compiler.is_dynamo_compiling() else _get_cached_matrix)(
        name, length, dtype, device
    )


def _is_scipy_compatible(x: Tensor) -> bool:
    return is_readable(x) and not x.requires_grad and x.dtype in (torch.float32, torch.float64)


def _apply_scipy_transform(name: str, x: Tensor, axis: int) -> Tensor:
    from scipy import fft

    return torch.from_numpy(getattr(fft, name)(x.numpy(), axis=axis, norm="ortho", workers=torch.get_num_threads()))


def _multiply_along_axis(matrix: Tensor, x: Tensor, axis: int) -> Tensor:
    if matrix.dtype != x.dtype:
        return _multiply_along_axis(matrix, x.to(matrix.dtype), axis).to(x.dtype)
    if axis == -3:  # `flatten` does not support the gradients of `is_grads_batched=True`.
        return (matrix @ x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])).view(x.shape)
    return x @ matrix.T if axis == -1 else matrix @ x


class Basis:
    """A real orthonormal transform of the last ``dims`` axes. Coefficients have the signal's shape.

    >>> basis = Basis("dct", dims=2)
    >>> round(basis.forward(torch.ones(4, 4))[0, 0].item(), 4)
    4.0
    """

    def __init__(self, name: str = "dct", dims: int = 2) -> None:
        self.name: str = validate_choice("transform", name, TRANSFORMS)
        self.dims: int = validate_choice("dims", validate_integer("dims", dims, 1), (1, 2, 3))

    def check_size(self, size: Sequence[int]) -> None:
        """Raise if the transform is not defined for a signal of shape ``size``."""
        if self.name == "hadamard" and any(side & (side - 1) for side in size):
            raise InputError(
                f"transform='hadamard' needs sides that are powers of two, not {format_shape(size)}; "
                "choose another transform, or a block size that partitions the input into such sides"
            )

    def has_matrices(self, size: Sequence[int]) -> bool:
        """Whether a signal of shape ``size`` is transformed by one :func:`get_axis_matrix` product per axis."""
        return self.name in SEPARABLE_TRANSFORMS and max(size) <= MAX_MATRIX_AXIS_LENGTH

    def forward(self, x: Tensor) -> Tensor:
        """Transform a signal to its coefficients."""
        return self._apply_transform(x, inverse=False)

    def inverse(self, coefficients: Tensor) -> Tensor:
        """Transform coefficients to their signal."""
        return self._apply_transform(coefficients, inverse=True)

    def _apply_transform(self, x: Tensor, inverse: bool) -> Tensor:
        self.check_size(x.shape[-self.dims :])
        if not torch.compiler.is_compiling() and x.numel() == 0:  # The FFT rejects empty batches.
            return x.clone()
        if self.name == "dft":
            return apply_inverse_dft(x, self.dims) if inverse else apply_dft(x, self.dims)
        for axis in range(-1, -self.dims - 1, -1):
            length = operator.index(x.shape[axis])
            if length >= MIN_SCIPY_AXIS_LENGTH and self.name in ("dct", "dst") and _is_scipy_compatible(x):
                x = _apply_scipy_transform(f"{'i' * inverse}{self.name}", x, axis)
                continue
            if length > MAX_MATRIX_AXIS_LENGTH:
                x = SEPARABLE_TRANSFORMS[self.name][inverse](x.movedim(axis, -1)).movedim(-1, axis)
                continue
            matrix = get_axis_matrix(self.name, length, get_matmul_dtype(x), x.device)
            x = _multiply_along_axis(matrix.T if inverse else matrix, x, axis)
        return x
