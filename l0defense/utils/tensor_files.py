"""Safetensors files with a versioned JSON header."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from l0defense import __version__
from l0defense.utils.errors import InputError
from l0defense.utils.files import PathLike, check_format_version, write_atomically

FORMAT_VERSION = 1
MAX_HEADER_LENGTH = 2**25


def write_tensors(path: PathLike, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write ``tensors`` and ``header`` atomically. ``kind`` names the content, as in "model"."""
    try:
        text = json.dumps({"kind": kind, "format_version": FORMAT_VERSION, "written_by": __version__, **header})
    except TypeError as error:
        raise InputError(f"cannot write {path}: {error}; store only numbers, strings, lists and dicts") from error
    _check_header_length(path, text)
    copies = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()
    }
    write_atomically(path, safetensors.torch.save(copies, {"l0defense": text}))


def read_tensors(path: PathLike, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The inverse of :func:`write_tensors`."""
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("l0defense", "{}")
            _check_header_length(path, text)
            header = json.loads(text)
            if not isinstance(header, dict) or header.get("kind") != kind:
                raise InputError(
                    f"{path} is not an l0defense {kind}; a bare state_dict goes in --weights, with --classifier"
                )
            check_format_version(path, header.get("format_version"), FORMAT_VERSION)
            return {name: file.get_tensor(name).clone() for name in file.keys()}, header  # noqa: SIM118
    except InputError:
        raise
    except (SafetensorError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is truncated, or is not a safetensors file ({error})") from error


def _check_header_length(path: PathLike, text: str) -> None:
    if len(text) > MAX_HEADER_LENGTH:
        raise InputError(f"the header of {path} has {len(text)} characters; the limit is {MAX_HEADER_LENGTH}")
