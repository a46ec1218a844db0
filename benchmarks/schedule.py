"""The cost and strength of the standard preset beside another checkout, and of the curve beside separate runs.

Each evaluation runs in its own process on one thread, and is timed by that process's CPU time.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import msgspec
from jsonargparse import auto_cli

from benchmarks.harness import print_markdown
from l0defense.evaluation.results import CurveResult, is_robust

REPOSITORY = Path(__file__).parents[1]
MODELS = tuple(f"{data}-{kind}" for kind in ("robust", "repair", "iht") for data in ("mnist", "fashion-mnist"))
# It uses only names that earlier checkouts have too.
WORKER = """
import json, sys, time
import l0defense as l0
from l0defense.data import Data

name, folder, samples, runs = json.loads(sys.argv[1])
model = l0.load(name)
data = Data(model.metadata["data"], folder=folder).open("test").split(samples)[0]
l0.evaluate(model, data[:2], data.labels[:2], pixels=0)  # Loads the attacks and compiles the kernels.
for options in runs:
    start_time = time.process_time()
    record = l0.evaluate(model, data[:], data.labels, **options).record
    print(json.dumps([time.process_time() - start_time, record]))
"""


class Measurement(NamedTuple):
    seconds: float
    record: dict[str, Any]

    @property
    def query_count(self) -> int:
        runs = [*self.record["adaptive"], self.record.get("curve", {"stages": []})]
        return sum(stage["queries"] for run in runs for stage in run["stages"])

    def get_robust_indices(self) -> set[int]:
        return {index for index, outcome in enumerate(self.record["adaptive"][0]["outcomes"]) if is_robust(outcome)}


def measure_runs(checkout: Path, model: str, folder: str, samples: int, *runs: dict[str, Any]) -> list[Measurement]:
    """Call ``evaluate`` with each of ``runs`` as its options, using the code in ``checkout``."""
    command = [sys.executable, "-c", WORKER, json.dumps([model, str(Path(folder).resolve()), samples, runs])]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    output = subprocess.run(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, check=True, text=True)
    return [Measurement(*json.loads(line)) for line in output.stdout.splitlines()[-len(runs) :]]


def compare_checkouts(
    baseline: str, folder: str = "data", models: Sequence[str] = MODELS, samples: int = 64, pixels: int = 12
) -> None:
    """Run the standard preset of both checkouts in turn on each model.

    Args:
        baseline: The root directory of the other checkout.
        folder: The directory of the named data sets.
        models: Shipped models.
        samples: The number of test images.
        pixels: The attacker's budget.
    """
    header = ["Model", "Accuracy: baseline / this", "Broken only by: baseline / this", "CPU seconds", "Time", "Queries"]
    print_markdown(f"Standard preset, {pixels} pixels, {samples} test images", header, [])
    for model in models:
        old, new = (
            measure_runs(root, model, folder, samples, {"pixels": pixels})[0] for root in (Path(baseline), REPOSITORY)
        )
        old_robust, new_robust = old.get_robust_indices(), new.get_robust_indices()
        print(
            f"| `{model}` | {len(old_robust) / samples:.1%} / {len(new_robust) / samples:.1%} "
            f"| {len(new_robust - old_robust)} / {len(old_robust - new_robust)} "
            f"| {old.seconds:.0f} / {new.seconds:.0f} "
            f"| {new.seconds / old.seconds:.2f}x | {new.query_count / old.query_count:.2f}x |",
            flush=True,
        )


def compare_curve(
    folder: str = "data", models: Sequence[str] = MODELS, samples: int = 100, pixels: Sequence[int] = (6, 12, 25)
) -> None:
    """Search the whole curve of each model, and run each budget on its own.

    Args:
        folder: The directory of the named data sets.
        models: Shipped models.
        samples: The number of test images.
        pixels: The budgets at which to compare.
    """
    header = ["Model", "Median", *(f"{budget} pixels: curve / separate" for budget in pixels), "CPU seconds", "Cost"]
    print_markdown(f"Standard preset, {samples} test images. The cost is in mean single-budget runs", header, [])
    for model in models:
        runs: list[dict[str, Any]] = [{"pixels": list(pixels), "curve": True}, *({"pixels": size} for size in pixels)]
        curve, *separate = measure_runs(REPOSITORY, model, folder, samples, *runs)
        pairs = zip(curve.record["adaptive"], separate, strict=True)
        cells = [f"{run['accuracy']:.1%} / {own.record['adaptive'][0]['accuracy']:.1%}" for run, own in pairs]
        median = msgspec.convert(curve.record["curve"], CurveResult).median_budget
        times, mean_time = " + ".join(f"{run.seconds:.0f}" for run in separate), mean(run.seconds for run in separate)
        print(
            f"| `{model}` | {median} | {' | '.join(cells)} | {curve.seconds:.0f} / {times} "
            f"| {curve.seconds / mean_time:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    auto_cli({"preset": compare_checkouts, "curve": compare_curve}, as_positional=False)
