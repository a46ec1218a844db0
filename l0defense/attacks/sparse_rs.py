"""Sparse-RS (Croce et al. 2022): random search that needs no gradients."""

import bisect

import torch
from torch import Tensor

from l0defense.attacks.base import BudgetAttack
from l0defense.attacks.budgets import (
    Budget,
    fill_surplus_slots,
    get_row_budget,
    get_slot_count,
    mark_surplus_slots,
    select_largest,
)
from l0defense.attacks.search import AttackCriterion, CandidateTracker, Classifier, Monitor
from l0defense.utils.indexing import gather_pixels, scatter_pixels
from l0defense.utils.validation import validate_integer, validate_number

# The paper's schedule: from each fraction of the queries on, ``share`` is divided by the next divisor.
_MILESTONES = (0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
_DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)
# A model call has a fixed cost. Once few proposals are accepted, a small batch tries several for each image at once.
MIN_CALL_VALUES, MAX_PARALLEL_PROPOSALS, QUERIES_PER_PARALLEL_PROPOSAL = 40_000, 16, 60
LOSS_UPDATE_RATE = 0.2


def sample_corners(current: Tensor) -> Tensor:
    """Random corners of the colour cube for pixels shaped ``(N, channels, count)``, never the nearest one."""
    if current.shape[1] == 1:
        chance = (current - 0.5).abs().mul_(2).add_(0.5)  # At 0.5, both corners are equally likely.
        return ((current < 0.5) == (torch.rand_like(current) < chance)).to(current.dtype)
    sampled = torch.rand_like(current).round_()
    return torch.where((sampled == current.round()).all(1, keepdim=True), 1 - sampled, sampled)


def initialize_indices(images: Tensor, starting_points: Tensor | None, budget: Budget) -> Tensor:
    """The pixel indices that ``starting_points`` changes, and random ones for the rest of the budget."""
    priority = torch.rand_like(images[:, 0]).flatten(1)
    if starting_points is not None:
        priority += (starting_points != images).any(1).flatten(1)
    return priority.topk(get_slot_count(budget)).indices


def _update_losses(losses: Tensor, slots: Tensor, changes: Tensor) -> None:
    """Update ``losses`` in place. ``slots`` is ``(copies, N, count)``, and the margin ``changes`` ``(copies, N)``."""
    for moved, change in zip(slots, changes.nan_to_num(0, 0, 0) / slots.shape[2], strict=True):
        losses.scatter_(1, moved, losses.gather(1, moved).lerp_(change[:, None], LOSS_UPDATE_RATE))


class SparseRS(BudgetAttack):
    """Moves a decreasing fraction of the changed pixels at random, and accepts a move if the margin does not rise.

    ``starting_points``, given in the call, continues from another attack's best candidates.

    Args:
        queries: Candidates per image.
        share: Twice the fraction of the pixels that move in the first step.
        unit: ``"pixel"`` or ``"value"``.
    """

    rank_exponent = 0.0
    """A changed pixel is moved with a weight of ``rank ** -rank_exponent``. Rank 1 has been the cheapest to move."""

    def __init__(self, *, queries: int = 5000, share: float = 0.8, unit: str = "pixel") -> None:
        super().__init__(unit)
        self.queries, self.share = validate_integer("queries", queries, 1), validate_number("share", share, 0, 1)

    def search(
        self,
        model: Classifier,
        images: Tensor,
        criterion: AttackCriterion,
        budget: Budget,
        starting_points: Tensor | None = None,
        monitor: Monitor | None = None,
    ) -> Tensor:
        tracker, proposal_state = CandidateTracker(images, criterion, monitor=monitor), self.prepare_proposals(images)
        indices = fill_surplus_slots(initialize_indices(images, starting_points, budget), budget)
        colours = (
            sample_corners(gather_pixels(images, indices))
            if starting_points is None
            else gather_pixels(starting_points, indices)
        )
        tracker.record(first := scatter_pixels(images, indices, colours), model(first))
        # For each slot, the running mean of the rise in the margin when its pixel was moved.
        losses = torch.zeros_like(indices, dtype=tracker.margins.dtype)
        losses.masked_fill_(mark_surplus_slots(indices.shape[1], budget, indices.device), torch.inf)
        while (query := tracker.step_count) < self.queries:
            state = tracker.drop_solved(images, indices, colours, losses, proposal_state)
            images, indices, colours, losses, proposal_state = state
            if tracker.finished:
                break
            limits = (MIN_CALL_VALUES // images.numel(), query // QUERIES_PER_PARALLEL_PROPOSAL, self.queries - query)
            copies = max(1, min(*limits, MAX_PARALLEL_PROPOSALS))
            rows = torch.arange(len(images), device=images.device)
            repeated = rows.repeat(copies) if copies > 1 else slice(None)
            slots, new_indices, new_colours, candidates = self._create_candidates(
                query, get_row_budget(budget, tracker.rows[repeated]), *(tensor[repeated] for tensor in state)
            )
            logits = model(candidates)
            margins = tracker.criterion[repeated].compute_margin(logits).to(losses.dtype).view(copies, -1)
            if self.rank_exponent:
                _update_losses(losses, slots.view(copies, len(images), -1), margins - tracker.margins)
            best = margins.argmin(0) * len(images) + rows if copies > 1 else repeated
            accepted = tracker.record(candidates[best], logits[best], copies)[:, None]
            indices = torch.where(accepted, new_indices[best], indices)
            colours = torch.where(accepted[:, None], new_colours[best], colours)
        return tracker.best

    def _create_candidates(
        self,
        query: int,
        budget: Budget,
        images: Tensor,
        indices: Tensor,
        colours: Tensor,
        losses: Tensor,
        proposal_state: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The slots that move, and the indices, colours and images after the move."""
        share = self.share / _DIVISORS[bisect.bisect(_MILESTONES, query / self.queries)]
        count = (share * budget).long().clamp_(min=1) if isinstance(budget, Tensor) else max(1, int(share * budget))
        delays = torch.empty_like(losses).exponential_()  # The smallest are a weighted sample without replacement.
        if self.rank_exponent:
            delays *= losses.argsort(dim=1, stable=True).argsort(1).add_(1) ** self.rank_exponent
        slots = select_largest(delays.neg_().masked_fill_(losses == torch.inf, -torch.inf), count)
        moved, values = (fill_surplus_slots(x, count) for x in self.propose(images, indices, slots, proposal_state))
        indices = fill_surplus_slots(indices.scatter(1, slots, moved), budget)
        colours = fill_surplus_slots(colours.scatter(2, slots[:, None].expand_as(values), values), budget)
        return slots, indices, colours, scatter_pixels(images, indices, colours)

    def prepare_proposals(self, images: Tensor) -> Tensor:
        """Per-image state for ``propose``, computed once."""
        return images.new_empty(len(images), 0)

    def propose(self, images: Tensor, indices: Tensor, slots: Tensor, proposal_state: Tensor) -> tuple[Tensor, Tensor]:
        """New indices and colours for the changed pixels in ``slots``."""
        moved = torch.randint_like(slots, images.shape[2:].numel())
        return moved, sample_corners(gather_pixels(images, moved))
