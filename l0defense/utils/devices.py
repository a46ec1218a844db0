"""Device selection."""

import os

import torch

from l0defense.utils.errors import InputError


def resolve_device(name: str) -> torch.device:
    """Resolve ``"auto"`` or a device name. ``"cuda"`` is ``LOCAL_RANK`` under torchrun, else the current device."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if name == "cuda":
            device = torch.device(name, int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device()))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device={name!r} is not available on this machine; choose 'cpu' or 'auto'") from error
    return device
