"""Limits on what a checkpoint's header may request, so that a small file cannot exhaust memory."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from l0defense.utils.errors import InputError
from l0defense.utils.validation import MAX_ITERATION_COUNT, to_list

MAX_MODULE_COUNT = 10_000
# These arguments allocate nothing in a constructor, but set the memory or time of a forward pass.
MAX_ARGUMENT_VALUES = {
    "padding": 1024,
    "output_size": 1024,
    "side": 256,
    "size": 4096,
    "input_size": 4096,
    "iterations": MAX_ITERATION_COUNT,
    "rounds": MAX_ITERATION_COUNT,
}
_BASE_ALLOCATION_BYTES = 2**27
_FACTORIES: tuple[Callable[..., Tensor], ...] = (
    torch.empty,
    torch.zeros,
    torch.ones,
    torch.full,
    torch.rand,
    torch.randn,
)


def check_argument_limits(type_name: str, arguments: Mapping[str, Any]) -> None:
    """Raise if a constructor argument exceeds its entry in ``MAX_ARGUMENT_VALUES``."""
    for name, limit in MAX_ARGUMENT_VALUES.items():
        if any(isinstance(value, int | float) and value > limit for value in to_list(arguments.get(name))):
            raise InputError(f"{name}={arguments[name]} of {type_name} exceeds the limit; choose {name} <= {limit}")


class AllocationLimit(TorchFunctionMode):
    """While active, raises before constructors allocate much more than the ``stored_bytes`` that will fill them.

    Building on the meta device would not do: some torchvision and timm constructors read tensor values.
    """

    def __init__(self, stored_bytes: int) -> None:
        super().__init__()
        self.stored_bytes, self.allocated_bytes = stored_bytes, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            self.allocated_bytes += func(*args, **kwargs | {"device": "meta"}).nbytes
        elif func is Tensor.repeat:
            self.allocated_bytes += func(args[0].to("meta"), *args[1:], **kwargs).nbytes
        # Half-precision weights are first built in float32, and some initializers allocate a temporary copy.
        if self.allocated_bytes > _BASE_ALLOCATION_BYTES + 4 * self.stored_bytes:
            raise InputError(
                f"its layers need at least {self.allocated_bytes:,} bytes, "
                f"but it holds {self.stored_bytes:,} bytes of weights"
            )
        return func(*args, **kwargs)
