"""Impulse noise removal that adapts to each image."""

import torch
from torch import Tensor

from l0defense.layers.base import Defence
from l0defense.recovery.impulse_density import classify_pixels, count_pixel_classes, estimate_densities
from l0defense.recovery.impulses import remove_impulses
from l0defense.recovery.signals import apply_batched, apply_straight_through, apply_where, check_unit_range
from l0defense.utils.errors import InputError
from l0defense.utils.validation import MAX_ITERATION_COUNT, validate_integer


def _replace_non_finite(x: Tensor) -> Tensor:
    return torch.where(x.isfinite(), x, 0).detach().contiguous()


class ImpulseRepair(Defence):
    """Estimate each image's density of impulse noise, and replace only the impulses, by sparse recovery.

    An image in which no noise is found is returned unchanged. Values must be in [0, 1]; NaN and infinity are always
    replaced. The gradient is the identity (BPDA). The noise is assumed to be random: against an attacker, use
    :class:`Repair`.

    Args:
        iterations: Of the detection, and then of the sparse recovery. At most 100,000.

    Shape:
        - Input: ``(N, C, H, W)`` or ``(C, H, W)``.
        - Output: the shape and dtype of the input.

    >>> clean = torch.linspace(0.2, 0.6, 32).repeat(3, 32, 1)
    >>> noisy = clean.clone()
    >>> noisy[:, 10, 20] = 1
    >>> (ImpulseRepair()(noisy) != noisy).any(0).nonzero().tolist(), torch.equal(ImpulseRepair()(clean), clean)
    ([[10, 20]], True)
    """

    def __init__(self, iterations: int = 4) -> None:
        super().__init__()
        self.iterations = validate_integer("iterations", iterations, 1, MAX_ITERATION_COUNT)

    def compute_statistics(self, x: Tensor, region: tuple[slice, slice] = (slice(None), slice(None))) -> Tensor:
        """Return a histogram of the rows and columns ``region`` of a batch. Those of disjoint regions can be added."""
        return count_pixel_classes(classify_pixels(_replace_non_finite(x))[:, :, region[0], region[1]])

    def apply_statistics(self, x: Tensor, statistics: Tensor) -> Tensor:
        """Repair a batch of images, or of tiles, given the :meth:`compute_statistics` of the whole images."""
        finite, is_missing, densities = _replace_non_finite(x), ~x.isfinite(), estimate_densities(statistics)
        check_unit_range(finite, "ImpulseRepair")
        is_corrupt = (densities > 0).any(1) | is_missing.flatten(1).any(1)

        def repair(images: Tensor, mask: Tensor, image_densities: Tensor) -> list[Tensor]:
            return [remove_impulses(images, mask, image_densities, self.iterations)]

        return apply_where(is_corrupt, repair, [finite, is_missing, densities], [finite])[0]

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            raise InputError("ImpulseRepair unrolls to too large a graph and cannot be exported; choose Repair")
        repair = _repair_operator if torch.compiler.is_dynamo_compiling() else _repair_batch
        (y,) = apply_batched(lambda batch: [repair(batch.detach(), self.iterations)], x, dims=2)
        return apply_straight_through(y, x)


def _repair_batch(x: Tensor, iterations: int) -> Tensor:
    layer = ImpulseRepair(iterations)
    return layer.apply_statistics(x, layer.compute_statistics(x)).contiguous()


# As an operator, the layer skips clean images under torch.compile too, and adds one node to the graph, not thousands.
_repair_operator = torch.library.custom_op("l0defense::repair_impulses", _repair_batch, mutates_args=())
_repair_operator.register_fake(lambda x, iterations: x.new_empty(x.shape))
