"""From what a caller passes to a list of typed results with printable, distinct names."""

import unicodedata
from collections.abc import Iterable
from itertools import count

import msgspec

from l0defense.evaluation.report import Report
from l0defense.evaluation.results import EvaluationResult
from l0defense.evaluation.serialization import Record, parse_records
from l0defense.utils.errors import InputError, InputTypeError
from l0defense.utils.validation import to_list

type ReportLike = Report | EvaluationResult | Record
type Reports = ReportLike | Iterable[ReportLike]


def make_printable(text: str) -> str:
    """One line of valid Unicode. Line breaks and tabs become spaces; control characters and surrogates, U+FFFD."""
    return "".join(
        " " if character.isspace() else "\ufffd" if unicodedata.category(character) in ("Cc", "Cs") else character
        for character in text
    )


def _get_result(report: ReportLike) -> EvaluationResult:
    if isinstance(report, Report):
        return report.result
    if isinstance(report, dict):
        return parse_records([report], "reports")[0]
    if not isinstance(report, EvaluationResult):
        raise InputTypeError(
            f"reports contains a {type(report).__name__}; pass what evaluate or certify returned, or "
            "l0defense.evaluation.load_results(path)"
        )
    return report


def collect_results(reports: Reports) -> list[EvaluationResult]:
    """A repeated name gets a number, as in ``model (2)``. The caller's objects are not changed."""
    results: dict[str, EvaluationResult] = {}
    for result in map(_get_result, to_list(reports)):
        name = make_printable(result.name)
        candidates = (name if number == 1 else f"{name} ({number})" for number in count(1))
        unique_name = next(candidate for candidate in candidates if candidate not in results)
        results[unique_name] = msgspec.structs.replace(result, name=unique_name)
    if not results:
        raise InputError("there are no results; pass at least one report, or a results file that has an evaluation")
    return list(results.values())
