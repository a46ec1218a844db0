"""The error and CPU time of the solvers of Compressive Recovery Defense, beside cvxpy with its default solver."""

import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cvxpy
import numpy as np
import scipy.fft
import torch
from jsonargparse import auto_cli
from torch import Tensor

import l0defense as l0
from benchmarks.harness import format_duration, print_markdown
from l0defense.data import open_images

type Layer = l0.JointBasisPursuit | l0.DantzigSelector


def measure_cpu_time(function: Callable[[], Any]) -> tuple[Any, float]:
    start_time = time.process_time()
    return function(), time.process_time() - start_time


def solve_with_cvxpy(layer: Layer, channel: Tensor, is_dense: bool) -> Tensor:
    """Return the coefficients of one square channel.

    The dense form has the inverse DCT as one matrix, as in the authors' code. The factored form has one variable
    between the two axes' transforms, which keeps the constraint matrix sparse.
    """
    y = channel.double().numpy()
    dct, x = scipy.fft.dct(np.eye(len(y)), axis=0, norm="ortho"), cvxpy.Variable(y.shape)
    if is_dense:
        signal, constraints = (np.kron(dct.T, dct.T) @ x.flatten("C")).reshape(y.shape, "C"), []
    else:
        intermediate = cvxpy.Variable(y.shape)
        signal, constraints = dct.T @ intermediate, [intermediate == x @ dct]
    objective = cvxpy.sum(cvxpy.abs(x))
    if isinstance(layer, l0.JointBasisPursuit):
        errors = cvxpy.Variable(y.shape)
        objective += cvxpy.sum(cvxpy.abs(errors))
        constraints.append(cvxpy.norm(signal + errors - y, "fro") <= layer.radius)
    else:
        constraints.append(cvxpy.abs(signal - y) <= layer.radius)
        constraints.append(cvxpy.abs(x - dct @ y @ dct.T) <= layer.coefficient_radius)
    cvxpy.Problem(cvxpy.Minimize(objective), constraints).solve()
    return torch.from_numpy(x.value)


def compare_solvers(layer: Layer, images: Tensor, channel_count: int) -> list[str]:
    """Return the largest coefficient error, the layer's time per image, and cvxpy's time in each form."""
    layer(images[:1])
    result, layer_time = measure_cpu_time(lambda: layer.recover(images))
    layer_time, channels = layer_time / len(images), images.flatten(0, 1)[:channel_count]
    runs = [measure_cpu_time(partial(solve_with_cvxpy, layer, channel, is_dense=False)) for channel in channels]
    expected = torch.stack([solution for solution, _ in runs])
    error = (result.coefficients.flatten(0, 1)[:channel_count] - expected).abs().max()
    dense_time = measure_cpu_time(partial(solve_with_cvxpy, layer, channels[0], is_dense=True))[1]
    times = [seconds * images.shape[1] for seconds in (dense_time, statistics.mean(seconds for _, seconds in runs))]
    ratios = [f"{format_duration(seconds)} ({seconds / layer_time:,.0f}x)" for seconds in times]
    return [f"{error:.1e}", format_duration(layer_time), *ratios]


def main(directory: str = "data", cifar10: str | None = None, samples: int = 128, channel_count: int = 24) -> None:
    """Solve a batch of test images with random perturbations, on one thread.

    Args:
        directory: The directory of downloaded data sets.
        cifar10: The source of the CIFAR-10 images, as in cifar10. Without it only MNIST is measured.
        samples: The batch size of the layers.
        channel_count: The number of channels that cvxpy solves in the factored form. In the dense form it solves one.
    """
    torch.set_num_threads(1)
    rows = []
    for name, source, pixel_count, linf, radii in (
        ("MNIST", "mnist", 20, 0.15, (0.16, 6)),
        ("CIFAR-10", cifar10, 35, 0.015, (0.03, 0.7)),
    ):
        if source is None:
            continue
        torch.manual_seed(0)
        x = open_images(source, "test", directory).split(samples)[0][:]
        k = math.prod(x.shape[2:])
        sparse = torch.where(torch.rand_like(x[:, :1]) < pixel_count / k, torch.rand_like(x).round(), x)
        dense = (x + linf * torch.randn_like(x).sign()).clamp(0, 1)
        cases: list[tuple[Layer, Tensor]] = [
            (l0.JointBasisPursuit(k, 2.7), sparse),
            (l0.DantzigSelector(k, *radii), dense),
        ]
        rows += [[name, f"`{layer}`", *compare_solvers(layer, images, channel_count)] for layer, images in cases]
    header = ["Images", "Layer", "Largest error", "Layer's time", "cvxpy, dense", "cvxpy, factored"]
    print_markdown(f"CPU time per image, in batches of {samples}", header, rows)


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
