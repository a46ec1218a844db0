"""PatchwiseIHT."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import l0defense as l0
from l0defense.attacks import Patch
from l0defense.attacks.patch import create_patch_mask
from l0defense.transforms import Basis


def generate_scenes(count, height, width):
    """Generate smooth chrominance plus luminance detail with a decaying spectrum, as in photographs."""
    frequency = 1 + torch.arange(height)[:, None] + torch.arange(width)
    detail = Basis().inverse(torch.randn(count, 1, height, width) / frequency)
    colours = functional.interpolate(torch.rand(count, 3, 3, 3), (height, width), mode="bilinear")
    return (0.25 + colours / 2 + 0.08 * detail / detail.std()).clamp(0, 1)


def create_noise_patch(size, shape="round"):
    return Patch(torch.rand(3, size, size).round(), create_patch_mask(size, shape))


@pytest.mark.parametrize(("height", "width"), [(96, 96), (61, 130), (1100, 45)])
@pytest.mark.parametrize(("size", "shape"), [(40, "round"), (40, "square"), (20, "round")])
def test_mask_covers_patch_and_other_pixels_are_unchanged(height, width, size, shape):
    clean = generate_scenes(6, height, width)
    patched = create_noise_patch(size, shape).paste(clean)
    expected_mask, result = (patched != clean).any(1, keepdim=True), l0.PatchwiseIHT(40).recover(patched)
    assert ((result.mask & expected_mask).sum((1, 2, 3)) >= 0.98 * expected_mask.sum((1, 2, 3))).all()
    assert (result.mask.sum((1, 2, 3)) <= (size + 8) ** 2).all()
    assert torch.equal(result.signal * ~result.mask, patched * ~result.mask)
    assert (result.signal - clean).norm() < 0.35 * (patched - clean).norm()


@pytest.mark.parametrize("corner", [(0, 0), (0, 60), (44, 0), (44, 60)])
def test_mask_covers_patch_in_corner(corner):
    x, window = generate_scenes(1, 64, 80), (..., slice(corner[0], corner[0] + 20), slice(corner[1], corner[1] + 20))
    x[window] = torch.rand(3, 20, 20)
    assert l0.PatchwiseIHT(20).recover(x).mask[window].all()


@pytest.mark.parametrize("search", ["fast", "exhaustive"])
def test_images_below_score_threshold_are_unchanged(search):
    x = generate_scenes(4, 48, 48)
    x[1::2] = create_noise_patch(20).paste(x[1::2])
    layer = l0.PatchwiseIHT(20, search=search, stride=7)
    result, scores = layer.recover(x), layer.score(x)
    assert (scores >= layer.threshold).tolist() == result.mask.flatten(1).any(1).tolist() == [False, True] * 2
    assert torch.equal(result.signal[::2], x[::2])
    assert_close(result.signal, torch.stack([layer(image) for image in x]))
    assert l0.PatchwiseIHT(20, search=search, stride=7, threshold=0).recover(x).mask.flatten(1).any(1).all()
    assert torch.equal(l0.PatchwiseIHT(20, search=search, threshold=1)(x), x)


def test_exhaustive_search_locates_window_and_recovers_sparse_image():
    spectrum = torch.zeros(1, 3, 32, 32)
    spectrum[..., 0, 0], spectrum[..., 3, 5], spectrum[..., 9, 2] = 16, 3, -2
    clean = Basis().inverse(spectrum)
    patched, expected_mask = clean.clone(), torch.zeros(1, 1, 32, 32, dtype=torch.bool)
    patched[..., 13:21, 22:30], expected_mask[..., 13:21, 22:30] = torch.rand(3, 8, 8), True
    result = l0.PatchwiseIHT(8, search="exhaustive", share=3 / 1024).recover(patched)
    assert torch.equal(result.mask, expected_mask)
    assert_close(result.signal, clean, atol=1e-4, rtol=0)
    assert_close(result.coefficients, spectrum, atol=1e-3, rtol=0)


def test_gradient_is_nonzero_only_outside_mask():
    x = create_noise_patch(16).paste(generate_scenes(2, 40, 40)).requires_grad_()
    result = l0.PatchwiseIHT(16).recover(x)
    (gradient,) = torch.autograd.grad((result.signal * result.mask).sum(), x)
    assert not (gradient * result.mask).any() and gradient.abs().sum() > 1


def test_out_of_range_input_and_exhaustive_export_raise():
    with pytest.raises(ValueError, match=r"PatchwiseIHT takes finite images in \[0, 1\]"):
        l0.PatchwiseIHT(8)(255 * torch.rand(3, 16, 16))
    with pytest.raises(ValueError, match="cannot be exported"):
        torch.export.export(l0.PatchwiseIHT(8, search="exhaustive"), (torch.rand(2, 3, 16, 16),))


def test_checkpoint_stores_constructor_arguments(tmp_path):
    l0.save(torch.nn.Sequential(l0.PatchwiseIHT(8, threshold=0.1)), tmp_path / "model")
    assert repr(l0.load(tmp_path / "model")[0]) == "PatchwiseIHT(size=8, threshold=0.1)"
