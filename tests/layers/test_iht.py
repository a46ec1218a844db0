"""IHT, Repair and Compress, compared with the paper's algorithm and theorem."""

import numpy as np
import pytest
import scipy.fft
import torch
from torch.testing import assert_close

from l0defense import IHT, Compress, Repair
from l0defense.transforms import Basis

parametrize_backends = pytest.mark.parametrize("backend", ["torch", "numba"])


def keep_largest(v, k):
    kept = np.zeros(v.size)
    indices = np.argsort(-np.abs(v.ravel()), kind="stable")[:k]
    kept[indices] = v.ravel()[indices]
    return kept.reshape(v.shape)


def run_algorithm_1(y, k, t, rounds):
    x_hat, e = np.zeros_like(y), np.zeros_like(y)
    for _ in range(rounds):
        x_hat, e = (
            keep_largest(scipy.fft.dctn(y - e, norm="ortho"), k),
            keep_largest(y - scipy.fft.idctn(x_hat, norm="ortho"), t),
        )
    return x_hat


def sample_sparse_coefficients(shape, k):
    flat = torch.zeros(shape, dtype=torch.float64).flatten(2)
    indices = torch.rand_like(flat).topk(k).indices
    return flat.scatter(2, indices, (1 + torch.rand(indices.shape).double()) * torch.randn(indices.shape).sign()).view(
        shape
    )


def corrupt_pixels(x, t, value):
    indices = torch.rand_like(x[:, :1]).flatten(2).topk(t).indices
    mask = torch.zeros_like(x[:, :1], dtype=torch.bool).flatten(2).scatter(2, indices, True).view(x[:, :1].shape)
    return torch.where(mask, value, x), mask


@parametrize_backends
@pytest.mark.parametrize("n", [1, 2, 5, 10])
def test_zero_start_matches_algorithm_1_at_2n_minus_1_rounds(backend, n, fashion):
    y, _ = corrupt_pixels(fashion[0][:4].double() + 1e-3 * torch.rand(4, 1, 28, 28), 15, 3.0)
    actual = (
        IHT(35, 20, iterations=n, start="zero", backend=backend)(y),
        IHT(35, 20, iterations=n, start="zero", backend=backend).recover(y),
    )
    for image, signal, coefficients in zip(y, actual[0], actual[1].coefficients, strict=True):
        expected = run_algorithm_1(image[0].numpy(), 35, 20, 2 * n - 1)
        assert_close(coefficients[0], torch.from_numpy(expected))
        assert_close(signal[0], torch.from_numpy(scipy.fft.idctn(expected, norm="ortho")))


@pytest.mark.parametrize("start", ["auto", "clipped", "zero", "random"])
@pytest.mark.parametrize("transform", ["dct", "dst", "dft", "hadamard"])
@pytest.mark.parametrize("size", [(1024,), (32, 32), (8, 8, 16)])
def test_exactly_sparse_signals_are_recovered_to_rounding_error(start, transform, size):
    x = Basis(transform, len(size)).inverse(sample_sparse_coefficients((3, 2, *size), 6))
    y, mask = corrupt_pixels(x, 8, 5.0)
    result = IHT(6, 8, iterations=30, start=start, transform=transform, dims=len(size)).recover(y)
    assert_close(result.signal, x, atol=1e-12, rtol=0)
    assert torch.equal(result.mask, mask)


def test_error_on_nearly_sparse_signals_satisfies_theorem_2_2():
    k, errors = 4, {}
    for side, t, tail in [(32, 4, 0.1), (32, 4, 0.001), (32, 16, 0.1), (128, 4, 0.1)]:
        head_coefficients = sample_sparse_coefficients((64, 1, side, side), k)
        tail_coefficients = torch.randn_like(head_coefficients) * (head_coefficients == 0)
        tail_coefficients *= tail / tail_coefficients.norm(dim=(2, 3), keepdim=True)
        y, _ = corrupt_pixels(Basis().inverse(head_coefficients + tail_coefficients), t, 10.0)
        error = (IHT(k, t, iterations=30).recover(y).coefficients - head_coefficients).flatten(1)
        assert error.abs().max() <= (t / side**2) ** 0.5 * tail
        assert error.norm(dim=1).max() <= (k * t / side**2) ** 0.5 * tail
        errors[side, t, tail] = error.norm(dim=1).mean().item()
    assert errors[32, 4, 0.1] / errors[32, 4, 0.001] == pytest.approx(100, rel=0.25)
    assert errors[32, 16, 0.1] / errors[32, 4, 0.1] == pytest.approx(2, rel=0.25)
    assert errors[128, 4, 0.1] < errors[32, 4, 0.1] / 4


