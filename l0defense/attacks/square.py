"""Square Attack (Andriushchenko, Croce, Flammarion and Hein 2020): random search for L2 and L-infinity threats."""

import bisect
import math

import torch
from torch import Tensor
from torch.nn import functional

from l0defense.attacks.dense import LpAttack
from l0defense.attacks.distance import L0Distance
from l0defense.attacks.search import AttackCriterion, CandidateTracker, Classifier, normalize_gradient
from l0defense.attacks.window import compute_window_indices, sample_window_corners
from l0defense.threats import Bounds, expand_per_image, promote_to_float32
from l0defense.utils.indexing import gather_pixels, scatter_pixels
from l0defense.utils.validation import validate_integer

# The paper's schedule: the window's area halves at each of these fractions of the queries.
_MILESTONES = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
_ADDITIVE_FRACTION = 0.5


def _sample_signs(like: Tensor, *shape: int) -> Tensor:
    return 2 * torch.randint(2, shape, device=like.device).to(like.dtype) - 1


def _rescale(delta: Tensor, norm: float) -> Tensor:
    return norm * normalize_gradient(delta)


def _create_dipole(height: int, width: int) -> Tensor:
    """A window of L2 norm 1 with two peaks of opposite sign, stacked along a random axis."""

    def create_peak(rows: int, columns: int) -> Tensor:
        row_distance, column_distance = ((torch.arange(side) - side // 2).abs() for side in (rows, columns))
        distance = row_distance[:, None].maximum(column_distance)
        ring_weights = 1 / torch.arange(1, max(rows, columns) // 2 + 2).square()
        return ring_weights.flip(0).cumsum(0).flip(0)[distance]

    transposed = bool(torch.rand(()) < 0.5)
    rows, columns = (width, height) if transposed else (height, width)
    dipole = torch.cat([create_peak(rows // 2, columns), -create_peak(rows - rows // 2, columns)])
    return (dipole.T if transposed else dipole) / dipole.norm()


class _LinfProposals:
    """Every value is at a vertex of the ball; a proposal gives one window a random sign in each channel."""

    initial_area = 0.8

    @staticmethod
    def initialize(images: Tensor, budget: float) -> Tensor:
        return budget * _sample_signs(images, *images.shape[:2], 1, images.shape[3]).expand_as(images).contiguous()

    @staticmethod
    def propose(delta: Tensor, size: tuple[int, int], budget: float) -> Tensor:
        indices = compute_window_indices(sample_window_corners(delta, size), size, delta)
        current = gather_pixels(delta, indices)
        values = budget * _sample_signs(delta, *delta.shape[:2], 1).expand_as(current)
        unchanged = (values * current > 0).flatten(1).all(1)
        return scatter_pixels(delta, indices, torch.where(expand_per_image(unchanged, values), -values, values))


class _L2Proposals:
    """A proposal moves the energy of one window, and any unused budget, into another.

    That cannot move energy between channels or in small amounts, so half of the proposals instead add to one window
    and rescale the whole perturbation. Those are not in the paper.
    """

    initial_area = 0.1

    @staticmethod
    def initialize(images: Tensor, budget: float) -> Tensor:
        height, width = images.shape[2:]
        tile = _create_dipole(math.ceil(height / 5), math.ceil(width / 5)).to(images)
        delta = torch.kron(_sample_signs(images, *images.shape[:2], 5, 5), tile.contiguous())[..., :height, :width]
        return _rescale(delta, budget)

    @staticmethod
    def propose(delta: Tensor, size: tuple[int, int], budget: float) -> Tensor:
        target, source = (compute_window_indices(sample_window_corners(delta, size), size, delta) for _ in range(2))
        current = gather_pixels(delta, target)
        dipoles = _sample_signs(delta, *delta.shape[:2], 1) * _create_dipole(*size).to(delta).flatten()
        if torch.rand(()) < _ADDITIVE_FRACTION:
            typical_norm = budget * math.sqrt(target.shape[1] / delta[0].numel())
            return _rescale(scatter_pixels(delta, target, current + typical_norm * dipoles / 2), budget)
        both = torch.cat([target, source], 1)
        rest = scatter_pixels(delta, both, delta.new_zeros(*delta.shape[:2], both.shape[1]))
        energy, rest_energy = (x.square().sum((2, 3)) for x in (delta, rest))
        unused = (budget**2 - energy.sum(1, keepdim=True)).clamp(min=0) / delta.shape[1]
        direction = functional.normalize(dipoles + functional.normalize(current, dim=2), dim=2)
        return scatter_pixels(rest, target, direction * (unused + energy - rest_energy).clamp(min=0).sqrt()[..., None])


class SquareAttack(LpAttack):
    """Changes one random window of decreasing size per query, and accepts it if the margin does not rise.

    Args:
        norm: ``"linf"`` or ``"l2"``.
        queries: Model calls per image.
    """

    def __init__(self, norm: str = "linf", *, queries: int = 5000) -> None:
        super().__init__(norm)
        self.queries = validate_integer("queries", queries, 1)
        self._proposals: type[_LinfProposals | _L2Proposals] = _LinfProposals if norm == "linf" else _L2Proposals

    @torch.no_grad()
    def search(
        self, model: Classifier, images: Tensor, criterion: AttackCriterion, budget: float, bounds: Bounds = (0, 1)
    ) -> Tensor:
        threat, tracker = self.threat_type(budget), CandidateTracker(images, criterion)
        grid = promote_to_float32(L0Distance().view_as_grid(images))
        height, width = grid.shape[2:]
        delta = proposal = self._proposals.initialize(grid, budget)
        for query in range(1, self.queries + 1):
            candidates = threat.project(images, (grid + proposal).view(images.shape), bounds)
            accepted = tracker.record(candidates, model(candidates))
            # An L2 perturbation keeps only what the bounds allow, so that the rest of the budget is used again.
            proposal = proposal if threat.order == torch.inf else candidates.view(grid.shape) - grid
            delta = torch.where(expand_per_image(accepted, delta), proposal, delta)
            images, grid, delta = tracker.drop_solved(images, grid, delta)
            if tracker.finished:
                break
            area = self._proposals.initial_area * height * width / 2 ** bisect.bisect(_MILESTONES, query / self.queries)
            side = max(1, round(math.sqrt(area)))
            proposal = self._proposals.propose(delta, (min(side, height), min(side, width)), budget)
        return tracker.best
