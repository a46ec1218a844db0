"""Scoped seeding of the global random number generators."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seed_rng(device: torch.device, *key: object) -> Iterator[None]:
    """Seed the global generators from ``key`` and make cuDNN deterministic. Restore both on exit."""
    seed = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4])
    python_state, numpy_state = random.getstate(), np.random.get_state()
    is_cpu, cudnn = device.type == "cpu", torch.backends.cudnn
    was_deterministic = cudnn.deterministic
    with torch.random.fork_rng([] if is_cpu else [device], device_type="cuda" if is_cpu else device.type):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if not is_cpu:
            torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        cudnn.deterministic = True
        try:
            yield
        finally:
            cudnn.deterministic = was_deterministic
            random.setstate(python_state)
            np.random.set_state(numpy_state)
