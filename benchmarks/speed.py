"""Time every layer, attack and command, beside baselines that run in the same process on the same threads."""

import os
import platform
import time
from collections.abc import Callable

import torch
from jsonargparse import auto_cli

from benchmarks import attacks, commands, layers
from benchmarks.harness import CLOCK
from l0defense.utils.devices import resolve_device
from l0defense.utils.validation import validate_choice

SECTIONS: dict[str, Callable[[torch.device], None]] = {
    "targets": layers.benchmark_targets,
    "shapes": layers.benchmark_shapes,
    "costs": layers.benchmark_costs,
    "layers": layers.benchmark_layers,
    "certificates": layers.benchmark_certificates,
    "patchwise": layers.benchmark_patchwise,
    "scaling": layers.benchmark_scaling,
    "compiled": layers.benchmark_compilation,
    "memory": commands.benchmark_memory,
    "start": commands.benchmark_startup,
    "commands": commands.benchmark_commands,
    "restore": commands.benchmark_restore,
    "jsma": attacks.benchmark_jsma,
    "attacks": attacks.benchmark_overheads,
    "pursuit": layers.benchmark_pursuit,
}


def main(only: list[str] | None = None, device: str = "auto", cpu_time: bool = False) -> None:
    """Print the tables of docs/performance.md.

    Args:
        only: The sections to run, as in '[targets, jsma]'. Default: all.
        device: auto, cpu or cuda.
        cpu_time: Measure this process's CPU time on one thread, which suits a busy machine. It omits subprocesses.
    """
    if cpu_time:
        torch.set_num_threads(1)
        CLOCK.set(time.process_time)
    sections = [SECTIONS[validate_choice("section", name, SECTIONS)] for name in only or SECTIONS]
    resolved_device = resolve_device(device)
    hardware = (
        torch.cuda.get_device_name(resolved_device)
        if resolved_device.type == "cuda"
        else f"{os.cpu_count()} {platform.machine()} cores with {torch.backends.cpu.get_cpu_capability()}"
    )
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    for section in sections:
        torch.manual_seed(0)
        section(resolved_device)


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
