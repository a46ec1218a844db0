"""A classifier wrapper that is certified against changed pixels."""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from l0defense.certification.election import certify_election, compute_election_scores
from l0defense.certification.lattices import recover_views
from l0defense.certification.validation import (
    check_batch_independence,
    get_chunk_size,
    match_batching,
    validate_classifier,
    validate_images,
    validate_pair,
)
from l0defense.protocols import Certificate
from l0defense.utils.errors import InputError
from l0defense.utils.logits import compute_logits
from l0defense.utils.modules import use_eval_mode
from l0defense.utils.tracing import is_traced
from l0defense.utils.validation import format_shape

# derive_settings: the views per pixel of the budget, and the total view area, which is five 224x224 images.
VIEWS_PER_PIXEL = 2.4
PATCH_SIDE, MAX_PATCHES_PER_SIDE, TOTAL_PATCHES = 14, 16, 5 * 16 * 16


class PartitionVote(nn.Module):
    """Classifies one view for each of ``stride ** 2`` disjoint pixel lattices, and elects a class by run-off.

    Each view is interpolated from the pixels ``images[..., a::stride, b::stride]`` alone, so ``t`` changed pixels
    change at most ``t`` votes, whatever their values. Ties go to the lower class index. A view abstains if it is not
    finite, or if the classifier returns NaN or raises an exception for it.

    The classifier votes in eval mode, whatever the mode of this module. Train it with :meth:`forward_training`.

    Args:
        classifier: Maps ``(N, C, *size)`` to ``(N, classes)`` logits, deterministically and independently per image.
        stride: The lattice spacing, or a (vertical, horizontal) pair. A radius is at most half the lattice count.
        size: The side, or (height, width), of the views. Default: the size of the input.

    Shape:
        ``(N, C, H, W)`` to ``(N, classes)``, or ``(C, H, W)`` to ``(classes,)``. The argmax is the elected class.

    Example:
        >>> model = PartitionVote(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), stride=5)
        >>> green = torch.tensor([0.0, 1.0, 0.0]).view(1, 3, 1, 1).expand(1, 3, 32, 32)
        >>> model.certify(green)
        Certificate(predictions=tensor([1]), radii=tensor([12]))
    """

    certified_norm = "pixel"

    def __init__(
        self, classifier: nn.Module, stride: int | Sequence[int], *, size: int | Sequence[int] | None = None
    ) -> None:
        super().__init__()
        self.classifier = validate_classifier(classifier)
        self.stride = validate_pair("stride", stride)
        self.size = None if size is None else validate_pair("size", size)

    @staticmethod
    def derive_settings(pixels: int, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Add to ``settings``, if missing, the ``stride`` for a budget of ``pixels`` and the ``size`` for the stride.

        At this stride an image is still certified at ``pixels`` if about 8% of its views are misclassified. The sides
        of a view are multiples of 14, the patch side of DINOv2, and at least 28. Up to 320 views then have at most the
        area of five 224x224 images.

        Example:
            >>> PartitionVote.derive_settings(20, {})
            {'stride': 7, 'size': (70, 70)}
        """
        stride = settings.get("stride", math.ceil(math.sqrt(VIEWS_PER_PIXEL * pixels + 1)))
        patch_count = min(max(TOTAL_PATCHES // math.prod(validate_pair("stride", stride)), 4), MAX_PATCHES_PER_SIDE**2)
        row_count = math.isqrt(patch_count)
        column_count = min(patch_count // row_count, row_count + 1)
        return {"stride": stride, "size": (PATCH_SIDE * row_count, PATCH_SIDE * column_count), **settings}

    @property
    def view_count(self) -> int:
        """The number of lattices."""
        return math.prod(self.stride)

    def get_classifier_input_shape(self, image_shape: Sequence[int]) -> tuple[int, ...]:
        """The ``(C, H, W)`` of one view of an image of ``image_shape``."""
        return image_shape[0], *(self.size or image_shape[1:])

    def extra_repr(self) -> str:
        return f"stride={self.stride}, size={self.size}"

    def forward(self, images: Tensor) -> Tensor:
        """The logarithm of each class's votes. It has no gradient; see :meth:`forward_surrogate`."""
        with torch.no_grad():
            return match_batching(compute_election_scores(self.compute_view_logits(images)), images)

    @torch.no_grad()
    def certify(self, images: Tensor) -> Certificate:
        """Each prediction, and the number of pixels that can take any value without changing it."""
        predictions, radii = certify_election(self.compute_view_logits(images))
        return Certificate(match_batching(predictions, images), match_batching(radii, images))

    @torch.no_grad()
    def forward_with_radii(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The output of :meth:`forward` and the radii of :meth:`certify`, from one pass over the views."""
        logits = self.compute_view_logits(images)
        scores, radii = compute_election_scores(logits), certify_election(logits).radii
        return match_batching(scores, images), match_batching(radii, images)

    def forward_surrogate(self, images: Tensor) -> Tensor:
        """The logarithm of soft vote shares. It is differentiable, and invariant to the scale of the logits."""
        logits = self.compute_view_logits(images).float()
        is_finite = logits.isfinite()
        logits = logits.where(is_finite, 0)
        centred = logits - logits.mean(2, keepdim=True)
        temperature = centred.detach().square().mean((1, 2), keepdim=True).sqrt() / 2
        log_shares = (centred / temperature.where(temperature > 0, 1)).masked_fill(~is_finite, -1e4).log_softmax(2)
        return match_batching(log_shares.logsumexp(1) - math.log(self.view_count), images)

    def forward_undefended(self, images: Tensor) -> Tensor:
        """The classifier's logits for the whole image, resized to ``size``."""
        batch = self._validate_images(images)
        if self.size is not None:
            batch = functional.interpolate(batch.float(), self.size, mode="bicubic", antialias=True).to(batch.dtype)
        return match_batching(compute_logits(self.classifier, batch), images)

    def forward_training(self, images: Tensor) -> Tensor:
        """The classifier's logits, in its current mode, for one random view of each image."""
        batch = self._validate_images(images)
        lattices = torch.randint(self.view_count, (len(batch), 1), device=batch.device)
        views = recover_views(batch, lattices, self.stride, self._get_view_size(batch))
        return match_batching(compute_logits(self.classifier, views[:, 0]), images)

    def compute_view_logits(self, images: Tensor) -> Tensor:
        """The logits of every view, as ``(N, view_count, classes)``. Those of a view that abstains are NaN."""
        batch = self._validate_images(images)
        check_batch_independence(self.classifier)
        lattices = torch.arange(self.view_count, device=batch.device)[None]
        chunk_views = get_chunk_size(self._get_view_size(batch), batch)
        lattice_chunks = lattices.split(chunk_views, 1)
        if is_traced():  # A graph has a symbolic batch size and no exception handling.
            return torch.cat([self._classify_views(batch, chunk) for chunk in lattice_chunks], 1)
        image_chunks = batch.split(max(1, chunk_views // self.view_count))
        classify = self._classify_views
        if torch.is_grad_enabled() and len(image_chunks) * len(lattice_chunks) > 1:
            classify = partial(checkpoint, classify, use_reentrant=False)  # Keeps the activations of one chunk only.
        logits = []
        for image_chunk in image_chunks:
            try:
                logits.append(torch.cat([classify(image_chunk, chunk) for chunk in lattice_chunks], 1))
            except Exception:
                if not len(image_chunk):
                    raise
                logits += [self._classify_views_separately(image, lattices) for image in image_chunk.split(1)]
        return torch.cat(logits)

    def _classify_views(self, images: Tensor, lattices: Tensor) -> Tensor:
        views = recover_views(images, lattices, self.stride, self._get_view_size(images)).flatten(0, 1)
        # Replace non-finite views: on a GPU they can trigger a device assertion, which cannot be caught.
        is_finite = views.isfinite().flatten(1).all(1, keepdim=True)
        with use_eval_mode(self.classifier):
            logits = compute_logits(self.classifier, views.where(is_finite[..., None, None], 0))
        return logits.where(is_finite, torch.nan).view(-1, lattices.shape[1], logits.shape[1])

    def _classify_views_separately(self, image: Tensor, lattices: Tensor) -> Tensor:
        """One call for each view, so that an exception affects only its own vote. Raises if no vote is left."""
        logits, last_error = {}, None
        for index, lattice in enumerate(lattices.split(1, 1)):
            try:
                logits[index] = self._classify_views(image, lattice)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                last_error = error
        if last_error is not None:
            if all(view_logits.isnan().any() for view_logits in logits.values()):
                raise last_error
            warnings.warn(f"classifier raised {last_error!r} for a view, which abstains", RuntimeWarning, stacklevel=2)
        abstention = torch.full_like(next(iter(logits.values())), torch.nan)
        return torch.cat([logits.get(index, abstention) for index in range(self.view_count)], 1)

    def _get_view_size(self, images: Tensor) -> tuple[int, int]:
        return self.size or (images.shape[2], images.shape[3])

    def _validate_images(self, images: Tensor) -> Tensor:
        """Return ``images`` with a batch dimension."""
        batch = validate_images(images)
        if images.shape[-2] < self.stride[0] or images.shape[-1] < self.stride[1]:
            raise InputError(
                f"stride={self.stride} exceeds the sides of a {format_shape(images.shape[-2:])} image; "
                "choose a smaller stride, or pass channels-first images"
            )
        return batch
