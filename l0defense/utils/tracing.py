"""Detection of tracing and function transforms. Without them, code may branch on a tensor or pass it to NumPy.

All private torch calls of the package are in this module. They have no public equivalent.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_VALUE_CHECKS_ENABLED = ContextVar("value_checks_enabled", default=True)


def is_transformed(x: Tensor) -> bool:
    """Whether a ``torch.func`` transform is active or ``x`` has a forward-mode tangent."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or forward_ad.unpack_dual(x).tangent is not None


def is_traced() -> bool:
    """Whether operations are being recorded into a graph that runs without Python."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    # In torch 2.11, torch.jit.trace would otherwise record the output of a kernel as a constant.
    return torch.jit.is_tracing() or is_in_torch_dispatch_mode()


def is_readable(x: Tensor) -> bool:
    """Whether Python can read ``x`` without synchronising a device or recording its value as a graph constant."""
    if not x.is_cpu or torch.compiler.is_compiling() or is_traced() or is_transformed(x):
        return False
    return not torch._C._functorch.is_legacy_batchedtensor(x)  # A gradient under `is_grads_batched=True`.


def assert_async(condition: Tensor, message: str) -> None:
    """Assert the scalar ``condition`` on its device, so that a compiled or captured graph contains the check."""
    torch._assert_async(condition, message)


@contextmanager
def skip_value_checks() -> Iterator[None]:
    """Disable the range checks of the layers, which synchronise the device, for input that is already validated."""
    token = _VALUE_CHECKS_ENABLED.set(False)
    try:
        yield
    finally:
        _VALUE_CHECKS_ENABLED.reset(token)


def is_value_check_enabled() -> bool:
    """False inside :func:`skip_value_checks`. A compiled graph always checks, because it does so asynchronously."""
    return torch.compiler.is_compiling() or _VALUE_CHECKS_ENABLED.get()
