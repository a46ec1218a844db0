"""The bases and the block partition, compared with SciPy and PyWavelets."""

import numpy as np
import pytest
import pywt
import scipy.fft
import scipy.linalg
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from l0defense import Compress
from l0defense.transforms import TRANSFORMS, Basis, apply_blockwise

SIZES = [(1,), (7,), (1100,), (28, 28), (5, 12), (1030, 2), (3, 4, 5)]
POWER_OF_TWO_SIZES = [(1,), (8,), (2048,), (4, 16), (2, 4, 8)]


def sample_signal(size):
    return torch.randn(2, 3, *size, dtype=torch.float64)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("name", "oracle"), [("dct", scipy.fft.dctn), ("dst", scipy.fft.dstn)])
def test_dct_and_dst_match_scipy(name, oracle, size):
    x = sample_signal(size)
    expected = oracle(x.numpy(), axes=range(2, x.ndim), norm="ortho")
    assert_close(Basis(name, len(size)).forward(x), torch.from_numpy(expected))


@pytest.mark.parametrize("size", POWER_OF_TWO_SIZES)
def test_hadamard_matches_scipy_and_haar_matches_pywavelets(size):
    x = sample_signal(size)
    expected = x.numpy()
    for axis, side in enumerate(size, 2):
        expected = np.moveaxis(np.moveaxis(expected, axis, -1) @ scipy.linalg.hadamard(side), -1, axis) / side**0.5
    assert_close(Basis("hadamard", len(size)).forward(x), torch.from_numpy(expected))
    wavelet = pywt.fswavedecn(x.numpy(), "haar", axes=tuple(range(2, x.ndim))).coeffs
    assert_close(Basis("haar", len(size)).forward(x), torch.from_numpy(wavelet))


@pytest.mark.parametrize("size", [(7,), (8,), (6, 5), (3, 4, 6)])
def test_dft_stores_each_conjugate_pair_as_two_real_numbers(size):
    x = torch.randn(size, dtype=torch.float64)
    spectrum, actual = scipy.fft.fftn(x.numpy(), norm="ortho"), Basis("dft", len(size)).forward(x)
    for index in np.ndindex(size):
        conjugate_index = tuple(-i % side for i, side in zip(index, size, strict=True))
        value = spectrum[index]
        expected = (
            value.real if index == conjugate_index else 2**0.5 * (value.real if index < conjugate_index else value.imag)
        )
        assert actual[index].item() == pytest.approx(expected)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_basis_is_orthonormal(name):
    for size in POWER_OF_TWO_SIZES + ([] if name == "hadamard" else SIZES):
        basis, x, y = Basis(name, len(size)), sample_signal(size), sample_signal(size)
        assert_close(basis.inverse(basis.forward(x)), x)
        assert_close((basis.forward(x) * y).sum(), (x * basis.inverse(y)).sum())


def test_blocks_tile_sizes_that_are_not_multiples():
    x = sample_signal((28, 17))
    (actual,) = apply_blockwise(lambda blocks: [Basis().forward(blocks)], x, (8, 8))
    for rows in (slice(0, 8), slice(8, 16), slice(16, 24), slice(24, 28)):
        for columns in (slice(0, 8), slice(8, 17)):
            expected = scipy.fft.dctn(x[..., rows, columns].numpy(), axes=(2, 3), norm="ortho")
            assert_close(actual[..., rows, columns], torch.from_numpy(expected))


@pytest.mark.parametrize(("size", "block"), [((37,), 8), ((12, 20), 8), ((5, 9, 10), (2, 4, 4)), ((3, 3), 8)])
def test_blockwise_compression_is_an_orthogonal_projection(size, block):
    layer, x = Compress(4, dims=len(size), block=block), sample_signal(size)
    result = layer.recover(x)
    assert_close(layer(result.signal), result.signal)
    assert_close(result.coefficients.norm(), result.signal.norm())
    assert_close(((x - result.signal) * result.signal).sum().item(), 0.0)


def test_matrices_first_built_in_inference_mode_still_support_gradients():
    x = torch.randn(1, 1, 23, 19)
    with torch.inference_mode():
        Basis().forward(x)
    Basis().forward(x.requires_grad_()).square().sum().backward()
    assert_close(x.grad, 2 * x.detach())


@pytest.mark.parametrize("name", ["dct", "dst"])
@pytest.mark.parametrize("shape", [(2, 450), (401, 3), (1, 1500)])
def test_long_axis_output_is_independent_of_requires_grad(name, shape):
    x, basis = torch.randn(2, 1, *shape, dtype=torch.float64), Basis(name)
    for step in (basis.forward, basis.inverse):
        assert_close(step(x), step(x.clone().requires_grad_()))


class TruncatingMatmul(TorchFunctionMode):
    """Emulates hardware that rounds the operands of a float32 matrix product to bfloat16."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == "matmul" and args[0].dtype == torch.float32:
            args = [operand.bfloat16().float() for operand in args]
        return func(*args, **(kwargs or {}))


def test_transform_keeps_float32_accuracy_with_reduced_matmul_precision():
    x = torch.randn(2, 3, 28, 28)
    expected = Basis().forward(x.double()).float()
    with TruncatingMatmul():
        assert (Basis().forward(x) - expected).abs().max() > 1e-3
        torch.set_float32_matmul_precision("medium")
        try:
            assert_close(Basis().forward(x), expected)
        finally:
            torch.set_float32_matmul_precision("highest")