@parametrize_backends
@pytest.mark.parametrize("layer", [IHT, Repair])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("value", [1e6, -1e30, 3e38, torch.inf, -torch.inf, torch.nan])
def test_huge_and_non_finite_corruptions_are_removed_as_well_as_small_ones(backend, layer, channels, value, fashion):
    x, defence = fashion[0][:48].view(-1, channels, 28, 28), layer(35, 20, backend=backend)
    small, mask = corrupt_pixels(x, 20, 2.0)
    mask[0] = False
    y = torch.where(mask, value, x).requires_grad_()
    result = defence.recover(y)
    assert (result.mask >= mask).all()
    assert (result.signal - x)[1:].norm() <= 1.03 * (defence(small) - x)[1:].norm()
    assert_close(result.signal[0], defence(x[0]))
    assert_close(defence(y.detach()), result.signal)
    assert torch.autograd.grad(result.signal.sum(), y)[0].isfinite().all()


def create_stroke():
    """An image with 18 non-zero pixels."""
    image = torch.zeros(1, 1, 28, 28)
    image[0, 0, 10:16, 12:15] = 0.5 + torch.rand(6, 3) / 2
    return image


@parametrize_backends
@pytest.mark.parametrize("options", [{"t": 20}, {"t": 100, "soft": True, "iterations": 3}, {"t": 6, "block": 14}])
def test_default_start_equals_zero_start_in_the_unit_range(backend, options, fashion):
    noisy_stroke = create_stroke() + 1e-3 * torch.rand(28, 28)
    x = torch.cat([create_stroke(), noisy_stroke.clamp(max=1), fashion[0][:20], torch.full((1, 1, 28, 28), 9.0)])
    expected = Repair(35, start="zero", backend=backend, **options)(x)
    assert torch.equal(Repair(35, backend=backend, **options)(x), expected)
    assert_close(Repair(35, backend=backend, **options)(x[:-1]), expected[:-1])


@parametrize_backends
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (255, 0), (65535, 0), (1 / 0.3081, -0.1307 / 0.3081)])
def test_default_start_keeps_a_stroke_of_fewer_than_t_pixels(backend, scale, offset):
    x = create_stroke() * scale + offset
    actual = Repair(35, 20, backend=backend)(x)
    assert torch.equal(actual, Repair(35, 20, start="zero", backend=backend)(x))
    assert (actual - offset).sum() > 0.5 * (x - offset).sum()


@parametrize_backends
@pytest.mark.parametrize("scale", [0, 1, 255])
@pytest.mark.parametrize(("value", "count"), [(1e6, 1), (-1e30, 20), (torch.inf, 20), (torch.nan, 2)])
def test_default_start_removes_huge_and_non_finite_values_from_a_sparse_image(backend, scale, value, count):
    y = create_stroke() * scale
    y[0, 0, 24, 4 : 4 + count] = value
    assert Repair(35, 20, backend=backend)(y).abs().max() <= 1.5 * scale


@parametrize_backends
@pytest.mark.parametrize("value", [10, 100, 1e4])
def test_default_start_removes_moderate_outliers_as_well_as_the_clipped_start(backend, value, fashion):
    x = fashion[0][:48]
    y, _ = corrupt_pixels(x, 12, value)
    auto, clipped = (Repair(35, 20, iterations=3, start=start, backend=backend)(y) for start in ("auto", "clipped"))
    assert (auto - x).norm() <= 1.03 * (clipped - x).norm()


@parametrize_backends
def test_repair_replaces_exactly_the_flagged_pixels_with_the_iht_signal(backend):
    y = torch.rand(4, 3, 12, 12)
    result = Repair(10, 7, backend=backend).recover(y)
    assert result.mask.sum((1, 2, 3)).tolist() == [7] * 4
    assert torch.equal(result.signal, torch.where(result.mask, IHT(10, 7, backend=backend)(y), y))


@parametrize_backends
@pytest.mark.parametrize("block", [None, 8])
def test_per_image_t_matches_separate_calls(backend, block):
    y, counts = torch.rand(4, 3, 12, 20), [0, 3, 9, 3]
    expected = torch.stack(
        [IHT(10, t, block=block, backend=backend)(image) for image, t in zip(y, counts, strict=True)]
    )
    assert_close(IHT(10, counts, block=block, backend=backend)(y), expected)
    assert_close(IHT(10, 1, block=block, backend=backend)(y, t=torch.tensor(counts)), expected)
    assert_close(expected[0], Compress(10, block=block)(y[0]))


