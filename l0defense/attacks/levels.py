"""Attacks on a model with a discrete input encoding.

The pixel gradient of such a model describes one step at most, and the worst level is often an intermediate one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from l0defense.attacks.base import BudgetAttack
from l0defense.attacks.budgets import (
    Budget,
    get_row_budget,
    select_largest,
)
from l0defense.attacks.cluster import ClusterSearch
from l0defense.attacks.search import AttackCriterion, CandidateTracker, Classifier, compute_gradient, normalize_gradient
from l0defense.protocols import DiscreteInput
from l0defense.utils.errors import InputError
from l0defense.utils.indexing import gather_pixels, scatter_pixels
from l0defense.utils.validation import validate_integer

MOMENTUM = 0.9
CANDIDATE_CLASS_COUNT = 4


class EncodingAttack(BudgetAttack):
    """An attack that uses the gradient with respect to a discrete encoding."""

    def __init__(self, thermometer: DiscreteInput, unit: str) -> None:
        super().__init__(unit)
        self.encoder, self.levels = thermometer, torch.tensor(thermometer.levels, dtype=torch.float64)

    @torch.enable_grad()
    def _forward_recorded(self, model: Classifier, x: Tensor) -> tuple[Tensor, list[Tensor], torch.Size]:
        """The logits, the encoding of each forward pass behind them, and the encoder's image shape."""
        with self.encoder.record_encodings() as calls:
            logits = model(x.detach().requires_grad_())
        if not calls or calls[0][0].numel() != x.shape[1:].numel():
            raise InputError("the thermometer must be a part of the model, and receive the images at their own size")
        return logits, [encoding for _, encoding in calls], calls[0][0]

    def _compute_encoding_gradient(self, loss: Tensor, encodings: list[Tensor]) -> Tensor:
        first, *others = (self.encoder.group_by_step(compute_gradient(loss, x, retain_graph=True)) for x in encodings)
        return sum(others, first).float()

    def _select_changes(
        self,
        images: Tensor,
        value_indices: Tensor,
        encoding: Tensor,
        descent: Tensor,
        count: Budget,
        excluded: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The ``count`` pixel indices with the largest first-order gain, and their best values.

        The gain of a level is the sum of ``descent`` over the steps below it, less that sum at the current level.
        """
        level_gains = [torch.zeros_like(descent[:, :, 0])]
        best, current = level_gains[0], level_gains[0].clone()
        for step, active in zip(descent.unbind(2), encoding.unbind(2), strict=True):
            level_gains.append(level_gains[-1] + step)
            best, current = best.maximum(level_gains[-1]), current.addcmul_(step, active)
        value_indices = value_indices.expand_as(images)
        gains = (best - current).flatten(1).gather(1, value_indices.flatten(1)).view(images.shape).sum(1).flatten(1)
        gains = gains if excluded is None else gains.masked_fill(excluded, -torch.inf)
        indices = select_largest(gains, count)
        selected = gather_pixels(value_indices, indices).flatten(1)
        choices = torch.stack([gain.flatten(1).gather(1, selected) for gain in level_gains], 2).argmax(2)
        return indices, self.levels.to(images, non_blocking=True)[choices].view(len(images), -1, indices.shape[1])


class GreedyLevels(EncodingAttack):
    """Sets the pixels with the largest first-order gain to their best levels.

    The first run minimises the soft margin. Later runs target the four likeliest wrong classes in turn, and after
    those start from random pixels. In a targeted attack, every later run does.

    Args:
        thermometer: The ``Thermometer`` inside the model. Layers in front of it are treated as the identity.
        steps: Gradient steps in each run.
        runs: Restarts.
        early_stop: Stop at the first adversarial example. Training minimises the margin instead.
        unit: ``"pixel"`` or ``"value"``.
    """

    def __init__(
        self,
        thermometer: DiscreteInput,
        *,
        steps: int = 15,
        runs: int = 9,
        early_stop: bool = True,
        unit: str = "pixel",
    ) -> None:
        super().__init__(thermometer, unit)
        self.steps, self.runs = validate_integer("steps", steps, 1), validate_integer("runs", runs, 1)
        self.early_stop = early_stop

    @torch.no_grad()
    def search(self, model: Classifier, images: Tensor, criterion: AttackCriterion, budget: Budget) -> Tensor:
        tracker = CandidateTracker(images, criterion, self.early_stop)
        logits, encodings, shape = self._forward_recorded(model, images)
        clean_encoding = self.encoder.group_by_step(encodings[0].detach()).float()
        value_indices = self.encoder.get_value_indices(shape).view(images.shape[1:])
        candidate_classes = criterion.rank_candidate_classes(logits, CANDIDATE_CLASS_COUNT)

        def perturb_images(direction: Tensor) -> Tensor:
            count = get_row_budget(budget, tracker.rows)
            changes = self._select_changes(images, value_indices, clean_encoding, direction, count)
            return scatter_pixels(images, *changes)

        for run in range(self.runs):
            descent = torch.zeros_like(clean_encoding)
            is_random = run > (0 if criterion.targeted else CANDIDATE_CLASS_COUNT)
            x = perturb_images(torch.randn_like(descent)) if is_random else images
            for step in range(self.steps):
                if run or step:
                    logits, encodings, _ = self._forward_recorded(model, x)
                with torch.enable_grad():
                    loss = tracker.criterion.compute_restart_loss(logits, candidate_classes, run)
                    gradient = self._compute_encoding_gradient(loss, encodings)
                descent.mul_(MOMENTUM).sub_(normalize_gradient(gradient))
                tracker.record(x, logits.detach())
                images, clean_encoding, descent, candidate_classes = tracker.drop_solved(
                    images, clean_encoding, descent, candidate_classes
                )
                if tracker.finished:
                    return tracker.best
                x = perturb_images(descent)
            tracker.record(x, model(x))
        return tracker.best


class LevelSearch(ClusterSearch):
    """:class:`ClusterSearch` with values drawn from ``levels``, given as fractions of the model's range."""

    def __init__(
        self, levels: Sequence[float], *, queries: int = 2000, share: float = 0.1, unit: str = "pixel"
    ) -> None:
        super().__init__(queries=queries, share=share, unit=unit)
        self.levels = list(levels)

    def propose(self, images: Tensor, indices: Tensor, slots: Tensor, proposal_state: Tensor) -> tuple[Tensor, Tensor]:
        moved, colours = super().propose(images, indices, slots, proposal_state)
        return moved, images.new_tensor(self.levels)[torch.randint_like(colours, len(self.levels), dtype=torch.int64)]
