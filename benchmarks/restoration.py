"""The PSNR of ``ImpulseRepair``, the default of ``restore``, against switching median filters."""

import math
import statistics
from collections.abc import Iterable
from pathlib import Path

import torch
from jsonargparse import auto_cli
from torch import Tensor
from torch.nn import functional

import l0defense as l0
from benchmarks.harness import print_markdown
from l0defense.recovery.median import apply_median_filter
from l0defense.utils.image_files import select_images, walk_files
from l0defense.utils.image_io import convert_to_tensor, decode_image

DENSITIES = (0.001, 0.01, 0.05, 0.1)
NOISE_TYPES = ("salt-and-pepper", "random colours", "salt-and-pepper per channel")
THRESHOLDS = torch.tensor([0, 4, 8, 16, 24, 32, 40, 48, 64, 80, 96, 128])  # In 8-bit levels.
LAYER = l0.ImpulseRepair()


def load_photos(source: Path, samples: int) -> list[Tensor]:
    """Return ``samples`` images, evenly spaced in the sorted list of files."""
    paths = sorted(select_images(list(walk_files(source))))
    return [convert_to_tensor(decode_image(path), path) for path in paths[:: max(1, len(paths) // samples)][:samples]]


def add_noise(clean: Tensor, noise_type: str, density: float) -> Tensor:
    pixel_shape = (1, *clean.shape[1:])
    mask_shape = clean.shape if noise_type.endswith("per channel") else pixel_shape
    values = torch.randint(256, clean.shape) / 255 if noise_type == "random colours" else torch.randint(2, mask_shape)
    return torch.where(torch.rand(mask_shape) < density, values, clean)


def compute_psnr(image: Tensor, clean: Tensor) -> float:
    """The PSNR in dB after rounding to 8 bits."""
    return float(-10 * (((image * 255).round() - (clean * 255).round()) / 255).square().mean().log10())


def compute_switching_median_psnr(noisy: Tensor, clean: Tensor) -> Tensor:
    """Return the PSNR of every variant of the baseline.

    A variant replaces what differs from the 3x3 median by more than a threshold. It decides per value or per pixel,
    and tests everything or only values of 0 and 255. The replacement is that median, or the median of the neighbours
    that do not look corrupt.
    """
    noisy, clean = (noisy * 255).round(), (clean * 255).round()
    median, is_saturated = apply_median_filter(noisy), (noisy == 0) | (noisy == 255)
    deviation, errors = (noisy - median).abs(), (noisy - clean).double().square()
    pixel_deviation, totals = deviation.amax(0, keepdim=True).expand_as(noisy), []
    for score, thresholds in [
        (deviation, THRESHOLDS[THRESHOLDS >= 16]),
        (pixel_deviation, THRESHOLDS[THRESHOLDS >= 16]),
        (deviation * is_saturated, THRESHOLDS),
        (pixel_deviation * is_saturated.all(0), THRESHOLDS),
    ]:
        indices = (score > thresholds[0]).nonzero(as_tuple=True)
        padded = functional.pad(torch.where(score > 40, torch.nan, noisy), (1, 1, 1, 1), value=torch.nan)
        neighbors = padded.unfold(1, 3, 1).unfold(2, 3, 1)[indices].flatten(1)
        neighbors[:, 4] = torch.nan
        neighbor_median = ((neighbors.nanmedian(1).values - (-neighbors).nanmedian(1).values) / 2).round()
        for replacement in (median[indices], torch.where(neighbor_median.isnan(), median[indices], neighbor_median)):
            error_changes = (replacement - clean[indices]).square() - errors[indices]
            totals.append(errors.sum() + (score[indices] > thresholds[:, None]).double() @ error_changes)
    return -10 * (torch.cat(totals) / clean.numel() / 255**2).log10()


def measure_median_psnr(images: Iterable[Tensor], photos: list[Tensor]) -> float:
    return statistics.median(map(compute_psnr, images, photos))


def measure_best_baseline(inputs: list[Tensor], photos: list[Tensor]) -> float:
    """The median PSNR of the variant that is best on these images and this noise."""
    values = torch.stack(list(map(compute_switching_median_psnr, inputs, photos)))
    return max(statistics.median(variant) for variant in values.T.tolist())


def measure_noise(photos: list[Tensor], noise_type: str, density: float) -> list[str]:
    torch.manual_seed(0)
    inputs = [add_noise(photo, noise_type, density) for photo in photos]
    baseline, restored = measure_best_baseline(inputs, photos), measure_median_psnr(map(LAYER, inputs), photos)
    values = (measure_median_psnr(inputs, photos), baseline, restored, restored - baseline)
    return [f"{density:.1%}", *(f"{value:.1f}" for value in values)]


def main(source: Path, samples: int = 100, scale: float = 1.0) -> None:
    """Add seeded noise to photos, and print the median PSNR after restoration.

    Args:
        source: A directory of clean photos.
        samples: The number of photos.
        scale: Resample the photos by this factor first, which removes the block structure of JPEG files.
    """
    photos = load_photos(source, samples)
    if scale != 1:
        resized = (functional.interpolate(x[None], scale_factor=scale, mode="bicubic", antialias=True) for x in photos)
        photos = [(x[0].clamp(0, 1) * 255).round() / 255 for x in resized]
    values = [compute_psnr(LAYER(photo), photo) for photo in photos]
    row = [str(len(photos)), str(values.count(math.inf)), f"{statistics.median(values):.1f}", f"{min(values):.1f}"]
    print_markdown("Clean photos", ["Photos", "Unchanged", "Median PSNR", "Lowest PSNR"], [row])
    header = ["Density", "Input", "Switching median", "`ImpulseRepair`", "Gain"]
    for noise_type in NOISE_TYPES:
        rows = [measure_noise(photos, noise_type, density) for density in DENSITIES]
        print_markdown(f"Median PSNR in dB, {noise_type}", header, rows)


if __name__ == "__main__":
    auto_cli(main)
