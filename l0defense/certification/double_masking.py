"""A classifier wrapper that is certified against one patch (PatchCleanser, https://arxiv.org/abs/2108.09135)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from l0defense.certification.masks import MaskSet, create_covering_masks
from l0defense.certification.validation import (
    check_batch_independence,
    get_chunk_size,
    match_batching,
    validate_classifier,
    validate_images,
    validate_pair,
)
from l0defense.protocols import Certificate
from l0defense.recovery.inpainting import inpaint
from l0defense.threats import promote_to_float32
from l0defense.utils.errors import InputError
from l0defense.utils.logits import compute_logits
from l0defense.utils.modules import use_eval_mode
from l0defense.utils.tracing import is_traced
from l0defense.utils.validation import format_shape, validate_choice, validate_integer

FILL_KEEP_FRACTION, FILL_ITERATIONS = 0.002, 2
GREY = 0.5
MAX_MASKS_PER_AXIS = 16
_WINNER_MARGIN = 1e-3


def _predict_classes(logits: Tensor) -> Tensor:
    """Logits with a NaN predict an extra class, whose index is the class count."""
    return logits.argmax(-1).masked_fill(logits.isnan().any(-1), logits.shape[-1])


class DoubleMasking(nn.Module):
    """Classifies an image under each mask of a set that covers every patch, and resolves disagreement with a second.

    If all masks agree, that is the prediction. Otherwise a mask that disagrees with the majority decides if its class
    survives every second mask, and the majority decides if none does. A tied majority goes to the lower class index.
    A prediction is certified if every pair of masks gives it.

    Args:
        classifier: Maps ``(N, C, H, W)`` images in [0, 1] to logits, deterministically and independently per image.
        patch_size: The side, or (height, width), of the largest patch.
        masks_per_axis: Fewer masks are larger: cheaper, and less accurate.
        fill: ``"iht"`` inpaints a mask from the unmasked pixels. ``"grey"`` sets it to 0.5, as in the paper.

    Shape:
        ``(N, C, H, W)`` to ``(N, classes)``, or ``(C, H, W)`` to ``(classes,)``. The argmax is the prediction.

    Example:
        >>> model = DoubleMasking(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), 4, masks_per_axis=3)
        >>> green = torch.tensor([0.0, 1.0, 0.0]).view(1, 3, 1, 1).expand(1, 3, 32, 32)
        >>> model.certify(green)
        Certificate(predictions=tensor([1]), radii=tensor([4]))
    """

    certified_norm = "patch"

    def __init__(
        self, classifier: nn.Module, patch_size: int | Sequence[int], *, masks_per_axis: int = 6, fill: str = "iht"
    ) -> None:
        super().__init__()
        self.classifier, self.patch_size = validate_classifier(classifier), validate_pair("patch_size", patch_size)
        self.masks_per_axis = validate_integer("masks_per_axis", masks_per_axis, 1, MAX_MASKS_PER_AXIS)
        self.fill: str = validate_choice("fill", fill, ("iht", "grey"))

    def extra_repr(self) -> str:
        return f"patch_size={self.patch_size}, masks_per_axis={self.masks_per_axis}, fill={self.fill!r}"

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """The mean log-probabilities under single masks, with the prediction raised to the top. No gradient."""
        batch, masks = self._prepare(images)
        logits, predictions = self._predict(batch, masks)
        scores = logits.float().log_softmax(2).nanmean(1).nan_to_num(0.0, neginf=-1e4)
        is_winner = torch.arange(scores.shape[1], device=scores.device) == predictions[:, None]
        runner_up = scores.masked_fill(is_winner, -torch.inf).amax(1, keepdim=True)
        scores = torch.where(is_winner, scores.maximum(runner_up + _WINNER_MARGIN * (1 + runner_up.abs())), scores)
        return match_batching(scores.masked_fill(~is_winner.any(1, keepdim=True), torch.nan), images)

    @torch.no_grad()
    def certify(self, images: Tensor) -> Certificate:
        """Each prediction (-1 for NaN), and the shorter side of ``patch_size`` if it is certified, otherwise 0."""
        batch, masks = self._prepare(images)
        logits, predictions = self._predict(batch, masks)
        is_valid = predictions < logits.shape[2]
        rows = ((_predict_classes(logits) == predictions[:, None]).all(1) & is_valid).nonzero()[:, 0]
        # The pairs whose single masks have the smallest margins are the likeliest to fail, so they are tried first.
        margins = -logits[rows].float().topk(2).values.diff()[..., 0]
        pairs = torch.triu_indices(masks.mask_count, masks.mask_count, 1, device=batch.device).T
        ordered_pairs = pairs[margins[:, pairs].sum(2).argsort(1)]
        radii = torch.zeros_like(predictions)
        radii[rows[self._check_agreement(batch, masks, rows, ordered_pairs, predictions[rows])]] = min(self.patch_size)
        predictions = predictions.masked_fill(~is_valid, -1)
        return Certificate(match_batching(predictions, images), match_batching(radii, images))

    def forward_undefended(self, images: Tensor) -> Tensor:
        return match_batching(compute_logits(self.classifier, validate_images(images)), images)

    def forward_surrogate(self, images: Tensor) -> Tensor:
        """The bare classifier: a successful patch must at least mislead the masks that do not cover it."""
        return self.forward_undefended(images)

    def forward_training(self, images: Tensor) -> Tensor:
        """The classifier's logits, in its current mode, under one random pair of masks for each image."""
        batch, masks = self._prepare(images)
        pairs = torch.randint(masks.mask_count, (len(batch), 2), device=batch.device)
        return match_batching(compute_logits(self.classifier, self._fill_masks(batch, masks.get_union(pairs))), images)

    def _prepare(self, images: Tensor) -> tuple[Tensor, MaskSet]:
        """The batch, with the values that a patch may have put outside [0, 1] clamped, and its masks."""
        batch = validate_images(images)
        if is_traced():
            raise InputError("DoubleMasking has data-dependent control flow and cannot be exported or traced")
        if any(side > length for side, length in zip(self.patch_size, batch.shape[2:], strict=True)):
            raise InputError(
                f"patch_size={self.patch_size} exceeds the sides of a {format_shape(batch.shape[2:])} image; "
                "choose a smaller patch_size, or pass channels-first images"
            )
        out_of_range = ~((batch - 0.5).abs() <= 0.501).all(1)
        if (out_of_range.sum((1, 2)) > math.prod(self.patch_size)).any():
            raise InputError(
                "more pixels than one patch covers are outside [0, 1]; scale the images, and normalise inside the "
                "classifier"
            )
        check_batch_independence(self.classifier)
        return batch.nan_to_num(GREY).clamp(0, 1), create_covering_masks(batch, self.patch_size, self.masks_per_axis)

    def _fill_masks(self, images: Tensor, mask: Tensor) -> Tensor:
        if self.fill == "grey":
            return images.masked_fill(mask, GREY)
        filled = inpaint(promote_to_float32(images), mask, FILL_KEEP_FRACTION, FILL_ITERATIONS, add_texture=True)
        return filled.to(images.dtype)

    def _classify(self, images: Tensor, masks: MaskSet, rows: Tensor, mask_indices: Tensor) -> Tensor:
        """The logits ``(R, P, classes)`` of ``images[rows]`` under the unions in ``mask_indices``, ``(R, P, k)``."""
        chunk_size = get_chunk_size(images.shape[2:], images)
        row_chunks = rows.repeat_interleave(mask_indices.shape[1]).split(chunk_size)
        chunks = zip(row_chunks, mask_indices.flatten(0, 1).split(chunk_size), strict=True)
        with use_eval_mode(self.classifier):
            logits = [
                compute_logits(self.classifier, self._fill_masks(images[chunk_rows], masks.get_union(indices)))
                for chunk_rows, indices in chunks
            ]
        return torch.cat(logits).unflatten(0, mask_indices.shape[:2])

    def _check_agreement(self, images: Tensor, masks: MaskSet, rows: Tensor, pairs: Tensor, classes: Tensor) -> Tensor:
        """Whether all ``(R, P, 2)`` pairs give each row's class. A row stops soon after its first disagreement."""
        agrees, start = torch.ones_like(rows, dtype=torch.bool), 0
        while start < pairs.shape[1] and agrees.any():
            active, stop = agrees.nonzero()[:, 0], start + 1 + start // 4
            logits = self._classify(images, masks, rows[active], pairs[active, start:stop])
            agrees[active], start = (_predict_classes(logits) == classes[active, None]).all(1), stop
        return agrees

    def _predict(self, images: Tensor, masks: MaskSet) -> tuple[Tensor, Tensor]:
        """The logits under each single mask, ``(N, masks, classes)``, and the predictions."""
        indices = torch.arange(masks.mask_count, device=images.device)
        all_rows = torch.arange(len(images), device=images.device)
        logits = self._classify(images, masks, all_rows, indices[None, :, None].expand(len(images), -1, -1))
        classes = _predict_classes(logits)
        votes = classes.new_zeros(len(images), logits.shape[2] + 1).scatter_add_(1, classes, torch.ones_like(classes))
        predictions = votes.argmax(1)
        rows, first = (classes != predictions[:, None]).nonzero().unbind(1)
        # A second mask that alone gives another class is the likeliest to disagree, so it is tried first.
        second = (classes[rows] == classes[rows, first, None]).to(torch.uint8).argsort(dim=1, stable=True)
        pairs = torch.stack([first[:, None].expand_as(second), second], 2)
        # Two unanimous masks share a pair, so they agree with each other.
        unanimous = self._check_agreement(images, masks, rows, pairs, classes[rows, first])
        predictions[rows[unanimous]] = classes[rows[unanimous], first[unanimous]]
        return logits, predictions
