"""L0 budgets that differ between the images of a batch.

Each image has as many slots as the largest budget. The slots beyond its own budget repeat its earlier ones.
"""

import torch
from torch import Tensor

type Budget = int | Tensor
"""One count for all images, or an int64 tensor with a count of at least 1 for each."""


def get_slot_count(budget: Budget) -> int:
    return int(budget.max()) if isinstance(budget, Tensor) else budget


def get_row_budget(budget: Budget, rows: Tensor) -> Budget:
    return budget[rows] if isinstance(budget, Tensor) else budget


def mark_surplus_slots(slot_count: int, budget: Budget, device: torch.device) -> Tensor:
    """Whether each slot exceeds the budget, as ``(N or 1, slot_count)``."""
    return torch.arange(slot_count, device=device) >= torch.as_tensor(budget, device=device).view(-1, 1)


def fill_surplus_slots(slots: Tensor, budget: Budget) -> Tensor:
    """Along the last axis of ``(N, ..., slots)``, repeat the first ``budget`` entries in place of the others."""
    if not isinstance(budget, Tensor):
        return slots
    sources = torch.arange(slots.shape[-1], device=slots.device) % budget.view(-1, *[1] * (slots.ndim - 1))
    return slots.gather(-1, sources.expand_as(slots))


def select_largest(scores: Tensor, budget: Budget) -> Tensor:
    """The indices of each row's ``budget`` largest scores."""
    return fill_surplus_slots(scores.topk(get_slot_count(budget), sorted=isinstance(budget, Tensor)).indices, budget)
