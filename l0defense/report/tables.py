"""Results as tables of text, for the terminal, the page, Markdown and LaTeX."""

from collections.abc import Sequence
from typing import NamedTuple

from l0defense.evaluation.results import CurveResult, EvaluationResult, PredictionScore, Score, ThreatKey
from l0defense.evaluation.unaware import CONDITIONS
from l0defense.report.collection import make_printable

type Results = Sequence[EvaluationResult]


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


class Bracket(NamedTuple):
    """The bounds on the robust accuracy under one threat."""

    threat: ThreatKey | None
    """None stands for the worst case per image over all threats."""
    lower: Score | None
    upper: Score | None
    target_success_rate: float | None = None


class ScoreCell(str):
    """An accuracy and its interval, as in ``78.1% (74.3-81.5)``."""


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def _format_with_interval(score: Score | None) -> str:
    if score is None:
        return "-"
    low, high = score.interval
    return ScoreCell(f"{format_percent(score.accuracy)} ({100 * low:.1f}-{100 * high:.1f})")


def _format_with_loss(score: PredictionScore) -> str:
    return f"{format_percent(score.accuracy)} / " + ("-" if score.loss is None else f"{score.loss:.3f}")


def list_brackets(result: EvaluationResult) -> list[Bracket]:
    certified = result.certified
    if not result.adaptive:
        return [Bracket(score.threat, score, None) for score in certified.budgets] if certified else []
    brackets = [
        Bracket(run.threat, certified.get_score(run.threat) if certified else None, run, run.target_success_rate)
        for run in result.adaptive
    ]
    if len({run.threat.norm for run in result.adaptive}) > 1:
        lower_bounds = [bracket.lower for bracket in brackets if bracket.lower]
        lower = min(lower_bounds, key=lambda score: score.accuracy) if len(lower_bounds) == len(brackets) else None
        brackets.append(Bracket(None, lower, result.worst_case))
    return brackets


def _start_row(result: EvaluationResult, budget: object) -> list[str]:
    return [result.name, str(budget), str(len(result.labels)), format_percent(result.clean.accuracy)]


def _create_certified_table(results: Results) -> Table:
    rows = [
        [*_start_row(result, score.threat), _format_with_interval(score), str(result.certified.median_radius)]
        for result in results
        if result.certified and not result.adaptive
        for score in result.certified.budgets
    ]
    note = "Certified: proved correct under every perturbation within the budget, with a 95% interval."
    header = ["Model", "Budget", "Images", "Clean", "Certified", "Median radius"]
    return Table("Proved lower bounds", header, rows, note)


def _create_adaptive_table(results: Results, is_targeted: bool) -> Table:
    results = [result for result in results if result.adaptive and bool(result.targets) == is_targeted]
    has_certificates = any(result.certified for result in results)
    presets = {str(result.settings.preset) for result in results}
    has_preset_column = len(presets) > 1
    rows = [
        [
            *_start_row(result, threat or "any of these"),
            *[str(result.settings.preset)] * has_preset_column,
            *[_format_with_interval(lower)] * has_certificates,
            _format_with_interval(upper),
            *[format_percent(success_rate)] * is_targeted,
        ]
        for result in results
        for threat, lower, upper, success_rate in list_brackets(result)
    ]
    header = ["Model", "Budget", "Images", "Clean", *["Preset"] * has_preset_column]
    header += ["Certified (proved)"] * has_certificates
    preset = "listed" if has_preset_column else "".join(presets)
    note = "Certified: a proved lower bound. " * has_certificates
    note += f"Robust: an upper bound, the worst case per image over the attacks of the {preset} preset. 95% intervals."
    if not is_targeted:
        return Table("Attacker who knows the defence", [*header, "Robust (upper bound)"], rows, note)
    note += (
        " An image is broken only if it reaches its target class. Success: the share of the correctly classified "
        "images of other classes that reach it, a lower bound."
    )
    return Table("Targeted attacker who knows the defence", [*header, "Robust to the target", "Success"], rows, note)


