"""Black-box patch attacks: they search over the position and content using only the model's outputs."""

import itertools
import math

import torch
from torch import Tensor

from l0defense.attacks.patch import Patch
from l0defense.attacks.search import AttackCriterion, CandidateTracker, Classifier
from l0defense.attacks.sparse_rs import sample_corners
from l0defense.attacks.window import (
    WindowAttack,
    compute_window_indices,
    find_changed_window,
    get_window_size,
    sample_window_corners,
)
from l0defense.utils.errors import InputError
from l0defense.utils.indexing import gather_pixels, scatter_pixels
from l0defense.utils.validation import validate_integer

MOVE_PERIOD = 5


class PatchScan(WindowAttack):
    """Tries a uniform square at each position of a grid: black, white and, as the queries allow, other RGB corners.

    Args:
        queries: The most model calls per image, and at least 2. The grid is the densest that fits.
    """

    def __init__(self, *, queries: int = 1200) -> None:
        super().__init__()
        self.queries = validate_integer("queries", queries, 2)

    @torch.no_grad()
    def search(self, model: Classifier, images: Tensor, criterion: AttackCriterion, budget: int) -> Tensor:
        tracker, size = CandidateTracker(images, criterion), get_window_size(budget, images)
        counts = [length - side + 1 for length, side in zip(images.shape[2:], size, strict=True)]
        stride = next(s for s in itertools.count(1) if 2 * math.prod(-(-n // s) for n in counts) <= self.queries)
        axes = [torch.linspace(0, n - 1, -(-n // stride), device=images.device).round().long() for n in counts]
        colours: list[tuple[int, ...]] = [(0,), (1,)]
        if images.shape[1] == 3:
            colours += list(itertools.product((0, 1), repeat=3))[1:-1]
        trials = itertools.product(colours, torch.cartesian_prod(*axes))
        for colour, corner in itertools.islice(trials, self.queries):
            indices = compute_window_indices(corner.expand(len(images), 2), size, images)
            values = images.new_tensor(colour)[:, None].expand(*images.shape[:2], indices.shape[1])
            candidates = scatter_pixels(images, indices, values)
            tracker.record(candidates, model(candidates))
            (images,) = tracker.drop_solved(images)
            if tracker.finished:
                break
        return tracker.best


def _offset_corners(corners: Tensor, radius: int, max_corner: Tensor) -> Tensor:
    return (corners + torch.randint_like(corners, -radius, radius + 1)).clamp(min=0).minimum(max_corner)


class PatchRS(WindowAttack):
    """The patch variant of Sparse-RS (Croce et al. 2022).

    One query in five moves the patch within a decreasing radius. Another, not in the paper, slides the window by one
    pixel and keeps the overlap in place. The others set a square of decreasing size inside the patch to a corner of
    the colour cube. ``starting_points``, given in the call, continues from another attack's patch.

    Args:
        queries: Model calls per image.
    """

    def __init__(self, *, queries: int = 2000) -> None:
        super().__init__()
        self.queries = validate_integer("queries", queries, 1)

    @torch.no_grad()
    def search(
        self,
        model: Classifier,
        images: Tensor,
        criterion: AttackCriterion,
        budget: int,
        starting_points: Tensor | None = None,
    ) -> Tensor:
        tracker, size = CandidateTracker(images, criterion), get_window_size(budget, images)
        if starting_points is None:
            corners = sample_window_corners(images, size)
            stripes = torch.rand(*images.shape[:2], 1, size[1], device=images.device).round().to(images.dtype)
            patches = stripes.repeat(1, 1, size[0], 1)
        else:
            corners = find_changed_window(images, starting_points, budget)
            patches = gather_pixels(starting_points, compute_window_indices(corners, size, images)).unflatten(2, size)
        max_corner = corners.new_tensor([length - side for length, side in zip(images.shape[2:], size, strict=True)])
        new_corners, new_patches = corners, patches
        for query in range(1, self.queries + 1):
            indices = compute_window_indices(new_corners, size, images)
            candidates = scatter_pixels(images, indices, new_patches.flatten(2))
            accepted = tracker.record(candidates, model(candidates))
            corners = torch.where(accepted[:, None], new_corners, corners)
            patches = torch.where(accepted[:, None, None, None], new_patches, patches)
            images, corners, patches = tracker.drop_solved(images, corners, patches)
            if tracker.finished:
                break
            new_corners, new_patches, remaining = corners, patches, 1 - query / self.queries
            if query % MOVE_PERIOD == 1:
                new_corners = _offset_corners(corners, 1, max_corner)
                canvas = scatter_pixels(
                    torch.rand_like(images).round_(), compute_window_indices(corners, size, images), patches.flatten(2)
                )
                new_patches = gather_pixels(canvas, compute_window_indices(new_corners, size, images)).view_as(patches)
            elif query % MOVE_PERIOD == 0:
                radius = max(1, round(0.75 * max(images.shape[2:]) * remaining**2))
                new_corners = _offset_corners(corners, radius, max_corner)
            else:
                square = get_window_size(max(1, round(0.6 * budget * remaining**4)), patches)
                indices = compute_window_indices(sample_window_corners(patches, square), square, patches)
                current = gather_pixels(patches, indices)
                new_patches = scatter_pixels(patches, indices, sample_corners(current.mean(2, True)).expand_as(current))
        return tracker.best


class PastedPatch(WindowAttack):
    """Pastes a fixed :class:`Patch` at up to ``tries`` random positions, and stops at the first success."""

    def __init__(self, patch: Patch, *, tries: int = 1) -> None:
        super().__init__()
        self.patch, self.tries = patch, validate_integer("tries", tries, 1)

    @torch.no_grad()
    def search(self, model: Classifier, images: Tensor, criterion: AttackCriterion, budget: int) -> Tensor:
        if budget < self.patch.size:
            raise InputError(f"the patch is {self.patch.size} pixels across; choose epsilons >= {self.patch.size}")
        candidates, rows = self.patch.paste(images), torch.arange(len(images), device=images.device)
        for _ in range(self.tries - 1):
            rows = rows[~criterion[rows].is_satisfied(model(candidates[rows]))]
            if not len(rows):
                break
            candidates[rows] = self.patch.paste(images[rows])
        return candidates
