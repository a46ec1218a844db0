"""The resizing and normalisation of a transformers image processor, measured on synthetic images.

Each processor class interprets its options in its own way, so reading them would give wrong results for some.
"""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from l0defense.data import Preprocessing
from l0defense.utils.errors import InputError

_INTERPOLATIONS = {0: "nearest", 2: "bilinear"}  # By Pillow's number. Its other filters are closest to bicubic.
_RAMP_HEIGHT, _RAMP_WIDTH = 256, 512
_MAX_MEAN_ERROR = 0.02


def _process_image(processor: Any, image: Tensor) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0].double()


def _measure_slope(values: Tensor) -> float:
    """Of the least-squares line through ``values``, without the ends, where resampling filters are cut off."""
    inner = values[len(values) // 16 :][: len(values) * 7 // 8].numpy()
    return float(np.polyfit(np.arange(len(inner)), inner, 1)[0])


def measure_processor(processor: Any) -> dict[str, Any]:
    """The ``preprocessing`` options, and the ``mean``, ``std`` and ``is_bgr`` that follow, of an image processor."""
    colors = torch.tensor([[0, 0, 0], [255, 255, 255], [255, 0, 0]], dtype=torch.uint8)
    black, white, red = (
        _process_image(processor, color.view(3, 1, 1).repeat(1, _RAMP_HEIGHT, _RAMP_HEIGHT)) for color in colors
    )
    offset, gain = black.mean((1, 2), keepdim=True), (white - black).mean((1, 2), keepdim=True)
    is_bgr = bool(((red - offset) / gain).mean((1, 2)).argmax() == 2)

    # Red holds the column and green the row, so the slopes of the output give the scale of each axis.
    rows, columns = torch.meshgrid(torch.arange(_RAMP_HEIGHT), torch.arange(_RAMP_WIDTH), indexing="ij")
    ramp = torch.stack([columns * 256 // _RAMP_WIDTH, rows, torch.zeros_like(rows)]).byte()
    expected = ((_process_image(processor, ramp) - offset) / gain).flip([0] if is_bgr else [])
    height, width = expected.shape[1:]
    resized_height, resized_width = (
        256 / 255 / _measure_slope(values) for values in (expected[1].mean(1), expected[0].mean(0))
    )
    preprocessing = Preprocessing(
        size=[height, width],
        channels=3,
        crop_fraction=height / round(resized_height),
        interpolation=_INTERPOLATIONS.get(getattr(processor, "resample", 2), "bicubic"),
        crop_mode="squash" if resized_width / width < 1.2 * resized_height / height else "center",
    )
    if expected.shape != black.shape or not (preprocessing(ramp / 255) - expected).abs().mean() < _MAX_MEAN_ERROR:
        raise InputError(
            f"{type(processor).__name__} does more than resize, crop and normalise to one size; "
            "build the model in a function of your own, and name that as FILE.py:FUNCTION"
        )
    mean, std = ((x.flatten() * 1e6).round().div(1e6).tolist() for x in (-offset / gain, 1 / gain))
    return {"preprocessing": asdict(preprocessing), "mean": mean, "std": std, "is_bgr": is_bgr}
