"""The helpers that skip work for unselected inputs."""

import pytest
import torch

from l0defense.recovery.signals import apply_at_pixels


@pytest.mark.parametrize("fraction", [0, 0.03, 0.5])
def test_apply_at_pixels_equals_dense_selection(fraction):
    x, scales, default = torch.rand(2, 3, 20, 30), torch.rand(2, 1, 1, 1), torch.rand(2, 3, 20, 30)
    condition, original_default, pixel_counts = torch.rand(2, 1, 20, 30) < fraction, default.clone(), []

    def mix_channels(values, scale):
        pixel_counts.append(values[:, 0].numel())
        return values.flip(1) * scale

    actual = apply_at_pixels(condition, mix_channels, [x, scales], default)
    assert torch.equal(actual, torch.where(condition, x.flip(1) * scales, default))
    assert pixel_counts == [condition.numel() if fraction == 0.5 else condition.sum()]
    assert torch.equal(default, original_default)
