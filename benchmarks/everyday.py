"""Clean and robust accuracy under benign image transforms: noise, compression, dimming and a raised black level."""

from collections.abc import Callable, Sequence

import torch
from jsonargparse import auto_cli
from torch import Tensor
from torchvision.transforms.v2 import functional

import l0defense as l0
from benchmarks.harness import print_markdown
from l0defense.data import Data
from l0defense.report.tables import format_percent
from l0defense.utils.devices import resolve_device

TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "Unchanged": lambda x: x,
    "Gaussian noise, 0.03": lambda x: x + 0.03 * torch.randn_like(x),
    "JPEG, quality 75": lambda x: functional.jpeg(functional.to_dtype(x, torch.uint8, scale=True), 75) / 255,
    "Dimmed to 80%": lambda x: 0.8 * x,
    "Black lifted to 0.03": lambda x: 0.03 + 0.97 * x,
    "Black lifted to 0.05": lambda x: 0.05 + 0.95 * x,
}


def main(
    folder: str = "data",
    models: Sequence[str] = ("mnist-robust", "mnist-repair", "fashion-mnist-robust", "fashion-mnist-repair"),
    samples: int = 500,
    pixels: int = 12,
    preset: str = "standard",
    device: str = "auto",
) -> None:
    """Transform the test images, then attack them with knowledge of the defence.

    Args:
        folder: The directory of the named data sets.
        models: Shipped models, or checkpoints that were trained on a named data set.
        samples: The number of test images.
        pixels: The attacker's budget.
        preset: The attack preset.
        device: auto, cpu, cuda, or another torch device.
    """
    rows = []
    for name in models:
        model = l0.load(name).to(resolve_device(device))
        data = Data(model.metadata["data"], folder=folder).open("test").split(samples)[0]
        rows.append([f"`{name}`"])
        for transform in TRANSFORMS.values():
            torch.manual_seed(0)
            report = l0.evaluate(model, transform(data[:]).clamp(0, 1), data.labels, pixels=pixels, preset=preset)
            rows[-1].append(f"{format_percent(report.clean_accuracy)} / {format_percent(report.robust_accuracy)}")
    title = f"Clean / adaptive accuracy at {pixels} pixels on {samples} test images, {preset} preset"
    print_markdown(title, ["Model", *TRANSFORMS], rows)


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
