"""Timing helpers, input generation, and a baseline IHT written with torch-dct."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
import torch_dct
from torch import Tensor

from l0defense.data import SAMPLE, open_images
from l0defense.transforms import Basis, apply_blockwise

CLOCK: ContextVar[Callable[[], float]] = ContextVar("clock", default=time.perf_counter)
FORWARD_TRANSFORMS = {1: torch_dct.dct, 2: torch_dct.dct_2d, 3: torch_dct.dct_3d}
INVERSE_TRANSFORMS = {1: torch_dct.idct, 2: torch_dct.idct_2d, 3: torch_dct.idct_3d}


def _keep_largest(x: Tensor, count: int) -> Tensor:
    flat = x.flatten(2)
    indices = flat.abs().topk(count, sorted=False).indices
    return torch.zeros_like(flat).scatter(2, indices, flat.gather(2, indices)).view(x.shape)


def run_torch_dct_iht(y: Tensor, k: int, t: int, iterations: int = 10, block: int | None = None) -> Tensor:
    """The baseline: the same alternating iterations as ``IHT(start="zero")``."""
    dims = y.ndim - 2
    if block is not None:
        return apply_blockwise(lambda blocks: [run_torch_dct_iht(blocks, k, t, iterations)], y, (block,) * dims)[0]
    e = torch.zeros_like(y)
    for _ in range(iterations):
        x = INVERSE_TRANSFORMS[dims](_keep_largest(FORWARD_TRANSFORMS[dims](y - e, norm="ortho"), k), norm="ortho")
        residual = y - x
        if y.shape[1] == 1:
            e = _keep_largest(residual, t)
        else:
            e = residual * (_keep_largest(residual.square().sum(1, keepdim=True), t) != 0)
    return x


def generate_images(shape: tuple[int, ...]) -> Tensor:
    """Return Fashion-MNIST images for 1x28x28, and otherwise noise with the decaying spectrum of natural signals."""
    if shape[1:] == (1, 28, 28):
        sample = open_images(SAMPLE, "test")
        return sample[torch.arange(shape[0]) % len(sample)]
    frequency = sum(torch.meshgrid(*(torch.arange(side) for side in shape[2:]), indexing="ij"))
    x = Basis("dct", len(shape) - 2).inverse(torch.randn(shape) / (1 + frequency))
    return ((x - x.min()) / (x.max() - x.min())).contiguous()


def time_call(function: Callable[[], Any]) -> float:
    start_time = CLOCK.get()()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return CLOCK.get()() - start_time


def benchmark_functions(
    functions: Mapping[str, Callable[[], Any]], seconds: float = 0.15, turns: int = 3
) -> dict[str, float]:
    """Return the median seconds per call. The functions are interleaved, so that system noise affects all of them."""
    warm_up_times = {name: time_call(function) for name, function in functions.items()}
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(turns):
        for name, function in functions.items():
            if times[name] and min(warm_up_times[name], *times[name]) > 10 * seconds:
                continue
            elapsed = 0.0
            while elapsed < seconds:
                times[name].append(time_call(function))
                elapsed += times[name][-1]
    return {name: statistics.median(values) for name, values in times.items()}


def format_duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


def print_markdown(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)
