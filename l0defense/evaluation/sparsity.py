"""Choosing k and t from the user's own images."""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from l0defense.attacks.sparse_rs import sample_corners
from l0defense.data import Images
from l0defense.layers import Compress, Repair
from l0defense.recovery.solver import check_block
from l0defense.utils.errors import InputError
from l0defense.utils.indexing import gather_pixels, scatter_pixels
from l0defense.utils.logits import compute_logits
from l0defense.utils.modules import use_eval_mode
from l0defense.utils.rng import seed_rng
from l0defense.utils.validation import validate_integer

K_FRACTIONS = (0.0125, 0.025, 0.05, 0.1, 0.2, 0.4)
T_FACTORS = (1.5, 2, 3)  # Above the budget, because the layer also flags real detail.
SOFT_T_FACTORS = (2, 3, 5)  # The soft update keeps part of the detail that it flags.
ACCURACY_TOLERANCE = 0.01
BATCH_PIXELS = 200_000


class SparsityCell(NamedTuple):
    k: int
    t: int
    energy: float
    """The fraction of the squared norm that k coefficients keep."""
    accuracy: float
    """On clean images."""
    error: float
    """The relative L2 error after random pixels are corrupted."""


class SparsityChoice(NamedTuple):
    pixels: int
    bare_accuracy: float
    cells: list[SparsityCell]
    suggestion: SparsityCell


def _corrupt_pixels(images: Tensor, count: int) -> Tensor:
    indices = torch.rand_like(images[:, 0]).flatten(1).topk(count).indices
    return scatter_pixels(images, indices, sample_corners(gather_pixels(images, indices)))


@torch.no_grad()
def choose_sparsity(
    classifier: nn.Module,
    images: Images,
    pixels: int = 12,
    k_values: Sequence[int] = (),
    t_values: Sequence[int] = (),
    layer_type: Callable[..., nn.Module] = Repair,
    **options: Any,
) -> SparsityChoice:
    """Measure every pair of k and t.

    The suggestion has the lowest error among the cells within one point, or one standard error, of the best clean
    accuracy.
    """
    device, area = next(classifier.parameters()).device, math.prod(images.image_shape[1:])
    if validate_integer("pixels", pixels, 1) >= area:
        raise InputError(f"pixels={pixels} covers the whole image; choose pixels < {area}")
    block_area = math.prod(check_block(options.get("block"), 2) or images.image_shape[1:])
    pixels_per_block = math.ceil(pixels * block_area / area)
    k_values = k_values or sorted({max(1, round(fraction * block_area)) for fraction in K_FRACTIONS})
    t_factors = SOFT_T_FACTORS if options.get("soft") else T_FACTORS
    t_values = t_values or sorted({min(block_area - 1, math.ceil(factor * pixels_per_block)) for factor in t_factors})
    basis_options = {name: options[name] for name in ("transform", "block") if name in options}
    totals = {pair: torch.zeros(3, dtype=torch.float64) for pair in product(k_values, t_values)}
    bare_correct, total_energy = 0, 0.0
    with use_eval_mode(classifier), seed_rng(device, "choose"):
        for rows in torch.arange(len(images)).split(max(1, BATCH_PIXELS // area)):
            clean, labels = images[rows].to(device), images.labels[rows].to(device)
            corrupted = _corrupt_pixels(clean, pixels)
            bare_correct += int((compute_logits(classifier, clean).argmax(1) == labels).sum())
            total_energy += float(clean.square().sum())
            for (k, t), sums in totals.items():
                defence = layer_type(k, t, **options)
                energy = Compress(k, **basis_options)(clean).square().sum()
                correct = (compute_logits(classifier, defence(clean)).argmax(1) == labels).sum()
                sums += torch.stack([energy, correct, (defence(corrupted) - clean).square().sum()]).cpu()
    scale = torch.tensor([total_energy or 1, len(images), total_energy or 1], dtype=torch.float64)
    means = {pair: (sums / scale).tolist() for pair, sums in totals.items()}
    cells = [
        SparsityCell(k, t, energy, accuracy, math.sqrt(error)) for (k, t), (energy, accuracy, error) in means.items()
    ]
    best = max(cell.accuracy for cell in cells)
    tolerance = max(ACCURACY_TOLERANCE, math.sqrt(best * (1 - best) / len(images)))
    suggestion = min((cell for cell in cells if cell.accuracy >= best - tolerance), key=lambda cell: cell.error)
    return SparsityChoice(pixels, bare_correct / len(images), cells, suggestion)
