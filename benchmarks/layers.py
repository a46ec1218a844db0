"""The speed of the layers."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import l0defense as l0
from benchmarks.harness import (
    benchmark_functions,
    format_duration,
    generate_images,
    print_markdown,
    run_torch_dct_iht,
    time_call,
)
from l0defense.attacks.patch import Patch, create_patch_mask
from l0defense.models import build_classifier
from l0defense.models.checkpoint import convert_to_channels_last
from l0defense.recovery.backends import get_unsupported_reason
from l0defense.transforms import Basis, get_axis_matrix
from l0defense.utils.validation import format_shape


class Case(NamedTuple):
    shape: tuple[int, ...]
    k: int
    t: int
    block: int | None = None
    backward: bool = False
    transform: str = "dct"

    def create_layer(self, backend: str = "auto") -> nn.Module:
        return l0.IHT(
            self.k, self.t, block=self.block, dims=len(self.shape) - 2, transform=self.transform, backend=backend
        )

    def __str__(self) -> str:
        extras = [f"blocks of {self.block}"] * bool(self.block) + [self.transform] * (self.transform != "dct")
        parts = ["x".join(map(str, self.shape[1:])), *extras, f"k={self.k}", f"t={self.t}", f"batch {self.shape[0]}"]
        return ", ".join(parts + ["with backward"] * self.backward)


MNIST_CASE = Case((1024, 1, 28, 28), 35, 20)
CIFAR_CASE = Case((256, 3, 32, 32), 300, 35)
# Each case's required ratio to the torch-dct loop, by device type.
TARGETS = {
    MNIST_CASE: {"cpu": 25, "cuda": 20},
    Case((1, 1, 28, 28), 35, 20): {"cpu": 25, "cuda": 20},
    CIFAR_CASE: {"cpu": 25, "cuda": 15},
    Case((256, 1, 28, 28), 35, 20, backward=True): {"cpu": 15, "cuda": 10},
    Case((512, 1, 256), 30, 10): {"cpu": 6, "cuda": 5},
    Case((8, 1, 1000), 60, 10): {"cpu": 6, "cuda": 5},
    Case((2, 2, 160_000), 4000, 200): {"cpu": 6, "cuda": 5},
    Case((2, 2, 160_000), 32, 4, block=256): {"cpu": 6, "cuda": 5},
    Case((64, 3, 32, 32), 300, 35, transform="dft"): {"cpu": 6, "cuda": 5},
    Case((1, 3, 224, 224), 2000, 200): {"cpu": 4, "cuda": 3},
}
SHAPE_CASES = [
    Case((16, 1, 28, 28), 35, 20),
    Case((64, 3, 64, 64), 400, 50),
    Case((64, 3, 37, 53), 200, 30),
    Case((8, 3, 224, 224), 40, 8, block=16),
    Case((1, 3, 375, 500), 16, 3, block=8),
    Case((1, 3, 299, 299), 3000, 300),
    Case((1, 1, 600, 1000), 5000, 500),
    Case((4, 1, 44_100), 2000, 100),
    Case((4, 1, 44_100), 2000, 100, transform="dft"),
    Case((4, 1, 10_007), 500, 30),
    Case((2, 3, 16, 48, 48), 1000, 100),
    Case((64, 3, 32, 32), 300, 35, backward=True),
    *(Case((64, 3, 32, 32), 300, 35, transform=name) for name in ("dst", "hadamard", "haar")),
]
COST_CASES = {
    MNIST_CASE._replace(shape=(256, 1, 28, 28)): "paper-cnn",
    MNIST_CASE._replace(shape=(1, 1, 28, 28)): "paper-cnn",
    CIFAR_CASE._replace(shape=(64, 3, 32, 32)): "resnet32",
    Case((2, 3, 224, 224), 40, 8, block=16): "torchvision:resnet50",
    Case((2, 3, 224, 224), 2000, 200): "torchvision:resnet50",
}


def create_timed_call(function: Callable[[Tensor], Tensor], x: Tensor, backward: bool = False) -> Callable[[], Any]:
    if not backward:
        return torch.no_grad()(lambda: function(x))
    leaf, weights = x.clone().requires_grad_(), torch.rand_like(function(x))
    return lambda: torch.autograd.grad(function(leaf), leaf, weights)


def create_classifier(name: str, shape: tuple[int, ...], device: torch.device) -> nn.Module:
    classifier = build_classifier(name, shape, 10, pretrained=False).eval().to(device)
    convert_to_channels_last(classifier)
    return classifier


def _compare_with_baselines(case: Case, device: torch.device, names: list[str], turns: int = 3) -> list[str]:
    """Return the case, the layer's time, and the time of each baseline in ``names`` as a multiple of it."""
    x = generate_images(case.shape).to(device)
    first_block = x[(..., *[slice(case.block)] * (x.ndim - 2))]
    use_triton = get_unsupported_reason("triton", first_block, Basis(case.transform, x.ndim - 2)) is None
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "layer": case.create_layer("triton" if use_triton else "auto"),
        "torch": case.create_layer("torch"),
        "loop": partial(run_torch_dct_iht, k=case.k, t=case.t, block=case.block),
    }
    calls = {name: create_timed_call(functions[name], x, case.backward) for name in ("layer", *names)}
    times = benchmark_functions(calls, turns=turns)
    return [str(case), format_duration(times["layer"]), *(f"{times[name] / times['layer']:.1f}x" for name in names)]


