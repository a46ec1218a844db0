"""One stage of a cascade: an attack, whose result is checked again outside it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import foolbox
import msgspec
import torch
from torch import Tensor

from l0defense.attacks.registry import create_attack, needs_discrete_input
from l0defense.attacks.search import AttackCriterion
from l0defense.attacks.sparse_pgd import SparsePGD
from l0defense.attacks.sparse_rs import SparseRS
from l0defense.evaluation.model_under_attack import GRADIENT_MODES, ModelUnderAttack, QueryCounter
from l0defense.evaluation.presets import CURVE_QUERY_DIVISORS, PRESETS, StageSpec
from l0defense.evaluation.results import BLACK_BOX, StageResult
from l0defense.evaluation.schedule import StageMonitor, YieldMonitor
from l0defense.threats import Threat, expand_per_image, promote_to_float32

GRADIENT_COST = 4  # In forward passes; for the progress bar.
EXEMPT_PROGRESS = 0.95
_TOTALS = ("attacked", "broken", "late", "stopped", "rejected", "queries", "gradients", "seconds")


@dataclass(frozen=True)
class Stage:
    """An attack with its settings.

    Attributes:
        is_custom: It is the caller's own attack, whose length and state are unknown.
        is_scheduled: A ``YieldMonitor`` may stop it early, if the attack takes a monitor.
    """

    name: str
    attack: Any
    gradient_mode: str
    max_queries: int
    warm_start: bool = False
    is_custom: bool = False
    is_scheduled: bool = False

    @property
    def cost(self) -> int:
        return max(1, self.max_queries) * (1 if self.gradient_mode == BLACK_BOX else GRADIENT_COST)

    def create_empty_result(self) -> StageResult:
        counts: dict[str, Any] = dict.fromkeys(_TOTALS, 0)
        return StageResult(
            name=self.name, gradient_mode=self.gradient_mode, max_queries=self.max_queries, errors=[], **counts
        )


def build_stages(
    specs: Sequence[StageSpec], preset: str, threat: Threat, model: ModelUnderAttack, is_curve: bool = False
) -> list[Stage]:
    """The stages that apply to ``model``."""
    stages: list[Stage] = []
    for spec in specs:
        size, mode = spec.sizes[PRESETS.index(preset)], model.resolve_mode(spec.gradient_mode)
        if not size or mode is None or (needs_discrete_input(spec.attack) and model.discrete_input is None):
            continue
        if is_curve and mode == BLACK_BOX:
            size //= CURVE_QUERY_DIVISORS[PRESETS.index(preset)]
        attack = create_attack(spec.attack, threat, model.discrete_input, **{**spec.options, spec.size_option: size})
        label = spec.label if mode == spec.gradient_mode else f"{spec.label}, stage {len(stages) + 1}"
        name = label if mode == BLACK_BOX else f"{label}, {GRADIENT_MODES[mode]}"
        stages.append(
            Stage(name, attack, mode, size * spec.queries_per_unit, spec.warm_start, is_scheduled=preset != "thorough")
        )
    return stages


def sum_stage_results(results: Sequence[StageResult]) -> StageResult:
    totals = {name: sum(getattr(result, name) for result in results) for name in _TOTALS}
    errors = sorted({error for result in results for error in result.errors})
    return msgspec.structs.replace(results[0], errors=errors, **totals)


def run_attack(attack: Any, model: QueryCounter, images: Tensor, criterion: Any, budget: Any, **options: Any) -> Tensor:
    """The attack's raw result. The caller checks budget and success."""
    if isinstance(attack, foolbox.attacks.base.MinimizationAttack):  # These optimise in at least single precision.
        early_stop = 0 if isinstance(budget, Tensor) else budget
        result = attack.run(model, promote_to_float32(images).clone(), criterion, early_stop=early_stop)
    else:
        result = attack.run(model, images.clone(), criterion, epsilon=budget, **options)
    return result.detach().to(images.dtype)


class StageInput(NamedTuple):
    """One entry for each image to attack."""

    images: Tensor
    criterion: AttackCriterion
    candidates: Tensor
    """The best of the earlier stages."""
    margins: Tensor
    budgets: Tensor | None = None
    """L0 budgets in place of the threat's, and at most as large."""

    def select_rows(self, rows: Tensor) -> "StageInput":
        budgets = None if self.budgets is None else self.budgets[rows]
        return StageInput(self.images[rows], self.criterion[rows], self.candidates[rows], self.margins[rows], budgets)


class StageOutput(NamedTuple):
    """One entry for each attacked image. A candidate outside the threat set is replaced by the clean image."""

    candidates: Tensor
    predictions: Tensor
    margins: Tensor
    broken: Tensor
    crashed: Tensor


