"""The Triton kernel: on a GPU if there is one, and otherwise under Triton's interpreter."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from l0defense import IHT, Compress, Repair

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
requires_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COMPILE_SCRIPT = """
import os; os.environ.pop("TRITON_INTERPRET", None)
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from l0defense.recovery.kernels.gpu import _get_warp_count, compute_tile_shape, solve_image

pointers = ["*fp32", "*fp32", "*i64", "*fp32", "*fp32", "*fp32", "*fp32", "*i8", "*i8"]
signature = dict(zip(solve_image.arg_names, pointers + ["i32"] * 7 + ["constexpr"] * 6, strict=True))
for architecture in (80, 90):
    for shape, soft in (((1, 28, 28), False), ((3, 16, 16), True)):
        constants = {"CLIP": True, "SOFT": soft, "REPAIR": soft, **compute_tile_shape(*shape)}
        source, target = ASTSource(solve_image, signature, constants), GPUTarget("cuda", architecture, 32)
        kernel = triton.compile(source, target, {"num_warps": _get_warp_count(constants)})
        assert kernel.asm["cubin"] and "tf32" not in kernel.asm["ptx"] and kernel.metadata.shared <= 48 * 1024
"""


def test_kernel_compiles_for_sm_80_and_sm_90_without_tf32():
    subprocess.run([sys.executable, "-c", COMPILE_SCRIPT], check=True)


@pytest.mark.parametrize(
    ("layer", "shape", "options"),
    [
        (IHT, (2, 1, 28, 28), {"t": 20}),
        (Repair, (2, 3, 9, 17), {"t": [0, 5], "transform": "dst"}),
        (Repair, (1, 3, 12, 12), {"t": 20, "soft": True}),
        (IHT, (1, 1, 8, 20), {"t": 3, "block": 8}),
        (IHT, (2, 2, 40), {"t": 3, "dims": 1}),
    ],
)
def test_kernel_matches_reference_in_value_and_gradient(layer, shape, options):
    kernel, reference = (layer(9, iterations=3, backend=backend, **options) for backend in ("triton", "torch"))
    x, weights = torch.randn(2, *shape, device=DEVICE)
    x[-1, 0, ..., 1:2].view(-1)[0] = torch.nan
    assert_close(kernel.recover(x), reference.recover(x))
    assert_close(kernel(x[:1]) if isinstance(options["t"], int) else kernel(x)[:1], reference(x)[:1])
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(f(x), x, weights)[0] for f in (kernel, reference)))


def test_kernel_breaks_ties_by_index_and_rejects_unsupported_input():
    mask = Repair(2, 7, iterations=1, backend="triton").recover(torch.zeros(1, 5, 5, device=DEVICE)).mask
    assert mask.flatten().nonzero().flatten().tolist() == list(range(7))
    assert Compress(2, backend="triton")(torch.zeros(0, 1, 5, 5, device=DEVICE)).shape == (0, 1, 5, 5)
    for x, message in ((torch.zeros(3, 64, 64), "set block"), (torch.zeros(1, 8, 8).double(), "float32")):
        with pytest.raises(ValueError, match=message):
            Compress(2, backend="triton")(x.to(DEVICE))


@pytest.mark.parametrize("options", [{}, {"soft": True, "start": "random"}, {"block": 8}, {"transform": "dft"}])
def test_torch_backend_never_reads_values_on_host(options):
    """Meta tensors have no values, so any operation that would synchronise a GPU raises."""
    x = torch.empty(4, 3, 20, 20, device="meta", requires_grad=True)
    assert torch.autograd.grad(IHT(9, 3, **options)(x, t=torch.empty(4, dtype=torch.long, device="meta")).sum(), x)[
        0
    ].is_meta
    assert IHT(9, 3, **options)(x).shape == x.shape


@requires_gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_layer_runs_in_cuda_graph(backend):
    layer, x, graph = IHT(35, 20, backend=backend), torch.rand(8, 1, 28, 28, device="cuda"), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        captured = layer(x)
    x.uniform_()
    graph.replay()
    assert_close(captured, layer(x))
