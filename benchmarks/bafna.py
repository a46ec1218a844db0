"""Bafna et al.'s JSMA curves and CW-L0 table, beside their figures and beside an attacker who knows the defence."""

import statistics
from functools import partial
from pathlib import Path

from jsonargparse import auto_cli
from torch import nn

import l0defense as l0
from benchmarks.harness import print_markdown
from l0defense.data import open_images
from l0defense.evaluation import save_results
from l0defense.evaluation.serialization import parse_records
from l0defense.evaluation.unaware import UnawareConfig
from l0defense.report import write_page
from l0defense.report.tables import format_percent
from l0defense.training import compute_metrics

BUDGETS = (5, 12, 20, 30, 40)
# Section 4.1 and Figure 2. The MNIST JSMA figure is as quoted in Gupta et al.'s Table IV.
PUBLISHED_JSMA = {("mnist", 20): "- / 90.8%", ("fashion-mnist", 30): "24.8% / 83.1%"}
PUBLISHED_CW = {"mnist": "0.0% / 72.8%", "fashion-mnist": "0.0% / 85.7%"}
PUBLISHED_CLEAN = {"mnist": "99.0%", "fashion-mnist": "88.5%"}


def main(
    folder: str = "data",
    datasets: tuple[str, ...] = ("mnist", "fashion-mnist"),
    samples: int = 1000,
    slow_samples: int = 200,
    output: Path = Path("runs/bafna"),
) -> None:
    """JSMA runs on ``samples`` test images; CW-L0 and the adaptive attacker on ``slow_samples`` of them."""
    for name in datasets:
        model, test = l0.load(f"{name}-iht"), open_images(name, "test", folder)
        images, slow_images = test.split(samples)[0], test.split(slow_samples)[0]
        run = partial(l0.evaluate, journal=output / "journal", progress=True, classes=test.classes)
        run_unaware = partial(run, model, attacker="unaware")
        jsma = run_unaware(
            images, images.labels, pixels=BUDGETS, unaware=UnawareConfig("jsma", known_budget=True), name="JSMA"
        ).record
        cw = run_unaware(
            slow_images, slow_images.labels, pixels=784, unaware=UnawareConfig("cw-l0", known_budget=True), name="CW-L0"
        ).record
        cw_budget = round(statistics.median(cw["unaware"][0]["sizes"]))
        cases = [
            (f"JSMA, {n} pixels", n, r, PUBLISHED_JSMA.get((name, n), ""))
            for n, r in zip(BUDGETS, jsma["unaware"], strict=True)
        ]
        cases.append((f"CW-L0, median {cw_budget} pixels", cw_budget, cw["unaware"][0], PUBLISHED_CW[name]))
        records, rows = [jsma, cw], []
        for label, budget, result, published in cases:
            defended = nn.Sequential(l0.IHT(model[0].k, budget), model[1])
            report = run(defended, slow_images, slow_images.labels, pixels=budget, name=f"IHT, t = {budget}")
            records.append(report.record)
            measured = " / ".join(
                format_percent(result[condition]["accuracy"]) for condition in ("attacked", "corrected")
            )
            rows.append([label, measured, published, format_percent(report.robust_accuracy)])
        compressed = compute_metrics(nn.Sequential(l0.Compress(model[0].k), model[1]), test)[0]
        title = f"{name}: {compressed:.2%} on all compressed test images (paper {PUBLISHED_CLEAN[name]})"
        print_markdown(title, ["Attack", "Unaware: attacked / corrected", "Paper", "Adaptive, same budget"], rows)
        save_results(records, output / f"{name}.json", overwrite=True)
        write_page(parse_records(records), output / f"{name}.html")


if __name__ == "__main__":
    auto_cli(main, as_positional=False)
