"""The numba kernel's own transforms, incremental updates and selection, compared with the torch reference."""

import itertools

import numpy as np
import pytest
import scipy.fft
import torch
from torch.testing import assert_close

from l0defense import IHT, Compress, Repair
from l0defense.recovery.backends import select_backend
from l0defense.recovery.kernels.dct_factors import factorize_dct
from l0defense.recovery.kernels.fft_sizes import RADICES, select_radices
from l0defense.transforms import Basis

FFT_LENGTHS, CHIRP_LENGTHS = (256, 882, 1056, 2 * 67 * 6, 13_440), (601, 2 * 1031, 1024 + 1)


def create_layers(layer, *arguments, **options):
    return [layer(*arguments, backend=backend, **options) for backend in ("numba", "torch")]


@pytest.mark.parametrize(
    ("transform", "size"),
    [
        *(("dft", size) for size in [(70,), (6, 7), (1, 9), (8, 2), (32, 32), (4, 5, 6), (3, 1, 4)]),
        ("hadamard", (8, 64)),
        ("haar", (3, 9, 21)),
        ("dct", (7, 1, 9)),
        ("dst", (5, 130)),
        *(("dct", size) for size in [(8, 5), (3, 16, 9), (28, 28), (32, 31), (32, 40), (2, 22, 7), (96, 20), (224, 3)]),
        ("dct", (401,)),
        *((transform, (length,)) for transform in ("dct", "dst", "dft") for length in FFT_LENGTHS + CHIRP_LENGTHS),
    ],
)
def test_kernel_matches_reference_in_every_basis(transform, size):
    x, weights = torch.randn(2, 2, 2, *size)
    options = {"transform": transform, "dims": len(size)}
    whole = Compress(x[0, 0].numel(), backend="numba", **options).recover(x)
    assert_close(whole.coefficients, Basis(transform, len(size)).forward(x))
    assert_close(whole.signal, x)
    layers = create_layers(Repair, 4, 2, iterations=3, start="zero", **options)
    assert_close(*(layer.recover(x) for layer in layers))
    if max(size) < 400 or transform == "dst":
        assert_close(*(torch.autograd.grad(layer(x.requires_grad_()), x, weights)[0] for layer in layers))


def test_fft_lengths_cover_every_radix_and_a_padded_first_stage():
    factorizations = [select_radices(length) for length in FFT_LENGTHS]
    assert [2 * np.prod(radices) for radices in factorizations] == list(FFT_LENGTHS)
    assert all(np.prod(select_radices(length)) >= 2 * length for length in CHIRP_LENGTHS)
    assert {radix for radices in factorizations for radix in radices[1:]} == set(RADICES)
    assert {radices[0] % 8 == 0 for radices in factorizations} == {False, True}


@pytest.mark.parametrize(("transform", "length"), [("hadamard", 2048), ("haar", 1025)])
def test_long_signal_without_fft_uses_torch_backend(transform, length):
    x = torch.rand(1, 1, length)
    assert select_backend("auto", x, Basis(transform, 1)) == "torch"
    with pytest.raises(ValueError, match=f"does not support transform='{transform}' at size {length}"):
        Compress(3, transform=transform, dims=1, backend="numba")(x)


@pytest.mark.parametrize(("outlier", "iterations"), [(1e6, 12), (1.5, 500)])
def test_incremental_updates_do_not_accumulate_rounding_errors(outlier, iterations):
    clean = Compress(3)(torch.rand(4, 1, 32, 32))
    x = clean.clone()
    x[..., 5, 3::11] = outlier
    assert_close(IHT(3, 3, iterations=iterations, start="zero", backend="numba")(x), clean, atol=2e-6, rtol=0)


@pytest.mark.parametrize("soft", [False, True])
def test_result_is_bitwise_independent_of_preceding_images(soft):
    x = (torch.rand(6, 3, 12, 20) * 4).round() * 10.0 ** torch.arange(-3, 3).view(-1, 1, 1, 1)
    x[2, :, :6] = torch.nan
    layer = Repair(9, 7, soft=soft, backend="numba")
    assert_close(layer(x), torch.stack([layer(image) for image in x]), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("level_count", [1, 2, 5, 300])
def test_selection_matches_stable_sort_with_many_ties(level_count):
    """The Hadamard matrix of side 16 is exact on small integers, so both backends see the same ties."""
    x, budgets = torch.randint(level_count, (64, 1, 16, 16)).float(), torch.randint(200, (64,))
    options = {"iterations": 1, "start": "zero", "transform": "hadamard"}
    assert_close(*(layer.recover(x) for layer in create_layers(IHT, 6, budgets, **options)), atol=0, rtol=0)


@pytest.mark.parametrize(("length", "max_block_size"), [(2, 1), (7, 2), (28, 2), (32, 2), (224, 20)])
def test_dct_factors_multiply_to_the_dct_and_its_inverse(length, max_block_size):
    factors = factorize_dct(length, max_block_size, fold_odd_blocks=length < 32)
    for factorization, inverse in ((factors, False), (factors.transpose(), True)):
        product = np.eye(length)
        for slots, matrix in itertools.chain(*factorization[:3]):
            product[slots] = matrix @ product[slots]
        expected = (scipy.fft.idct if inverse else scipy.fft.dct)(np.eye(length), axis=0, norm="ortho")
        assert_close(product[factorization.output_slots], expected, atol=1e-14, rtol=0)


def test_batched_gradients_match_separate_backward_passes():
    x, layer = torch.rand(1, 4, 5), IHT(3, 1, backend="numba")
    assert_close(*(torch.autograd.functional.jacobian(layer, x, vectorize=vectorize) for vectorize in (True, False)))
