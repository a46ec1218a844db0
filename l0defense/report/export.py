"""Results as files. A path's suffix selects the format."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from l0defense.evaluation.report import Report
from l0defense.evaluation.results import EvaluationResult
from l0defense.report.collection import Reports, collect_results
from l0defense.report.markup import LATEX_PREAMBLE, escape_markdown, format_latex, format_markdown
from l0defense.report.page import render_page
from l0defense.report.plots import plot_results, render_figure
from l0defense.report.spreadsheet import format_csv
from l0defense.report.tables import create_summary_tables, list_warnings
from l0defense.threats import promote_to_float32
from l0defense.utils.errors import InputError, InputTypeError
from l0defense.utils.files import PathLike, check_overwrite, write_atomically
from l0defense.utils.validation import validate_choice

TABLE_FORMATS = ("csv", "md", "tex")
FIGURE_FORMATS = ("pdf", "png", "svg")
PAGE_FORMATS = ("html", "htm")
FIGURE_DPI = 300


def _format_markdown_document(results: Sequence[EvaluationResult]) -> str:
    blocks = [*map(format_markdown, create_summary_tables(results)), *map(escape_markdown, list_warnings(results))]
    return "\n\n".join(blocks) + "\n"


def _format_latex_document(results: Sequence[EvaluationResult]) -> str:
    comments = "\n".join([LATEX_PREAMBLE, *(f"% {warning}" for warning in list_warnings(results))])
    return "\n\n".join([comments, *map(format_latex, create_summary_tables(results))]) + "\n"


def format_tables(reports: Reports, file_format: str = "md") -> str:
    """The tables of one or more reports as text.

    Args:
        reports: What ``evaluate``, ``certify`` or ``load_results`` returned, or a list of reports.
        file_format: ``"md"`` for Markdown, ``"tex"`` for LaTeX, or ``"csv"``.
    """
    formatters = {"csv": format_csv, "md": _format_markdown_document, "tex": _format_latex_document}
    return formatters[validate_choice("file_format", file_format, TABLE_FORMATS)](collect_results(reports))


def get_file_format(path: PathLike, formats: Sequence[str] = PAGE_FORMATS + TABLE_FORMATS + FIGURE_FORMATS) -> str:
    """The suffix of ``path`` in lower case and without the dot. It must be one of ``formats``."""
    if (file_format := Path(path).suffix.lower().removeprefix(".")) not in formats:
        raise InputError(f"the suffix of {path} names no format; use {', '.join(f'.{name}' for name in formats)}")
    return file_format


def save_report(reports: Reports, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a page (``.html``), tables (``.csv``, ``.md``, ``.tex``) or a figure (``.pdf``, ``.png``, ``.svg``)."""
    path, file_format = Path(path).expanduser(), get_file_format(path)
    check_overwrite(path, overwrite)
    if file_format in FIGURE_FORMATS:
        content = render_figure(plot_results(reports), file_format, dpi=FIGURE_DPI)
    elif file_format in TABLE_FORMATS:
        content = format_tables(reports, file_format).encode()
    else:
        content = render_page(collect_results(reports)).encode()
    write_atomically(path, content)


def write_page(reports: Reports, path: PathLike) -> None:
    """Write the HTML page, and replace any file at ``path``."""
    save_report(reports, path, overwrite=True)


def _iterate_arrays(report: Report) -> Iterator[tuple[str, Any]]:
    result, set_names = report.result, []
    yield "images", promote_to_float32(report.adversarials).numpy(force=True)
    for index, adversarials in enumerate(report.iterate_adversarials()):
        set_names.append(adversarials.name)
        yield f"images_{index}", promote_to_float32(adversarials.images).numpy(force=True)
        yield f"predictions_{index}", adversarials.predictions.numpy(force=True)
    yield "set_names", set_names
    for name in ("labels", "targets", "classes", "files"):
        if getattr(result, name) is not None:
            yield name, getattr(result, name)


def save_adversarials(report: Report, path: PathLike, *, overwrite: bool = False) -> None:
    """Write the attacked images to an ``.npz`` file with their exact values. Half precision becomes float32.

    ``images`` is the worst case over all threats, and ``images_<i>`` is the set that ``set_names[i]`` names.
    """
    if not isinstance(report, Report):
        raise InputTypeError(f"report is a {type(report).__name__}; pass one report that evaluate returned")
    path, file = Path(path).expanduser(), io.BytesIO()
    get_file_format(path, ["npz"])
    check_overwrite(path, overwrite)
    # Unlike numpy.savez_compressed, this holds one uncompressed set at a time.
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, values in _iterate_arrays(report):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)
    write_atomically(path, file.getvalue())
