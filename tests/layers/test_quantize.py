"""Quantize and the thermometer code."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import l0defense as l0
from l0defense.layers.thermometer import Cells, Thermometer

LEVELS = [0, 0.04, 0.4, 0.9, 1]


@pytest.mark.parametrize("levels", [LEVELS, [0.2, 0.7], 2, 9])
def test_quantize_rounds_to_the_nearest_level(levels):
    layer, x = l0.Quantize(levels), torch.rand(4, 3, 9, 7)
    values = torch.linspace(0, 1, levels) if isinstance(levels, int) else torch.tensor(levels)
    assert torch.equal(layer(x), values[(x[..., None] - values).abs().argmin(-1)])


def test_quantize_rounds_ties_down_with_identity_gradient():
    x = torch.tensor([[[0.25, 0.75]]], requires_grad=True)
    y = l0.Quantize(3)(x)
    assert y.tolist() == [[[0, 0.5]]]
    assert torch.autograd.grad(y, x, torch.tensor([[[2.0, 3.0]]]))[0].tolist() == [[[2, 3]]]
    assert_close(torch.func.vmap(l0.Quantize(3))(x[None]), y[None])


@pytest.mark.parametrize("levels", [1, [], [0.5], [0, 0.5, 0.5], [1, 0], [0, 255], 2.5, "3", [0, "a"], None])
def test_invalid_levels_raise(levels):
    with pytest.raises((ValueError, TypeError), match="level"):
        l0.Quantize(levels)


@pytest.mark.parametrize("value", [255.0, -0.5, torch.nan])
def test_input_on_another_scale_is_refused(value):
    x = torch.rand(2, 1, 4, 4)
    x[1, 0, 2, 2] = value
    with pytest.raises(ValueError, match=r"Quantize takes finite images in \[0, 1\]"):
        l0.Quantize(4)(x)


def test_planes_indicate_the_levels_at_or_below_a_value():
    x = l0.Quantize(LEVELS)(torch.rand(2, 3, 5, 6))
    expected = x[:, :, None] >= torch.tensor(LEVELS[1:]).view(-1, 1, 1)
    assert torch.equal(Thermometer(LEVELS)(x), expected.flatten(1, 2).float())


def test_the_gradient_at_a_level_is_the_mean_of_the_slopes_on_either_side():
    x = torch.tensor([[[[0, 0.25, 1, 0.5]]]], requires_grad=True)
    planes = Thermometer([0, 0.25, 1])(x)
    assert_close(torch.autograd.grad(planes.sum(), x)[0].flatten(), torch.tensor([2, 2 + 2 / 3, 2 / 3, 4 / 3]))


def test_cells_match_torch_and_fuse_with_the_planes():
    x = torch.rand(2, 3, 8, 12)
    assert torch.equal(Cells(4)(x), nn.PixelUnshuffle(4)(x))
    assert torch.equal(Thermometer(LEVELS, 4)(x[..., :7, :10]), Cells(4)(Thermometer(LEVELS)(x[..., :7, :10])))
