"""Local search on a discrete encoding, for candidates that other attacks left near the decision boundary."""

import torch
from torch import Tensor

from l0defense.attacks.budgets import (
    Budget,
    fill_surplus_slots,
    get_row_budget,
    get_slot_count,
)
from l0defense.attacks.levels import EncodingAttack
from l0defense.attacks.search import AttackCriterion, CandidateTracker, Classifier
from l0defense.attacks.sparse_rs import initialize_indices
from l0defense.protocols import DiscreteInput
from l0defense.utils.indexing import gather_pixels, scatter_pixels
from l0defense.utils.validation import validate_integer

MAX_SWAPS_PER_ROUND = 32


class LevelSwaps(EncodingAttack):
    """Selects the untried pixel with the largest first-order gain, and queries its swap with each changed pixel.

    ``starting_points``, given in the call, continues from another attack's best candidates.

    Args:
        thermometer: The ``Thermometer`` inside the model. Layers in front of it are treated as the identity.
        rounds: Pixels to try. Each takes one gradient, and one query per changed pixel, up to 32.
        unit: ``"pixel"`` or ``"value"``.
    """

    def __init__(self, thermometer: DiscreteInput, *, rounds: int = 30, unit: str = "pixel") -> None:
        super().__init__(thermometer, unit)
        self.rounds = validate_integer("rounds", rounds, 1)

    @torch.no_grad()
    def search(
        self,
        model: Classifier,
        images: Tensor,
        criterion: AttackCriterion,
        budget: Budget,
        starting_points: Tensor | None = None,
    ) -> Tensor:
        tracker, x = CandidateTracker(images, criterion), images if starting_points is None else starting_points
        indices = fill_surplus_slots(initialize_indices(images, x, budget), budget)
        x = scatter_pixels(images, indices, gather_pixels(x, indices))
        tried = torch.zeros_like(images[:, 0], dtype=torch.bool).flatten(1)
        tracker.record(x, model(x))
        for _ in range(self.rounds):
            images, x, indices, tried = tracker.drop_solved(images, x, indices, tried)
            if tracker.finished:
                break
            logits, encodings, shape = self._forward_recorded(model, x)
            with torch.enable_grad():
                descent = -self._compute_encoding_gradient(tracker.criterion.compute_margin(logits), encodings)
            encoding, value_indices = (
                self.encoder.group_by_step(encodings[0].detach()),
                self.encoder.get_value_indices(shape),
            )
            move, colour = self._select_changes(x, value_indices.view(x.shape[1:]), encoding, descent, 1, tried)
            added, previous_indices = scatter_pixels(x, move, colour), indices
            tried.scatter_(1, move, True)
            row_budget = get_row_budget(budget, tracker.rows)
            for slot in torch.randperm(get_slot_count(row_budget))[:MAX_SWAPS_PER_ROUND].tolist():
                slots = torch.full_like(move[:, 0], slot) % row_budget
                trial = fill_surplus_slots(previous_indices.scatter(1, slots[:, None], move), row_budget)
                candidates = scatter_pixels(images, trial, gather_pixels(added, trial))
                accepted = tracker.record(candidates, model(candidates))
                indices = torch.where(accepted[:, None], trial, indices)
            x = tracker.best[tracker.rows]
        return tracker.best
