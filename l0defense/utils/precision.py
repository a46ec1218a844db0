"""Matrix products that do not depend on torch's global float32 precision settings."""

import torch
from torch import Tensor


def _select_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        is_reduced = torch.backends.cuda.matmul.fp32_precision == "tf32"
    else:
        precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
        # oneDNN multiplies in TF32 only on processors with AMX-FP16.
        is_reduced = precision == "bf16" or (precision == "tf32" and torch.cpu.get_capabilities().get("amx_fp16"))
    return torch.float64 if is_reduced else torch.float32


def _create_dtype_marker(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=_select_dtype(device), device=device)


# torch.compile cannot trace the settings, but it reads the dtype of an operator's output at compile time.
_dtype_marker_operator = torch.library.custom_op("l0defense::matmul_dtype", _create_dtype_marker, mutates_args=())
_dtype_marker_operator.register_fake(_create_dtype_marker)


def get_matmul_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product with ``x`` keeps the full precision of ``x``.

    That is float64 for a float32 tensor whose device is set to multiply in TF32 or bfloat16. Changing the setting
    instead would affect other threads and would not cover the backward pass.
    """
    if x.dtype != torch.float32 or not (x.is_cuda or x.is_cpu):
        return x.dtype
    return _dtype_marker_operator(x.device).dtype if torch.compiler.is_dynamo_compiling() else _select_dtype(x.device)
