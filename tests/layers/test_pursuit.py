"""The closed forms, compared with the paper's iterative algorithm, a convex solver, and Theorems 1 to 4."""

import cvxpy
import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from l0defense import BasisPursuit, CoSaMP
from l0defense.transforms import Basis

SIDE, N, K = 8, 64, 6
A = np.kron(*[scipy.fft.idct(np.eye(SIDE), axis=0, norm="ortho")] * 2)


def get_largest_indices(v, count):
    return np.argsort(-np.abs(v))[:count]


@pytest.mark.parametrize("rounds", [1, 5])
def test_cosamp_matches_iterative_algorithm(rounds):
    y = torch.randn(1, SIDE, SIDE, dtype=torch.float64)
    x_hat, flat = np.zeros(N), y.numpy().ravel()
    for _ in range(rounds):
        merged = np.union1d(get_largest_indices(A.T @ (flat - A @ x_hat), 2 * K), np.flatnonzero(x_hat))
        b, x_hat = np.zeros(N), np.zeros(N)
        b[merged] = np.linalg.pinv(A[:, merged]) @ flat
        x_hat[get_largest_indices(b, K)] = b[get_largest_indices(b, K)]
    assert_close(CoSaMP(K).recover(y).coefficients.flatten(), torch.from_numpy(x_hat))


@pytest.mark.parametrize("radius", [0.0, 0.05, 1.0, 4.0, 100.0])
def test_basis_pursuit_equals_cvxpy(radius):
    y, z = torch.rand(1, SIDE, SIDE), cvxpy.Variable(N)
    cvxpy.Problem(cvxpy.Minimize(cvxpy.norm1(z)), [cvxpy.norm2(A @ z - y.numpy().ravel()) <= radius]).solve()
    pruned = np.zeros(N)
    pruned[get_largest_indices(z.value, K)] = z.value[get_largest_indices(z.value, K)]
    for k, expected in ((N, z.value), (K, pruned)):
        actual = BasisPursuit(k, radius).recover(y).coefficients.flatten()
        assert_close(actual, torch.from_numpy(expected).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("radius", [0.0, 0.7, 100.0])
def test_basis_pursuit_gradients_match_finite_differences(radius):
    assert torch.autograd.gradcheck(
        BasisPursuit(5, radius), torch.randn(2, 2, 3, 4, dtype=torch.float64, requires_grad=True)
    )


@given(st.integers(1, 40), st.sampled_from([1e-25, 1.0, 1e25]), st.floats(0.01, 1.5), st.integers(0, 3))
def test_residual_norm_equals_radius_at_any_scale_and_with_ties(length, scale, relative_radius, levels):
    x = (torch.randn(3, 1, length) * levels).round()
    actual = BasisPursuit(length, relative_radius * scale, dims=1, transform="haar")(x * scale) / scale
    assert_close((actual - x).norm(dim=2), x.norm(dim=2).clamp(max=relative_radius), atol=1e-4, rtol=1e-4)


def sample_compressible_coefficients():
    decay = torch.arange(1, N + 1, dtype=torch.float64) ** -1.5
    return (decay[torch.rand(200, N).argsort()] * torch.randn(200, N).sign() * 5).view(200, 1, SIDE, SIDE)


def test_cosamp_satisfies_theorem_1():
    """For an isometry the first term is zero after one iteration, and tau = 3 suffices."""
    x_hat, noise = sample_compressible_coefficients(), 0.05 * torch.randn(200, 1, SIDE, SIDE)
    head = x_hat * (x_hat.abs() >= 5 * (K + 0.5) ** -1.5)
    error = CoSaMP(K).recover(Basis().inverse(x_hat) + noise).coefficients - head
    assert (error.norm(dim=(2, 3)) <= 3 * (Basis().inverse(x_hat - head) + noise).norm(dim=(2, 3))).all()


@pytest.mark.parametrize("theorem", [2, 3, 4])
def test_basis_pursuit_satisfies_theorems_2_to_4(theorem):
    """An isometry has the robust null space property with rho = 0 and tau = 1, which gives C = 2 and D = 4."""
    x_hat, signs = sample_compressible_coefficients(), torch.randn(200, 1, SIDE, SIDE).double().sign()
    layer, e = {
        2: (BasisPursuit(N, 0.3), 0.3 * signs / SIDE),
        3: (BasisPursuit.for_l0(N, count=4, size=0.1), 0.1 * signs * (torch.arange(N) % 16 == 0).view(SIDE, SIDE)),
        4: (BasisPursuit.for_linf(N, positions=N, size=0.05), 0.05 * signs),
    }[theorem]
    assert layer.radius == pytest.approx(0.3 if theorem == 2 else 0.4)
    error = (layer.recover(Basis().inverse(x_hat + e)).coefficients - x_hat).flatten(1)
    tail = x_hat.flatten(1).abs().sort().values[:, :-K].sum(1)
    assert (error.norm(1, 1) <= 2 * tail + 4 * K**0.5 * layer.radius).all()
    assert (error.norm(2, 1) <= 2 * tail / K**0.5 + 4 * layer.radius).all()
