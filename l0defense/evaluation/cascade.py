"""The adaptive attacker: a cascade of attacks on one batch, each on the images that are still robust."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from l0defense.attacks.search import AttackCriterion
from l0defense.evaluation.model_under_attack import ModelUnderAttack
from l0defense.evaluation.results import CERTIFIED, CRASHED, MISCLASSIFIED, ROBUST, StageResult
from l0defense.evaluation.runner import Batch
from l0defense.evaluation.stages import Stage, StageInput, run_stage
from l0defense.threats import Threat

# Any other outcome code is the index of the stage that broke the image.
UNBROKEN_CODE, MISCLASSIFIED_CODE, CERTIFIED_CODE, TARGET_CLASS_CODE = -1, -2, -3, -4


class CascadeState(NamedTuple):
    """One entry for each image of a batch."""

    codes: Tensor
    predictions: Tensor
    crashed: Tensor
    margins: Tensor
    candidates: Tensor
    """The candidate with the lowest margin."""


@dataclass(frozen=True)
class Cascade:
    """The stages of one threat, applied to one batch."""

    stages: Sequence[Stage]
    model: ModelUnderAttack
    threat: Threat
    batch: Batch
    criterion: AttackCriterion

    def create_state(self, predictions: Tensor, skipped: Tensor) -> CascadeState:
        """``predictions`` are the clean ones, and ``skipped`` marks certified images."""
        codes = torch.full_like(predictions, UNBROKEN_CODE)
        if self.criterion.targeted:
            codes[self.criterion.classes == self.batch.labels] = TARGET_CLASS_CODE
        codes[skipped], codes[predictions != self.batch.labels] = CERTIFIED_CODE, MISCLASSIFIED_CODE
        margins = torch.full(codes.shape, torch.inf, device=codes.device)
        return CascadeState(codes, predictions.clone(), torch.zeros_like(skipped), margins, self.batch.images.clone())

    def get_outcomes(self, codes: Tensor, crashed: Tensor) -> list[str]:
        names = {UNBROKEN_CODE: ROBUST, TARGET_CLASS_CODE: ROBUST, CERTIFIED_CODE: CERTIFIED}
        names |= {MISCLASSIFIED_CODE: MISCLASSIFIED} | {index: stage.name for index, stage in enumerate(self.stages)}
        return [
            CRASHED if has_crashed and code == UNBROKEN_CODE else names[code]
            for code, has_crashed in zip(codes.tolist(), crashed.tolist(), strict=True)
        ]

    def run_resumably(
        self, state: Any, apply_stage: Callable[[int, Any], StageResult], *cache_key: object
    ) -> list[StageResult]:
        """Call ``apply_stage(index, state)``, which updates ``state`` in place, for each stage that is not cached.

        ``state`` is a named tuple of tensors, with ``codes`` and ``crashed``. A custom stage is never cached,
        because no key can cover its code. A stage that crashed is run again.
        """
        batch, criterion, results = self.batch, self.criterion, []
        stage_keys = [
            (stage.name, stage.max_queries, stage.is_scheduled) for stage in self.stages if not stage.is_custom
        ]
        entry = batch.get_cache_entry(
            self.threat, state.codes, criterion.classes, criterion.targeted, stage_keys, *cache_key
        )
        if cached := entry.read():
            results = msgspec.convert(cached[1], list[StageResult])
            for name, tensor in state._asdict().items():
                tensor.copy_(cached[0][name])
        total_cost = sum(stage.cost for stage in self.stages)
        for index, stage in enumerate(self.stages):
            with batch.track_progress(f"{self.threat}: {stage.name}", stage.cost / total_cost):
                if index >= len(results):
                    with batch.seed_rng(self.threat, index):
                        results.append(apply_stage(index, state))
                    if not (stage.is_custom or state.crashed.any()):
                        entry.write(state._asdict(), msgspec.to_builtins(results))
        return results

    def attack_unbroken(self, index: int, state: CascadeState) -> StageResult:
        stage, rows = self.stages[index], (state.codes == UNBROKEN_CODE).nonzero()[:, 0]
        if not len(rows):
            return stage.create_empty_result()
        task = StageInput(self.batch.images, self.criterion, state.candidates, state.margins).select_rows(rows)
        output, result = run_stage(stage, self.model, self.threat, task)
        improved = output.broken | (output.margins < state.margins[rows])
        for name in ("candidates", "predictions", "margins"):
            getattr(state, name)[rows[improved]] = getattr(output, name)[improved]
        state.codes[rows[output.broken]], state.crashed[rows[output.crashed]] = index, True
        return result