def judge_candidates(model: ModelUnderAttack, candidates: Tensor, criterion: AttackCriterion) -> tuple[Tensor, Tensor]:
    """The model's predictions, and whether each satisfies ``criterion``."""
    predictions = model.predictor.predict(candidates, criterion.classes).classes
    return predictions, (predictions == criterion.classes) == criterion.targeted


@torch.no_grad()
def _compute_margins(model: ModelUnderAttack, images: Tensor, criterion: AttackCriterion) -> Tensor:
    return criterion.compute_margin(QueryCounter(model, BLACK_BOX, images.dtype)(images)).float()


def _create_monitor(stage: Stage, model: ModelUnderAttack, task: StageInput) -> StageMonitor | None:
    if stage.is_custom or not isinstance(stage.attack, SparseRS | SparsePGD):
        return None
    if not stage.is_scheduled:
        return StageMonitor(task.images, stage.max_queries)
    return YieldMonitor(
        _compute_margins(model, task.images, task.criterion),
        task.margins,
        stage.max_queries,
        stage.gradient_mode == BLACK_BOX,
        stage.warm_start,
        # Just below its smallest known breaking budget, nearly every image is close to the decision boundary.
        EXEMPT_PROGRESS if task.budgets is None else 1,
    )


def _call_attack(stage: Stage, counter: QueryCounter, budget: float, task: StageInput, **options: Any) -> Tensor:
    if stage.is_custom and task.budgets is not None:  # It takes one budget at a time.
        candidates = task.images.clone()
        for value in task.budgets.unique().tolist():
            rows = (task.budgets == value).nonzero()[:, 0]
            candidates[rows] = _call_attack(stage, counter, value, task.select_rows(rows)._replace(budgets=None))
        return candidates
    if stage.warm_start:
        options["starting_points"] = task.candidates
    criterion = foolbox.TargetedMisclassification if task.criterion.targeted else foolbox.Misclassification
    budgets = budget if task.budgets is None else task.budgets
    return run_attack(stage.attack, counter, task.images, criterion(task.criterion.classes), budgets, **options)


def run_stage(
    stage: Stage, model: ModelUnderAttack, threat: Threat, task: StageInput
) -> tuple[StageOutput, StageResult]:
    """Attack at least one image. An exception in the attack marks all of them as crashed."""
    clean, result, start_time = task.images, stage.create_empty_result(), time.perf_counter()
    counter, crashed = QueryCounter(model, stage.gradient_mode, clean.dtype), clean.new_zeros(len(clean)).bool()
    monitor = _create_monitor(stage, model, task)
    try:
        candidates = _call_attack(stage, counter, threat.budget, task, **({"monitor": monitor} if monitor else {}))
        valid = threat.contains(clean, candidates, model.bounds)
    except Exception as error:  # Whatever the cause, these images were not shown to be robust.
        candidates, valid, crashed = clean, ~crashed, ~crashed
        result.errors.append(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
    if task.budgets is not None:
        valid &= threat.measure(clean, candidates) <= task.budgets
    if not (valid.all() or stage.is_custom or isinstance(stage.attack, foolbox.attacks.base.MinimizationAttack)):
        crashed = ~valid
        result.errors.append("its result exceeded the budget or the bounds")
    candidates = torch.where(expand_per_image(valid, clean), candidates, clean)
    predictions, satisfied = judge_candidates(model, candidates, task.criterion)
    margins, broken = _compute_margins(model, candidates, task.criterion), valid & satisfied & ~crashed
    output, sizes = StageOutput(candidates, predictions, margins, broken, crashed), counter.call_sizes
    result.broken, result.rejected = int(broken.sum()), int((~valid).sum())
    result.queries, result.gradients = sum(sizes), counter.gradient_count
    if monitor:
        result.late, result.stopped = monitor.count_late(broken), int(monitor.stopped.sum())
    elif sizes and not (broken.all() or stage.is_custom):
        result.late = max(0, sizes[len(sizes) * 4 // 5] - sizes[-1])  # Attacks drop broken images from their calls.
    if monitor and monitor.needs_rerun(broken) and len(rows := (monitor.stopped & ~broken).nonzero()[:, 0]):
        remaining = task._replace(candidates=candidates, margins=margins).select_rows(rows)
        new_output, new_result = run_stage(replace(stage, is_scheduled=False), model, threat, remaining)
        for column, new_column in zip(output, new_output, strict=True):
            column[rows] = new_column
        result = msgspec.structs.replace(sum_stage_results([result, new_result]), stopped=0)
    result.attacked, result.seconds = len(clean), time.perf_counter() - start_time
    return output, result
