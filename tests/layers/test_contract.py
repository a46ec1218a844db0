"""The contract of every layer, on every backend and device."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from l0defense import (
    CAD,
    IHT,
    JPEG,
    BasisPursuit,
    BitDepth,
    Compress,
    CoSaMP,
    DantzigSelector,
    Defence,
    ImpulseRepair,
    JointBasisPursuit,
    Median,
    PatchwiseIHT,
    Quantize,
    Repair,
)
from l0defense.models.building import DEFENCES
from l0defense.protocols import Recovering
from l0defense.utils.errors import InputError

BACKEND_DEVICES = [("torch", "cpu"), ("numba", "cpu")] + (
    [("torch", "cuda"), ("triton", "cuda")] if torch.cuda.is_available() else []
)
THRESHOLDING_FACTORIES = {
    "compress": lambda **options: Compress(20, **options),
    "iht": lambda **options: IHT(20, 6, **options),
    "repair": lambda **options: Repair(20, 6, **options),
    "soft": lambda **options: Repair(20, 30, soft=True, **options),
    "blocks": lambda **options: Repair(8, 2, block=8, transform="dst", **options),
}
OTHER_LAYERS = {
    "dft": IHT(20, 6, transform="dft"),
    "median": Median(),
    "jpeg": JPEG(75),
    "bit-depth": BitDepth(3),
    "impulse": ImpulseRepair(),
    "quantize": Quantize([0, 0.1, 0.5, 1]),
    "patchwise": PatchwiseIHT(8),
    "exhaustive": PatchwiseIHT(8, search="exhaustive", stride=6, iterations=2),
    "cosamp": CoSaMP(20),
    "pursuit": BasisPursuit(20, 0.5),
    "joint": JointBasisPursuit(20, 2.0),
    "dantzig": DantzigSelector(20, 0.55, 0.25),
    "cad": CAD(20, pixels=6, false_alarms=0.1).fit(
        torch.rand(30, 3, 20, 18, generator=torch.Generator().manual_seed(0))
    ),
}
CASES = {
    f"{name}-{backend}-{device}": (create_layer(backend=backend), device)
    for name, create_layer in THRESHOLDING_FACTORIES.items()
    for backend, device in BACKEND_DEVICES
} | {
    f"{name}-{device}": (layer, device)
    for name, layer in OTHER_LAYERS.items()
    for backend, device in BACKEND_DEVICES
    if backend == "torch"
}


@pytest.fixture(params=CASES)
def case(request):
    layer, device = CASES[request.param]
    x = torch.rand(5, 3, 20, 18, device=device)
    if isinstance(layer, ImpulseRepair):  # It changes only images that have impulses on a smooth background.
        x = torch.where(torch.rand_like(x[:, :1]) < 0.08, x, 0.3 + x / 20)
    return layer, x


def test_every_registered_layer_has_a_case():
    builtin_classes = [cls for cls in DEFENCES.values() if cls.__module__.startswith("l0defense.")]
    assert {type(layer) for layer, _ in CASES.values()} == {cls for cls in builtin_classes if issubclass(cls, Defence)}


def test_output_has_input_shape_and_input_is_not_modified_or_aliased(case):
    layer, x = case
    original = x.clone()
    y = layer(x)
    assert y.shape == x.shape and not torch.equal(y, x)
    if isinstance(layer, Recovering):
        result = layer.recover(x)
        assert torch.equal(result.signal, y) and result.coefficients.shape == x.shape
        assert result.mask.shape == (5, 1, 20, 18) and result.mask.dtype == torch.bool
    y.zero_()
    assert torch.equal(x, original)


def test_batched_output_equals_unbatched_output(case):
    layer, x = case
    assert_close(torch.stack([layer(image) for image in x]), layer(x))


def test_empty_batch_supports_forward_and_backward(case):
    layer, x = case
    assert layer(x[:0]).shape == (0, 3, 20, 18)
    empty = x[:0].requires_grad_()
    assert torch.autograd.grad(layer(empty).sum(), empty)[0].shape == empty.shape


def test_output_is_independent_of_memory_layout(case):
    layer, x = case
    strided = torch.stack([x, x], -1)[..., 0]
    for variant in (strided, x.mT.contiguous().mT, x.contiguous(memory_format=torch.channels_last)):
        assert_close(layer(variant), layer(x))
        assert_close(layer(variant.requires_grad_()), layer(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_output_and_gradient_have_input_dtype(case, dtype):
    layer, x = case
    if dtype == torch.float64 and getattr(layer, "backend", None) == "triton":
        pytest.skip("the Triton kernel is single precision")
    x = x.to(dtype).requires_grad_()
    y = layer(x)
    assert y.dtype == dtype and torch.autograd.grad(y.sum(), x)[0].dtype == dtype
    assert_close(y, layer(x.float()).to(dtype), atol=1e-5, rtol=0)


def test_output_is_independent_of_autocast_and_inference_mode(case):
    layer, x = case
    with torch.autocast(x.device.type, torch.bfloat16):
        autocast_output = layer(x)
    with torch.inference_mode():
        inference_output = layer(x)
    assert torch.equal(autocast_output, layer(x)) and torch.equal(inference_output, autocast_output)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_output_is_independent_of_float32_matmul_precision(case, precision):
    layer, x = case
    expected = layer(x)
    torch.set_float32_matmul_precision(precision)
    try:
        assert_close(layer(x), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_output_can_be_changed_in_place_before_backward(case):
    layer, x = case
    x.requires_grad_()
    assert_close(torch.autograd.grad(layer(x).mul_(2).sum(), x)[0], 2 * torch.autograd.grad(layer(x).sum(), x)[0])


def test_deepcopy_and_pickle_preserve_output(case):
    layer, x = case
    for layer_copy in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(layer_copy(x), layer(x))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_layer_runs_in_forked_data_loader_workers(case):
    layer, x = case
    x, thread_count = x.cpu().repeat(20, 1, 1, 1), torch.get_num_threads()
    layer = layer if case[1].is_cpu else THRESHOLDING_FACTORIES["iht"]()
    expected = layer(x)  # The parent has used its threads before the fork.
    loader = DataLoader([x, x], None, collate_fn=layer, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert_close(list(loader), [expected, expected])
    assert torch.get_num_threads() == thread_count


def test_invalid_input_raises_with_cause(case):
    layer, x = case
    for invalid, error, message in [
        (x[0, 0], ValueError, r"shape \(20, 18\)"),
        (x[None], ValueError, r"\(N, C, height, width\)"),
        (x[:, :0], ValueError, "only N may be 0"),
        (x.byte(), TypeError, "uint8"),
        (x.cpu().numpy(), TypeError, "ndarray"),
    ]:
        with pytest.raises(error, match=message):
            layer(invalid)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 900}, "k=900 exceeds the 784 coefficients of a 28x28 image; choose k <= 784"),
        ({"k": 65, "block": 8}, "64 coefficients of a 8x8 block"),
        ({"k": 0}, "k >= 1"),
        ({"k": 3.5}, "k=3.5 must be an integer"),
        ({"t": -1}, "t >= 0"),
        ({"t": 784}, "t < 784"),
        ({"t": [1, 2, 3]}, "3 entries for 2 images"),
        ({"t": [1, -2]}, "t >= 0"),
        ({"t": [1.5, 2]}, "an integer"),
        ({"iterations": 0}, "iterations >= 1"),
        ({"dims": 4}, "dims=4"),
        ({"block": (4, 4, 4)}, "3 sides"),
        ({"start": "warm"}, "'clipped'"),
        ({"transform": "hadamard"}, "powers of two, not 28x28"),
    ],
)
def test_invalid_option_raises_with_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        IHT(**{"k": 35, "t": 20, **options})(torch.rand(2, 1, 28, 28))


@pytest.mark.parametrize(
    ("layer_class", "arguments", "message"),
    [
        (Quantize, {"levels": 10**9}, "choose levels <= 4096"),
        (Quantize, {"levels": (index / 10**9 for index in range(10**9))}, "at most 4096"),
        (IHT, {"k": 1, "t": 1, "iterations": 10**9}, "choose iterations <= 100000"),
        (CAD, {"k": 1, "rounds": 10**9}, "choose rounds <= 100000"),
        (PatchwiseIHT, {"size": 10**20}, "choose size <= 4096"),
        (PatchwiseIHT, {"size": 8, "stride": 10**20}, "choose stride <= 4096"),
        (PatchwiseIHT, {"size": 8, "iterations": 10**9}, "choose iterations <= 100000"),
    ],
)
def test_oversized_constructor_argument_raises_with_limit(layer_class, arguments, message):
    with pytest.raises(InputError, match=message):
        layer_class(**arguments)
