"""The transform of the numba kernel. The plan's type selects its implementation, so only that one is compiled."""

from typing import Any

from numba.extending import overload

from l0defense.recovery.kernels.cpu_fft import apply_fft_transform
from l0defense.recovery.kernels.cpu_matrices import apply_matrix_transform
from l0defense.recovery.kernels.cpu_plans import FFTPlan
from l0defense.recovery.kernels.simd import INLINE_OPTIONS, Array, Integer

SCRATCH_ROW_COUNT, INDEX_SCRATCH_ROW_COUNT = 4, 3


def apply_transform(
    plan: Any,
    inverse: Integer,
    values: Array,
    indices: Array,
    count: int,
    out: Array,
    mode: Integer,
    scratch: Array,
    index_scratch: Array,
) -> None:
    """Transform one channel that is ``values`` at ``indices[:count]`` and zero elsewhere. Only numba can call this.

    ``indices`` ascend and end with the sentinel. ``mode`` is ``OVERWRITE`` or, unless ``inverse`` is 1, ``ACCUMULATE``.
    Each call site is inlined, and adds seconds to the compile time.
    """
    raise NotImplementedError("apply_transform runs only in compiled code")


@overload(apply_transform, jit_options=INLINE_OPTIONS, strict=False)
def _select_implementation(plan: Any, *_: Any) -> Any:
    return apply_fft_transform if plan.instance_class is FFTPlan else apply_matrix_transform