def benchmark_targets(device: torch.device) -> None:
    rows = [
        [*_compare_with_baselines(case, device, ["loop"], turns=5), f"{targets[device.type]}x"]
        for case, targets in TARGETS.items()
    ]
    print_markdown("IHT at 10 iterations", ["Case", "`IHT`", "Speedup over the torch-dct loop", "Target"], rows)


def benchmark_shapes(device: torch.device) -> None:
    rows = [_compare_with_baselines(case, device, ["loop", "torch"]) for case in SHAPE_CASES]
    header = ["Case", "`IHT`", "Speedup over the torch-dct loop", "Over the torch backend"]
    print_markdown("Other shapes and transforms", header, rows)


def benchmark_costs(device: torch.device) -> None:
    rows = []
    for case, name in COST_CASES.items():
        x = generate_images(case.shape).to(device)
        modules = {"layer": case.create_layer(), "net": create_classifier(name, case.shape[1:], device)}
        times = benchmark_functions({key: create_timed_call(module, x) for key, module in modules.items()})
        rows.append([str(case), f"{times['layer'] / times['net']:.0%} of {name.rpartition(':')[2]}"])
    print_markdown("IHT against a classifier's forward pass", ["Case", "Cost"], rows)


def benchmark_compilation(device: torch.device) -> None:
    case = MNIST_CASE
    x = generate_images(case.shape).to(device)
    functions = {backend: torch.compile(case.create_layer(backend), fullgraph=True) for backend in ("auto", "torch")}
    times = benchmark_functions(
        {"eager": create_timed_call(case.create_layer(), x)}
        | {name: create_timed_call(function, x) for name, function in functions.items()}
    )
    print_markdown(
        f"torch.compile, {case}",
        ["Eager", "Compiled", "Compiled torch backend"],
        [[*map(format_duration, times.values())]],
    )


def _create_layers(x: Tensor) -> list[nn.Module]:
    layers: list[nn.Module] = [l0.Compress(35), l0.IHT(35, 20), l0.Repair(35, 20)]
    layers += [
        l0.Repair(35, 100, iterations=3, soft=True),
        l0.Median(),
        l0.Quantize(6),
        l0.JPEG(50),
        l0.ImpulseRepair(),
    ]
    layers += [l0.CoSaMP(80), l0.BasisPursuit(80, 1.0)]
    return [layer.to(x.device) for layer in layers] + [l0.CAD(80).fit(x)]


def benchmark_layers(device: torch.device) -> None:
    for shape, batch_size in (((1, 28, 28), 256), ((3, 45, 61), 32)):
        x, rows = generate_images((256, *shape)).to(device), []
        modules = {f"`{type(layer).__name__}({layer.extra_repr()})`": layer for layer in _create_layers(x)}
        for name, module in (modules | {"small-cnn": create_classifier("small-cnn", shape, device)}).items():
            sizes = {"single": 1, "batch": batch_size, "backward": batch_size}
            calls = {key: create_timed_call(module, x[:size], key == "backward") for key, size in sizes.items()}
            times = benchmark_functions(calls, turns=1)
            rows.append([name, *(format_duration(times[key] / size) for key, size in sizes.items())])
        header = ["Layer", "Batch 1", f"Batch {batch_size}", "With backward"]
        print_markdown(f"Time per {format_shape(shape)} image", header, rows)


