"""Seeded property tests: agreement of the kernel with the reference, and invariants of the layers."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from l0defense import CAD, IHT, BasisPursuit, Compress, CoSaMP, Median, PatchwiseIHT, Repair
from l0defense.transforms import Basis


@st.composite
def draw_problem(draw, dtype=torch.float64):
    dims = draw(st.integers(1, 3))
    size = draw(st.tuples(*[st.integers(3, (70, 40, 9)[dims - 1])] * dims))
    block = draw(st.none() | st.integers(4, 9))
    n = block**dims if block else math.prod(size)
    options = {
        "k": draw(st.integers(1, max(1, n // 4))),
        "t": draw(st.integers(0, n // 5)),
        "soft": draw(st.booleans()),
        "iterations": draw(st.integers(1, 4)),
        "start": draw(st.sampled_from(["auto", "clipped", "zero"])),
        "transform": draw(st.sampled_from(["dct", "dst"])),
        "dims": dims,
        "block": block,
    }
    shape = (draw(st.integers(1, 3)), draw(st.integers(1, 3)), *size)
    x = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(draw(st.integers(0, 999))))
    return draw(st.sampled_from([IHT, Repair])), options, x


@given(draw_problem())
def test_kernel_agrees_with_the_reference_in_value_and_gradient(problem):
    layer, options, x = problem
    options["start"] = (
        "zero" if options["block"] or x[0, 0].numel() < 50 else options["start"]
    )  # Clipping creates ties.
    reference, kernel = (layer(**options, backend=backend) for backend in ("torch", "numba"))
    assert_close(kernel.recover(x), reference.recover(x))
    assert_close(kernel(x), reference(x))
    weights = torch.randn_like(x.requires_grad_())
    assert_close(*(torch.autograd.grad(f(x), x, weights)[0] for f in (kernel, reference)))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@given(problem=draw_problem(torch.float32), power=st.sampled_from([-80, -20, 8, 90]), sign=st.sampled_from([1, -1]))
def test_output_is_scale_equivariant(backend, problem, power, sign):
    layer, options, x = problem
    if options["start"] == "auto":  # It never clips values in [-1, 1], so only a signal without outliers qualifies.
        x = x + x.sign()
    defence, scale = layer(**options, backend=backend), sign * 2.0**power
    assert_close(defence(x * scale) / scale, defence(x))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@given(
    problem=draw_problem(torch.float32), levels=st.integers(0, 2), non_finite=st.sampled_from([0.0, math.nan, math.inf])
)
def test_exactly_t_positions_are_flagged_and_non_finite_values_affect_one_image(backend, problem, levels, non_finite):
    layer, options, x = problem
    options |= {"block": None, "soft": False, "k": min(options["k"], 3), "t": min(options["t"], 2)}
    x = torch.cat([torch.where(x[:1] > 0, non_finite, x[:1]), (x * levels).round()])
    result = layer(**options, backend=backend).recover(x)
    assert (result.mask.flatten(1).sum(1) == options["t"]).all()
    assert (result.coefficients.flatten(2).count_nonzero(2) <= options["k"]).all()
    assert result.signal[1:].isfinite().all()


@given(draw_problem())
def test_compression_keeps_the_k_largest_coefficients(problem):
    _, options, x = problem
    n, basis = x[0, 0].numel(), {"dims": options["dims"], "transform": options["transform"]}
    k = min(options["k"], n)
    spectrum = Compress(n, **basis).recover(x).coefficients.flatten(2)
    assert_close(Compress(k, **basis)(x).flatten(2).square().sum(2), spectrum.square().topk(k).values.sum(2))


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 20))
def test_median_matches_scipy(height, width, levels):
    from scipy.ndimage import median_filter

    x = (torch.rand(2, 2, height, width) * levels).round()
    assert torch.equal(Median()(x), torch.from_numpy(median_filter(x.numpy(), (1, 1, 3, 3), mode="nearest")))


@pytest.mark.parametrize("shape", [(300, 1, 28, 28), (40, 3, 32, 32), (2, 3, 100, 77)])
def test_kernel_agrees_in_single_precision_on_any_number_of_threads(shape):
    x, thread_count = torch.rand(shape), torch.get_num_threads()
    try:
        results = []
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(IHT(35, 20, backend="numba")(x))
    finally:
        torch.set_num_threads(thread_count)
    assert torch.equal(*results)
    is_close = (results[0] - IHT(35, 20, backend="torch")(x)).flatten(1).abs().amax(1) < 1e-4
    assert is_close.float().mean() >= 0.97  # Rounding can decide a near tie either way.


@st.composite
def draw_unit_images(draw, size=None):
    """Draw images in [0, 1]: 8-bit noise, noise with many ties, or a constant."""
    shape = (draw(st.integers(1, 3)), *(size or draw(st.tuples(st.integers(1, 4), *[st.integers(1, 40)] * 2))))
    x = torch.rand(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 999))))
    levels = draw(st.sampled_from([0, 1, 3, 255]))
    return ((x * levels).round() / max(levels, 1)).to(draw(st.sampled_from([torch.float32, torch.float64, torch.half])))


@pytest.fixture(scope="module")
def fitted_cad():
    return CAD(12, pixels=4, false_alarms=0.1).fit(torch.rand(60, 2, 9, 11, generator=torch.Generator().manual_seed(0)))


@given(x=draw_unit_images((2, 9, 11)))
def test_cad_returns_sparse_signal_and_flags_pixels_only_for_l0_action(fitted_cad, x):
    torch.manual_seed(0)
    result = fitted_cad.recover(x)
    torch.manual_seed(0)
    assert result.mask.flatten(1).sum(1).tolist() == [4 * (name == "l0") for name in fitted_cad.diagnose(x)]
    assert result.signal.dtype == x.dtype and (result.coefficients.flatten(2).count_nonzero(2) <= 12).all()
    assert_close(result.signal.float(), Basis().inverse(result.coefficients.float()), atol=5e-3, rtol=0)


@given(draw_unit_images(), st.integers(1, 50), st.sampled_from(["fast", "exhaustive"]))
def test_patchwise_changes_one_bounded_region_at_any_size(x, size, search):
    result = PatchwiseIHT(size, threshold=0, search=search, stride=16, iterations=1).recover(x)
    assert result.signal.dtype == x.dtype and 0 <= result.signal.min() <= result.signal.max() <= 1
    assert torch.equal(result.signal * ~result.mask, x * ~result.mask) and result.mask.flatten(1).any(1).all()
    assert (result.mask.any(2).sum(2) <= size + 4).all() and (result.mask.any(3).sum(2) <= size + 4).all()


@given(x=draw_unit_images((2, 9, 11)), invalid_value=st.sampled_from([math.nan, math.inf, -0.1, 255.0]))
def test_unit_range_layers_reject_out_of_range_input(fitted_cad, x, invalid_value):
    x[-1, -1, 4, 5] = invalid_value
    for layer in (fitted_cad, PatchwiseIHT(5)):
        with pytest.raises(ValueError, match=r"finite images in \[0, 1\]"):
            layer(x)


@given(draw_unit_images(), st.floats(0, 5), st.sampled_from([-60, 0, 60]), st.sampled_from([math.nan, math.inf]))
def test_pursuit_residual_equals_radius_and_non_finite_values_affect_one_image(x, radius, power, non_finite):
    x, scale, n = x.float(), 2.0**power, x[0, 0].numel()
    batch = torch.cat([x * scale, torch.full_like(x[:1], non_finite)])
    distance = (BasisPursuit(n, radius * scale)(batch)[:-1] / scale - x).flatten(2).norm(dim=2)
    assert_close(distance, x.flatten(2).norm(dim=2).clamp(max=radius), atol=2e-3, rtol=1e-3)
    assert_close(CoSaMP(n)(batch)[:-1] / scale, x)
