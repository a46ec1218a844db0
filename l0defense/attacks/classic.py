"""foolbox's FGSM, BIM and PGD for the papers' protocol, with a loss that does not underflow.

The soft margin has the gradient direction of cross-entropy, so the signed steps are the same. Cross-entropy's own
gradient rounds to zero on confident predictions.
"""

from collections.abc import Callable
from typing import Any

import eagerpy as ep
from foolbox import attacks

from l0defense.attacks.search import AttackCriterion


class _SoftMarginLoss:
    def get_loss_fn(self, model: Any, labels: Any) -> Callable[[Any], Any]:
        criterion = AttackCriterion(labels.raw)
        return lambda inputs: ep.astensor(-criterion.compute_soft_margin(model(inputs).raw).sum())


class FGSM(_SoftMarginLoss, attacks.LinfFastGradientAttack):
    pass


class BIM(_SoftMarginLoss, attacks.LinfBasicIterativeAttack):
    pass


class FixedStepPGD(_SoftMarginLoss, attacks.LinfProjectedGradientDescentAttack):
    pass
