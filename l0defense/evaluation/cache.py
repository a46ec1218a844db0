"""Finished work on disk, from which an interrupted run resumes."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from l0defense.threats import Bounds
from l0defense.utils.files import PathLike
from l0defense.utils.hashing import compute_hash
from l0defense.utils.tensor_files import read_tensors, write_tensors

KIND = "evaluation journal"
MAX_ATTRIBUTE_DEPTH = 4


def _iterate_state(value: Any, depth: int = MAX_ATTRIBUTE_DEPTH) -> Iterator[object]:
    """The numbers, strings, tensors and bytecode reachable from ``value``. None of them depends on an address."""
    if value is None or isinstance(value, Tensor | int | float | str | bytes):
        yield value
        return
    children: Any = ()
    if isinstance(value, list | tuple):
        children = value
    elif isinstance(value, Mapping):
        children = value.values()
    elif isinstance(value, CodeType):
        children = (value.co_code, *value.co_names, *value.co_consts)
    elif isinstance(value, FunctionType | MethodType):
        children = (getattr(value, "__code__", None), getattr(value, "__defaults__", None))
    for child in children if depth else ():
        yield from _iterate_state(child, depth - 1)


@torch.no_grad()
def compute_model_hash(model: nn.Module, images: Tensor, bounds: Bounds) -> str:
    """A hash of the model's tensors, attributes and code, and of its outputs on randomly perturbed ``images``.

    The outputs cover state that is not stored in a module, such as a global variable. The caller seeds the RNG.
    """
    parts = [part for module in model.modules() for part in _iterate_state((vars(module), type(module).forward))]
    for fraction in (0.02, 0.2, 1):
        noise = torch.rand_like(images)
        for values in (noise, noise.round()):
            values = (bounds[0] + values * (bounds[1] - bounds[0])).clamp(*bounds)
            parts.append(model(torch.where(torch.rand_like(images) < fraction, values, images)))
    return compute_hash(model, *parts)


class CacheEntry:
    """One unit of work. Its file name is a hash of everything that the work depends on, so it is never stale."""

    def __init__(self, directory: PathLike | None, device: torch.device, *key: object) -> None:
        self.path = None if directory is None else Path(directory) / f"{compute_hash(*key)}.safetensors"
        self.device = device

    def read(self) -> tuple[dict[str, Tensor], Any] | None:
        if self.path is None or not self.path.exists():
            return None
        tensors, header = read_tensors(self.path, KIND)
        return {name: tensor.to(self.device) for name, tensor in tensors.items()}, header["details"]

    def write(self, tensors: Mapping[str, Tensor], details: Any = None) -> None:
        if self.path is not None:
            write_tensors(self.path, KIND, tensors, {"details": details})


def clear_cache(directory: Path) -> None:
    """Delete the entries, and the directory if it holds nothing else."""
    for path in directory.glob("[0-9a-f]" * len(compute_hash()) + ".safetensors"):
        path.unlink()
    with contextlib.suppress(OSError):
        directory.rmdir()
