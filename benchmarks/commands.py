"""Benchmarks that need a new process: start-up, whole commands and peak memory (Linux only)."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import to_pil_image, to_tensor

from benchmarks.harness import format_duration, generate_images, print_markdown, run_torch_dct_iht, time_call
from l0defense.data import SAMPLE


def _run_python(*arguments: str, **environment: str) -> str:
    return subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, text=True, env=os.environ | environment
    ).stdout


def _time_statement(setup: str, statement: str, **environment: str) -> str:
    script = f"import time; {setup}; start_time = time.time(); {statement}; print(time.time() - start_time)"
    return format_duration(float(_run_python("-c", script, **environment)))


def benchmark_startup(device: torch.device) -> None:
    first_call = "from l0defense import IHT; import torch", "IHT(35, 20)(torch.rand(1, 28, 28))"
    with tempfile.TemporaryDirectory() as cache_directory:
        rows = [
            [
                "`from l0defense import IHT` after `import torch`",
                _time_statement("import torch", "from l0defense import IHT"),
            ],
            ["First call on a machine, which compiles", _time_statement(*first_call, NUMBA_CACHE_DIR=cache_directory)],
            ["First call in a later process", _time_statement(*first_call, NUMBA_CACHE_DIR=cache_directory)],
            ["`l0defense --help`", format_duration(time_call(partial(_run_python, "-m", "l0defense", "--help")))],
        ]
    print_markdown("Start-up", ["Step", "Time"], rows)


def benchmark_commands(device: torch.device) -> None:
    data = f"--data.source {SAMPLE} --device {device}"
    cases = {
        "demo": "demo",
        "train, 10 epochs of 190 images": f"train --config fashion-mnist-robust --recipe.epochs 10 {data}",
        "patch, 500 steps of 4 images": f"patch --model fashion-mnist-iht --target Bag --size 12 {data}",
        "evaluate, quick, 50 images": f"evaluate --model fashion-mnist-robust --preset quick --samples 50 {data}",
    }
    rows = []
    with tempfile.TemporaryDirectory() as output_directory:
        for index, (name, arguments) in enumerate(cases.items()):
            command = ["-m", "l0defense", *arguments.split(), "--output", f"{output_directory}/{index}"]
            rows.append([name, format_duration(time_call(partial(_run_python, *command)))])
    print_markdown("Commands, start-up included", ["Command", "Time"], rows)


_RESTORE_SCRIPT = """
import sys, time
from l0defense.cli import main
start_time = time.time()
assert main(sys.argv[1:]) == 0
print(time.time() - start_time, next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def benchmark_restore(device: torch.device) -> None:
    """The baseline is Pillow and the torch-dct loop, with the settings of ``Repair``."""
    rows = []
    with tempfile.TemporaryDirectory() as output_directory:
        for height, width in ((500, 750), (2000, 3000), (4000, 6000)):
            photo = to_pil_image(generate_images((1, 3, 500, 750))[0]).resize((width, height))
            path = f"{output_directory}/{height}.jpg"
            noisy_path, noisy = f"{output_directory}/{height}.bmp", np.array(photo)
            noisy[np.random.default_rng(0).random((height, width)) < 0.01] = 255
            Image.fromarray(noisy).save(noisy_path)
            photo.save(clean_path := f"{output_directory}/{height}-clean.jpg", quality=95, subsampling=0)
            photo.paste(to_pil_image(torch.rand(3, 80, 80).round()), (200, 100))
            photo.save(path, quality=95, subsampling=0)
            rows.append([f"{height * width / 1e6:.1f}"])
            defences = ("{name: Repair, k: 24, t: 8, block: 16}", "{name: PatchwiseIHT, size: 80}")
            for arguments in ([clean_path], [noisy_path], *([path, "--defence", defence] for defence in defences)):
                options = ["--output", f"{output_directory}/out", "--overwrite", "--masks", "--device", str(device)]
                seconds, peak = _run_python("-c", _RESTORE_SCRIPT, "restore", *arguments, *options).split()[-2:]
                rows[-1].append(f"{format_duration(float(seconds))}, {int(peak) * 1024 / 1e6:,.0f} MB")
            rows[-1].append(format_duration(time_call(partial(_restore_with_torch_dct, path))) if height < 4000 else "")
    header = ["Megapixels", "Default, clean", "Default, 1% noise", "`Repair`", "`PatchwiseIHT`", "Pillow and torch-dct"]
    print_markdown("restore on one file: time with imports, and the process's peak memory", header, rows)


def _restore_with_torch_dct(path: str) -> None:
    restored = run_torch_dct_iht(to_tensor(Image.open(path))[None], k=24, t=8, block=16)
    to_pil_image(restored[0].clamp(0, 1)).save(f"{path}.png")


_PEAK_MEMORY_SCRIPT = """
import torch, l0defense as l0
{setup}
def read_memory_bytes(name):
    return int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1]) * 1024
run_case(x[:1])
open("/proc/self/clear_refs", "w").write("5")
before = read_memory_bytes("VmRSS")
run_case(x)
print(read_memory_bytes("VmHWM") - before, x.nbytes, read_memory_bytes("VmHWM"))
"""
_JSMA_SETUP = """
import foolbox, torchvision
model = foolbox.PyTorchModel(torchvision.models.resnet18().eval(), (0, 1), "cpu")
x = torch.rand(4, 3, 224, 224)
labels = torch.zeros(len(x)).long()
run_case = lambda x: l0.attacks.JSMA()(model, x, foolbox.TargetedMisclassification(labels[: len(x)]), epsilons=6)
"""
_EVALUATE_SETUP = """
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
x = torch.rand({count}, 1, 28, 28)
run_case = lambda x: l0.evaluate(model, x, model(x).argmax(1), pixels=40, preset="quick")
"""


def benchmark_memory(device: torch.device) -> None:
    cases = {
        "IHT, 1x28x28, batch 4,096": "x = torch.rand(4096, 1, 28, 28); run_case = l0.IHT(35, 20)",
        "IHT, 1x28x28, batch 40,960": "x = torch.rand(40960, 1, 28, 28); run_case = l0.IHT(35, 20)",
        "The same, torch backend": "x = torch.rand(40960, 1, 28, 28); run_case = l0.IHT(35, 20, backend='torch')",
        "IHT, 3x224x224 in blocks of 16, batch 80": (
            "x = torch.rand(80, 3, 224, 224); run_case = l0.IHT(40, 8, block=16)"
        ),
        "JSMA on ResNet-18, 3x224x224, batch 4": _JSMA_SETUP,
        "`evaluate`, 2,000 images": _EVALUATE_SETUP.format(count=2000),
        "`evaluate`, 20,000 images": _EVALUATE_SETUP.format(count=20_000),
    }
    rows = []
    for name, setup in cases.items():
        extra_bytes, input_bytes, peak = map(int, _run_python("-c", _PEAK_MEMORY_SCRIPT.format(setup=setup)).split())
        rows.append([name, f"{extra_bytes / 1e6:.0f} MB", f"{extra_bytes / input_bytes:.1f}x", f"{peak / 1e6:.0f} MB"])
    print_markdown("Peak CPU memory, output included", ["Case", "Extra", "Against the input", "Whole process"], rows)
