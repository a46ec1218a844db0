"""Temporary changes to an ``nn.Module``."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from l0defense.utils.range_guard import check_traced_input


def has_hooks(module: nn.Module) -> bool:
    """Whether this instance runs code that its class does not define. torch has no public accessor for hooks.

    The range guard is not counted, because it changes no value.
    """
    pre_hooks = [hook for hook in module._forward_pre_hooks.values() if hook is not check_traced_input]
    return bool(pre_hooks or module._forward_hooks or "forward" in vars(module))


def get_device_and_dtype(
    model: nn.Module, default_device: torch.device | str = "cpu"
) -> tuple[torch.device, torch.dtype]:
    """Those of the first floating-point parameter or buffer. Without one, ``default_device`` and float32."""
    tensors = (x for x in chain(model.parameters(), model.buffers()) if x.is_floating_point())
    tensor = next(tensors, torch.empty(0, device=default_device))
    return tensor.device, tensor.dtype


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, and restore each submodule's own mode on exit."""
    modes = [(module, module.training) for module in model.modules()]
    with suppress(NotImplementedError):  # The mode of a torch.export module is fixed in its graph.
        model.eval()
    for module, _ in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


class ModuleProxy(nn.Module):
    """Calls ``function`` in place of ``original``, and forwards attribute reads to ``original``."""

    def __init__(self, original: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        vars(self).update(original=original, function=function)  # Not registered as submodules.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["original"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.function(*args, **kwargs)


@contextmanager
def substitute_modules(root: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> Iterator[None]:
    """Replace submodules of ``root`` wherever they are registered, and restore them on exit."""
    modules = dict(root.named_modules(remove_duplicate=False)) if replacements else {}
    slots = [
        (modules[path.rpartition(".")[0]], path.rpartition(".")[2], module)
        for path, module in modules.items()
        if path and module in replacements
    ]
    try:
        for parent, name, module in slots:
            setattr(parent, name, replacements[module])
        yield
    finally:
        for parent, name, module in slots:
            setattr(parent, name, module)
