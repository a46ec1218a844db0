"""Certificates of a model, as ``evaluate`` and ``certify`` use them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from l0defense.evaluation.results import CertifiedResult, CertifiedScore, ThreatKey
from l0defense.evaluation.runner import Batch
from l0defense.protocols import Certifiable, Certificate
from l0defense.threats import Threat


class CertificateViolationError(AssertionError):
    """An attack changed a certified prediction within its radius. No figure of this model can be trusted."""


@torch.no_grad()
def certify_batch(certifier: Certifiable, batch: Batch) -> Certificate:
    """The certificate, with a radius of -1 where the prediction is wrong."""
    entry = batch.get_cache_entry("certificate")
    with batch.track_progress("certifying", 1):
        if cached := entry.read():
            return Certificate(**cached[0])
        with batch.seed_rng("certificate"):
            predictions, radii = certifier.certify(batch.images.clone())
        certificate = Certificate(predictions, radii.masked_fill(predictions != batch.labels, -1))
        entry.write(certificate._asdict())
        return certificate


def summarize_radii(norm: str, radii: Tensor, threats: Sequence[Threat]) -> CertifiedResult:
    """The certified accuracy under each threat that a radius in ``norm`` can cover."""
    budgets = [
        CertifiedScore.from_flags((radii >= required).tolist(), threat=ThreatKey.from_threat(threat))
        for threat in threats
        if (required := threat.get_required_radius(norm)) is not None
    ]
    return CertifiedResult(norm=norm, radii=radii.tolist(), budgets=budgets)
