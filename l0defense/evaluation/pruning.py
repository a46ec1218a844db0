"""Shrinking a sparse adversarial example, using only the model's outputs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from l0defense.attacks.distance import L0Distance
from l0defense.attacks.search import AttackCriterion
from l0defense.evaluation.model_under_attack import ModelUnderAttack, QueryCounter
from l0defense.evaluation.results import BLACK_BOX
from l0defense.evaluation.stages import judge_candidates

MAX_GROUP_COUNT = 64  # More changed positions than this are restored in groups.


class PrunedExamples(NamedTuple):
    adversarials: Tensor
    predictions: Tensor
    starting_points: Tensor
    """Each adversarial example without its least important group of changes."""
    margins: Tensor
    """Of ``starting_points``."""


@dataclass
class Pruner:
    """Restores changed positions to their clean values for as long as the criterion stays satisfied."""

    model: ModelUnderAttack
    distance: L0Distance
    batch_size: int
    query_count: int = 0

    def _assign_groups(self, clean: Tensor, perturbed: Tensor) -> tuple[Tensor, Tensor]:
        """A group index for each value, or -1 at an unchanged position, and the number of groups in each image."""
        grid = self.distance.view_as_grid(perturbed != clean)
        changed = grid.any(1).flatten(1)
        sizes = changed.sum(1, keepdim=True).clamp(min=1)
        counts = sizes.clamp(max=MAX_GROUP_COUNT)
        groups = ((changed.cumsum(1) - 1) * counts // sizes).masked_fill(~changed, -1).to(torch.int8)
        return groups.view_as(grid[:, :1]).expand_as(grid).reshape(clean.shape), counts[:, 0]

    def _restore_groups(self, clean: Tensor, perturbed: Tensor, groups: Tensor, selected: Tensor) -> Tensor:
        return torch.where(groups == selected.view(-1, *[1] * (clean.ndim - 1)), clean, perturbed)

    def _compute_margins(
        self, clean: Tensor, perturbed: Tensor, groups: Tensor, counts: Tensor, criterion: AttackCriterion
    ) -> Tensor:
        """The margin without each group, as ``(N, MAX_GROUP_COUNT)``. It is NaN for a group that does not exist."""
        counter = QueryCounter(self.model, BLACK_BOX, clean.dtype)
        margins = torch.full((len(clean), MAX_GROUP_COUNT), torch.nan, device=clean.device)
        pairs = (torch.arange(MAX_GROUP_COUNT, device=clean.device) < counts[:, None]).nonzero()
        for chunk in pairs.split(self.batch_size):
            rows, selected = chunk.unbind(1)
            logits = counter(self._restore_groups(clean[rows], perturbed[rows], groups[rows], selected))
            margins[rows, selected] = criterion[rows].compute_margin(logits).float()
        self.query_count += len(pairs)
        return margins

    @torch.no_grad()
    def prune(
        self, clean: Tensor, adversarials: Tensor, predictions: Tensor, criterion: AttackCriterion
    ) -> PrunedExamples:
        result = PrunedExamples(
            adversarials.clone(), predictions.clone(), clean.clone(), torch.zeros_like(predictions, dtype=torch.float)
        )
        rows = torch.arange(len(clean), device=clean.device)
        while len(rows):
            images, current = clean[rows], result.adversarials[rows]
            groups, counts = self._assign_groups(images, current)
            margins, order = self._compute_margins(images, current, groups, counts, criterion[rows]).sort(stable=True)
            result.starting_points[rows] = self._restore_groups(images, current, groups, order[:, 0])
            result.margins[rows], has_shrunk = margins[:, 0], torch.zeros_like(rows, dtype=torch.bool)
            # The last group is kept, so that a randomised model's clean image is never the result.
            for rank in range(int(torch.minimum((margins <= 0).sum(1), counts - 1).max())):
                subset = ((margins[:, rank] <= 0) & (rank < counts - 1)).nonzero()[:, 0]
                trials = self._restore_groups(images[subset], current[subset], groups[subset], order[subset, rank])
                classes, satisfied = judge_candidates(self.model, trials, criterion[rows[subset]])
                self.query_count += len(subset)
                subset = subset[satisfied]
                current[subset], has_shrunk[subset] = trials[satisfied], True
                result.predictions[rows[subset]] = classes[satisfied]
            result.adversarials[rows] = current
            rows = rows[has_shrunk]
        return result