def _format_median_budget(curve: CurveResult) -> str:
    if curve.median_budget is None:
        return f"over {ThreatKey(curve.norm, curve.max_budget)}"
    return str(ThreatKey(curve.norm, curve.median_budget))


def _create_curve_table(results: Results) -> Table:
    rows = [
        [
            *_start_row(result, "targeted" if result.targets else "untargeted"),
            _format_median_budget(curve),
            str(ThreatKey(curve.norm, curve.max_budget)),
            _format_with_interval(curve.get_score(curve.max_budget)),
        ]
        for result in results
        if (curve := result.curve)
    ]
    header = ["Model", "Attacks", "Images", "Clean", "Median (upper bound)", "Search limit", "Unbroken at the limit"]
    note = (
        "Median: the smallest budget at which the attacks broke half of the images; a misclassified image counts "
        "as 0. A stronger attack may need less. 95% intervals."
    )
    return Table("Smallest breaking budget", header, rows, note)


def _create_unaware_table(results: Results) -> Table:
    rows = [
        [
            result.name,
            f"{run.threat}, {run.attack}",
            str(len(result.labels)),
            *map(_format_with_loss, (run.clean, run.attacked, run.corrected)),
        ]
        for result in results
        for run in result.unaware
    ]
    note = "Accuracy / loss. The bare classifier is attacked; only the last column applies the defence."
    header = ["Model", "Attack", "Images", *map(str.title, CONDITIONS)]
    return Table("Attacker unaware of the defence", header, rows, note)


def _create_patch_table(results: Results) -> Table:
    def format_pair(*fractions: float | None) -> str:
        return " / ".join(map(format_percent, fractions))

    rows = [
        [
            result.name,
            f"{run.attack}, {run.threat.budget} pixels",
            {True: "yes", False: "no", None: "unknown"}[run.adaptive],
            str(len(result.labels)),
            *(format_pair(score.accuracy, score.top5) for score in (run.clean, run.attacked, run.corrected)),
            *(format_pair(score.target_top1, score.target_top5) for score in (run.attacked, run.corrected)),
        ]
        for result in results
        for run in result.patches
    ]
    header = ["Model", "Patch", "Knew the defence", "Images", *map(str.title, CONDITIONS)]
    note = (
        "Top-1 / top-5, with the patch at one random position. Only the corrected columns apply the defence. "
        "Target is how often the patch's class is predicted."
    )
    return Table("Universal patches", [*header, "Target, attacked", "Target, corrected"], rows, note)


def _create_diagnosis_table(results: Results) -> Table:
    cases = []
    for result in results:
        cases.append((result.name, "clean", result.clean.diagnoses))
        cases += [(result.name, f"{run.threat}, unaware", run.diagnoses) for run in result.unaware]
        cases += [(result.name, f"{run.threat}, adaptive", run.diagnoses) for run in result.adaptive]
        cases += [(result.name, run.attack, run.diagnoses) for run in result.patches]
    columns = sorted({diagnosis for *_, counts in cases for diagnosis in counts or ()})
    rows = [
        [name, case, *(format_percent(counts.get(column, 0) / sum(counts.values())) for column in columns)]
        for name, case, counts in cases
        if counts
    ]
    return Table("What the defence diagnosed", ["Model", "Images", *columns], rows)


def create_summary_tables(results: Results) -> list[Table]:
    tables = (
        _create_certified_table(results),
        _create_adaptive_table(results, is_targeted=False),
        _create_adaptive_table(results, is_targeted=True),
        _create_curve_table(results),
        _create_unaware_table(results),
        _create_patch_table(results),
        _create_diagnosis_table(results),
    )
    return [table for table in tables if table.rows]


def list_warnings(results: Results) -> list[str]:
    return [make_printable(f"Warning ({result.name}): {warning}") for result in results for warning in result.warnings]
