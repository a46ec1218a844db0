"""The output directory of ``evaluate`` and ``certify``."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

import torch

from l0defense.evaluation.cache import clear_cache
from l0defense.evaluation.report import Report
from l0defense.evaluation.results import EvaluationResult
from l0defense.evaluation.serialization import convert_to_record, save_results
from l0defense.report import print_results, save_adversarials, save_report
from l0defense.report.export import FIGURE_FORMATS
from l0defense.utils.distributed import get_rank_and_world_size, join_process_group
from l0defense.utils.files import check_directory_writable, check_output_writable, lock_output

CertifyExport = Literal["csv", "md", "tex", "pdf", "png", "svg"]
EvaluateExport = Literal[CertifyExport, "npz"]

_EXPORT_NAMES = {"csv": "results.csv", "md": "tables.md", "tex": "tables.tex"}
_EXPORT_NAMES |= {suffix: f"figure.{suffix}" for suffix in FIGURE_FORMATS}


def _find_exports(directory: Path) -> list[Path]:
    """The files in ``directory`` that have the name of an export."""
    return [
        path
        for path in sorted(directory.glob("*"))
        if path.name in _EXPORT_NAMES.values() or re.fullmatch(r"adversarials-\d+\.npz", path.name)
    ]


def _write_exports(reports: Sequence[Report], directory: Path, formats: Sequence[str]) -> None:
    for suffix, name in _EXPORT_NAMES.items():
        if suffix in formats:
            save_report(reports, directory / name)
            print(f"Wrote {directory / name}")
    if "npz" in formats:
        for number, report in enumerate(reports, 1):
            save_adversarials(report, path := directory / f"adversarials-{number}.npz")
            print(f"Wrote {path}")


def run_and_write(
    compute_reports: Callable[[Path], list[Report]],
    output: str,
    device: torch.device,
    overwrite: bool,
    export_formats: Sequence[str] = (),
) -> list[EvaluationResult]:
    """Call ``compute_reports(journal)`` while holding the output's lock, then print and write the results."""
    directory = Path(output).expanduser()
    results_path, page_path, journal = directory / "results.json", directory / "report.html", directory / "unfinished"
    export_directory = directory / "exports"
    with join_process_group(device):
        is_main_process = get_rank_and_world_size()[0] == 0
        with lock_output(results_path) if is_main_process else nullcontext():
            derived_paths = [page_path, *_find_exports(export_directory)]
            for path in (results_path, *derived_paths):
                check_output_writable(path, overwrite)
            if export_formats:
                check_directory_writable(export_directory)
            reports = compute_reports(journal)
            results = [report.result for report in reports]
            if is_main_process:
                print_results(results)
                for path in derived_paths:  # No file from older results may remain beside new ones.
                    path.unlink(missing_ok=True)
                save_results([convert_to_record(result) for result in results], results_path, overwrite=overwrite)
                save_report(results, page_path)
                print(f"Wrote {results_path} and {page_path}")
                _write_exports(reports, export_directory, export_formats)
                clear_cache(journal)
    return results


def check_threshold(accuracies: Sequence[tuple[str, float]], threshold: float | None, subject: str) -> int:
    """The exit code: 1 if the accuracy of any named model is below ``threshold``."""
    failed = [name for name, accuracy in accuracies if accuracy < (threshold or 0)]
    if failed:
        print(f"{subject} is below {threshold:.1%} for {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))
