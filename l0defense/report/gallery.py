"""A result's stored examples as captioned images, with the changed pixels marked."""

import base64
import io
import math
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import distance_transform_edt

from l0defense.evaluation.examples import encode_png
from l0defense.evaluation.results import CERTIFIED, EvaluationResult, Example
from l0defense.utils.errors import InputError

OVERLAY_SIDE = 576  # Twice the side at which the page shows an image.
OUTLINE_WIDTH = 4
MIN_PIXEL_SIDE, OUTLINE_MARGIN = 10, 10  # A smaller pixel is outlined at this distance, so that the mark is visible.
MAX_OUTLINED_FRACTION = 0.25  # If more pixels changed, the amplified difference is shown.
_OUTLINE_PALETTE = bytes([0, 0, 0, 0, 255, 0, 200, 255, 255, 255, 255, 200])  # RGBA: none, outline, halo.
# The stored name "corrected" says nothing on the prediction, so the page does not use it.
_DEFENCE_CAPTIONS = {"flagged": "flagged by the defence", "corrected": "output of the defence"}


class CaptionedImage(NamedTuple):
    caption: str
    png: str
    overlay: str | None = None


class GalleryItem(NamedTuple):
    title: str
    outcome: str
    is_correct: bool
    images: list[CaptionedImage]


def _decode_png(data: str) -> np.ndarray:
    """``(H, W, 3)`` values from 0 to 255."""
    with Image.open(io.BytesIO(base64.b64decode(data)), formats=["PNG"]) as image:
        return np.array(image.convert("RGB"), np.int16)


def draw_outline(mask: np.ndarray) -> Image.Image:
    """An enlarged transparent image with a line around the true entries of ``mask``, which stay uncovered."""
    scale = OVERLAY_SIDE / max(mask.shape)
    scale = math.ceil(scale) if scale > 1 else scale
    height, width = (math.ceil(side * scale) for side in mask.shape)
    enlarged = torch.nn.functional.adaptive_max_pool2d(torch.from_numpy(mask)[None].float(), (height, width))[0]
    distances = distance_transform_edt(enlarged.numpy() == 0) - (OUTLINE_MARGIN if scale < MIN_PIXEL_SIDE else 0)
    indices = np.select([distances <= 0, distances <= OUTLINE_WIDTH, distances <= OUTLINE_WIDTH + 1.5], [0, 1, 2])
    outline = Image.fromarray(indices.astype(np.uint8))
    outline.putpalette(_OUTLINE_PALETTE, "RGBA")
    return outline


def _create_attacked_images(images: dict[str, str]) -> list[CaptionedImage]:
    difference = np.abs(_decode_png(images["attacked"]) - _decode_png(images["original"])).max(2)
    if "changed" in images:
        mask = _decode_png(images["changed"]).any(2)
        caption = f"attacked: {mask.sum():,} changed pixel{'' if mask.sum() == 1 else 's'}"
    else:  # Older results have only the thumbnails, in which a change can be blurred or rounded away.
        mask, caption = difference > 0, "attacked: visible changes"
    if not mask.any():
        return [] if "changed" in images else [CaptionedImage("attacked: no visible change", images["attacked"])]
    if mask.mean() <= MAX_OUTLINED_FRACTION:
        return [CaptionedImage(caption, images["attacked"], encode_png(draw_outline(mask)))]
    amplified = Image.fromarray((difference * (255 / max(1, difference.max()))).astype(np.uint8))
    return [CaptionedImage(caption, images["attacked"]), CaptionedImage("change, amplified", encode_png(amplified))]


def _describe_outcome(result: EvaluationResult, example: Example) -> str:
    if example.prediction != result.labels[example.index]:
        is_target = result.targets is not None and example.prediction == result.targets[example.index]
        return f"misclassified as {result.get_class_name(example.prediction)}{', the target' * is_target}"
    if result.adaptive and all(run.outcomes[example.index] == CERTIFIED for run in result.adaptive):
        return "correct, and proved robust"
    return "classified correctly"


def _create_item(result: EvaluationResult, example: Example) -> GalleryItem:
    stored, label, images = example.images, result.labels[example.index], []
    if stored:
        images = [CaptionedImage("original", stored["original"]), *_create_attacked_images(stored)]
        images += [CaptionedImage(text, stored[name]) for name, text in _DEFENCE_CAPTIONS.items() if name in stored]
    source = result.files[example.index] if result.files else f"Image {example.index}"
    title = f"{source}: {result.get_class_name(label)}"
    return GalleryItem(title, _describe_outcome(result, example), example.prediction == label, images)


def create_gallery(result: EvaluationResult) -> list[GalleryItem]:
    try:
        return [_create_item(result, example) for example in result.examples]
    except (KeyError, ValueError, OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"an example image of {result.name} is missing or damaged; evaluate it again") from error
