import pytest
import torch

from l0defense.threats import L0Threat, L2Threat, LinfThreat


@pytest.mark.parametrize("threat", [L2Threat(0.05), LinfThreat(2 / 255)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_projection_is_contained_in_every_dtype(threat, dtype):
    clean = torch.rand(50, 3, 4, 4).to(dtype)
    perturbed = clean + torch.randn(clean.shape)
    projected = threat.project(clean, perturbed, (0, 1))
    assert projected.dtype == dtype and threat.measure(clean, projected).min() > threat.budget / 2
    assert threat.contains(clean, projected, (0, 1)).all() and not threat.contains(clean, perturbed, (-9, 9)).any()


def test_l0_counts_pixels_or_values_within_bounds():
    clean = torch.zeros(4, 3, 2, 2)
    perturbed = clean.clone()
    perturbed[0, :, 0, 0] = perturbed[1, 0, 0, :] = 1
    perturbed[2, 0, 0, 0], perturbed[3, 0, 0, 0] = 2, torch.nan
    assert L0Threat(1).contains(clean, perturbed, (0, 1)).tolist() == [True, False, False, False]
    assert L0Threat(2, "value").contains(clean, perturbed, (0, 1)).tolist() == [False, True, False, False]
