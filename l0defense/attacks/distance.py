"""The L0 distance, in pixels or in channel values."""

from typing import Any

import eagerpy as ep
import torch
from foolbox.distances import Distance
from torch import Tensor

from l0defense.utils.errors import InputError
from l0defense.utils.validation import validate_choice


def validate_count(epsilon: float) -> int:
    if not (epsilon >= 0 and float(epsilon).is_integer()):
        raise InputError(f"epsilons={epsilon} is not a count; an L0 budget is a whole number, 0 or more")
    return int(epsilon)


class L0Distance(Distance):
    """Counts changed pixels (``unit="pixel"``: all channels together) or changed values (``"value"``)."""

    def __init__(self, unit: str = "pixel") -> None:
        self.unit: str = validate_choice("unit", unit, ("pixel", "value"))

    def __repr__(self) -> str:
        return f"L0Distance({self.unit!r})"

    def view_as_grid(self, x: Tensor) -> Tensor:
        """View a batch as ``(N, channels, rows, columns)``, so that each position costs one."""
        channels = x.shape[1] if self.unit == "pixel" and x.ndim > 2 else 1
        return x.reshape(len(x), channels, x.shape[1:].numel() // channels // x.shape[-1], x.shape[-1])

    def __call__(self, reference: Any, perturbed: Any) -> Any:
        x, restore_type = ep.astensor_(reference)
        changed = self.view_as_grid(x.raw != ep.astensor(perturbed).raw).any(1)
        return restore_type(ep.astensor(changed.sum((1, 2))))

    def clip_perturbation(self, references: Any, perturbed: Any, epsilon: float) -> Any:
        """Revert all but the ``epsilon`` largest changes."""
        x, restore_type = ep.astensor_(references)
        clean, changed = self.view_as_grid(x.raw), self.view_as_grid(ep.astensor(perturbed).raw)
        sizes = (changed - clean).abs().sum(1, keepdim=True)
        keep = mask_largest(sizes.flatten(2), validate_count(epsilon)).view(sizes.shape)
        return restore_type(ep.astensor(torch.where(keep, changed, clean).view(x.shape)))


def mask_largest(scores: Tensor, count: int) -> Tensor:
    """Mark the ``count`` largest scores along the last axis."""
    chosen = scores.topk(min(count, scores.shape[-1]), sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, chosen, True)