@parametrize_backends
def test_ties_select_lowest_row_major_index(backend):
    mask = Repair(2, 7, backend=backend).recover(torch.zeros(2, 5, 5)).mask
    assert mask.flatten().nonzero().flatten().tolist() == list(range(7))
    impulse = torch.zeros(1, 4, 4)
    impulse[0, 0, 0] = 1
    kept = Compress(5, transform="hadamard", backend=backend).recover(impulse).coefficients
    assert kept.flatten().nonzero().flatten().tolist() == list(range(5))


@parametrize_backends
def test_random_start_uses_generator_and_preserves_global_rng_state(backend):
    y = torch.rand(2, 1, 16, 16)
    state = torch.get_rng_state()
    a, b, c = (
        IHT(20, 10, start="random", backend=backend, generator=torch.Generator().manual_seed(s))(y) for s in (1, 1, 2)
    )
    assert torch.equal(a, b) and not torch.equal(a, c)
    assert torch.equal(state, torch.get_rng_state())


@parametrize_backends
@pytest.mark.parametrize("layer", [IHT, Repair])
@pytest.mark.parametrize("soft", [False, True])
def test_exact_gradients_match_finite_differences(backend, layer, soft):
    y, defence = (
        torch.randn(2, 2, 5, 4, dtype=torch.float64, requires_grad=True),
        layer(4, 3, iterations=3, soft=soft, backend=backend),
    )
    y.detach()[0, 0, 1, 1] = 100  # The start clips it.
    assert torch.autograd.gradcheck(lambda x: defence.recover(x)[:2], y)
    assert torch.autograd.gradgradcheck(defence, y, fast_mode=True)


@parametrize_backends
def test_identity_gradient_preserves_output(backend):
    y, weights = corrupt_pixels(torch.rand(2, 1, 9, 9), 1, 1e30)[0].requires_grad_(), torch.rand(2, 1, 9, 9)
    actual = IHT(8, 3, gradient="identity", backend=backend)(y)
    assert torch.equal(actual, IHT(8, 3, backend=backend)(y.detach()))
    assert torch.equal(torch.autograd.grad(actual, y, weights)[0], weights)


def test_function_transforms_match_finite_differences():
    y, v = torch.rand(2, 2, 1, 8, 8, dtype=torch.float64)
    layer = IHT(8, 3)
    expected = (layer(y + 1e-7 * v) - layer(y - 1e-7 * v)) / 2e-7
    assert_close(torch.func.jvp(layer, (y,), (v,))[1], expected, atol=1e-6, rtol=0)
    with torch.autograd.forward_ad.dual_level():
        tangent = torch.autograd.forward_ad.unpack_dual(layer(torch.autograd.forward_ad.make_dual(y, v))).tangent
    assert_close(tangent, expected, atol=1e-6, rtol=0)
    assert_close(torch.func.vmap(layer)(y), layer(y))
    with pytest.raises(ValueError, match=r"torch\.func"):
        torch.func.jvp(IHT(8, 3, backend="numba"), (y,), (v,))


@parametrize_backends
@pytest.mark.parametrize("value", [0.5, 1e30, -torch.inf, torch.nan])
def test_soft_repair_clips_residuals_to_largest_unflagged_residual(backend, value):
    y, _ = corrupt_pixels(torch.rand(4, 3, 12, 12, dtype=torch.float64), 5, value)
    result, signal = (Repair(10, 20, soft=True, backend=backend).recover(y), IHT(10, 20, soft=True, backend=backend)(y))
    threshold = torch.where(result.mask, 0, y - signal).abs().amax((1, 2, 3), keepdim=True)
    assert result.mask.sum((1, 2, 3)).tolist() == [20] * 4 and (threshold < 1).all()
    assert_close(result.signal, signal + (y - signal).nan_to_num(torch.inf).clamp(-threshold, threshold))
    assert ((result.signal == y) | result.mask).all()


def test_theorem_condition_fails_at_28x28_for_one_coefficient_and_one_pixel():
    """The counterexample of docs/guarantees.md: three coefficients and three pixels that violate delta <= 0.1."""
    coefficients = torch.zeros(28, 28, dtype=torch.float64)
    coefficients[[1, 1, 3], [1, 3, 1]] = 3**-0.5
    x = Basis().inverse(coefficients)
    e = -torch.from_numpy(keep_largest(x.numpy(), 3))
    assert (x + e / e.norm()).norm() / 2**0.5 < 0.9
