"""Process groups under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Initialize the default process group for the duration of the context, if ``WORLD_SIZE`` exceeds 1."""
    owns_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if owns_group:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # Shards of an evaluation can finish hours apart.
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=7))
    try:
        yield
    finally:
        if owns_group:
            distributed.destroy_process_group()


def get_rank_and_world_size() -> tuple[int, int]:
    """Return ``(0, 1)`` outside a process group."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def all_gather(value: Any) -> list[Any]:
    """Return the ``value`` of every process in rank order. The call is also a barrier."""
    values = [value] * get_rank_and_world_size()[1]
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values
