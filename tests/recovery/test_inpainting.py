"""Inpainting of a known mask."""

import pytest
import torch
from torch.testing import assert_close

from l0defense.recovery.inpainting import fill_from_pyramid, inpaint, reflect_into_mask


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e30])
@pytest.mark.parametrize(("iterations", "add_texture"), [(0, False), (3, False), (2, True)])
def test_output_and_gradient_are_independent_of_masked_values(value, iterations, add_texture):
    x, mask = torch.rand(2, 3, 13, 18), torch.rand(2, 1, 13, 18) < 0.3
    corrupted = torch.where(mask, value, x).requires_grad_()
    actual, expected = (
        inpaint(images, mask, 0.1, iterations, add_texture) for images in (corrupted, x.requires_grad_())
    )
    assert torch.equal(actual, expected)
    assert_close(torch.autograd.grad(actual.sum(), corrupted), torch.autograd.grad(expected.sum(), x))


def test_pyramid_fill_extends_constant_image_and_defaults_to_half():
    known = torch.zeros(2, 1, 9, 14)
    known[0, 0, 2:5, 3:6] = 1
    filled = fill_from_pyramid(torch.full((2, 3, 9, 14), 0.8), known)
    assert_close(filled, torch.tensor([0.8, 0.5]).view(2, 1, 1, 1).expand_as(filled))


@pytest.mark.parametrize("shape", [(1, 1, 1, 9), (1, 1, 9, 1)])
def test_reflection_weights_mirror_images_by_distance_and_skips_missing_ones(shape):
    x, mask = torch.arange(1.0, 10).view(shape), torch.zeros(shape, dtype=torch.bool)
    mask.view(-1)[1:4] = True
    # Index 1 mirrors indices 0 and 6, at distances 1 and 3. For indices 2 and 3, one mirror image is outside x.
    assert_close(reflect_into_mask(x, mask)[mask], torch.tensor([(1 + 7 / 81) / (1 + 1 / 81), 6, 5]))
    assert not reflect_into_mask(x, torch.ones_like(mask)).any()
