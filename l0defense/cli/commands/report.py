"""``l0defense report``."""

from pathlib import Path

from l0defense.evaluation.serialization import load_results, parse_records
from l0defense.report import print_results, save_report
from l0defense.report.export import get_file_format
from l0defense.utils.files import check_output_writable
from l0defense.utils.validation import to_list


def report(results: str | list[str], output: str | list[str] = "report.html", overwrite: bool = False) -> None:
    """Print stored results, and write them as a page, as tables or as a figure.

    Args:
        results: One or more results.json files.
        output: One or more files to write. The suffix selects a page (.html), tables (.csv, .md, .tex) or a figure
            (.pdf, .png, .svg).
        overwrite: Replace existing files.
    """
    parsed = parse_records([record for path in to_list(results) for record in load_results(path)])
    paths = [Path(path).expanduser() for path in to_list(output)]
    for path in paths:
        get_file_format(path)
        check_output_writable(path, overwrite)
    print_results(parsed)
    for path in paths:
        save_report(parsed, path, overwrite=True)
        print(f"Wrote {path}")
