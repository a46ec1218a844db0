"""Compressive Recovery Defense, compared with a convex solver."""

import cvxpy
import numpy as np
import pytest
import scipy.fft
import torch
from torch.testing import assert_close

from l0defense import DantzigSelector, JointBasisPursuit, load, save
from l0defense.recovery.convex import _solve_channels
from l0defense.recovery.splitting import Problem
from l0defense.transforms import Basis
from l0defense.utils.errors import InputError

HEIGHT, WIDTH = 9, 11
POSITION_COUNT = HEIGHT * WIDTH
F = np.kron(*(scipy.fft.idct(np.eye(side), axis=0, norm="ortho") for side in (HEIGHT, WIDTH)))
parametrize_layers = pytest.mark.parametrize(
    "layer", [JointBasisPursuit(12, 0.4), DantzigSelector(12, 0.1, 0.5)], ids=["joint", "dantzig"]
)


@pytest.fixture
def image(fashion):
    """Two channels: a clean crop, and one with noise."""
    crops = fashion[0][:2, 0, 3 : 3 + 2 * HEIGHT : 2, 3 : 3 + 2 * WIDTH : 2].clone()
    crops[1] = (crops[1] + 0.1 * torch.randn(HEIGHT, WIDTH)).clamp(0, 1)
    return crops


@pytest.mark.parametrize("radius", [0, 0.05, 0.8, 100])
def test_joint_basis_pursuit_equals_cvxpy(image, radius):
    result, is_corrupt = JointBasisPursuit(POSITION_COUNT, radius).recover(image), np.zeros(POSITION_COUNT, bool)
    for channel, actual in zip(image.flatten(1).double().numpy(), result.coefficients.flatten(1), strict=True):
        x, e = cvxpy.Variable(POSITION_COUNT), cvxpy.Variable(POSITION_COUNT)
        objective = cvxpy.Minimize(cvxpy.norm1(x) + cvxpy.norm1(e))
        cvxpy.Problem(objective, [cvxpy.norm2(F @ x + e - channel) <= radius]).solve(cvxpy.CLARABEL)
        assert_close(actual, torch.from_numpy(x.value).float(), atol=1e-3, rtol=0)
        is_corrupt |= np.abs(e.value) > 1e-3
    mask = result.mask.flatten().numpy()
    assert mask[is_corrupt].all() and mask.sum() <= is_corrupt.sum() + 2


@pytest.mark.parametrize(
    ("radius", "coefficient_radius"), [(0.16, 6), (0.16, 0.1), (0.03, 0.7), (0, 1), (1, 0), (100, 0.2), (100, 100)]
)
def test_dantzig_selector_equals_cvxpy(image, radius, coefficient_radius):
    result = DantzigSelector(POSITION_COUNT, radius, coefficient_radius).recover(image)
    for channel, actual in zip(image.flatten(1).double().numpy(), result.coefficients.flatten(1), strict=True):
        x = cvxpy.Variable(POSITION_COUNT)
        bounds = [cvxpy.abs(F @ x - channel) <= radius, cvxpy.abs(x - F.T @ channel) <= coefficient_radius]
        cvxpy.Problem(cvxpy.Minimize(cvxpy.norm1(x)), bounds).solve(cvxpy.CLARABEL)
        assert_close(actual, torch.from_numpy(x.value).float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("iterations", [7, 60, 20_000])
@pytest.mark.parametrize("settings", [("joint", 0.3, 0), ("dantzig", 0.16, 0.2)])
@pytest.mark.parametrize("size", [(HEIGHT, WIDTH), (8, 10), (1, 6)])
def test_kernel_follows_the_reference_iteration(image, size, settings, iterations):
    channels, problem = image[:, None, -size[0] :, : size[1]].double(), Problem(*settings, iterations)
    assert_close(*(_solve_channels(channels, problem, use_kernel) for use_kernel in (True, False)))


@parametrize_layers
def test_output_keeps_the_k_largest_coefficients_of_the_solution(layer, image):
    solution = type(layer)(**layer.get_settings() | {"k": POSITION_COUNT}).recover(image).coefficients.flatten(1)
    threshold = solution.abs().topk(layer.k).values[:, -1:]
    assert_close(layer(image), Basis().inverse((solution * (solution.abs() >= threshold)).view(image.shape)))


@parametrize_layers
def test_gradient_is_the_projection_on_the_kept_coefficients(layer, image):
    result, weights = layer.recover(image.requires_grad_()), torch.randn_like(image)
    expected = Basis().inverse(Basis().forward(weights) * (result.coefficients != 0))
    assert_close(torch.autograd.grad(result.signal, image, weights)[0], expected)
    assert_close(torch.func.jvp(layer, (image.detach(),), (weights,))[1], expected)


@parametrize_layers
def test_output_is_independent_of_thread_count_and_vmap(layer):
    x, thread_count = torch.rand(5, 2, HEIGHT, WIDTH), torch.get_num_threads()
    expected = layer(x)
    torch.set_num_threads(3)
    try:
        assert_close(layer(x), expected)
    finally:
        torch.set_num_threads(thread_count)
    assert_close(torch.func.vmap(layer)(x), expected)


@parametrize_layers
def test_checkpoint_preserves_output(layer, image, tmp_path):
    save(torch.nn.Sequential(layer, torch.nn.Flatten()), tmp_path / "model.safetensors")
    assert torch.equal(load(tmp_path / "model.safetensors")[0](image), layer(image))


@parametrize_layers
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.full((1, 8, 8), 255.0), r"finite images in \[0, 1\]"),
        (torch.full((1, 8, 8), torch.nan), r"finite images in \[0, 1\]"),
        (torch.zeros(1, 3, 3), "choose k <= 9"),
        (torch.zeros(1, 8, 513), "sides up to 512"),
    ],
)
def test_invalid_image_raises_with_cause(layer, x, message):
    with pytest.raises(InputError, match=message):
        layer(x)
