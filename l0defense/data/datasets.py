"""Reading a ``Dataset``, a ``DataLoader`` or another iterable of labelled images, in a reproducible order."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Subset, default_collate

from l0defense.utils.distributed import all_gather
from l0defense.utils.errors import InputError, InputTypeError
from l0defense.utils.hashing import compute_hash
from l0defense.utils.rng import seed_rng
from l0defense.utils.validation import format_shape

IMAGE_KEYS = ("pixel_values", "image", "images", "img", "input", "inputs", "x")
LABEL_KEYS = ("label", "labels", "target", "targets", "y")
MAX_STREAM_IMAGES, MAX_STREAM_BYTES = 1_000_000, 16 << 30  # For an iterable, which may be endless.
READ_BATCH_SIZE = 64
RANDOMNESS_PROBE_COUNT = 32
_CPU = torch.device("cpu")


class Samples(NamedTuple):
    images: Tensor
    """With a batch dimension, and otherwise in the layout, dtype and range of the source."""
    labels: list[Any]
    """Empty if the source has none."""


def convert_array(value: Any) -> Tensor:
    """A tensor, array or PIL image as a tensor, without a copy if possible. A PIL image becomes ``(C, H, W)``."""
    if isinstance(value, Tensor):
        return value.as_subclass(Tensor).detach()
    if isinstance(value, Image.Image):
        if value.mode not in ("L", "RGB", "RGBA", "F", "I;16"):
            value = value if value.mode.startswith("I") else value.convert("L" if value.mode in ("1", "LA") else "RGB")
        return convert_array(np.atleast_3d(value)).permute(2, 0, 1)
    if not isinstance(value, np.ndarray | list) or (array := np.asarray(value)).dtype.kind not in "biuf":
        kind = f"{type(value).__name__} of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise InputTypeError(f"an image has type {kind}; give a numeric tensor or array, or a PIL image")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _find_key(item: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    return next((key for key in keys if key in item), None)


def _split_item(item: Any) -> tuple[Any, Any]:
    """The image and the label, which is None if there is none. Further fields, such as a path, are ignored."""
    if isinstance(item, Mapping):
        image_key, label_key = _find_key(item, IMAGE_KEYS), _find_key(item, LABEL_KEYS)
        if image_key is None or label_key is None:
            raise InputError(
                f"the items have the keys {list(item)}; name the image one of {', '.join(IMAGE_KEYS)}, and the label "
                f"one of {', '.join(LABEL_KEYS)}"
            )
        return item[image_key], item[label_key]
    if isinstance(item, tuple | list) and item:
        return _split_item(item[0]) if len(item) == 1 else (item[0], item[1])
    return item, None


def _convert_item(item: Any, is_batch: bool = False) -> Samples:
    """One item or one collated batch. An item with four dimensions and as many labels as rows is a batch too."""
    image, label = _split_item(item)
    is_list = is_batch and isinstance(image, list | tuple)
    images = _concatenate([convert_array(x)[None] for x in image]) if is_list else convert_array(image)
    label = label.tolist() if isinstance(label, Tensor | np.ndarray | np.generic) else label
    has_label_list = isinstance(label, list | tuple) and images.shape[:1] == (len(label),)
    if is_batch or (images.ndim == 4 and has_label_list):
        if label is not None and not has_label_list:
            raise InputError(f"a batch of {len(images)} images has the labels {label!r:.80}; give one for each image")
        return Samples(images, list(label or []))
    # An image processor of transformers returns one image as a batch of one.
    has_batch_axis = isinstance(item, Mapping) and "pixel_values" in item and images.ndim == 4 and len(images) == 1
    return Samples(images if has_batch_axis else images[None], [] if label is None else [label])


def _check_same_format(first: Tensor, other: Tensor) -> None:
    if (first.shape[1:], first.dtype) != (other.shape[1:], other.dtype):
        formats = " and ".join(f"{format_shape(x.shape[1:])} {x.dtype}" for x in (first, other))
        raise InputError(
            f"the data set has images of {formats}; give it a transform that converts all to one size, as "
            "Resize and CenterCrop do, or use l0defense.data.open_images with a Preprocessing"
        )


def _concatenate(batches: Sequence[Tensor]) -> Tensor:
    for batch in batches:
        _check_same_format(batches[0], batch)
    return torch.cat(list(batches))


@dataclass(frozen=True)
class _Collator:
    """Converts a list of items. A loader's own ``collate_fn`` takes that list or, without batching, each item."""

    collate_fn: Callable[[Any], Any] | None = None
    is_batched: bool = True

    def __call__(self, items: list[Any]) -> Samples:
        if self.collate_fn is not None:
            if self.is_batched:
                return _convert_item(self.collate_fn(items), is_batch=True)
            items = [self.collate_fn(item) for item in items]
        images, labels = zip(*map(_convert_item, items), strict=True)
        return Samples(_concatenate(images), list(chain(*labels)))


def _list_sampled_indices(loader: DataLoader[Any]) -> list[Any]:
    """The indices of one epoch in increasing order, including those that ``drop_last`` would omit."""
    batch_sampler = loader.batch_sampler
    sampler: Any = batch_sampler.sampler if type(batch_sampler) is BatchSampler else batch_sampler or loader.sampler
    if isinstance(sampler, DistributedSampler):  # The library shards the work itself.
        return list(range(len(sampler.dataset)))  # type: ignore[arg-type]
    draws = islice(sampler, len(loader.dataset) + 1)  # type: ignore[arg-type]  # A sampler may be endless.
    indices = sorted(chain.from_iterable(np.ravel(index).tolist() for index in draws))
    if len(set(indices)) < len(indices):
        raise InputError(
            f"the loader's {type(sampler).__name__} repeats images; pass loader.dataset, which has each image once"
        )
    return indices


