"""Batches on the training device."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from l0defense.data import Images

HOST_CACHE_BYTES = 2 << 30
READ_BYTES = 64 << 20


def get_cache_limit(device: torch.device) -> int:
    """The size in bytes of the largest data set that is kept on ``device``."""
    return torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else HOST_CACHE_BYTES


class BatchLoader:
    """Decodes ``data`` once and keeps it on ``device`` if it fits, and otherwise decodes each batch on demand."""

    def __init__(self, data: Images, device: torch.device, workers: int = 0) -> None:
        self.data, self.device, self.workers = data, device, workers
        self.labels = data.labels.to(device)
        self.cache: Tensor | None = None
        image_bytes = math.prod(data.image_shape) * torch.float32.itemsize
        if not data.is_random and len(data) * image_bytes <= get_cache_limit(device):
            chunk_size = max(1, READ_BYTES // image_bytes)
            self.cache = torch.empty(len(data), *data.image_shape, device=device, dtype=data[:1].dtype)
            chunks = self._read_batches(torch.arange(len(data)).split(chunk_size))
            for destination, images in zip(self.cache.split(chunk_size), chunks, strict=True):
                destination.copy_(images)

    def _read_batches(self, index_batches: Sequence[Tensor]) -> Iterator[Tensor]:
        dataset: Any = self.data
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=index_batches,
            num_workers=self.workers,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # Leaves the global generator, and so exact resume, unaffected.
        )
        # The memory format can change the rounding of a convolution, so it must equal that of the cache.
        return (images.contiguous().to(self.device, non_blocking=True) for images in loader)

    def iterate_batches(self, index_batches: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The images and labels for each tensor of host indices. All indices are copied to the device at once."""
        if not index_batches:
            return iter(())
        device_batches = torch.cat(list(index_batches)).to(self.device).split(list(map(len, index_batches)))
        cache = self.cache
        images = self._read_batches(index_batches) if cache is None else (cache[indices] for indices in device_batches)
        return zip(images, (self.labels[indices] for indices in device_batches), strict=True)

    def iterate_in_order(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        return self.iterate_batches(torch.arange(len(self.data)).split(batch_size))
