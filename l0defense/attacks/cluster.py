"""Random search adapted to defences that flag outlying pixels."""

import torch
from torch import Tensor
from torch.nn import functional

from l0defense.attacks.sparse_rs import SparseRS, sample_corners
from l0defense.utils.indexing import gather_pixels

EDGE_SAMPLE_COUNT = 1024
NEIGHBOUR_DRAWS = 3  # Of these, the first that is not already a changed pixel is proposed.


class ClusterSearch(SparseRS):
    """:class:`SparseRS` with spatially correlated proposals.

    An isolated extreme pixel in a flat region is the easiest to flag. This search grows clusters and strokes
    from the changed pixels, favours the image's edges, and tries partial changes, which can stay
    under a flagging threshold. It reads only the model's outputs, so it applies to any model. It mostly moves the
    changed pixels that contribute least, as estimated from its earlier queries.
    """

    rank_exponent = 1.5

    def __init__(self, *, queries: int = 2000, share: float = 0.8, unit: str = "pixel") -> None:
        super().__init__(queries=queries, share=share, unit=unit)

    def prepare_proposals(self, images: Tensor) -> Tensor:
        """Pixel indices sampled in proportion to the local contrast."""
        contrast = functional.max_pool2d(images, 3, 1, 1) + functional.max_pool2d(-images, 3, 1, 1)
        return torch.multinomial(contrast.sum(1).flatten(1).float() + 0.02, EDGE_SAMPLE_COUNT, replacement=True)

    def propose(self, images: Tensor, indices: Tensor, slots: Tensor, proposal_state: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = images.shape[2:]
        kind, softness, strength = torch.rand((3, *slots.shape), device=slots.device)
        draws = slots.repeat(1, NEIGHBOUR_DRAWS)
        anchor = indices.gather(1, torch.randint_like(draws, indices.shape[1]))
        row_offset, column_offset = torch.randint(-1, 2, (2, *draws.shape), device=slots.device)
        adjacent = (anchor // columns + row_offset).clamp_(0, rows - 1) * columns + (
            anchor % columns + column_offset
        ).clamp_(0, columns - 1)
        is_changed = torch.zeros_like(images[:, 0], dtype=torch.uint8).flatten(1).scatter_(1, indices, 1)
        first_free = is_changed.gather(1, adjacent).unflatten(1, (NEIGHBOUR_DRAWS, -1)).argmin(1, keepdim=True)
        adjacent = adjacent.unflatten(1, (NEIGHBOUR_DRAWS, -1)).gather(1, first_free)[:, 0]
        on_edge = proposal_state.gather(1, torch.randint_like(slots, EDGE_SAMPLE_COUNT))
        moved = torch.where(kind < 0.5, adjacent, torch.where(kind < 0.9, on_edge, indices.gather(1, slots)))
        current = gather_pixels(images, moved)
        partial = (softness < 0.3) | (kind >= 0.9)
        return moved, torch.lerp(
            current, sample_corners(current), torch.where(partial, 0.1 + 0.9 * strength, 1)[:, None].to(current.dtype)
        )
