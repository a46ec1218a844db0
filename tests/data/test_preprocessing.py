import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision.models import ResNet50_Weights
from torchvision.transforms.functional import to_tensor

from l0defense.data import Preprocessing
from l0defense.utils.errors import InputError

IDENTITY_NORMALIZATION = {"mean": (0, 0, 0), "std": (1, 1, 1)}


def create_photo(height, width):
    noise = np.random.default_rng(0).integers(60, 200, (height // 3, width // 3, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height))


@pytest.mark.parametrize("size", [(224, 224), (375, 500), (499, 333), (90, 131)])
@pytest.mark.parametrize(
    ("crop_fraction", "interpolation"), [(0.875, "bilinear"), (0.95, "bicubic"), (1.15, "bicubic")]
)
@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_output_matches_the_timm_transform(size, crop_fraction, interpolation, crop_mode):
    timm, photo = pytest.importorskip("timm"), create_photo(*size)
    transform = timm.data.create_transform(
        224, crop_pct=crop_fraction, crop_mode=crop_mode, interpolation=interpolation, **IDENTITY_NORMALIZATION
    )
    actual = Preprocessing([224, 224], 3, crop_fraction, interpolation, crop_mode)(to_tensor(photo))
    assert_close(actual, transform(photo), atol=1.5 / 255, rtol=0)


def test_output_matches_the_torchvision_transform():
    photo, transform = create_photo(333, 500), ResNet50_Weights.IMAGENET1K_V2.transforms(**IDENTITY_NORMALIZATION)
    actual = Preprocessing([224, 224], 3, 224 / 232)(to_tensor(photo))
    assert_close(actual, transform(photo), atol=1.5 / 255, rtol=0)


def test_alpha_is_composited_over_white_unless_it_is_the_only_content():
    alpha, color = torch.rand(1, 4, 4), torch.rand(3, 4, 4)
    pairs = [(color, alpha), (0 * color, alpha), (0 * color + 1, alpha), (0 * color, 0 * alpha + 1)]
    expected = [color * alpha + 1 - alpha, alpha.expand(3, 4, 4), alpha.expand(3, 4, 4), 0 * color]
    assert_close(Preprocessing(channels=3)(torch.stack([torch.cat(pair) for pair in pairs])), torch.stack(expected))


def test_extreme_sizes_raise_before_allocation():
    with pytest.raises(InputError, match="1x60000"):
        Preprocessing([224, 224])(torch.zeros(1, 1, 60_000))
    with pytest.raises(InputError, match="<= 4096"):
        Preprocessing([60_000, 60_000])
