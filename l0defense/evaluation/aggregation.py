"""From the results of all batches to typed results."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from l0defense.evaluation.plan import AdaptiveBatchResult, CurveBatchResult, UnawareBatchResult
from l0defense.evaluation.predictor import Predictions
from l0defense.evaluation.results import (
    CERTIFIED,
    CRASHED,
    MISCLASSIFIED,
    ROBUST,
    SMALLER_BUDGET,
    AdaptiveResult,
    CurveResult,
    PatchResult,
    PredictionScore,
    StageResult,
    ThreatKey,
    UnawareResult,
    is_robust,
)
from l0defense.evaluation.stages import sum_stage_results
from l0defense.evaluation.unaware import CONDITIONS, UnawareTask
from l0defense.threats import L0Threat, Threat


def count_diagnoses(batches: Iterable[Any]) -> dict[str, int] | None:
    return dict(sorted(Counter(name for batch in batches for name in batch.diagnoses).items())) or None


def _compute_fraction(flags: Tensor) -> float:
    return int(flags.sum()) / len(flags)


def score_predictions(batches: Sequence[Predictions], labels: Tensor, **fields: Any) -> PredictionScore:
    classes, losses = torch.cat([batch.classes for batch in batches]), torch.cat([batch.losses for batch in batches])
    loss = losses.mean().item() if losses.mean().isfinite() else None
    return PredictionScore.from_flags((classes == labels).tolist(), loss=loss, predictions=classes.tolist(), **fields)


def _sum_stages(batches: Sequence[AdaptiveBatchResult | CurveBatchResult]) -> list[StageResult]:
    return [sum_stage_results(results) for results in zip(*(batch.stages for batch in batches), strict=True)]


def aggregate_curve(limit: L0Threat, batches: Sequence[CurveBatchResult]) -> CurveResult:
    budgets = [budget for batch in batches for budget in batch.breaking_budgets]
    return CurveResult(norm=limit.norm, max_budget=limit.budget, breaking_budgets=budgets, stages=_sum_stages(batches))


def _compute_target_success_rate(outcomes: Sequence[str], labels: Tensor, targets: Tensor | None) -> float | None:
    if targets is None:
        return None
    rows = zip(outcomes, (labels != targets).tolist(), strict=True)
    flags = [not is_robust(outcome) for outcome, is_other in rows if is_other and outcome != MISCLASSIFIED]
    return sum(flags) / len(flags) if flags else None


def aggregate_adaptive(
    threat: Threat,
    batches: Sequence[AdaptiveBatchResult],
    previous: AdaptiveResult | None,
    labels: Tensor,
    targets: Tensor | None,
) -> AdaptiveResult:
    """If ``previous`` is a smaller budget of the same norm, the images that it broke count as broken here too."""
    outcomes = [outcome for batch in batches for outcome in batch.outcomes]
    predictions = torch.cat([batch.predictions for batch in batches]).tolist()
    accuracy_of_this_run = sum(map(is_robust, outcomes)) / len(outcomes)
    if previous is not None and previous.threat.norm == threat.norm:
        for index, earlier in enumerate(previous.outcomes):
            if outcomes[index] in (ROBUST, CRASHED) and earlier not in (ROBUST, CERTIFIED, CRASHED):
                outcomes[index], predictions[index] = SMALLER_BUDGET, previous.predictions[index]
    return AdaptiveResult.from_flags(
        [is_robust(outcome) for outcome in outcomes],
        threat=ThreatKey.from_threat(threat),
        accuracy_of_this_run=accuracy_of_this_run,
        stages=_sum_stages(batches),
        outcomes=outcomes,
        predictions=predictions,
        diagnoses=count_diagnoses(batches),
        target_success_rate=_compute_target_success_rate(outcomes, labels, targets),
    )


def aggregate_unaware(task: UnawareTask, batches: Sequence[UnawareBatchResult], labels: Tensor) -> UnawareResult:
    """A ``PatchResult`` if the task pastes a patch."""
    fields: dict[str, Any] = {
        "threat": ThreatKey.from_threat(task.threat),
        "attack": task.name,
        "sizes": torch.cat([batch.state.sizes for batch in batches]).tolist(),
        "queries": sum(batch.state.query_count for batch in batches),
        "diagnoses": count_diagnoses(batches),
    }
    for condition in CONDITIONS:
        predictions = [getattr(batch.state, condition) for batch in batches]
        fields[condition] = score = score_predictions(predictions, labels)
        if task.patch is not None:
            top5 = torch.cat([batch.top5 for batch in predictions])
            score.top5 = _compute_fraction((top5 == labels[:, None]).any(1))
            if task.patch.target is not None:
                score.target_top1 = _compute_fraction(torch.tensor(score.predictions) == task.patch.target)
                score.target_top5 = _compute_fraction((top5 == task.patch.target).any(1))
    if task.patch is None:
        return UnawareResult(**fields)
    return PatchResult(target=task.patch.target, adaptive=task.patch.adaptive, **fields)
