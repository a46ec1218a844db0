"""The work that ``evaluate`` does on one batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from l0defense.attacks.search import AttackCriterion
from l0defense.evaluation.cascade import CERTIFIED_CODE, MISCLASSIFIED_CODE, UNBROKEN_CODE, Cascade
from l0defense.evaluation.certificates import CertificateViolationError, certify_batch
from l0defense.evaluation.curve import CurveSearch
from l0defense.evaluation.introspection import trace_calls
from l0defense.evaluation.model_under_attack import ModelUnderAttack
from l0defense.evaluation.predictor import Predictions
from l0defense.evaluation.results import StageResult
from l0defense.evaluation.runner import Batch
from l0defense.evaluation.stages import Stage
from l0defense.evaluation.unaware import UnawareState, UnawareTask, run_unaware_task
from l0defense.protocols import Certifiable, Diagnosing
from l0defense.threats import L0Threat, Threat, expand_per_image


class Perturbation(NamedTuple):
    """The changed values of a batch, on the CPU. A dense perturbation has no indices."""

    indices: Tensor | None
    values: Tensor

    @classmethod
    def from_images(cls, clean: Tensor, perturbed: Tensor) -> Self:
        indices = (perturbed != clean).flatten().nonzero()[:, 0]
        if len(indices) > clean.numel() // 4:
            return cls(None, perturbed.cpu())
        return cls(indices.cpu(), perturbed.flatten()[indices].cpu())

    def apply(self, clean: Tensor) -> Tensor:
        """The perturbed images, from the clean ones on the CPU."""
        return self.values if self.indices is None else clean.put(self.indices, self.values)


class AdaptiveBatchResult(NamedTuple):
    outcomes: list[str]
    predictions: Tensor
    stages: list[StageResult]
    perturbation: Perturbation
    diagnoses: list[str]


class CurveBatchResult(NamedTuple):
    breaking_budgets: list[int | None]
    predictions: Tensor
    stages: list[StageResult]
    perturbation: Perturbation


class UnawareBatchResult(NamedTuple):
    state: UnawareState
    perturbation: Perturbation
    diagnoses: list[str]


class BatchResult(NamedTuple):
    clean: Predictions
    diagnoses: list[str]
    radii: Tensor
    """-1 without a certificate."""
    adaptive: list[AdaptiveBatchResult]
    unaware: list[UnawareBatchResult]
    curve: CurveBatchResult | None


@dataclass(frozen=True)
class EvaluationPlan:
    model: ModelUnderAttack
    cascades: dict[Threat, list[Stage]]
    unaware_tasks: Sequence[UnawareTask]
    certifier: Certifiable | None
    audit: bool
    targets: Tensor | None
    curve_threat: L0Threat | None
    """The largest budget of the curve. The results of the other L0 threats are read from the curve."""

    @property
    def work_per_batch(self) -> int:
        sparse_count = sum(isinstance(threat, L0Threat) for threat in self.cascades)
        cascade_count = len(self.cascades) - (sparse_count - 1 if self.curve_threat else 0)
        return cascade_count + len(self.unaware_tasks) + (self.certifier is not None)

    def _diagnose(self, batch: Batch, images: Tensor) -> list[str]:
        """The defence diagnoses its own input, which differs from ``images`` if it is not the first layer."""
        if (defence := self.model.defended.find(Diagnosing)) is None:
            return []
        with batch.seed_rng("diagnose"):
            calls = trace_calls(self.model.defended.module, images, [defence], any_shape=True)
            return [name for call in calls[:1] for name in defence.diagnose(call.input_values)]

    def _create_cascade(self, threat: Threat, stages: Sequence[Stage], batch: Batch) -> Cascade:
        criterion = AttackCriterion(batch.labels)
        if self.targets is not None:
            criterion = AttackCriterion(self.targets[batch.rows].to(batch.labels.device), targeted=True)
        return Cascade(stages, self.model, threat, batch, criterion)

    def _mark_certified(self, threat: Threat, radii: Tensor) -> Tensor:
        required = threat.get_required_radius(self.certifier.certified_norm) if self.certifier else None
        return radii >= (torch.inf if required is None else required)

    def _check_certificates(
        self, cascade: Cascade, violated: Tensor, codes: Tensor, radii: Tensor, sizes: Tensor
    ) -> None:
        for row in violated.nonzero()[:1, 0].tolist():
            raise CertificateViolationError(
                f"image {row} of batch {cascade.batch.seed[1]} has a certified radius of {radii[row]}, and "
                f"{cascade.stages[int(codes[row])].name} changed its prediction with "
                f"{replace(cascade.threat, budget=sizes[row].item())}"
            )

    def _create_result(
        self,
        cascade: Cascade,
        codes: Tensor,
        crashed: Tensor,
        predictions: Tensor,
        images: Tensor,
        stages: list[StageResult],
    ) -> AdaptiveBatchResult:
        batch, outcomes = cascade.batch, cascade.get_outcomes(codes, crashed)
        perturbation = Perturbation.from_images(batch.images, images)
        return AdaptiveBatchResult(outcomes, predictions.cpu(), stages, perturbation, self._diagnose(batch, images))

    def _attack(self, threat: Threat, batch: Batch, predictions: Tensor, radii: Tensor) -> AdaptiveBatchResult:
        certified, cascade = (
            self._mark_certified(threat, radii),
            self._create_cascade(threat, self.cascades[threat], batch),
        )
        state = cascade.create_state(predictions, certified & (not self.audit))
        stages = cascade.run_resumably(state, cascade.attack_unbroken)
        sizes = threat.measure(batch.images, state.candidates)
        self._check_certificates(cascade, certified & (state.codes >= 0), state.codes, radii, sizes)
        return self._create_result(
            cascade, state.codes, state.crashed & ~certified, state.predictions, state.candidates, stages
        )

    def _search_curve(
        self, limit: L0Threat, batch: Batch, predictions: Tensor, radii: Tensor
    ) -> tuple[CurveBatchResult, dict[Threat, AdaptiveBatchResult]]:
        """The curve, and the result that it gives for each L0 threat. A crashed image is robust only as proved."""
        threats = [threat for threat in self.cascades if isinstance(threat, L0Threat)]
        cascade = self._create_cascade(limit, self.cascades[threats[0]], batch)
        proved = radii * self._mark_certified(L0Threat(0), radii)
        state, stages = CurveSearch(cascade, proved * (not self.audit)).run(predictions)
        sizes = limit.measure(batch.images, state.adversarials)
        has_example, misclassified = state.codes >= 0, state.codes == MISCLASSIFIED_CODE
        self._check_certificates(cascade, has_example & (sizes <= proved), state.codes, radii, sizes)
        results: dict[Threat, AdaptiveBatchResult] = {}
        for threat in threats:
            is_broken = misclassified | (has_example & (sizes <= threat.budget))
            skipped = self._mark_certified(threat, radii) & (not self.audit)
            results[threat] = self._create_result(
                cascade,
                torch.where(is_broken, state.codes, torch.where(skipped, CERTIFIED_CODE, UNBROKEN_CODE)),
                state.crashed & (proved < threat.budget),
                torch.where(is_broken, state.predictions, predictions),
                torch.where(expand_per_image(is_broken, batch.images), state.adversarials, batch.images),
                [],
            )
        is_known = has_example | misclassified | (state.crashed & (proved < limit.budget))
        rows = zip(torch.where(state.crashed, proved + 1, sizes).tolist(), is_known.tolist(), strict=True)
        perturbation = Perturbation.from_images(batch.images, state.adversarials)
        budgets = [size if known else None for size, known in rows]
        return CurveBatchResult(budgets, state.predictions.cpu(), stages, perturbation), results

    def process_batch(self, batch: Batch) -> BatchResult:
        predictor, radii = self.model.predictor, torch.full_like(batch.labels, -1)
        with batch.seed_rng("clean"):
            clean = predictor.predict(batch.images, batch.labels)
        if self.certifier is not None:
            radii = certify_batch(self.certifier, batch).radii
            if ((radii >= 0) & (clean.classes != batch.labels)).any():
                raise CertificateViolationError("certify and forward predict different classes for a clean image")
        curve: CurveBatchResult | None = None
        from_curve: dict[Threat, AdaptiveBatchResult] = {}
        if self.curve_threat is not None:
            curve, from_curve = self._search_curve(self.curve_threat, batch, clean.classes, radii)
        adaptive = [
            from_curve.get(threat) or self._attack(threat, batch, clean.classes, radii) for threat in self.cascades
        ]
        unaware = []
        if self.unaware_tasks:
            with batch.seed_rng("bare"):
                bare = predictor.predict(batch.images, batch.labels, self.model.defended.forward_undefended)
        for task in self.unaware_tasks:
            with batch.track_progress(f"{task.threat}: unaware attacker", 1):
                state, perturbed = run_unaware_task(task, self.model, batch, bare)
            perturbation = Perturbation.from_images(batch.images, perturbed)
            unaware.append(UnawareBatchResult(state, perturbation, self._diagnose(batch, perturbed)))
        return BatchResult(clean.to_cpu(), self._diagnose(batch, batch.images), radii.cpu(), adaptive, unaware, curve)
