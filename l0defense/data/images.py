"""A labelled image set that is read one batch at a time."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from l0defense.data.labels import find_class_indices
from l0defense.data.preprocessing import Preprocessing
from l0defense.utils.hashing import compute_hash


class ImageStorage(Protocol):
    """Random access to the images of one source."""

    def read_batch(self, indices: Tensor, preprocessing: Preprocessing) -> Tensor:
        """The preprocessed images as floats, with shape ``(len(indices), C, H, W)``."""

    def compute_image_hash(self, index: int) -> bytes:
        """A digest of one image's content, whatever its name, index, label and preprocessing."""


@dataclass(frozen=True, eq=False)
class Images:
    """``images[indices]`` is a float batch in [0, 1], and ``images.labels[indices]`` holds its labels.

    Args:
        storage: Holds the pixels.
        indices: The index of each image in ``storage``.
        labels: The class index of each image.
        classes: The class names in label order, or an empty list if the source has none.
        preprocessing: Applied whenever images are read.
        file_names: The name of each file in ``storage``, if the images are files.
        has_splits: Whether the source separates training and test images itself.
        is_random: Whether ``storage`` applies random transforms, so that its images must not be cached.
    """

    storage: ImageStorage
    indices: Tensor
    labels: Tensor
    classes: list[str]
    preprocessing: Preprocessing
    file_names: Sequence[str] | None = None
    has_splits: bool = False
    is_random: bool = False

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, indices: Any) -> Tensor:
        selected = self.indices[indices]
        batch = self.storage.read_batch(selected.reshape(-1), self.preprocessing) if selected.numel() else None
        return torch.empty(0, *self.image_shape) if batch is None else batch.view(*selected.shape, *batch.shape[1:])

    @cached_property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.storage.read_batch(torch.tensor([0]), self.preprocessing).shape[1:])

    @property
    def names(self) -> list[str] | None:
        """Each image's file name, if it has one."""
        return None if self.file_names is None else [self.file_names[index] for index in self.indices.tolist()]

    def compute_image_hashes(self) -> list[bytes]:
        """A digest of each image's content."""
        return [self.storage.compute_image_hash(index) for index in self.indices.tolist()]

    def compute_content_hash(self) -> str:
        """A hash of every image, the labels and the preprocessing. No file is decoded."""
        return compute_hash(self.compute_image_hashes(), self.labels, astuple(self.preprocessing))

    def subset(self, indices: Tensor) -> Self:
        """The images that an index tensor or a boolean mask selects."""
        return replace(self, indices=self.indices[indices], labels=self.labels[indices])

    def shuffle(self) -> Self:
        """The images in a pseudorandom order that depends only on their number."""
        return self.subset(torch.randperm(len(self), generator=torch.Generator().manual_seed(0)))

    def split(self, count: int) -> tuple[Self, Self]:
        """The first ``count`` images of :meth:`shuffle`, and the rest."""
        shuffled, indices = self.shuffle(), torch.arange(len(self))
        return shuffled.subset(indices[:count]), shuffled.subset(indices[count:])

    def relabel(self, classes: Sequence[str]) -> Self:
        """Renumber the labels for a model whose outputs are ``classes``, matching by name."""
        present, inverse = self.labels.unique(return_inverse=True)
        names = [self.classes[label] if self.classes else str(label) for label in present.tolist()]
        return replace(self, labels=find_class_indices(names, classes)[inverse], classes=list(classes))
