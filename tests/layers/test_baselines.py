"""The JPEG and bit-depth baselines, compared with Pillow, and attacked through their gradients."""

import io

import foolbox
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from l0defense import JPEG, BitDepth, Median, load
from l0defense.utils.errors import InputError


def compress_with_pillow(pixels, quality):
    file = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(file, "JPEG", quality=quality)
    return torch.from_numpy(np.atleast_3d(np.array(Image.open(file)))).permute(2, 0, 1)


@pytest.mark.parametrize("quality", [1, 30, 75, 100])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 28, 28), (3, 16, 16), (3, 17, 21), (3, 1, 5), (3, 9, 4), (1, 3, 2)])
def test_jpeg_equals_pillow(fashion, shape, quality):
    photo = (fashion[0][: shape[0], 0, -shape[1] :, -shape[2] :] * 255).round().byte()
    for pixels in (photo, torch.randint(256, shape, dtype=torch.uint8)):
        assert torch.equal(JPEG(quality)(pixels / 255), compress_with_pillow(pixels, quality) / 255)


@pytest.mark.parametrize("bits", [1, 3, 8])
def test_bit_depth_selects_the_nearest_level(bits):
    x, levels = torch.rand(2, 3, 9, 9), torch.arange(2**bits) / (2**bits - 1)
    assert torch.equal(BitDepth(bits)(x), levels[(x[..., None] - levels).abs().argmin(-1)])


@pytest.mark.parametrize("layer", [JPEG(75), BitDepth(3), Median()], ids=repr)
def test_gradient_attack_breaks_the_baseline(fashion, layer):
    model, images = nn.Sequential(layer, load("fashion-mnist-iht")[1]).eval(), fashion[0][:12]
    attack = foolbox.attacks.LinfPGD(steps=10, rel_stepsize=0.25, random_start=False)
    success = attack(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, model(images).argmax(1), epsilons=0.25)[2]
    assert success.sum() >= 10


@pytest.mark.parametrize(
    ("create_output", "message"),
    [
        (lambda: JPEG(0), "choose quality >= 1"),
        (lambda: BitDepth(17), "choose bits <= 16"),
        (lambda: JPEG(75)(torch.full((1, 8, 8), 255.0)), r"JPEG takes finite images in \[0, 1\]"),
        (lambda: BitDepth(3)(torch.full((1, 8, 8), torch.nan)), r"BitDepth takes finite images in \[0, 1\]"),
    ],
)
def test_invalid_input_raises_with_cause(create_output, message):
    with pytest.raises(InputError, match=message):
        create_output()