def _get_class_names(dataset: Any) -> list[str] | None:
    """torchvision's ``classes``, unless a ``target_transform`` renumbers the labels."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    classes = None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)
    return classes if isinstance(classes, list) and all(isinstance(name, str) for name in classes) else None


class DatasetReader:
    """Reads each image of ``source`` once. A loader's batch size, shuffling and ``drop_last`` have no effect.

    Attributes:
        indices: The data set's indices that are read, or None for an iterable.
        classes: The data set's class names, if it has any.
    """

    def __init__(self, source: Any) -> None:
        self.dataset, self.indices, self.collate = source, None, _Collator()
        self.worker_options: dict[str, Any] = {}
        # A subclass with its own __iter__ may transform the batches, so it is read as any other iterable.
        is_loader = isinstance(source, DataLoader) and type(source).__iter__ is DataLoader.__iter__
        if is_loader:
            self.dataset = source.dataset
            if source.collate_fn is not default_collate:
                self.collate = _Collator(source.collate_fn, source.batch_sampler is not None)
            self.worker_options = {"num_workers": source.num_workers, "worker_init_fn": source.worker_init_fn}
        is_indexable = isinstance(self.dataset, Sized) and hasattr(self.dataset, "__getitem__")
        if isinstance(source, str | Mapping) or not (is_indexable or isinstance(self.dataset, Iterable)):
            raise InputTypeError(
                f"the images have type {type(source).__name__}; give a tensor, a NumPy array, a Dataset with a length, "
                "a DataLoader, or the result of l0defense.data.open_images"
            )
        if is_indexable and not isinstance(self.dataset, IterableDataset):
            with seed_rng(_CPU, "sampler"):
                self.indices = _list_sampled_indices(source) if is_loader else list(range(len(self.dataset)))
        self.classes = _get_class_names(source.dataset if isinstance(source, DataLoader) else source)

    def read_rows(self, rows: Iterable[int]) -> Samples:
        """Read ``rows`` of :attr:`indices` again. Random transforms draw from the global generators."""
        assert self.indices is not None
        return self.collate([self.dataset[self.indices[row]] for row in rows])

    def has_random_transform(self) -> bool:
        """Whether two reads of the first images differ. An iterable cannot be read twice."""
        if self.indices is None:
            return False
        with seed_rng(_CPU, "randomness probe"):
            first, second = (self.read_rows(range(min(len(self.indices), RANDOMNESS_PROBE_COUNT))) for _ in range(2))
        if first.labels != second.labels:
            raise InputError("two reads of the data set give different labels; return a fixed label for each index")
        return not torch.equal(first.images, second.images)

    def _iterate_batches(self) -> Iterator[Samples]:
        if self.indices is None:
            # Each worker process would yield its own copy of an iterable that does not shard itself.
            return (self.collate([item]) for item in self.dataset)
        options = {"sampler": self.indices, "collate_fn": self.collate, **self.worker_options}
        return iter(DataLoader(self.dataset, READ_BATCH_SIZE, **options))

    def _check_size(self, images: Tensor, image_count: int, free_bytes: int) -> None:
        image_bytes = images[:1].nbytes
        if self.indices is None and (image_count > MAX_STREAM_IMAGES or image_count * image_bytes > MAX_STREAM_BYTES):
            raise InputError(
                f"the iterable has not ended after {image_count:,} images, and the limit is {MAX_STREAM_IMAGES:,} "
                f"images or {MAX_STREAM_BYTES >> 30} GiB; shorten it with itertools.islice"
            )
        if (byte_count := max(image_count, len(self.indices or ())) * image_bytes) > free_bytes:
            raise InputError(
                f"the decoded images need {byte_count:,} bytes, and {tempfile.gettempdir()} has {free_bytes:,}; "
                "pass a torch.utils.data.Subset, or set TMPDIR"
            )

    def _write_images(self, file: IO[bytes]) -> tuple[Tensor, int, list[Any]]:
        """Returns the first batch, the number of images and their labels."""
        first, image_count, labels = None, 0, []
        free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
        for images, batch_labels in self._iterate_batches():
            first = images if first is None else first
            _check_same_format(first, images)
            self._check_size(images, image_count := image_count + len(images), free_bytes)
            file.write(images.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
            labels += batch_labels
        if first is None or not file.tell():
            raise InputError("the data set has no images; pass at least one, and an iterator that is not exhausted")
        file.flush()
        return first, image_count, labels

    def read_all(self) -> Samples:
        """All images, in a memory-mapped temporary file. Random transforms are drawn once, from a fixed seed."""
        with tempfile.TemporaryFile() as file, seed_rng(_CPU, "data set"):
            first, image_count, labels = self._write_images(file)
            images = torch.from_numpy(np.memmap(file, np.uint8, "r+")).view(first.dtype)
        if len(set(all_gather(compute_hash(labels)))) > 1:
            raise InputError("the processes read different data; pass all images to each, and they are sharded later")
        return Samples(images.view(image_count, *first.shape[1:]), labels)
