"""Patchwise IHT (Bafna, Murtagh and Vyas 2018, section 4.2): IHT with the corruption confined to one region."""

import torch
from torch import Tensor

from l0defense.recovery.inpainting import inpaint
from l0defense.recovery.patch_search import MASK_DILATION, SeedWindow, locate_patch
from l0defense.transforms import Basis
from l0defense.transforms.windows import Windows

MAX_SEARCH_ELEMENT_COUNT = 1 << 21  # Per batch of candidate windows in the exhaustive search.


def run_fast_search(
    x: Tensor, roughness: Tensor, seed: SeedWindow, size: int, keep_fraction: float, iterations: int
) -> list[Tensor]:
    """Locate the patch and inpaint it from its neighbourhood. Return the images and the masks."""
    top, left, window_mask = locate_patch(roughness, seed, size)
    windows = Windows.from_corners(top, left, size + 2 * MASK_DILATION, x)
    mask = windows.scatter(torch.zeros_like(roughness, dtype=torch.bool), window_mask)
    margin = MASK_DILATION + max(4, size // 4)
    context = Windows.from_corners(top + MASK_DILATION - margin, left + MASK_DILATION - margin, size + 2 * margin, x)
    return [context.scatter(x, inpaint(context.gather(x), context.gather(mask), keep_fraction, iterations)), mask]


def run_exhaustive_search(x: Tensor, size: int, stride: int, keep_fraction: float, iterations: int) -> list[Tensor]:
    """The paper's search: inpaint every window, and keep the result whose DCT has the smallest L1 norm."""
    starts = [torch.arange(0, max(0, side - size) + stride, stride, device=x.device) for side in x.shape[2:]]
    corners = torch.cartesian_prod(*starts)

    def inpaint_windows(images: Tensor, chunk: Tensor) -> list[Tensor]:
        windows = Windows.from_corners(chunk[:, 0], chunk[:, 1], size, images)
        mask = windows.scatter(torch.zeros_like(images[:, :1], dtype=torch.bool), windows.indices >= 0)
        return [inpaint(images, mask, keep_fraction, iterations), mask]

    best_indices = corners.new_zeros(len(x))
    for index, image in enumerate(x.detach()):
        norms = [
            Basis().forward(inpaint_windows(image.expand(len(chunk), -1, -1, -1), chunk)[0]).abs().sum((1, 2, 3))
            for chunk in corners.split(max(1, MAX_SEARCH_ELEMENT_COUNT // image.numel()))
        ]
        best_indices[index] = torch.cat(norms).argmin()
    return inpaint_windows(x, corners[best_indices])