def benchmark_certificates(device: torch.device) -> None:
    """The wrapped classifiers are untrained, so the cost of ``DoubleMasking`` is that of undisputed predictions."""
    cases: dict[str, tuple[Any, tuple[int, ...]]] = {
        name: (l0.load(name), (1, 28, 28)) for name in ("mnist-certified", "fashion-mnist-certified")
    }
    classifier = create_classifier("small-cnn", (3, 45, 61), device)
    cases["`PartitionVote(small_cnn, 4)`, 3x45x61"] = l0.PartitionVote(classifier, 4, size=(45, 61)), (3, 45, 61)
    cases["`DoubleMasking(small_cnn, 7)`, 3x45x61"] = l0.DoubleMasking(classifier, 7), (3, 45, 61)
    rows = []
    for name, (model, shape) in cases.items():
        x, model = generate_images((1, *shape)).to(device), model.to(device).eval()
        calls = {"forward": create_timed_call(model, x), "certify": create_timed_call(model.certify, x)}
        rows.append([name, *map(format_duration, benchmark_functions(calls, turns=1).values())])
    print_markdown("Certified models, on one image", ["Model", "Forward", "`certify`"], rows)


def benchmark_patchwise(device: torch.device) -> None:
    layer, classifier, rows = l0.PatchwiseIHT(80), create_classifier("torchvision:resnet50", (3, 224, 224), device), []
    patch = Patch(torch.rand(3, 80, 80).round(), create_patch_mask(80, "round"))
    for shape in ((1, 3, 224, 224), (32, 3, 224, 224), (2, 3, 375, 500)):
        clean = generate_images(shape).to(device)
        x = patch.paste(clean)
        assert layer.score(clean).max() < layer.threshold < layer.score(x).min()
        functions = {
            "clean": create_timed_call(layer, clean),
            "patched": create_timed_call(layer, x),
            "backward": create_timed_call(layer, x, True),
            "net": create_timed_call(classifier, x),
        }
        if len(x) == 1:
            functions["exhaustive"] = create_timed_call(l0.PatchwiseIHT(80, search="exhaustive"), x)
        times = benchmark_functions(functions)
        rows.append(
            [
                f"{format_shape(shape[1:])}, batch {len(x)}",
                *(format_duration(times[name] / len(x)) for name in ("clean", "patched", "backward")),
                f"{times['patched'] / times['net']:.0%}",
                f"{times['exhaustive'] / times['patched']:.0f}x" if len(x) == 1 else "",
            ]
        )
    header = ["Case", "Clean", "Patched", "With backward", "Against ResNet-50", "Exhaustive search"]
    print_markdown("PatchwiseIHT(80), per image", header, rows)


def benchmark_scaling(device: torch.device) -> None:
    layer, x, original_thread_count = (
        MNIST_CASE.create_layer(),
        generate_images((10_240, 1, 28, 28)).to(device),
        torch.get_num_threads(),
    )

    def create_threaded_call(thread_count: int, batch: int) -> Callable[[], Any]:
        return lambda: (torch.set_num_threads(thread_count), layer(x[:batch]))  # type: ignore[func-returns-value]

    times = benchmark_functions(
        {
            "single": create_threaded_call(1, 10_240),
            "two": create_threaded_call(2, 10_240),
            "tenth": create_threaded_call(2, 1024),
        },
        seconds=0.5,
    )
    torch.set_num_threads(original_thread_count)
    row = [f"{times['single'] / times['two']:.2f}x", f"{times['two'] / times['tenth']:.1f}x"]
    print_markdown("Scaling on 1x28x28", ["Two threads against one", "Time at batch 10,240 against 1,024"], [row])


def benchmark_pursuit(device: torch.device) -> None:
    import cvxpy

    x, layer = generate_images((1024, 1, 28, 28)).to(device), l0.BasisPursuit(784, 1.12)
    matrix, z = get_axis_matrix("dct", 28, torch.float64, torch.device("cpu")).numpy().T, cvxpy.Variable(784)
    constraint = cvxpy.norm2(np.kron(matrix, matrix) @ z - x[0].cpu().numpy().ravel()) <= layer.radius
    cvxpy_time = time_call(cvxpy.Problem(cvxpy.Minimize(cvxpy.norm1(z)), [constraint]).solve)
    layer_time = benchmark_functions({"layer": create_timed_call(layer, x)})["layer"] / len(x)
    max_difference = np.abs(layer.recover(x[0]).coefficients.cpu().numpy().ravel() - z.value).max()
    row = [
        format_duration(layer_time),
        format_duration(cvxpy_time),
        f"{cvxpy_time / layer_time:,.0f}x",
        f"{max_difference:.0e}",
    ]
    print_markdown("Basis pursuit per 28x28 image", ["Batch 1,024", "cvxpy", "Ratio", "Largest difference"], [row])
