"""Which submodules of a model receive whole images, and what they return."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class ModuleCall:
    module: nn.Module
    input: Tensor
    """The tensor object itself, which later in-place operations may have changed."""
    input_values: Tensor
    output: Any = None


@torch.no_grad()
def trace_calls(
    model: nn.Module, images: Tensor, modules: Iterable[nn.Module], any_shape: bool = False
) -> list[ModuleCall]:
    """Run ``model``, and return in call order the calls of ``modules`` whose input is shaped as ``images``."""
    calls: list[ModuleCall] = []

    def record_input(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and (any_shape or args[0].shape == images.shape):
            calls.append(ModuleCall(module, args[0], args[0].clone()))

    def record_output(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        for call in calls:
            if call.module is module and call.output is None:
                call.output = output

    with ExitStack() as hooks:
        for module in modules:
            if not type(module).__module__.startswith("torch.jit"):  # Scripted modules refuse hooks.
                hooks.enter_context(module.register_forward_pre_hook(record_input))
                hooks.enter_context(module.register_forward_hook(record_output))
        model(images.clone())
    return calls
