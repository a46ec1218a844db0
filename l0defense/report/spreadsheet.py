"""Results as one CSV table with a row for each measured value, at full precision."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from l0defense.evaluation.results import EvaluationResult, Score, ThreatKey, UnawareResult
from l0defense.evaluation.unaware import CONDITIONS
from l0defense.report.collection import make_printable
from l0defense.report.tables import list_brackets

COLUMNS = ("model", "metric", "bound", "norm", "budget", "attack", "images", "value", "interval_low", "interval_high")
# Where a spreadsheet starts a formula. In many locales it also splits cells at semicolons, even in quoted text.
_FORMULA_START = re.compile(r'(?:^|(?<=;))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')

type Row = dict[str, Any]


def escape_formula(text: str) -> str:
    """Insert an apostrophe where a spreadsheet would start a formula."""
    return _FORMULA_START.sub("'", make_printable(text))


def _create_row(metric: str, value: Score | float | None, threat: ThreatKey | None = None, **columns: Any) -> Row:
    row = {"metric": metric, "value": value, **columns}
    if isinstance(value, Score):
        row |= {"value": value.accuracy, "interval_low": value.interval[0], "interval_high": value.interval[1]}
    return row if threat is None else row | {"norm": threat.norm, "budget": threat.budget}


def _iterate_condition_rows(run: UnawareResult, prefix: str) -> Iterator[Row]:
    for condition in CONDITIONS:
        score = getattr(run, condition)
        values = {name: getattr(score, name) for name in ("loss", "top5", "target_top1", "target_top5")}
        for name, value in {"accuracy": score, **values}.items():
            if value is not None:
                yield _create_row(f"{prefix}_{condition}_{name}", value, run.threat, attack=run.attack)


def _iterate_bound_rows(result: EvaluationResult) -> Iterator[Row]:
    prefix, attack = "targeted_" if result.targets else "", result.settings.preset
    for threat, lower, upper, success_rate in list_brackets(result):
        norm = {"norm": "any"}  # A threat replaces it.
        if lower is not None:
            yield _create_row("certified_accuracy", lower, threat, bound="lower", **norm)
        if upper is not None:
            yield _create_row(f"{prefix}robust_accuracy", upper, threat, bound="upper", attack=attack, **norm)
        if success_rate is not None:
            yield _create_row("target_success_rate", success_rate, threat, bound="lower", attack=attack)
    if certified := result.certified:
        yield _create_row("median_radius", certified.median_radius, bound="lower", norm=certified.norm)
    if curve := result.curve:
        columns: Row = {"bound": "upper", "norm": curve.norm, "attack": attack}
        yield _create_row(f"{prefix}median_budget", curve.median_budget, **columns)
        for budget, _ in curve.points:
            yield _create_row(f"{prefix}curve_accuracy", curve.get_score(budget), budget=budget, **columns)


def _iterate_rows(result: EvaluationResult) -> Iterator[Row]:
    yield _create_row("clean_accuracy", result.clean)
    yield from _iterate_bound_rows(result)
    for prefix, runs in (("unaware", result.unaware), ("patch", result.patches)):
        for run in runs:
            yield from _iterate_condition_rows(run, prefix)


def format_csv(results: Sequence[EvaluationResult]) -> str:
    file = io.StringIO()
    writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for result in results:
        for row in _iterate_rows(result):
            row |= {"model": result.name, "images": len(result.labels)}
            writer.writerow({key: escape_formula(x) if isinstance(x, str) else x for key, x in row.items()})
    return file.getvalue()
