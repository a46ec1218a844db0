"""Rectangular windows at a different position in each image, and the base class of the patch attacks."""

from typing import Any

import eagerpy as ep
import torch
from torch import Tensor

from l0defense.attacks.base import BudgetAttack
from l0defense.attacks.distance import L0Distance, validate_count
from l0defense.threats import PatchThreat
from l0defense.transforms.windows import sum_windows
from l0defense.utils.indexing import gather_pixels, scatter_pixels


def get_window_size(side: int, images: Tensor) -> tuple[int, int]:
    """The height and width of a square window, cropped to the images."""
    return min(side, images.shape[2]), min(side, images.shape[3])


def sample_window_corners(images: Tensor, size: tuple[int, int]) -> Tensor:
    """A uniformly random top left corner for each image, as ``(N, 2)``."""
    counts = [length - side + 1 for length, side in zip(images.shape[2:], size, strict=True)]
    return torch.stack([torch.randint(count, (len(images),), device=images.device) for count in counts], 1)


def find_maximum_window(weights: Tensor, side: int) -> Tensor:
    """The top left corner, as ``(N, 2)``, of the window with the largest sum in each of ``(N, 1, H, W)``."""
    sums = sum_windows(weights, side)
    index = sums.flatten(1).argmax(1)
    return torch.stack([index // sums.shape[3], index % sums.shape[3]], 1)


def find_changed_window(images: Tensor, perturbed: Tensor, side: int) -> Tensor:
    """The top left corner of the window that contains the most changed pixels."""
    return find_maximum_window((perturbed != images).any(1, keepdim=True).float(), side)


def compute_window_indices(corners: Tensor, size: tuple[int, int], images: Tensor) -> Tensor:
    """The flat pixel indices of each window, as ``(N, height * width)``."""
    rows, columns = (corners[:, axis, None] + torch.arange(size[axis], device=corners.device) for axis in (0, 1))
    return (rows[:, :, None] * images.shape[3] + columns[:, None]).flatten(1)


class WindowDistance(L0Distance):
    """The side of the smallest square that contains every change."""

    def __repr__(self) -> str:
        return "WindowDistance()"

    def __call__(self, reference: Any, perturbed: Any) -> Any:
        x, restore_type = ep.astensor_(reference)
        sides = PatchThreat(1).measure(self.view_as_grid(x.raw), self.view_as_grid(ep.astensor(perturbed).raw))
        return restore_type(ep.astensor(sides))

    def clip_perturbation(self, references: Any, perturbed: Any, epsilon: float) -> Any:
        """Revert the changes outside the window that contains most of them."""
        x, restore_type = ep.astensor_(references)
        clean, changed = self.view_as_grid(x.raw), self.view_as_grid(ep.astensor(perturbed).raw)
        side = validate_count(epsilon)
        corners = find_changed_window(clean, changed, max(side, 1))
        indices = compute_window_indices(corners, get_window_size(side, clean), clean)
        return restore_type(ep.astensor(scatter_pixels(clean, indices, gather_pixels(changed, indices)).view(x.shape)))


class WindowAttack(BudgetAttack):
    """An attack confined to one square window of each image. The budget is the window's side."""

    def __init__(self) -> None:
        self._distance = WindowDistance()
