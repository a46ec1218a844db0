"""Results as the series of a plot over the budget."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from l0defense.evaluation.results import CertifiedResult, EvaluationResult, PredictionScore, Score

BOUNDS, UNAWARE_ACCURACY, UNAWARE_LOSS = PANEL_KINDS = ("bounds", "unaware accuracy", "unaware loss")


class Panel(NamedTuple):
    kind: str
    norm: str


class Curve(NamedTuple):
    panel: Panel
    label: str
    style: dict[str, Any]
    points: Sequence[tuple[float, float]]
    scores: Sequence[tuple[float, Score]] = ()
    """The budgets at which an interval is drawn."""


def create_certified_curve(certified: CertifiedResult) -> Curve:
    radii = certified.radii
    scores = [(score.threat.budget, score) for score in certified.budgets if score.threat.norm == certified.norm]
    budgets = sorted({0, *(radius + 1 for radius in radii), *(budget for budget, _ in scores)})
    points = [(budget, sum(radius >= budget for radius in radii) / len(radii)) for budget in budgets]
    style = {"drawstyle": "steps-post", "linewidth": 2.2}
    return Curve(Panel(BOUNDS, certified.norm), "proved lower bound", style, points, scores)


def _iterate_adaptive_curves(result: EvaluationResult) -> Iterator[Curve]:
    label = "upper bound, targeted attacks" if result.targets else "upper bound, from attacks"
    style = {"linestyle": "-." if result.targets else "--", "linewidth": 1.4}
    norms = [run.threat.norm for run in result.adaptive] + ([result.curve.norm] if result.curve else [])
    for norm in dict.fromkeys(norms):
        scores = [(run.threat.budget, run) for run in result.adaptive if run.threat.norm == norm]
        if result.curve and result.curve.norm == norm:
            yield Curve(Panel(BOUNDS, norm), label, style | {"drawstyle": "steps-post"}, result.curve.points, scores)
        else:
            points = [(0, result.clean.accuracy), *((budget, run.accuracy) for budget, run in scores)]
            # A straight line between two budgets could pass below the proved curve. Steps are a bound throughout.
            draw_style = "steps-post" if result.certified and result.certified.norm == norm else "default"
            yield Curve(Panel(BOUNDS, norm), label, style | {"drawstyle": draw_style}, points, scores)


def _iterate_unaware_curves(result: EvaluationResult) -> Iterator[Curve]:
    for norm in dict.fromkeys(run.threat.norm for run in result.unaware):
        runs = [run for run in result.unaware if run.threat.norm == norm]
        budgets = [0, *(run.threat.budget for run in runs)]
        series: list[tuple[str, Any, list[PredictionScore]]] = [
            ("bare classifier", ":", [runs[0].clean, *(run.attacked for run in runs)])
        ]
        if result.defence:
            series.append(("with the defence", (0, (6, 1)), [result.clean, *(run.corrected for run in runs)]))
        for label, line_style, scores in series:
            pairs, style = list(zip(budgets, scores, strict=True)), {"linestyle": line_style, "linewidth": 1.4}
            accuracies = [(budget, score.accuracy) for budget, score in pairs]
            losses = [(budget, math.nan if score.loss is None else score.loss) for budget, score in pairs]
            yield Curve(Panel(UNAWARE_ACCURACY, norm), label, style, accuracies, pairs[1:])
            yield Curve(Panel(UNAWARE_LOSS, norm), label, style, losses)


def iterate_curves(result: EvaluationResult) -> Iterator[Curve]:
    """Every line starts with the clean score at budget 0."""
    if result.certified is not None:
        yield create_certified_curve(result.certified)
    yield from _iterate_adaptive_curves(result)
    yield from _iterate_unaware_curves(result)
    if result.patches:
        scores = [(run.threat.budget, run.corrected) for run in result.patches]
        points = [(budget, score.accuracy) for budget, score in scores]
        yield Curve(Panel(BOUNDS, "patch"), "fixed patch", {"linestyle": "", "marker": "x"}, points, scores)


def list_panels(results: Sequence[EvaluationResult]) -> list[Panel]:
    panels = dict.fromkeys(curve.panel for result in results for curve in iterate_curves(result))
    return sorted(panels, key=lambda panel: PANEL_KINDS.index(panel.kind))
